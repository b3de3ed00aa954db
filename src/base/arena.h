/* Many small allocations with one lifetime. Start one as (Arena){.ledger = ledger}. */
#ifndef SNUG_BASE_ARENA_H
#define SNUG_BASE_ARENA_H

#include "base/ledger.h"

typedef struct Arena {
    Ledger *ledger;
    struct ArenaBlock *blocks;
    uint8_t *next; /* the unused part of the current block */
    uint64_t left; /* the size of that part, in bytes */
} Arena;

/* Returns zeroed, 8-byte aligned memory, or NULL past the ledger's limit. */
void *arena_alloc(Arena *arena, uint64_t bytes);
/* These two return a NUL-terminated string, or NULL past the ledger's limit. */
char *arena_copy_text(Arena *arena, const char *text, size_t length);
char *arena_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2);

/* Frees every allocation, but keeps the memory for reuse if they all fitted in one block. */
void arena_recycle(Arena *arena);
void arena_release(Arena *arena);

#endif
