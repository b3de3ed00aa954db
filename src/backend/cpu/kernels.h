/* What an instruction set gives to the threaded ops. Every kernel runs on one thread. */
#ifndef SNUG_BACKEND_CPU_KERNELS_H
#define SNUG_BACKEND_CPU_KERNELS_H

#include "backend/cpu/cpu.h"
#include "base/size.h"

#define CACHE_LINE 64
/* Floats in the widest vector of any set. */
#define MAX_LANES 16

/* ---- Matrix products ---- */

#define PANEL_ROWS 64
#define PANEL_COLUMNS 256
/* The most tokens of one call of a fused kernel. */
#define FUSED_TOKENS 16
/* A multiple of the tokens of every set's tiles. */
#define WHOLE_TILE_TOKENS 24

/* What a kernel on integer codes needs to know of its weights to prepare activations for them. */
typedef struct InputForm {
    bool wide;    /* the codes take all 8 bits */
    bool halves;  /* there is a scale for every 16 columns, not 32 */
    bool offsets; /* and an offset beside each scale */
    uint8_t zero; /* the code that stands for 0 */
} InputForm;

/* A prepared input is cut into slices of PANEL_COLUMNS columns of one token. All tokens' slices of
 * the same columns lie together. */
typedef struct PreparedInput {
    const uint8_t *slices; /* the first slice of the first token */
    uint64_t pitch;        /* from one slice of a token to its next */
    uint32_t tokens;
} PreparedInput;

/* Rows that a kernel reads side by side. */
typedef struct RowSet {
    const RowFormat *format;
    const uint8_t *first;
    uint64_t stride; /* 0 repeats one row */
} RowSet;

typedef struct RowList {
    const RowFormat *format;
    const uint8_t *const *rows;
    uint32_t count;
} RowList;

/* Past the end, the last row stands in. */
static inline const uint8_t *row_list_at(const RowList *list, uint32_t index) {
    return list->rows[size_min(index, list->count - 1)];
}

typedef struct MatmulKernel {
    bool quantises; /* activations become int8, with a scale for every 32 */
    uint32_t slice_bytes, panel_bytes;
    uint32_t fused_rows; /* the size of a fused kernel's row set: at most MAX_LANES */
    /* `pack` takes multiples of this. If it is above 1, `fused` and `multiply` round alike. */
    uint32_t panel_row_step;
    uint32_t burst_tokens; /* are multiplied between two bursts of prefetches */
    /* Kernels that have the same function here can share an input. */
    void (*prepare)(const float *values, uint32_t columns, void *slice);
    /* Writes sums[token * fused_rows + row]. */
    void (*fused)(const RowSet *rows, const PreparedInput *input, float *sums);
    /* For one token and rows that lie anywhere, with the bits of `fused`. May be NULL. Only for
     * rows of the kernel's own type whose length is a multiple of 32. */
    void (*listed)(const RowList *rows, const PreparedInput *input, float *sums);
    /* Unpacks `columns` columns from `first` on, of `count` rows. */
    void (*pack)(const RowSet *rows, uint32_t count, uint32_t first, uint32_t columns, void *panel);
    /* Adds to sums[token * PANEL_ROWS + row]. */
    void (*multiply)(const void *panel, uint32_t columns, const void *slices, uint32_t tokens,
                     float *sums);
} MatmulKernel;

/* ---- Attention ---- */

/* A page holds, for each head, a plane of keys and then one of values. A plane is a row of blocks
 * for each slot, except that f16 keys are transposed: a row of slots for each dimension. */
typedef struct CachePlane {
    WeightType type;
    uint8_t *bytes;
    const uint8_t *ahead; /* the plane that comes next: only prefetched */
} CachePlane;

/* One head of one token. It sees the positions from `first` to its own. */
typedef struct QueryRow {
    uint32_t first, position;
    float slope;
} QueryRow;

/* A softmax over some positions, not yet divided by its total. The values follow, padded to a
 * multiple of MAX_LANES. */
typedef struct SoftmaxState {
    _Alignas(CACHE_LINE) float highest;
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

/* Queries that share a cache head, in order of position. */
typedef struct QueryBlock {
    uint32_t head_size, count;
    float cap; /* of the scores; or 0 */
    const QueryRow *rows;
    const float *queries; /* scaled; `head_size` for each row */
    float *scores;        /* scratch: CACHE_PAGE_TOKENS for each row */
    float *plane;         /* scratch: CACHE_PAGE_TOKENS + MAX_LANES padded heads */
} QueryBlock;

/* ---- The gated delta rule ---- */

#define DELTA_TOKENS 32
/* A head's state is strips of this many columns, the last maybe fewer, each with all its rows. */
#define DELTA_STRIP 32

/* Some tokens of one value head. Strides go from a token to the next. */
typedef struct DeltaChunk {
    uint32_t tokens, key_size, value_size;
    const float *queries, *keys, *values;
    float *out;
    uint64_t in_stride, out_stride;
    float decays[DELTA_TOKENS], rates[DELTA_TOKENS]; /* as factors */
    float *state;
    float *scratch; /* a key and a query for each token */
} DeltaChunk;

/* ---- The table ---- */

struct CpuKernels {
    const char *name;
    const MatmulKernel *matmul[TYPE_COUNT]; /* NULL: the type's `unpack` feeds TYPE_F32's kernel */
    /* Where set, these take over MATMUL_FUSED for rows of a slice or more. They have no panel. */
    const MatmulKernel *decoding[TYPE_COUNT];

    /* Adds each row in turn, times its factor, to out[first] and the next `columns` - 1. `first` is
     * a multiple of PANEL_COLUMNS, and so is `columns` unless it ends the row. */
    void (*add_rows)(const RowList *rows, const float *factors, uint32_t first, uint32_t columns,
                     float *out);

    void (*store_key)(const CachePlane *plane, uint32_t slot, const float *key, uint32_t size);
    void (*store_value)(const CachePlane *plane, uint32_t slot, const float *values, uint32_t size);
    /* Takes the page that starts at `position` into each row's softmax. */
    void (*attend)(const QueryBlock *block, uint32_t position, const CachePlane *keys,
                   const CachePlane *values, SoftmaxState *states);
    void (*merge)(SoftmaxState *into, SoftmaxState *part, uint32_t head_size);

    void (*delta_rule)(const DeltaChunk *chunk);

    float (*largest)(const float *in, uint32_t count);
    void (*norm)(const NormOp *norm, const float *scale, const float *bias, const float *in,
                 float *out);
    void (*rotate)(bool adjacent, const float *angles, uint32_t pairs, float *head);
    void (*activate)(Activation function, const float *in, const float *gate, float *out,
                     uint32_t count);
    /* out = in × scale + bias; either may be NULL. */
    void (*affine)(const float *in, const float *scale, const float *bias, float *out,
                   uint32_t count);
    /* out = in × factor × scale, capped softly; `scale` may be NULL, and `cap` 0. */
    void (*scale)(const float *in, float factor, const float *scale, float cap, float *out,
                  uint32_t count);
    /* out += (in + bias) × factor; `bias` may be NULL. */
    void (*accumulate)(const float *in, const float *bias, float factor, float *out,
                       uint32_t count);
};

extern const CpuKernels cpu_kernels_scalar, cpu_kernels_avx2, cpu_kernels_avx512bw,
    cpu_kernels_avx512, cpu_kernels_neon;

static inline uint8_t *cpu_thread_scratch(const CpuBackend *cpu, uint32_t thread) {
    return cpu->thread_scratch + thread * cpu->thread_bytes;
}

#endif
