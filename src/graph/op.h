/* The ops that a model is made of: their kinds, their parameters, and the table of their traits.
 *
 * An op reads values and writes one. A value is a matrix of f32 with a row for each token of the
 * batch. To add an op, add its kind and parameters here, its row to the table in op.c, and its case
 * to call_kernel in runtime/forward.c. A lowering in backend/device/ggml/lower.c is optional. */
#ifndef SNUG_GRAPH_OP_H
#define SNUG_GRAPH_OP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These index a Graph's `values`, `matrices` and `vectors`. */
typedef int32_t ValueId;
typedef int32_t MatrixId;
typedef int32_t VectorId;
#define NO_ID (-1)
#define NO_LAYER UINT32_MAX

#define OP_MAX_INPUTS 3
#define OP_MAX_VECTORS 5

typedef enum OpKind {
    OP_EMBED,     /* a row of a table for each token or position */
    OP_NORM,      /* in[0] normalised, times weight, plus bias */
    OP_MATMUL,    /* in[0] times a matrix, times scale, plus bias */
    OP_SPLIT,     /* some columns of in[0]: a part of a fused projection */
    OP_ANGLES,    /* for each position, the cosines and then the sines of RoPE's angles */
    OP_ROPE,      /* each head of in[0] rotated by the angles in[1] */
    OP_ATTENTION, /* stores keys in[1] and values in[2], then attends causally from in[0] */
    OP_ACTIVATE,  /* f(in[0]), times in[1] if there is one; a one-column in[0] is broadcast */
    OP_ADD,       /* in[0] + in[1] */
    OP_SCALE,     /* in[0] times a factor and a vector, then soft-capped */
    OP_ROUTE,     /* from a router's scores in[0]: the ids of the top experts, then their weights */
    OP_EXPERTS,   /* the gated FFNs that the route in[1] names, applied to in[0] and summed */
    OP_NEURONS,   /* a ReLU FFN on in[0], of only the neurons that in[1] picks for each token */
    OP_CONVOLVE,  /* SiLU of a causal convolution along each column of in[0] */
    OP_DELTA_NET, /* gated delta rule: queries, keys and values in[0], decay in[1], rate in[2] */
    OP_KEEP_OUTPUTS, /* the rows of in[0] whose logits are wanted */
    OP_DEVICE,       /* a value that a device computes; only the planner adds this op */
    OP_RECEIVE,      /* a value from the rank that runs the earlier layers */
    OP_SEND,         /* sends in[0], which is also its `out`, to the rank with the later layers */
    OP_CONCAT,       /* the columns of in[0], then those of in[1] */
    OP_RECALL,       /* for a drafting head: each token gets the hidden state of the one before */
    OP_KIND_COUNT
} OpKind;

typedef enum GraphInput {
    GRAPH_INPUT_NONE,
    GRAPH_INPUT_TOKENS,
    GRAPH_INPUT_POSITIONS,
    GRAPH_INPUT_RECEIVED /* values from the previous rank, in the order that it sends them */
} GraphInput;

/* The results of a graph. Their values stay alive until the pass ends. */
typedef enum GraphOutput {
    GRAPH_OUTPUT_NONE,
    GRAPH_OUTPUT_LOGITS,
    GRAPH_OUTPUT_SENT,        /* values for the next rank */
    GRAPH_OUTPUT_HIDDEN,      /* what the final norm gives, in a graph with a drafting head */
    GRAPH_OUTPUT_DRAFT_HIDDEN /* the head's guess at that, which its next step starts from */
} GraphOutput;

typedef enum Activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU,      /* the exact form, with erf */
    ACTIVATION_GELU_TANH, /* GPT-2's approximation */
    ACTIVATION_RELU,
    ACTIVATION_SIGMOID,
    /* gpt-oss: with g = min(in[0], 7), g × sigmoid(1.702 g) × (clamp(in[1], −7, 7) + 1) */
    ACTIVATION_CLAMPED_SWIGLU
} Activation;

/* A lookup in an embedding table. Op.input says whether token ids or positions select the rows. */
typedef struct EmbedOp {
    MatrixId table;           /* needs no repacking, so single rows can be looked up */
    uint32_t position_offset; /* the row of position 0 */
} EmbedOp;

typedef struct NormOp {
    bool centered;  /* LayerNorm rather than RMSNorm */
    uint32_t width; /* each run of this many columns is normalised alone */
    float epsilon;
    VectorId weight, bias; /* `width` values each, or NO_ID */
} NormOp;

/* An optional in[1] holds the gates of a ReLU FFN. Outputs whose gate is not above 0 are never
 * used, so the kernel may leave them 0. */
typedef struct MatmulOp {
    MatrixId matrix;      /* each matrix has at most one OP_MATMUL */
    VectorId scale, bias; /* a value for each output, or NO_ID */
    bool follows_relu;    /* the input comes from a ReLU, so most of it is exactly 0 */
} MatmulOp;

/* Output column c is input column first + c / run * stride + c % run. */
typedef struct SplitOp {
    uint32_t first, run, stride;
} SplitOp;

typedef struct RopeFrequencies {
    const float *radians; /* the angle that each pair of columns turns by per position */
    VectorId divisors;    /* a GGUF tensor that `radians` is divided by, or NO_ID */
    float magnitude;      /* multiplies cosines and sines */
} RopeFrequencies;

/* OP_ANGLES writes a cosine and a sine for each pair of columns that RoPE rotates. */
typedef struct AnglesOp {
    RopeFrequencies usual;
    RopeFrequencies extended; /* for sequences longer than Graph.extended_after, if that is set */
    uint32_t position_offset; /* is added to each position */
} AnglesOp;

/* Rotates the first n columns of each head, where n is the width of in[1], the angles. */
typedef struct RopeOp {
    uint32_t head_size;
    bool adjacent; /* pairs are (2i, 2i + 1) rather than (i, i + pairs) */
} RopeOp;

/* Query head h reads KV head h / (heads / kv_heads). Without in[1] and in[2] the op stores nothing,
 * and shares the KV cache of the earlier op with the same `state`. Without in[0] it only stores. */
typedef struct AttentionOp {
    uint32_t state; /* see op_state */
    uint32_t heads, kv_heads, head_size;
    uint32_t window;     /* a token sees this many positions, itself included; 0 is all */
    float scale;         /* multiplies the dot products of queries and keys */
    const float *slopes; /* ALiBi adds slope × (key − query position) to scaled scores; or NULL */
    float cap;           /* scores become cap × tanh(score / cap); 0 is off */
    bool has_sinks;      /* each head's softmax gets one more score, from `sinks`, with no value */
    bool skips_first;    /* no token sees position 0, which therefore must not ask */
    VectorId sinks;      /* NO_ID without sinks */
} AttentionOp;

typedef struct ScaleOp {
    float factor;
    VectorId vector; /* holds one factor, or one for each column; or NO_ID */
    float cap;       /* the result becomes cap × tanh(x / cap); 0 is off */
} ScaleOp;

/* OP_ROUTE writes the ids of a token's experts, then their weights. The ids come best first, as
 * whole numbers, and the lower id wins a tie. */
typedef struct RouteOp {
    bool renormalised; /* the softmax is over the chosen experts, not over all */
    VectorId scales;   /* multiplies each expert's routing weight; or NO_ID */
} RouteOp;

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES };

/* Each expert gives down × (f(gate × x) × (up × x)). The weighted results are summed by rising id,
 * which fixes the rounding. */
typedef struct ExpertsOp {
    uint32_t first, count; /* a range of Graph.experts, all with the same shapes and types */
    Activation function;
    VectorId biases[EXPERT_MATRICES]; /* each has a row for each expert; or NO_ID */
    /* Each has a factor for each expert, or is NO_ID. Those of down are RouteOp's `scales`. */
    VectorId scales[EXPERT_DOWN];
} ExpertsOp;

/* The gate matrix decides whether a neuron fires. An ungated FFN has only a gate and a down. */
enum { NEURON_GATE, NEURON_UP, NEURON_DOWN, NEURON_MATRICES };

/* Neuron j gives ReLU(gate[j]·x + gate_bias[j]) × up[j]·x × down[j]. The results are added to
 * down_bias by rising j. With a gate matrix, in[1] holds a predictor's scores, and a neuron whose
 * score is below the threshold is left out. Without one, in[1] is the argument of the ReLU. */
typedef struct NeuronsOp {
    float threshold;
    bool rectified_up;             /* up[j]·x passes a ReLU too */
    VectorId gate_bias, down_bias; /* or NO_ID */
    /* The number of this layer's most active neurons that a device runs; set by the planner. If
     * above 0, in[2] holds their sum with down_bias, and is also the op's `out`. */
    uint32_t on_device;
} NeuronsOp;

typedef struct ConvolveOp {
    uint32_t state; /* see op_state */
    uint32_t columns, taps;
    VectorId kernel; /* a row of `taps` weights for each column, the oldest token's first */
} ConvolveOp;

/* in[0] holds all queries, all keys, then all values. Queries and keys are scaled to length 1, and
 * queries by 1 / sqrt(key_size) too. For each value head, with state S of key_size × value_size:
 *   S ×= exp(decay_rate × softplus(in[1] + decay_bias))
 *   S += k × (sigmoid(in[2]) × (v − Sᵀk))ᵀ,  and the output is Sᵀq. */
typedef struct DeltaNetOp {
    uint32_t state; /* see op_state */
    uint32_t key_heads, value_heads, key_size, value_size;
    bool tiled; /* value head h has key head h % key_heads, not h / (value_heads / key_heads) */
    VectorId decay_rate, decay_bias; /* a number for each value head; the rate is negative */
} DeltaNetOp;

typedef struct Op {
    OpKind kind;
    uint32_t layer;            /* NO_LAYER before the model's first layer and after its last */
    ValueId in[OP_MAX_INPUTS]; /* NO_ID where unused */
    ValueId out;
    GraphInput input;   /* the graph's input that the op reads, if any */
    GraphOutput output; /* the graph's output that `out` is, if any */
    union {
        EmbedOp embed;
        NormOp norm;
        MatmulOp matmul;
        SplitOp split;
        AnglesOp angles;
        RopeOp rope;
        AttentionOp attention;
        Activation activate;
        ScaleOp scale;
        RouteOp route;
        ExpertsOp experts;
        NeuronsOp neurons;
        ConvolveOp convolve;
        DeltaNetOp delta_net;
        uint32_t subgraph; /* the device subgraph that an OP_DEVICE runs */
    };
} Op;

/* The kind of large weight that an op uses: see op_matrix, op_table, op_experts and op_neurons. */
typedef enum OpWeights {
    OP_WEIGHTS_NONE,
    OP_WEIGHTS_MATRIX, /* every pass multiplies by all of it */
    OP_WEIGHTS_TABLE,  /* a pass looks up a row for each token */
    OP_WEIGHTS_EXPERTS,
    OP_WEIGHTS_NEURONS
} OpWeights;

/* What an op remembers of each sequence between passes. A recurrent state starts as zeros. */
typedef enum OpState { OP_STATE_NONE, OP_STATE_KV_CACHE, OP_STATE_RECURRENT } OpState;

/* Names the formula in backend/cpu/op_scratch.c that sizes an op's scratch. The numbers start at 1,
 * so that a test can catch a row of traits that leaves its scratch out. */
typedef enum OpScratch {
    OP_SCRATCH_NONE = 1, /* the kernel gets NULL for its scratch */
    OP_SCRATCH_MATMUL,
    OP_SCRATCH_ATTENTION,
    OP_SCRATCH_EXPERTS,
    OP_SCRATCH_NEURONS,
    OP_SCRATCH_DELTA_NET
} OpScratch;

/* What the planner, the runtime, the devices and the cluster need to know of a kind of op. Each
 * `_field` is the byte offset of a parameter within Op, or 0 if the op has no such parameter. */
typedef struct OpTraits {
    const char *name;
    uint32_t inputs; /* the most values that the op reads */
    OpScratch scratch;
    bool in_place; /* the output may overwrite in[0] */
    OpWeights weights;
    uint8_t matrix_field;                  /* the MatrixId of a matrix or a table */
    uint8_t vector_fields[OP_MAX_VECTORS]; /* the VectorIds of its small weights */
    OpState state;
    uint8_t state_field;                        /* the index that op_state returns */
    uint64_t (*recurrent_floats)(const Op *op); /* the size of one sequence's recurrent state */
    /* The ggml tensors, views included, to reserve for running the op on a device: a maximum, or
     * for simple ops an average. An op with 0 stays on the CPU, unless it is fused_on_device. */
    uint32_t ggml_tensors;
    bool fused_on_device; /* a device computes the result inside the ops that read it */
} OpTraits;

const OpTraits *op_traits(OpKind kind);

/* These three return the id of a weight of the op, or NO_ID if the op has no such weight. */
MatrixId op_matrix(const Op *op);
MatrixId op_table(const Op *op);
VectorId op_vector(const Op *op, uint32_t index);

static inline const ExpertsOp *op_experts(const Op *op) {
    return op_traits(op->kind)->weights == OP_WEIGHTS_EXPERTS ? &op->experts : NULL;
}

/* Returns NULL unless the op reads a KV cache, whether its own or a shared one. */
static inline const AttentionOp *op_attention(const Op *op) {
    return op_traits(op->kind)->state == OP_STATE_KV_CACHE ? &op->attention : NULL;
}

/* Whether the op has a KV cache of its own. */
static inline bool op_stores_pages(const Op *op) {
    return op_attention(op) != NULL && op->in[1] != NO_ID;
}

/* Whether the op writes a KV cache or a recurrent state, and so must see every token. */
static inline bool op_stores_state(const Op *op) {
    return op_stores_pages(op) || op_traits(op->kind)->state == OP_STATE_RECURRENT;
}

/* Returns the number of floats of recurrent state that the op keeps for a sequence, or 0. */
uint64_t op_recurrent_floats(const Op *op);

/* The index, below Graph.state_count, of the KV cache or recurrent state that the op uses. */
uint32_t op_state(const Op *op);

#endif
