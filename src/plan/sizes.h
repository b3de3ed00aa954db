/* Size formulas that both the planner and the runtime use, so that the two cannot differ. */
#ifndef SNUG_PLAN_SIZES_H
#define SNUG_PLAN_SIZES_H

#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "os/pages.h"

/* The KV cache pages that one sequence keeps for an attention op. A sliding window needs fewer. */
static inline uint32_t cache_page_count(const AttentionOp *attention, uint32_t context,
                                        uint32_t batch) {
    const uint64_t all = size_div_up(context, CACHE_PAGE_TOKENS);
    /* A batch is stored before it attends, and its first token's window may start mid-page. */
    const uint64_t recent = size_div_up((uint64_t)attention->window + batch, CACHE_PAGE_TOKENS) + 1;
    return (uint32_t)(attention->window == 0 ? all : size_min(all, recent));
}

/* The size of the whole pages that a range of bytes touches, in a file or in memory. */
static inline uint64_t mapped_bytes(uint64_t offset, uint64_t bytes) {
    const uint64_t page = os_page_bytes();
    return size_round_up(size_add(offset % page, bytes), page);
}

/* Whether the resident rows of a matmul's matrix are held by columns. */
static inline bool is_held_by_columns(const Graph *graph, const Op *op) {
    const Weight *weight = &graph->matrices[op_matrix(op)];
    return op->matmul.follows_relu && weight->layout == NULL &&
           cpu_prefers_column_major(&weight->format);
}

/* The size of a matrix's low-bit copy, in whole pages. */
static inline uint64_t copy_bytes(const Weight *weight) {
    return mapped_bytes(0, size_mul(weight->rows, cpu_low_bit_format(&weight->format).bytes));
}

/* The size of the table that has a float for each column of each matrix, for the low-bit copy. */
static inline uint64_t copy_scale_bytes(const Graph *graph) {
    uint64_t columns = 0;
    for (uint32_t id = 0; id < graph->matrix_count; id++) {
        columns += graph->matrices[id].format.columns;
    }
    return mapped_bytes(0, size_mul(columns, sizeof(float)));
}

/* The size of the mapping of a weight that needs no repacking. */
static inline uint64_t plain_mapped_bytes(const Weight *weight) {
    return mapped_bytes(weight_offset(weight), size_mul(weight->rows, weight->format.bytes));
}

/* The bytes that a small weight takes as f32, rounded up to 64. */
static inline uint64_t unpacked_vector_bytes(const GraphVector *vector) {
    const Weight *source = &vector->source;
    const uint64_t columns =
        vector->inverse_row_norms ? 1 : size_max(source->format.columns, vector->copies);
    return size_round_up(size_mul(columns * source->rows, sizeof(float)), 64);
}

/* The bytes of a GPTQ matrix's column permutation, rounded up to 64; 0 if it has none. */
static inline uint64_t column_order_bytes(const Weight *weight) {
    const uint64_t length = weight->column_groups != NULL ? weight->format.columns : 0;
    return size_round_up(length * sizeof(uint32_t), 64);
}

/* For a drafting head, each sequence keeps the hidden states of this many positions. */
#define HEAD_TRAIL_ROWS 17
#define HEAD_TRAIL_HEADER_BYTES 128
/* Each of its guesses reads at least this many rows of the output matrix. */
#define HEAD_COMMON_TOKENS 32768

static inline uint64_t head_trail_bytes(const Graph *graph) {
    return HEAD_TRAIL_HEADER_BYTES + (uint64_t)HEAD_TRAIL_ROWS * graph->width * sizeof(float);
}

/* The size to allocate: at least LEDGER_PAGED_BYTES, from which blocks are 64-byte aligned. */
static inline uint64_t region_allocation_bytes(uint64_t bytes) {
    return size_max(bytes, LEDGER_PAGED_BYTES);
}

#endif
