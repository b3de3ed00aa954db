/* The interface between the threaded ops and the single-threaded kernels of one instruction set.
 *
 * A matmul multiplies activations [tokens][columns] by weights [rows][columns]. A "code" is a
 * quantised integer, a "group" is 32 columns, and a "slice" is PANEL_COLUMNS columns of one row or
 * token. A "panel" is PANEL_ROWS × PANEL_COLUMNS weights, packed for the GEMM micro-kernel. A
 * "fused" kernel is a GEMV for a few tokens, which decodes weights in registers without packing. */
#ifndef SNUG_BACKEND_CPU_KERNELS_H
#define SNUG_BACKEND_CPU_KERNELS_H

#include "backend/cpu/cpu.h"
#include "base/size.h"

#define CACHE_LINE 64
/* Floats in the widest vector of any set. */
#define MAX_LANES 16
/* The fewest values in a task: a smaller one costs more to hand to a thread than to compute. */
#define MIN_TASK_VALUES 16384

/* ---- Matrix products ---- */

#define PANEL_ROWS 64
#define PANEL_COLUMNS 256
/* One call of a fused kernel takes at most this many tokens. */
#define FUSED_TOKENS 32
/* This token count is a multiple of every set's tile height, so it leaves no partial tile. */
#define WHOLE_TILE_TOKENS 48

/* Activations after MatmulKernel.prepare, laid out as [slices][tokens][slice_bytes]. */
typedef struct PreparedInput {
    const uint8_t *slices; /* the first slice of the first token */
    uint64_t pitch;        /* bytes from one slice of a token to its next */
    uint32_t tokens;
} PreparedInput;

/* The weight rows that a kernel reads together. They may lie anywhere, and may repeat. */
typedef struct RowSet {
    const RowFormat *format;
    const uint8_t *rows[MAX_LANES];
    /* A fused kernel prefetches from each of these addresses as it goes along its rows. */
    const uint8_t *ahead[MAX_LANES];
} RowSet;

typedef struct RowList {
    const RowFormat *format;
    const uint8_t *const *rows;
    uint32_t count;
} RowList;

/* Returns row `index`, or the last row past the end, so that kernels can read whole tiles. */
static inline const uint8_t *row_list_at(const RowList *list, uint32_t index) {
    /* NOLINTNEXTLINE(*.UndefReturn): the first `count` rows are always set. */
    return list->rows[size_min(index, list->count - 1)];
}

/* Multiplies a panel by one slice of each token, adding to sums[token * PANEL_ROWS + row]. */
typedef void PanelProduct(const void *panel, uint32_t columns, const void *slices, uint32_t tokens,
                          float *sums);

/* `fused` gives the same bits as `pack` and `multiply`, so the choice is one of speed alone. */
typedef struct MatmulKernel {
    uint32_t slice_bytes, panel_bytes;
    uint32_t set_rows;     /* the rows of a RowSet: a power of two up to MAX_LANES */
    uint32_t fused_tokens; /* the most tokens for which `fused` is the faster way */
    /* `fused` is fastest on adjacent rows, with prefetches this many rows ahead. If this is 0, it
     * is fastest on distant rows, each the front of its own stream. */
    uint32_t rows_ahead;
    uint32_t burst_tokens; /* tokens to multiply between two bursts of prefetches */
    /* Prepares one slice of activations. Kernels with the same `prepare` can share its output. */
    void (*prepare)(const float *values, uint32_t columns, void *slice);
    /* Computes the dot products of whole rows, into sums[token * set_rows + row], 64-byte aligned.
     */
    void (*fused)(const RowSet *set, const PreparedInput *input, float *sums);
    /* Packs columns [first, first + columns) of the rows into a panel, from its row `row` on. */
    void (*pack)(const RowSet *set, uint32_t first, uint32_t columns, void *panel, uint32_t row);
    PanelProduct *multiply, *multiply_tiles; /* the second uses AMX, and may be NULL */
} MatmulKernel;

/* ---- Attention ---- */

/* A plane is the keys or the values of one KV head in one page, and a page is [kv_heads][2] planes.
 * Its layout belongs to the AttentionKernel. */
typedef struct CachePlane {
    WeightType type;
    uint8_t *bytes;
    const uint8_t *ahead; /* the same plane of what is read next, to prefetch */
} CachePlane;

/* One head of one token, which attends to positions `first` to `position` with ALiBi `slope`. */
typedef struct QueryRow {
    uint32_t first, position;
    float slope;
    float step;          /* what AttentionKernel.load_query returned */
    const TreeRow *tree; /* the slots that the query must not see; or NULL */
} QueryRow;

/* One query's online softmax: the running maximum score and the sum of exp(score − maximum). The
 * weighted sum of values follows in memory, unnormalised and padded to a multiple of MAX_LANES. */
typedef struct SoftmaxState {
    _Alignas(CACHE_LINE) float maximum;
    float total;
} SoftmaxState;

static inline uint32_t attention_padded(uint32_t head_size) {
    return (uint32_t)size_round_up(head_size, MAX_LANES);
}

static inline uint64_t softmax_bytes(uint32_t head_size) {
    return sizeof(SoftmaxState) + attention_padded(head_size) * sizeof(float);
}

static inline SoftmaxState *softmax_at(SoftmaxState *states, uint32_t head_size, uint64_t index) {
    return states + index * (softmax_bytes(head_size) / sizeof *states);
}

static inline float *softmax_values(SoftmaxState *state) {
    return (float *)(state + 1);
}

#define QUERY_BLOCK_ROWS 48

/* A tile of queries that share a KV head, in order of position. */
typedef struct QueryBlock {
    uint32_t head_size, count;
    float cap; /* soft cap of the scores; or 0 */
    const QueryRow *rows;
    const float *queries; /* [count][head_size], from AttentionKernel.load_query */
    float *scores;        /* scratch: [count][CACHE_PAGE_TOKENS] */
    float *plane;         /* scratch: [CACHE_PAGE_TOKENS][padded head_size] */
} QueryBlock;

typedef struct AttentionKernel {
    void (*store_key)(const CachePlane *plane, uint32_t slot, const float *key, uint32_t size);
    void (*store_value)(const CachePlane *plane, uint32_t slot, const float *values, uint32_t size);
    /* Writes query × scale in the kernel's own form, and returns what a 1 in it is worth. */
    float (*load_query)(const float *query, float scale, uint32_t size, float *out);
    /* Updates each query's online softmax with the page that starts at `position`. */
    void (*attend)(const QueryBlock *block, uint32_t position, const CachePlane *keys,
                   const CachePlane *values, SoftmaxState *states);
    void (*merge)(SoftmaxState *into, SoftmaxState *part, uint32_t head_size);
} AttentionKernel;

/* ---- Recurrent ops ---- */

#define CONVOLVE_COLUMNS 256

/* Up to CONVOLVE_COLUMNS columns of a convolution. The pointers are at the first of them. */
typedef struct ConvolveRange {
    uint32_t taps, columns, tokens;
    uint64_t stride;     /* floats from row to row of `state`, `in` and `out` */
    const float *kernel; /* [columns][taps] */
    const float *state, *in;
    float *out;
} ConvolveRange;

/* Returns row `row` of the history, which is the state's rows followed by the input's. */
static inline const float *convolve_history(const ConvolveRange *range, uint64_t row) {
    const uint32_t kept = range->taps - 1;
    return row < kept ? range->state + row * range->stride
                      : range->in + (row - kept) * range->stride;
}

#define DELTA_TOKENS 32
/* A head's state is stored as [strips][key_size][DELTA_STRIP]. The last strip may be narrower. */
#define DELTA_STRIP 32

/* Up to DELTA_TOKENS tokens of one value head. Strides are in floats, from token to token. */
typedef struct DeltaChunk {
    uint32_t tokens, key_size, value_size;
    const float *queries, *keys, *values;
    float *out;
    uint64_t in_stride, out_stride;
    float decays[DELTA_TOKENS], rates[DELTA_TOKENS]; /* each token's α and β, from 0 to 1 */
    float *state;
    float *scratch; /* [tokens][2][key_size]: normalised keys and queries */
} DeltaChunk;

/* ---- A kernel set ---- */

struct CpuKernels {
    const char *name;
    bool uses_tiles;                        /* prefers a MatmulKernel's `multiply_tiles` */
    const MatmulKernel *matmul[TYPE_COUNT]; /* NULL: the type's `unpack` feeds TYPE_F32's kernel */

    /* Computes out[c] += factors[i] × row i[c], by rising i, for c in [first, first + columns).
     * `first` is a multiple of PANEL_COLUMNS, and so is `columns` unless the range ends the row. */
    void (*add_rows)(const RowList *rows, const float *factors, uint32_t first, uint32_t columns,
                     float *out);

    /* Rounds a row to `type`, which cpu_low_bit_format has chosen. */
    void (*requantize)(const RowFormat *format, const uint8_t *row, const float *scales,
                       WeightType type, uint8_t *out);

    const AttentionKernel *(*attention)(CacheTypes types, uint32_t head_size);

    void (*convolve)(const ConvolveRange *range);
    void (*delta_rule)(const DeltaChunk *chunk);

    float (*largest)(const float *in, uint32_t count);
    void (*norm)(const NormOp *norm, const float *scale, const float *bias, const float *in,
                 float *out);
    void (*rotate)(bool adjacent, const float *angles, uint32_t pairs, float *head);
    void (*activate)(Activation function, const float *in, const float *gate, float *out,
                     uint32_t count);
    /* Computes out = in × scale + bias. `scale` and `bias` may each be NULL. */
    void (*affine)(const float *in, const float *scale, const float *bias, float *out,
                   uint32_t count);
    /* out = soft_cap(in × factor × scale). `scale` may be NULL, and a `cap` of 0 means none. */
    void (*scale)(const float *in, float factor, const float *scale, float cap, float *out,
                  uint32_t count);
    /* out += (in + bias) × factor; `bias` may be NULL. */
    void (*accumulate)(const float *in, const float *bias, float factor, float *out,
                       uint32_t count);
};

extern const CpuKernels cpu_kernels_scalar, cpu_kernels_avx2, cpu_kernels_avxvnni,
    cpu_kernels_avx512bw, cpu_kernels_avx512, cpu_kernels_avx512vbmi, cpu_kernels_amx,
    cpu_kernels_neon, cpu_kernels_i8mm;

/* Reserves whole cache lines at `*end` of a scratch layout, and returns their offset. */
static inline uint64_t scratch_reserve(uint64_t *end, uint64_t bytes) {
    const uint64_t start = *end;
    *end = size_add(start, size_round_up(bytes, CACHE_LINE));
    return start;
}

static inline uint8_t *cpu_thread_scratch(const CpuBackend *cpu, uint32_t thread) {
    return cpu->thread_scratch + thread * cpu->thread_bytes;
}

#endif
