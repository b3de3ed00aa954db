/* The allocator behind the memory ceiling. Every allocation is charged to a ledger, which refuses
 * to exceed its limit. All calls are thread-safe. */
#ifndef SNUG_BASE_LEDGER_H
#define SNUG_BASE_LEDGER_H

#include "base/error.h"

#include <stdatomic.h>

typedef struct Ledger {
    uint64_t limit;
    _Atomic uint64_t used;
    _Atomic uint64_t peak;
    _Atomic uint64_t allocations; /* counts every successful charge, and never goes down */
    /* If set, this hook may raise `limit` to `total` and return true, so that a charge is not
     * refused. A ledger with a hook is for one thread at a time. */
    bool (*raise_limit)(struct Ledger *ledger, uint64_t total);
} Ledger;

void ledger_init(Ledger *ledger, uint64_t limit);

/* What an allocation of `bytes` is charged, bookkeeping included. */
uint64_t ledger_cost(uint64_t bytes);

/* An allocation this large or larger is 64-byte aligned, and returns to the system when freed. */
#define LEDGER_PAGED_BYTES 32768

/* Returns zeroed, 16-byte aligned memory, or NULL past the limit. */
void *ledger_alloc(Ledger *ledger, uint64_t bytes);
/* Like realloc: new bytes are not zeroed, and on failure `memory` stays valid. */
void *ledger_resize(Ledger *ledger, void *memory, uint64_t bytes);
/* Accepts NULL. */
void ledger_free(void *memory);

/* These two account for memory that the ledger did not allocate, such as a mapped file. */
bool ledger_charge(Ledger *ledger, uint64_t bytes);
void ledger_refund(Ledger *ledger, uint64_t bytes);
/* Raises the peak as if `bytes` had been charged and refunded. This records memory that was held
 * for a while under another ledger's limit. */
void ledger_raise_peak(Ledger *ledger, uint64_t bytes);

/* Sets the error for a refused allocation. `what` completes "not enough memory for". */
void ledger_explain(const Ledger *ledger, const char *what, snug_error *error);
#define FAIL_MEMORY(ledger, what, error) (ledger_explain((ledger), (what), (error)), SNUG_NO_FIT)

#endif
