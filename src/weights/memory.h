/* Allocates the memory that a plan has sized: fixed regions, and resizable buffers of rows. */
#ifndef SNUG_WEIGHTS_MEMORY_H
#define SNUG_WEIGHTS_MEMORY_H

#include "plan/plan.h"

/* `*memory` is 64-byte aligned, or NULL for an empty region. Free it with ledger_free. */
snug_status region_alloc(Ledger *ledger, const Plan *plan, Region region, uint8_t **memory,
                         snug_error *error);

/* Whole pages that are charged to a ledger: either owned memory, which is page-aligned, or a mapped
 * range of a file. Resizing never copies, and never holds both sizes. All zeros is empty. */
typedef struct RowBuffer {
    uint8_t *data;
    uint64_t bytes;
    const File *mapped_file; /* NULL for owned memory */
    Ledger *ledger;
} RowBuffer;

/* Gives the pages after the first `bytes` back to the system. With 0 it frees the buffer. */
void row_buffer_shrink(RowBuffer *buffer, uint64_t bytes);
/* Shrinks a buffer to make room. Rows that were mapped stay in the page cache, but the kernel takes
 * them before any that are still in use. */
void row_buffer_evict(RowBuffer *buffer, uint64_t bytes);
/* Makes an owned buffer at least `bytes` long. Its contents stay, but its address may change. The
 * region names the buffer in an error. */
snug_status row_buffer_grow(RowBuffer *buffer, Ledger *ledger, uint64_t bytes, Region region,
                            snug_error *error);
/* Maps a range of a file into an empty buffer, or extends a mapping from the same offset. Each
 * buffer is a mapping of its own, so that the kernel cannot map pages that the plan has not
 * counted. */
snug_status row_buffer_map(RowBuffer *buffer, Ledger *ledger, const File *file, uint64_t offset,
                           uint64_t bytes, snug_error *error);
/* Reads a part of a mapped buffer in from its file. Returns 0 or an errno value. */
int row_buffer_load(const RowBuffer *buffer, uint64_t from, uint64_t bytes);

#endif
