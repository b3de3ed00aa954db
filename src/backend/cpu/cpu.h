/* The CPU back end: threaded ops over the kernels of one instruction set.
 *
 * Nothing here allocates, fails, or reads outside its arguments. A token's result never depends on
 * the number of threads, on the other tokens of the batch, or on how a matrix is cut into ranges of
 * rows: that is what makes logits bit-identical at every budget. Values are dense rows of f32. */
#ifndef SNUG_BACKEND_CPU_CPU_H
#define SNUG_BACKEND_CPU_CPU_H

#include "base/pool.h"
#include "graph/graph.h"

typedef struct CpuKernels CpuKernels;

/* Enumerates the kernel sets that this CPU runs, best first and scalar last, then returns NULL. */
const CpuKernels *cpu_kernels_at(uint32_t index);
/* Returns the named set, or NULL if this CPU cannot run it. A NULL name selects the best set. */
const CpuKernels *cpu_kernels_find(const char *name);
const char *cpu_kernels_name(const CpuKernels *kernels);

/* The scratch that an op needs for batches up to a given size. A full batch must touch nearly all
 * of these bytes, because the planned peak is checked against the measured one. */
typedef struct CpuScratchSize {
    uint64_t shared_bytes, thread_bytes;
} CpuScratchSize;

typedef struct CpuBackend {
    const CpuKernels *kernels;
    Pool *pool;
    uint8_t *shared_scratch; /* 64-byte aligned */
    uint8_t *thread_scratch; /* `thread_bytes` for each thread, each 64-byte aligned */
    uint64_t thread_bytes;
} CpuBackend;

/* A bump allocator of whole cache lines. With a NULL `base` it only adds up the sizes, so the
 * function that lays out a buffer also computes the buffer's size for the plan. */
typedef struct Bump {
    uint8_t *base;
    uint64_t bytes;
} Bump;

void *bump_alloc(Bump *bump, uint64_t bytes);

/* Cuts [0, count) into ranges of `step` items, and runs `task` on each, on the pool's threads. */
typedef void RangeTask(void *context, uint64_t first, uint64_t end, uint32_t thread);
void cpu_run_ranges(Pool *pool, uint64_t count, uint64_t step, RangeTask *task, void *context);

/* ---- Matrix products ---- */

typedef struct MatmulInput {
    const float *values;
    uint32_t tokens;
    const uint32_t *column_order; /* weight column i multiplies values[column_order[i]]; or NULL */
    const float *column_scales;   /* each column is first multiplied by its own; or NULL */
} MatmulInput;

CpuScratchSize cpu_matmul_scratch(const CpuKernels *kernels, const RowFormat *format,
                                  uint32_t tokens);

/* Writes the activations into the shared scratch, in the layout that the kernel for `format` reads.
 * For most quantised weights this quantises the activations to int8. */
void cpu_matmul_prepare(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input);

/* As cpu_matmul_prepare, but `produce` writes each token's values just before they are read. */
typedef void RowProducer(const void *context, uint32_t token);
void cpu_matmul_produce(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                        RowProducer *produce, const void *context);

/* Returns whether activations prepared for weights of format `a` also serve format `b`. */
bool cpu_matmul_shares_input(const CpuKernels *kernels, const RowFormat *a, const RowFormat *b);

/* Multiplies the prepared activations by `count` weight rows of any alignment, and writes the
 * results to out[token × out_stride + row]. */
void cpu_matmul(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                const void *rows, uint32_t count, float *out, uint64_t out_stride);

/* The format of a low-bit copy of rows whose length is a multiple of 32. */
static inline RowFormat cpu_low_bit_format(const RowFormat *format) {
    return row_format_of(format->columns % 256 == 0 ? TYPE_Q4_K : TYPE_Q4_1, format->columns);
}

/* Writes `count` rows to `out` in cpu_low_bit_format, each column times its scale. The result is
 * finite whatever they hold. */
void cpu_requantize(const CpuBackend *cpu, const RowFormat *format, const uint8_t *rows,
                    uint32_t count, const float *column_scales, uint8_t *out);

/* ---- Products that exploit the activation sparsity of a ReLU ---- */

/* Returns whether a matrix that follows a ReLU is faster in column-major order, where a zero input
 * skips a whole column. Only float types qualify: a quantised block spans many columns. */
static inline bool cpu_prefers_column_major(const RowFormat *format) {
    return format->type == TYPE_F32 || format->type == TYPE_F16 || format->type == TYPE_BF16;
}

/* Stores `count` rows, from row `first` on, in `transposed`, which is [columns][all_rows]. */
void cpu_store_column_major(Pool *pool, const RowFormat *format, const void *rows, uint32_t first,
                            uint32_t count, uint32_t all_rows, void *transposed);

/* Multiplies by a column-major matrix, skipping columns whose input is 0. For finite weights the
 * result equals cpu_matmul's with `format->float_input`, bit for bit. It needs no prepared input
 * and no scratch. */
void cpu_matmul_column_major(const CpuBackend *cpu, const RowFormat *format,
                             const MatmulInput *input, const void *transposed, uint32_t count,
                             float *out, uint64_t out_stride);

/* Works as cpu_matmul, but skips the row and writes 0 wherever the gate is at most
 * 0. `gates` has the same layout as `out`. */
void cpu_matmul_gated(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                      const void *rows, uint32_t count, const float *gates, float *out,
                      uint64_t out_stride);

/* ---- Sparse FFNs, which compute only the neurons that a predictor selects ---- */

#define NEURON_WAVE 2048

/* The state of a running OP_NEURONS, which owns all scratch until it ends. The caller splits the
 * selected neurons, by rising id, into waves of at most NEURON_WAVE. For each wave it:
 *
 *     sets `ids`, `wave_count` and rows[NEURON_GATE]
 *     calls cpu_neurons_fire
 *     sets the up and down `rows` of the neurons that are `firing`
 *     calls cpu_neurons_add */
typedef struct NeuronsRun {
    const CpuBackend *cpu;
    const NeuronsOp *neurons;
    const GraphNeurons *layer;
    const float *gate_bias, *down_bias; /* or NULL */
    const float *in, *scores;
    float *out;
    uint32_t tokens;
    uint32_t wave_count;

    /* cpu_neurons_begin points these arrays into the shared scratch. */
    bool *selected; /* [neurons]: whether any token selects the neuron */
    uint32_t *ids;
    const uint8_t **rows[NEURON_MATRICES]; /* [wave_count] weight rows, of any alignment */
    bool *firing;                 /* [wave_count]: whether the gate is positive for any token */
    float *activity;              /* [tokens][wave_count] hidden activations */
    uint8_t *inputs[NEURON_DOWN]; /* prepared activations for gate and up */
} NeuronsRun;

CpuScratchSize cpu_neurons_scratch(const CpuKernels *kernels, const GraphNeurons *layer,
                                   uint32_t tokens);
void cpu_neurons_begin(NeuronsRun *run);
void cpu_neurons_fire(const NeuronsRun *run);
void cpu_neurons_add(const NeuronsRun *run);

/* ---- Experts ---- */

/* The most experts that a layer may have, and that a token may use. */
#define CPU_MAX_EXPERTS 4096
#define CPU_MAX_EXPERTS_USED 64

typedef struct ExpertsShape {
    uint32_t count, used; /* experts in the layer, and experts per token (top-k) */
    Activation function;
    RowFormat formats[EXPERT_MATRICES];
} ExpertsShape;

/* The stored rows of one expert, of any alignment. */
typedef struct ExpertRows {
    uint32_t id;
    const void *matrices[EXPERT_MATRICES];
} ExpertRows;

/* The state of a running OP_EXPERTS, which owns all scratch until it ends.
 *
 * The chosen experts are split, by rising id, into waves whose outputs fit the scratch. A wave's
 * experts may be computed in any order and grouping, because their outputs are summed by rising id
 * only when the wave ends. A small batch is a single wave.
 *
 *     cpu_experts_begin(&run);
 *     while (cpu_experts_next_wave(&run))
 *         cpu_experts_compute(&run, ...) for chosen[wave] to chosen[wave_end - 1] */
typedef struct ExpertsRun {
    const CpuBackend *cpu;
    ExpertsShape shape;
    const float *biases[EXPERT_MATRICES]; /* [experts][output width]; or NULL */
    const float *scales[EXPERT_DOWN];     /* [experts] factors of gate and up; or NULL */
    const float *in, *routes;             /* `routes` is from cpu_route */
    float *out;                           /* must not alias `in` */
    uint32_t tokens;

    /* cpu_experts_begin and cpu_experts_next_wave set these fields. */
    const uint32_t *chosen; /* the ids that some token uses, rising */
    const uint32_t *starts; /* expert `id` has starts[id + 1] - starts[id] tokens */
    uint32_t chosen_count, wave, wave_end;
} ExpertsRun;

CpuScratchSize cpu_experts_scratch(const CpuKernels *kernels, const ExpertsShape *shape,
                                   uint32_t tokens);
void cpu_experts_begin(ExpertsRun *run);
/* Adds the finished wave's outputs to `out` and opens the next. Returns false if none is left. */
bool cpu_experts_next_wave(ExpertsRun *run);
/* Computes experts of the current wave, whose weights may be released once it returns. Passing more
 * experts in one call keeps more threads busy. */
void cpu_experts_compute(const ExpertsRun *run, const ExpertRows *experts, uint32_t count);

/* Writes to `out`, for each token, the ids of its `used` best experts and then their softmax
 * weights. Ids are distinct and below `count` even for NaN scores. `scales` may be NULL. */
void cpu_route(const CpuBackend *cpu, const RouteOp *route, const float *scales,
               const float *scores, float *out, uint32_t tokens, uint32_t count, uint32_t used);

/* ---- Recurrent ops, for one sequence's tokens ----
 *
 * `state` has op_recurrent_floats() values in the back end's own layout, and each op updates it.
 * `out` must not alias an input. */

#define CPU_MAX_TAPS 16

/* Applies a causal depthwise convolution and then SiLU. Uses no scratch. */
void cpu_convolve(const CpuBackend *cpu, const ConvolveOp *convolve, const float *kernel,
                  float *state, const float *in, float *out, uint32_t tokens);

typedef struct DeltaNetInput {
    const float *mixed, *decays, *rates;  /* per token: the Q, K and V; raw decays; raw betas */
    const float *decay_rate, *decay_bias; /* [value_heads] each */
    uint32_t tokens;
} DeltaNetInput;

CpuScratchSize cpu_delta_net_scratch(const DeltaNetOp *net, uint32_t tokens);
void cpu_delta_net(const CpuBackend *cpu, const DeltaNetOp *net, const DeltaNetInput *input,
                   float *state, float *out);

/* ---- Attention ---- */

#define CACHE_PAGE_TOKENS 64

/* Keys and values are each TYPE_F16 or, if the head size divides by 32, TYPE_Q8_0 or TYPE_Q4_0.
 * TYPE_F16 has the size and range of f16, but a kernel may hold int16 with a scale in its place. */
typedef struct CacheTypes {
    WeightType key, value;
} CacheTypes;

/* One sequence's tokens in a batch, and its paged KV cache for one layer. Position p is in page
 * pages[p / CACHE_PAGE_TOKENS % page_count], so a short page table is a ring for a sliding window.
 * The layout of a page is private to the back end. Slots past the last token hold stale bytes. */
typedef struct AttentionSpan {
    uint32_t position, tokens;
    uint8_t *const *pages; /* each is 64-byte aligned */
    uint32_t page_count;
    CacheTypes types;
} AttentionSpan;

#define TREE_MAX_SLOTS 128

/* A drafter keeps all branches of a tree of guesses in one sequence, each token in the next free
 * slot. This gives such a token its true position, and hides the other branches from it. */
typedef struct TreeRow {
    uint32_t position;
    uint32_t first_slot;
    uint64_t hidden[TREE_MAX_SLOTS / 64]; /* bit i stands for slot `first_slot` + i */
} TreeRow;

/* Queries, keys and values are [tokens][heads][head_size], span after span. Each span belongs to a
 * different sequence. */
typedef struct AttentionInput {
    const AttentionSpan *spans;
    uint32_t span_count;
    const float *queries; /* NULL to store the keys and values, and write no output */
    /* Keys and values are NULL if the KV cache already has the tokens. Both must be finite as f16,
     * as a masked value is still multiplied by 0. The one exception is a key that is all NaN. */
    const float *keys, *values;
    const float *sinks;  /* [heads] attention sink logits; or NULL */
    const TreeRow *tree; /* [tokens]; or NULL */
} AttentionInput;

/* Returns the bytes of one page of the KV cache, which are a multiple of 64. */
uint64_t cpu_cache_page_bytes(const AttentionOp *attention, CacheTypes types);
CpuScratchSize cpu_attention_scratch(const CpuKernels *kernels, const AttentionOp *attention,
                                     uint32_t tokens, uint32_t context);
void cpu_attend(const CpuBackend *cpu, const AttentionOp *attention, const AttentionInput *input,
                float *out);

/* Attention takes a context in segments of this many pages, which lie at absolute positions. */
#define CACHE_SEGMENT_PAGES 8

/* The first page that a token at `position` attends to. */
uint32_t cpu_attention_first_page(const AttentionOp *attention, uint32_t position);
/* The shared scratch that cpu_attend_part needs, where that is more than cpu_attention_scratch. */
uint64_t cpu_attention_parts_bytes(const AttentionOp *attention, uint32_t tokens);
/* cpu_attend for one span whose pages are not all in memory at once, with the same bits. This reads
 * only the pages of segments [first, end). The calls must cover the span's segments in order, and
 * only the first gets the keys and values, which it stores. The last writes `out`. */
void cpu_attend_part(const CpuBackend *cpu, const AttentionOp *attention,
                     const AttentionInput *input, uint32_t first, uint32_t end, float *out);

/* ---- Row by row. These use no scratch, and `out` may be the first input. ---- */

/* Returns the largest absolute value, or NaN if any value is not finite. */
float cpu_max_abs(const CpuBackend *cpu, const float *in, uint32_t count);
void cpu_norm(const CpuBackend *cpu, const NormOp *norm, const float *scale, const float *bias,
              const float *in, float *out, uint32_t tokens, uint32_t width);
void cpu_rope(const CpuBackend *cpu, const RopeOp *rope, const float *angles, uint32_t angle_width,
              const float *in, float *out, uint32_t tokens, uint32_t width);
/* Computes out = function(in) × gate. `gate` may be NULL. */
void cpu_activate(const CpuBackend *cpu, Activation function, const float *in, const float *gate,
                  float *out, uint32_t tokens, uint32_t width);
/* Computes out = function(in) × gate, with one value of `in` per token. `out` may be `gate`. */
void cpu_activate_broadcast(const CpuBackend *cpu, Activation function, const float *in,
                            const float *gate, float *out, uint32_t tokens, uint32_t width);
/* Computes out = in × factor × vector, then the soft cap. `vector_count` is 0, 1 or `width`. */
void cpu_scale(const CpuBackend *cpu, const ScaleOp *scale, const float *vector,
               uint32_t vector_count, const float *in, float *out, uint32_t tokens, uint32_t width);
void cpu_add(const CpuBackend *cpu, const float *a, const float *b, float *out, uint32_t tokens,
             uint32_t width);
/* Computes rows = rows × scale + bias. Each vector has a value per column, or is NULL. */
void cpu_scale_and_bias(const CpuBackend *cpu, const float *scale, const float *bias, float *rows,
                        uint32_t tokens, uint32_t width);

/* Drops memory from the CPU's caches where it can, so that a timing sees main memory. */
void cpu_flush_caches(const void *memory, uint64_t bytes);

/* The scratch that an op needs for up to `tokens` rows, in sequences of up to `context` tokens. */
CpuScratchSize op_scratch_size(const Graph *graph, const Op *op, const CpuKernels *kernels,
                               uint32_t tokens, uint32_t context);

ExpertsShape op_experts_shape(const Graph *graph, const Op *op);

#endif
