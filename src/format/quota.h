/* Working memory for parsing one untrusted header. It is capped far below any budget, so that an
 * absurd header is refused early, and as damaged rather than as too large for the machine. */
#ifndef SNUG_FORMAT_QUOTA_H
#define SNUG_FORMAT_QUOTA_H

#include "base/json.h"

typedef struct Quota {
    Ledger ledger; /* allocate from this */
    Ledger *parent;
} Quota;

void quota_open(Quota *quota, Ledger *parent);

/* Turns the status of work that allocated only from the quota into the one to report. */
snug_status quota_settle(Quota *quota, const File *file, snug_status status, snug_error *error);

/* json_read under a quota, for the visits alone. */
snug_status quota_visit_json(Ledger *ledger, File *file, uint64_t offset, uint64_t bytes,
                             const JsonVisitor *visitor, snug_error *error);

#endif
