#include "base/ledger.h"

#include "base/size.h"
#include "os/pages.h"

#include <stdlib.h>
#include <string.h>

/* Every allocation has this header just before the memory that the caller gets. */
typedef struct Header {
    Ledger *ledger;
    uint64_t bytes;
} Header;

#define PAGED_HEADER_BYTES 64
#define HEAP_BOOKKEEPING_BYTES 16 /* malloc's own overhead for each block */

static bool is_paged(uint64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    /* The sanitizer watches only the heap, but aborts on an absurdly large request. */
    return bytes >= GIB;
#else
    return bytes >= LEDGER_PAGED_BYTES;
#endif
}

static uint64_t header_bytes(uint64_t bytes) {
    return bytes >= LEDGER_PAGED_BYTES ? PAGED_HEADER_BYTES : sizeof(Header);
}

static Header *header_of(void *memory) {
    return (Header *)memory - 1;
}

void ledger_init(Ledger *ledger, uint64_t limit) {
    *ledger = (Ledger){.limit = limit};
}

uint64_t ledger_cost(uint64_t bytes) {
    if (bytes >= LEDGER_PAGED_BYTES) {
        return size_round_up(size_add(bytes, PAGED_HEADER_BYTES), os_page_bytes());
    }
    return size_round_up(bytes + sizeof(Header) + HEAP_BOOKKEEPING_BYTES, 16);
}

static void record_peak(Ledger *ledger, uint64_t total) {
    uint64_t peak = atomic_load(&ledger->peak);
    while (peak < total && !atomic_compare_exchange_weak(&ledger->peak, &peak, total)) {
    }
}

void ledger_raise_peak(Ledger *ledger, uint64_t bytes) {
    record_peak(ledger, size_add(atomic_load(&ledger->used), bytes));
}

bool ledger_charge(Ledger *ledger, uint64_t bytes) {
    uint64_t used = atomic_load(&ledger->used);
    uint64_t total;
    do {
        total = size_add(used, bytes);
        if (total == SIZE_HUGE ||
            (total > ledger->limit &&
             (ledger->raise_limit == NULL || !ledger->raise_limit(ledger, total)))) {
            return false;
        }
    } while (!atomic_compare_exchange_weak(&ledger->used, &used, total));
    record_peak(ledger, total);
    atomic_fetch_add(&ledger->allocations, 1);
    return true;
}

void ledger_refund(Ledger *ledger, uint64_t bytes) {
    atomic_fetch_sub(&ledger->used, bytes);
}

/* Returns a zeroed block for a header and `bytes`, aligned to the header's size. */
static uint8_t *heap_alloc(uint64_t bytes) {
    const uint64_t alignment = header_bytes(bytes);
    void *block = NULL;
    if (posix_memalign(&block, alignment, alignment + bytes) != 0) {
        return NULL;
    }
    return memset(block, 0, alignment + bytes);
}

void *ledger_alloc(Ledger *ledger, uint64_t bytes) {
    const uint64_t cost = ledger_cost(bytes);
    if (!ledger_charge(ledger, cost)) {
        return NULL;
    }
    uint8_t *block = is_paged(bytes) ? os_pages_alloc(cost) : heap_alloc(bytes);
    if (block == NULL) {
        ledger_refund(ledger, cost);
        return NULL;
    }
    void *memory = block + header_bytes(bytes);
    *header_of(memory) = (Header){ledger, bytes};
    return memory;
}

/* Remaps pages instead of copying, so that the old and new blocks are never held at once. */
static void *grow_pages(void *memory, uint64_t bytes) {
    const Header old = *header_of(memory);
    const uint64_t extra = ledger_cost(bytes) - ledger_cost(old.bytes);
    if (!ledger_charge(old.ledger, extra)) {
        return NULL;
    }
    uint8_t *block = os_pages_resize((uint8_t *)memory - PAGED_HEADER_BYTES, ledger_cost(old.bytes),
                                     ledger_cost(bytes));
    if (block == NULL) {
        ledger_refund(old.ledger, extra);
        return NULL;
    }
    header_of(block + PAGED_HEADER_BYTES)->bytes = bytes;
    return block + PAGED_HEADER_BYTES;
}

void *ledger_resize(Ledger *ledger, void *memory, uint64_t bytes) {
    if (memory == NULL) {
        return ledger_alloc(ledger, bytes);
    }
    const uint64_t old_bytes = header_of(memory)->bytes;
    if (is_paged(old_bytes) && bytes >= old_bytes) {
        return grow_pages(memory, bytes);
    }
    void *moved = ledger_alloc(ledger, bytes);
    if (moved != NULL) {
        memcpy(moved, memory, size_min(old_bytes, bytes));
        ledger_free(memory);
    }
    return moved;
}

void ledger_free(void *memory) {
    if (memory == NULL) {
        return;
    }
    const Header owner = *header_of(memory);
    uint8_t *block = (uint8_t *)memory - header_bytes(owner.bytes);
    if (is_paged(owner.bytes)) {
        os_pages_free(block, ledger_cost(owner.bytes));
    } else {
        free(block);
    }
    ledger_refund(owner.ledger, ledger_cost(owner.bytes));
}

void ledger_explain(const Ledger *ledger, const char *what, snug_error *error) {
    error_set(error, SNUG_NO_FIT,
              "not enough memory for %s: %s are in use, of %s allowed for this step. Raise --mem, "
              "or free some memory",
              what, size_format(atomic_load(&ledger->used)).text, size_format(ledger->limit).text);
}
