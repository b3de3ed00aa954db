/* Mapped ranges of a checkpoint's files, charged to a ledger and guarded against SIGBUS. Each range
 * is a mapping of its own, so the kernel cannot map neighbouring pages unplanned. */
#ifndef SNUG_WEIGHTS_MAPPINGS_H
#define SNUG_WEIGHTS_MAPPINGS_H

#include "base/file.h"
#include "os/fault_guard.h"

typedef struct mappings {
    ledger *book;
    os_mapping *ranges;
    const file **files; /* of each range */
    uint32_t count;
    os_fault_guard guard;
} mappings;

/* False past the ledger's limit. Release `set` in either case. */
bool mappings_init(mappings *set, ledger *book, uint32_t capacity);
void mappings_release(mappings *set);

/* Maps a range and reads it in. */
snug_status mappings_add(mappings *set, const file *source, uint64_t offset, uint64_t bytes,
                         const uint8_t **memory, snug_error *error);
/* Starts to guard the ranges. None may be added afterwards. */
void mappings_guard(mappings *set);

/* Fails if a page could not be read, and so was taken for zeros. */
snug_status mappings_check(const mappings *set, snug_error *error);

#endif
