/* The op list: all that the planner and the back ends know of a model.
 *
 * A value is a matrix of f32 with a row for each token of the batch. Each is written by one op and
 * never changed. Ops after OP_KEEP_OUTPUTS see only the rows whose logits are wanted. */
#ifndef SNUG_GRAPH_GRAPH_H
#define SNUG_GRAPH_GRAPH_H

#include "format/weight.h"

/* Ids index the arrays of `graph`. */
typedef int32_t ValueId;
typedef int32_t MatrixId;
typedef int32_t VectorId;
#define NO_ID (-1)

#define OP_MAX_INPUTS 3

typedef enum OpKind {
    OP_EMBED,     /* a row of a matrix for each token or position */
    OP_NORM,      /* in[0] normalised, times weight, plus bias */
    OP_MATMUL,    /* in[0] times a matrix, times scale, plus bias */
    OP_SPLIT,     /* some columns of in[0]: a part of a fused projection */
    OP_ANGLES,    /* for each position, the cosines and then the sines of RoPE's angles */
    OP_ROPE,      /* each head of in[0] rotated by the angles in[1] */
    OP_ATTENTION, /* stores keys in[1] and values in[2], then attends causally from in[0] */
    OP_ACTIVATE,  /* f(in[0]), times in[1] if there is one; a lone column of in[0] serves all */
    OP_ADD,       /* in[0] + in[1] */
    OP_SCALE,     /* in[0] times a factor and a vector, then capped softly */
    OP_ROUTE,     /* from a router's scores in[0]: the ids of the best experts, then their shares */
    OP_EXPERTS,   /* the gated FFNs that the route in[1] names, applied to in[0] and summed */
    OP_NEURONS,   /* a ReLU FFN on in[0], of only the neurons that in[1] picks for each token */
    OP_CONVOLVE,  /* SiLU of a causal convolution along each column of in[0] */
    OP_DELTA_NET, /* gated delta rule: queries, keys and values in[0], decay in[1], rate in[2] */
    OP_KEEP_OUTPUTS, /* the rows of in[0] whose logits are wanted */
    OP_DEVICE,       /* a run of ops on a device; only a plan's own op list has these */
    OP_RECEIVE,      /* a value from the machine with the layers before; only in a rank's share */
    OP_SEND          /* in[0] to the machine with the layers after; nothing reads its output */
} OpKind;

typedef enum Activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU,      /* with erf */
    ACTIVATION_GELU_TANH, /* GPT-2's approximation */
    ACTIVATION_RELU,
    ACTIVATION_SIGMOID,
    /* gpt-oss: with g = min(in[0], 7), g × sigmoid(1.702 g) × (clamp(in[1], −7, 7) + 1) */
    ACTIVATION_CLAMPED_SWIGLU
} Activation;

typedef struct EmbedOp {
    MatrixId table; /* bound with BIND_PLAIN */
    bool by_position;
    uint32_t position_offset;
} EmbedOp;

typedef struct NormOp {
    bool centered;  /* LayerNorm rather than RMSNorm */
    uint32_t width; /* each run of this many columns is normalised alone */
    float epsilon;
    VectorId weight, bias; /* of `width` values, or NO_ID */
} NormOp;

/* Where there is an in[1], the outputs at which it is not above 0 are unused, and may be left 0. */
typedef struct MatmulOp {
    MatrixId matrix;      /* each matrix has at most one OP_MATMUL */
    VectorId scale, bias; /* a value for each output, or NO_ID */
    bool follows_relu;    /* so most of its input is exactly 0 */
} MatmulOp;

/* Output column c is input column first + c / run * stride + c % run. */
typedef struct SplitOp {
    uint32_t first, run, stride;
} SplitOp;

typedef struct RopeFrequencies {
    const float *radians; /* for each position, one for each pair */
    VectorId divisors;    /* stored divisors of those, or NO_ID */
    float magnitude;      /* multiplies cosines and sines */
} RopeFrequencies;

/* The output is twice as wide as there are pairs. */
typedef struct AnglesOp {
    RopeFrequencies usual;
    RopeFrequencies extended; /* for sequences longer than graph.extended_after, if that is set */
} AnglesOp;

/* Rotates the first columns of each head, as many as in[1] is wide. */
typedef struct RopeOp {
    uint32_t head_size;
    bool adjacent; /* pairs are (2i, 2i + 1) rather than (i, i + pairs) */
} RopeOp;

/* Query head h reads cache head h / (heads / kv_heads). Without in[1] and in[2] it stores nothing,
 * and reads the cache of the earlier op with the same `state`. */
typedef struct AttentionOp {
    uint32_t state; /* counts the ops that keep state, from 0 */
    uint32_t heads, kv_heads, head_size;
    uint32_t window;     /* a token sees this many positions, itself included; 0 is all */
    float scale;         /* of the dot products */
    const float *slopes; /* ALiBi: slope × (key − query position) is added after that; or NULL */
    float cap;           /* scores become cap × tanh(score / cap); 0 is off */
    bool has_sinks;      /* each head has one more score, from `sinks`, with no value */
    VectorId sinks;
} AttentionOp;

typedef struct ScaleOp {
    float factor;
    VectorId vector; /* of one value or one for each column; or NO_ID */
    float cap;       /* the result becomes cap × tanh(x / cap); 0 is off */
} ScaleOp;

/* The output is twice as wide as there are experts in use. Ids are whole numbers, best first, and
 * the lower id wins a tie. */
typedef struct RouteOp {
    bool renormalised; /* the softmax is over the chosen experts, not over all */
    VectorId scales;   /* multiplies each expert's share; or NO_ID */
} RouteOp;

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES };

/* Each expert gives down × (f(gate × x) × (up × x)). Their shares are summed by rising id. */
typedef struct ExpertsOp {
    uint32_t first, count; /* of graph.experts; all have the same shapes and types */
    Activation function;
    VectorId biases[EXPERT_MATRICES]; /* each with a row for each expert; or NO_ID */
} ExpertsOp;

typedef struct GraphExpert {
    Weight matrices[EXPERT_MATRICES];
} GraphExpert;

/* The gate is the matrix that decides whether a neuron fires: without an up, the FFN's first. */
enum { NEURON_GATE, NEURON_UP, NEURON_DOWN, NEURON_MATRICES };

/* Neurons are ranked and placed in blocks of this many. */
#define NEURON_BLOCK 32

/* Neuron j gives ReLU(gate[j]·x + gate_bias[j]) × up[j]·x × down[j]. They are added to down_bias by
 * rising j. With a gate matrix, in[1] holds a predictor's scores, and a neuron whose score is below
 * the threshold is left out. Without one, in[1] stands for the argument of the ReLU. */
typedef struct NeuronsOp {
    uint32_t layer; /* of graph.neurons */
    float threshold;
    bool rectified_up;             /* up[j]·x passes a ReLU too */
    VectorId gate_bias, down_bias; /* or NO_ID */
    /* Only in a plan's own op list: a device has run this many of the hottest. Their sum, with the
     * bias, is then in[2], which is the output too. */
    uint32_t on_device;
} NeuronsOp;

typedef struct GraphNeurons {
    Weight matrices[NEURON_MATRICES]; /* plain, with a row for each neuron; or with none */
    const uint32_t *order;            /* ids, the hottest first; NULL without statistics */
    const float *rates; /* for each block of those, the share of tokens on which a neuron fires */
} GraphNeurons;

static inline uint32_t neurons_count(const GraphNeurons *layer) {
    return layer->matrices[NEURON_DOWN].rows;
}

static inline uint32_t neurons_id_at(const GraphNeurons *layer, uint32_t rank) {
    return layer->order != NULL ? layer->order[rank] : rank;
}

typedef struct ConvolveOp {
    uint32_t state;
    uint32_t columns, taps;
    VectorId kernel; /* a row of `taps` for each column, the oldest first */
} ConvolveOp;

/* in[0] holds all queries, all keys, then all values. Queries and keys are scaled to length 1, and
 * queries by 1 / sqrt(key_size) too. For each value head, with state S of key_size × value_size:
 *   S ×= exp(decay_rate × softplus(in[1] + decay_bias))
 *   S += k × (sigmoid(in[2]) × (v − Sᵀk))ᵀ,  and the output is Sᵀq. */
typedef struct DeltaNetOp {
    uint32_t state;
    uint32_t key_heads, value_heads, key_size, value_size;
    bool tiled; /* value head h has key head h % key_heads, not h / (value_heads / key_heads) */
    VectorId decay_rate, decay_bias; /* for each value head; the rate is negative */
} DeltaNetOp;

typedef struct Op {
    OpKind kind;
    ValueId in[OP_MAX_INPUTS]; /* NO_ID where unused */
    ValueId out;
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
        uint32_t segment;
    };
} Op;

/* Each layer has one op in which tokens look at others. */
static inline bool op_marks_layer(const Op *op) {
    return op->kind == OP_ATTENTION || op->kind == OP_DELTA_NET;
}

static inline bool op_stores_pages(const Op *op) {
    return op->kind == OP_ATTENTION && op->in[1] != NO_ID;
}

/* What an op carries from token to token of a sequence, whatever its length. It starts as zeros. */
static inline uint64_t op_recurrent_floats(const Op *op) {
    if (op->kind == OP_CONVOLVE) {
        return (uint64_t)op->convolve.columns * (op->convolve.taps - 1);
    }
    const DeltaNetOp *net = &op->delta_net;
    return op->kind == OP_DELTA_NET ? (uint64_t)net->value_heads * net->key_size * net->value_size
                                    : 0;
}

/* For attention and recurrent ops. */
static inline uint32_t op_state(const Op *op) {
    return op->kind == OP_ATTENTION  ? op->attention.state
           : op->kind == OP_CONVOLVE ? op->convolve.state
                                     : op->delta_net.state;
}

typedef struct GraphValue {
    uint32_t width;
    bool outputs_only;
} GraphValue;

/* A small weight that is held as f32, its rows back to back. */
typedef struct GraphVector {
    Weight source;
    bool inverse_row_norms; /* it holds 1 / length for each row of `source` instead */
    bool plus_one;          /* it holds 1 + x */
    bool negative_exp;      /* it holds −exp(x) */
} GraphVector;

typedef struct Graph {
    Arena arena;
    const char *architecture;
    uint32_t layers, width, heads, kv_heads, head_size; /* for people; ops carry their own */
    uint32_t vocabulary;
    uint32_t trained_context;
    bool context_is_hard_limit; /* positions are rows of a table */
    uint32_t extended_after;    /* LongRoPE's original context, or 0 */

    const Op *ops; /* the last one writes the logits */
    uint32_t op_count;
    uint32_t first_output_op; /* from here on, every op writes an outputs_only value */
    const GraphValue *values;
    uint32_t value_count;
    const Weight *matrices;
    uint32_t matrix_count;
    const GraphVector *vectors;
    uint32_t vector_count;
    uint32_t state_count;
    const GraphExpert *experts;
    uint32_t expert_count;
    GraphNeurons *neurons; /* for each layer, or NULL */
} Graph;

#endif
