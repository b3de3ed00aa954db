/* Reads rows of weights into the caller's memory, many at once, on threads of its own. It has no
 * policy: what to read and where to put it is the caller's business. One thread drives it. */
#ifndef SNUG_WEIGHTS_FETCHER_H
#define SNUG_WEIGHTS_FETCHER_H

#include "format/weight.h"

typedef struct Fetcher Fetcher;

/* The caller sets `view`, the range in `rows`, and the memory, and then leaves it alone until it is
 * done. */
typedef struct Fetch {
    const Weight *weight;
    StoredRows rows;
    uint8_t *memory;   /* aligned for direct reads */
    uint64_t capacity; /* at least the `slot` of piece_measure */

    uint64_t read_bytes; /* what the disk delivered */
    const File *failed;  /* or NULL */
    int failure;         /* an errno value, or 0 for a read that came up short */
    _Atomic uint32_t ready;
} Fetch;

/* With `bypass_cache`, reads leave nothing in the page cache: they are direct where the file system
 * allows it, and dropped from the cache straight away where it does not. */
snug_status fetcher_create(Ledger *ledger, const Checkpoint *checkpoint, uint32_t most_pending,
                           bool bypass_cache, Fetcher **created, snug_error *error);
/* Waits for the reads that have begun, and abandons the rest. Accepts NULL. */
void fetcher_destroy(Fetcher *fetcher);

/* Fetches begin in the order of these calls, and end in any. */
void fetcher_start(Fetcher *fetcher, Fetch *wanted);

static inline bool fetch_is_done(const Fetch *started) {
    return atomic_load(&started->ready) != 0;
}

snug_status fetch_wait(Fetch *started, snug_error *error);

/* The first address from `memory` on that a fetch may use. Accepts NULL. */
uint8_t *fetch_align(uint8_t *memory);

#endif
