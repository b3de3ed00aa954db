#include "base/arena.h"

#include "base/size.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The 128 bytes leave room for headers, so that a block fills a whole number of pages. */
#define BLOCK_BYTES (64 * KIB - 128)

struct ArenaBlock {
    struct ArenaBlock *older;
};

static void *add_block(Arena *arena, uint64_t bytes) {
    struct ArenaBlock *block = ledger_alloc(arena->ledger, size_add(bytes, sizeof *block));
    if (block == NULL) {
        return NULL;
    }
    block->older = arena->blocks;
    arena->blocks = block;
    return block + 1;
}

void *arena_alloc(Arena *arena, uint64_t bytes) {
#ifdef SNUG_FUZZING
    /* AddressSanitizer sees an overrun only if each allocation has a block of its own. */
    return add_block(arena, bytes);
#endif
    bytes = size_round_up(size_max(bytes, 1), 8);
    if (bytes > BLOCK_BYTES / 4) {
        return add_block(arena, bytes);
    }
    if (bytes > arena->left) {
        uint8_t *block = add_block(arena, BLOCK_BYTES);
        if (block == NULL) {
            return NULL;
        }
        arena->next = block;
        arena->left = BLOCK_BYTES;
    }
    void *memory = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return memory;
}

char *arena_copy_text(Arena *arena, const char *text, size_t length) {
    char *copy = arena_alloc(arena, size_add(length, 1));
    if (copy != NULL && length > 0) {
        memcpy(copy, text, length);
    }
    return copy;
}

char *arena_format(Arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : arena_alloc(arena, (uint64_t)length + 1);
    if (text != NULL) {
        va_start(arguments, format);
        (void)vsnprintf(text, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
    return text;
}

void arena_release(Arena *arena) {
    /* The Arena struct may lie in one of its own blocks, so it is reset before they are freed. */
    struct ArenaBlock *block = arena->blocks;
    *arena = (Arena){.ledger = arena->ledger};
    while (block != NULL) {
        struct ArenaBlock *older = block->older;
        ledger_free(block);
        block = older;
    }
}

void arena_recycle(Arena *arena) {
    if (arena->next == NULL || arena->blocks->older != NULL) {
        arena_release(arena);
        return;
    }
    arena->next = memset(arena->blocks + 1, 0, BLOCK_BYTES - arena->left);
    arena->left = BLOCK_BYTES;
}
