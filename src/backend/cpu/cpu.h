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

/* The sets that this CPU runs, best first; NULL past the last, which is the scalar one. */
const CpuKernels *cpu_kernels_at(uint32_t index);
/* The best set that this CPU runs for NULL; NULL if it cannot run the named one. */
const CpuKernels *cpu_kernels_find(const char *name);
const char *cpu_kernels_name(const CpuKernels *kernels);

/* Scratch for any number of tokens up to the one asked about. Nearly all of it must really be
 * touched by a full batch, since the plan is held to the measured peak. */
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

/* ---- Matrix products ---- */

/* The two paths round differently, so the caller picks by the tokens' role, not by the batch. */
typedef enum MatmulPath {
    MATMUL_FUSED, /* straight from the stored blocks: decoding, and a few tokens at once */
    MATMUL_PANEL  /* unpacks a panel of rows once for many tokens: prompts */
} MatmulPath;

/* About where MATMUL_PANEL becomes the faster path. */
#define MATMUL_PANEL_TOKENS 12

typedef struct MatmulInput {
    const float *values;
    uint32_t tokens;
    MatmulPath path;
    const uint32_t *column_order; /* column i of the matrix meets value order[i]; or NULL */
} MatmulInput;

CpuScratchSize cpu_matmul_scratch(const CpuKernels *kernels, const RowFormat *format,
                                  uint32_t tokens);

/* Puts the input into the shared scratch, in the form that rows of `format` are multiplied by. */
void cpu_matmul_prepare(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input);

/* Whether an input prepared for `a` also serves `b`. */
bool cpu_matmul_shares_input(const CpuKernels *kernels, const RowFormat *a, const RowFormat *b,
                             MatmulPath path);

/* out[token * out_stride + row] for `count` rows of any alignment, from the prepared input. */
void cpu_matmul(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                const void *rows, uint32_t count, float *out, uint64_t out_stride);

/* ---- Products beside a ReLU, which skip what it makes zero ---- */

/* Whether a matrix after a ReLU gains from being held by columns. A block of a quantised type spans
 * many inputs, so only the float types do. */
static inline bool cpu_may_hold_by_columns(const RowFormat *format) {
    return format->type == TYPE_F32 || format->type == TYPE_F16 || format->type == TYPE_BF16;
}

/* Writes `count` rows into a matrix of `all_rows` that is held by columns, from row `first` on. */
void cpu_hold_by_columns(Pool *pool, const RowFormat *format, const void *rows, uint32_t first,
                         uint32_t count, uint32_t all_rows, void *held);

/* The bits of MATMUL_PANEL for finite weights, from only the columns whose input is not 0. Needs no
 * prepared input, and uses no scratch. */
void cpu_matmul_by_columns(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                           const void *held, uint32_t count, float *out, uint64_t out_stride);

CpuScratchSize cpu_matmul_gated_scratch(const CpuKernels *kernels, const RowFormat *format,
                                        uint32_t tokens);

/* As cpu_matmul on MATMUL_FUSED, but an output is 0 where `gates`, which has the outputs' layout,
 * is not above 0. */
void cpu_matmul_gated(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                      const void *rows, uint32_t count, const float *gates, float *out,
                      uint64_t out_stride);

/* ---- Neurons ---- */

#define NEURON_WAVE 2048

/* One OP_NEURONS under way. It owns all scratch until its last wave ends. The caller cuts the
 * wanted neurons, by rising id, into waves of any size up to NEURON_WAVE, and for each of them:
 *
 *     sets `ids`, `wave_count` and the gates' `rows`
 *     cpu_neurons_fire(&run);
 *     sets the other `rows` of those that are `firing`
 *     cpu_neurons_add(&run);
 */
typedef struct NeuronsRun {
    const CpuBackend *cpu;
    const NeuronsOp *neurons;
    const GraphNeurons *layer;
    const float *gate_bias, *down_bias; /* or NULL */
    const float *in, *scores;
    float *out;
    uint32_t tokens;
    uint32_t wave_count;

    /* In the scratch, from cpu_neurons_begin on. */
    bool *wanted; /* for each neuron of the layer: by some token */
    uint32_t *ids;
    const uint8_t **rows[NEURON_MATRICES]; /* of any alignment */
    bool *firing;
    float *activity;
    uint8_t *inputs[NEURON_DOWN];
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
    uint32_t count, used; /* in the layer, and by each token */
    Activation function;
    RowFormat formats[EXPERT_MATRICES];
} ExpertsShape;

/* The stored rows of one expert, of any alignment. */
typedef struct ExpertRows {
    uint32_t id;
    const void *matrices[EXPERT_MATRICES];
} ExpertRows;

/* One OP_EXPERTS under way. It owns all scratch until its last wave ends.
 *
 * The chosen experts are cut, by rising id, into waves whose results fit the scratch. Those of a
 * wave may be computed in any order and grouping, and are summed by rising id when it ends. A few
 * tokens make a single wave.
 *
 *     cpu_experts_begin(&run);
 *     while (cpu_experts_next_wave(&run))
 *         cpu_experts_compute(&run, ...) until each of chosen[wave] to chosen[wave_end - 1] is done
 */
typedef struct ExpertsRun {
    const CpuBackend *cpu;
    ExpertsShape shape;
    const float *biases[EXPERT_MATRICES]; /* a row for each expert; or NULL */
    const float *in, *routes;             /* `routes` is from cpu_route */
    float *out;                           /* not `in` */
    uint32_t tokens;
    MatmulPath path;

    /* Set by the calls. */
    const uint32_t *chosen; /* the ids that some token uses, rising */
    const uint32_t *starts; /* expert `id` has starts[id + 1] - starts[id] tokens */
    uint32_t chosen_count, wave, wave_end;
} ExpertsRun;

CpuScratchSize cpu_experts_scratch(const CpuKernels *kernels, const ExpertsShape *shape,
                                   uint32_t tokens);
void cpu_experts_begin(ExpertsRun *run);
/* Ends a wave and opens the next. Returns false when `out` is complete. */
bool cpu_experts_next_wave(ExpertsRun *run);
/* The rows are not needed after it returns. More experts in a call keep more threads busy. */
void cpu_experts_compute(const ExpertsRun *run, const ExpertRows *experts, uint32_t count);

/* For each token, `used` ids and then their shares. The ids are distinct and below `count` whatever
 * the scores hold. `scales` may be NULL. Uses no scratch. */
void cpu_route(const CpuBackend *cpu, const RouteOp *route, const float *scales,
               const float *scores, float *out, uint32_t tokens, uint32_t count, uint32_t used);

/* ---- Recurrent ops, for one sequence's tokens ----
 *
 * `state` has op_recurrent_floats() values in the back end's own layout, and is brought up to date.
 * `out` is none of the inputs. */

#define CPU_MAX_TAPS 16

/* Uses no scratch. */
void cpu_convolve(const CpuBackend *cpu, const ConvolveOp *convolve, const float *kernel,
                  float *state, const float *in, float *out, uint32_t tokens);

typedef struct DeltaNetInput {
    const float *mixed, *decays, *rates;  /* in[0] to in[2] */
    const float *decay_rate, *decay_bias; /* the op's vectors */
    uint32_t tokens;
} DeltaNetInput;

CpuScratchSize cpu_delta_net_scratch(const DeltaNetOp *net, uint32_t tokens);
void cpu_delta_net(const CpuBackend *cpu, const DeltaNetOp *net, const DeltaNetInput *input,
                   float *state, float *out);

/* ---- Attention ---- */

#define CACHE_PAGE_TOKENS 64

/* TYPE_F16, TYPE_Q8_0 or TYPE_Q4_0; the last two need a head size that divides by 32. */
typedef struct CacheTypes {
    WeightType key, value;
} CacheTypes;

/* One sequence's tokens in a batch, and its cache for one attention op. Position p lives in page
 * pages[p / CACHE_PAGE_TOKENS % page_count], so a short table is a ring for a sliding window. The
 * layout inside a page is the back end's. Slots past the last token hold stale bytes. */
typedef struct AttentionSpan {
    uint32_t position, tokens;
    uint8_t *cache; /* page 0; 64-byte aligned */
    const uint32_t *pages;
    uint32_t page_count;
    CacheTypes types;
} AttentionSpan;

/* The rows of the spans follow each other. The spans are of different sequences. */
typedef struct AttentionInput {
    const AttentionSpan *spans;
    uint32_t span_count;
    const float *queries;
    /* Within the range of f16, though a whole key may be NaN: a hidden value is multiplied by 0.
     * NULL if the cache has these tokens already. */
    const float *keys, *values;
    const float *sinks; /* one for each head; or NULL */
} AttentionInput;

/* A multiple of 64. */
uint64_t cpu_cache_page_bytes(const AttentionOp *attention, CacheTypes types);
CpuScratchSize cpu_attention_scratch(const CpuKernels *kernels, const AttentionOp *attention,
                                     uint32_t tokens, uint32_t context);
void cpu_attend(const CpuBackend *cpu, const AttentionOp *attention, const AttentionInput *input,
                float *out);

/* ---- Row by row. These use no scratch, and `out` may be the first input. ---- */

/* The largest magnitude, or NaN if a value is not finite. */
float cpu_largest(const CpuBackend *cpu, const float *in, uint32_t count);
void cpu_norm(const CpuBackend *cpu, const NormOp *norm, const float *scale, const float *bias,
              const float *in, float *out, uint32_t tokens, uint32_t width);
void cpu_rope(const CpuBackend *cpu, const RopeOp *rope, const float *angles, uint32_t angle_width,
              const float *in, float *out, uint32_t tokens, uint32_t width);
/* `gate` may be NULL. */
void cpu_activate(const CpuBackend *cpu, Activation function, const float *in, const float *gate,
                  float *out, uint32_t tokens, uint32_t width);
/* As cpu_activate, with one value of `in` for each token. `out` may be `gate`. */
void cpu_activate_broadcast(const CpuBackend *cpu, Activation function, const float *in,
                            const float *gate, float *out, uint32_t tokens, uint32_t width);
/* `vector` has `vector_count` values: 0, 1 or `width`. */
void cpu_scale(const CpuBackend *cpu, const ScaleOp *scale, const float *vector,
               uint32_t vector_count, const float *in, float *out, uint32_t tokens, uint32_t width);
void cpu_add(const CpuBackend *cpu, const float *a, const float *b, float *out, uint32_t tokens,
             uint32_t width);
/* rows = rows × scale + bias, for each column; either may be NULL. */
void cpu_scale_and_bias(const CpuBackend *cpu, const float *scale, const float *bias, float *rows,
                        uint32_t tokens, uint32_t width);

/* Drops memory from the CPU's caches where it can, so that a timing sees main memory. */
void cpu_evict(const void *memory, uint64_t bytes);

#endif
