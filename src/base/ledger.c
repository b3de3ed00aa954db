#include "base/ledger.h"

#include "base/size.h"
#include "os/pages.h"

#include <stdlib.h>
#include <string.h>

typedef struct header {
    ledger *book;
    uint64_t bytes;
} header;

#define PAGED_HEADER_BYTES 64
#define HEAP_BOOKKEEPING_BYTES 16

static bool is_paged(uint64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    /* The sanitizer watches only the heap, and aborts on a request that is absurd. */
    return bytes >= GIB;
#else
    return bytes >= LEDGER_PAGED_BYTES;
#endif
}

static uint64_t header_bytes(uint64_t bytes) {
    return bytes >= LEDGER_PAGED_BYTES ? PAGED_HEADER_BYTES : sizeof(header);
}

static header *header_of(void *memory) {
    return (header *)memory - 1;
}

void ledger_init(ledger *book, uint64_t limit) {
    book->limit = limit;
    atomic_init(&book->used, 0);
    atomic_init(&book->peak, 0);
    atomic_init(&book->allocations, 0);
}

uint64_t ledger_cost(uint64_t bytes) {
    if (bytes >= LEDGER_PAGED_BYTES) {
        return size_round_up(size_add(bytes, PAGED_HEADER_BYTES), os_page_bytes());
    }
    return size_round_up(bytes + sizeof(header) + HEAP_BOOKKEEPING_BYTES, 16);
}

static void record_peak(ledger *book, uint64_t total) {
    uint64_t peak = atomic_load(&book->peak);
    while (peak < total && !atomic_compare_exchange_weak(&book->peak, &peak, total)) {
    }
}

void ledger_raise_peak(ledger *book, uint64_t bytes) {
    record_peak(book, size_add(atomic_load(&book->used), bytes));
}

bool ledger_charge(ledger *book, uint64_t bytes) {
    uint64_t used = atomic_load(&book->used);
    uint64_t total;
    do {
        total = size_add(used, bytes);
        if (total > book->limit || total == SIZE_HUGE) {
            return false;
        }
    } while (!atomic_compare_exchange_weak(&book->used, &used, total));
    record_peak(book, total);
    atomic_fetch_add(&book->allocations, 1);
    return true;
}

void ledger_refund(ledger *book, uint64_t bytes) {
    atomic_fetch_sub(&book->used, bytes);
}

static uint8_t *heap_alloc(uint64_t bytes) {
    const uint64_t alignment = header_bytes(bytes);
    void *block = NULL;
    if (posix_memalign(&block, alignment, alignment + bytes) != 0) {
        return NULL;
    }
    return memset(block, 0, alignment + bytes);
}

void *ledger_alloc(ledger *book, uint64_t bytes) {
    const uint64_t cost = ledger_cost(bytes);
    if (!ledger_charge(book, cost)) {
        return NULL;
    }
    uint8_t *block = is_paged(bytes) ? os_pages_alloc(cost) : heap_alloc(bytes);
    if (block == NULL) {
        ledger_refund(book, cost);
        return NULL;
    }
    void *memory = block + header_bytes(bytes);
    *header_of(memory) = (header){book, bytes};
    return memory;
}

/* Moves pages instead of copying them, so that growing never holds both sizes. */
static void *grow_pages(void *memory, uint64_t bytes) {
    const header old = *header_of(memory);
    const uint64_t extra = ledger_cost(bytes) - ledger_cost(old.bytes);
    if (!ledger_charge(old.book, extra)) {
        return NULL;
    }
    uint8_t *block = os_pages_resize((uint8_t *)memory - PAGED_HEADER_BYTES, ledger_cost(old.bytes),
                                     ledger_cost(bytes));
    if (block == NULL) {
        ledger_refund(old.book, extra);
        return NULL;
    }
    header_of(block + PAGED_HEADER_BYTES)->bytes = bytes;
    return block + PAGED_HEADER_BYTES;
}

void *ledger_resize(ledger *book, void *memory, uint64_t bytes) {
    if (memory == NULL) {
        return ledger_alloc(book, bytes);
    }
    const uint64_t old_bytes = header_of(memory)->bytes;
    if (is_paged(old_bytes) && bytes >= old_bytes) {
        return grow_pages(memory, bytes);
    }
    void *moved = ledger_alloc(book, bytes);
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
    const header owner = *header_of(memory);
    uint8_t *block = (uint8_t *)memory - header_bytes(owner.bytes);
    if (is_paged(owner.bytes)) {
        os_pages_free(block, ledger_cost(owner.bytes));
    } else {
        free(block);
    }
    ledger_refund(owner.book, ledger_cost(owner.bytes));
}

void ledger_explain(const ledger *book, const char *what, snug_error *error) {
    error_set(error, SNUG_NO_FIT,
              "not enough memory for %s: %s are in use, of %s allowed for this step. Raise --mem, "
              "or free some memory",
              what, size_format(atomic_load(&book->used)).text, size_format(book->limit).text);
}
