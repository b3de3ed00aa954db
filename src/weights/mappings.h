/* Mapped ranges of a checkpoint's files, charged to a ledger and guarded against SIGBUS. Each range
 * is a mapping of its own, so the kernel cannot map neighbouring pages unplanned. */
#ifndef SNUG_WEIGHTS_MAPPINGS_H
#define SNUG_WEIGHTS_MAPPINGS_H

#include "base/file.h"
#include "os/fault_guard.h"

typedef struct Mappings {
    Ledger *ledger;
    OsMapping *ranges;
    const File **files; /* of each range */
    uint32_t count;
    OsFaultGuard guard;
} Mappings;

/* False past the ledger's limit. Release `mappings` in either case. */
bool mappings_init(Mappings *mappings, Ledger *ledger, uint32_t capacity);
void mappings_release(Mappings *mappings);

/* Maps a range and reads it in. */
snug_status mappings_add(Mappings *mappings, const File *file, uint64_t offset, uint64_t bytes,
                         const uint8_t **memory, snug_error *error);
/* Starts to guard the ranges. None may be added afterwards. */
void mappings_guard(Mappings *mappings);

/* Fails if a page could not be read, and so was taken for zeros. */
snug_status mappings_check(const Mappings *mappings, snug_error *error);

#endif
