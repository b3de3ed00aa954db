/* Many small allocations with one lifetime. Start one as (arena){.book = book}. */
#ifndef SNUG_BASE_ARENA_H
#define SNUG_BASE_ARENA_H

#include "base/ledger.h"

typedef struct arena {
    ledger *book;
    struct arena_block *blocks;
    uint8_t *next;
    uint64_t left;
} arena;

/* Zeroed and 8-byte aligned. All three return NULL past the ledger's limit. */
void *arena_alloc(arena *memory, uint64_t bytes);
/* Adds a NUL. */
char *arena_copy_text(arena *memory, const char *text, size_t length);
char *arena_format(arena *memory, const char *format, ...) PRINTF_LIKE(2);

/* Forgets every allocation, cheaply while they all fit one block. */
void arena_recycle(arena *memory);
void arena_release(arena *memory);

#endif
