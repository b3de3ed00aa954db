/* Many small allocations with one lifetime. Start one as (arena){.ledger = ledger}. */
#ifndef SNUG_BASE_ARENA_H
#define SNUG_BASE_ARENA_H

#include "base/ledger.h"

typedef struct Arena {
    Ledger *ledger;
    struct ArenaBlock *blocks;
    uint8_t *next;
    uint64_t left;
} Arena;

/* Zeroed and 8-byte aligned. All three return NULL past the ledger's limit. */
void *arena_alloc(Arena *arena, uint64_t bytes);
/* Adds a NUL. */
char *arena_copy_text(Arena *arena, const char *text, size_t length);
char *arena_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2);

/* Forgets every allocation, cheaply while they all fit one block. */
void arena_recycle(Arena *arena);
void arena_release(Arena *arena);

#endif
