/* The op list: all that the planner and the back ends know of a model.
 *
 * A value is a matrix of f32 with a row for each token of the batch. Each is written by one op and
 * never changed. Ops after OP_KEEP_OUTPUTS see only the rows whose logits are wanted. */
#ifndef SNUG_GRAPH_GRAPH_H
#define SNUG_GRAPH_GRAPH_H

#include "format/weight.h"

/* Ids index the arrays of `graph`. */
typedef int32_t value_id;
typedef int32_t matrix_id;
typedef int32_t vector_id;
#define NO_ID (-1)

#define OP_MAX_INPUTS 3

typedef enum op_kind {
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
} op_kind;

typedef enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU,      /* with erf */
    ACTIVATION_GELU_TANH, /* GPT-2's approximation */
    ACTIVATION_RELU,
    ACTIVATION_SIGMOID,
    /* gpt-oss: with g = min(in[0], 7), g × sigmoid(1.702 g) × (clamp(in[1], −7, 7) + 1) */
    ACTIVATION_CLAMPED_SWIGLU
} activation;

typedef struct embed_op {
    matrix_id table; /* bound with BIND_PLAIN */
    bool by_position;
    uint32_t position_offset;
} embed_op;

typedef struct norm_op {
    bool centered;  /* LayerNorm rather than RMSNorm */
    uint32_t width; /* each run of this many columns is normalised alone */
    float epsilon;
    vector_id weight, bias; /* of `width` values, or NO_ID */
} norm_op;

/* Where there is an in[1], the outputs at which it is not above 0 are unused, and may be left 0. */
typedef struct matmul_op {
    matrix_id matrix;      /* each matrix has at most one OP_MATMUL */
    vector_id scale, bias; /* a value for each output, or NO_ID */
    bool follows_relu;     /* so most of its input is exactly 0 */
} matmul_op;

/* Output column c is input column first + c / run * stride + c % run. */
typedef struct split_op {
    uint32_t first, run, stride;
} split_op;

typedef struct rope_frequencies {
    const float *radians; /* for each position, one for each pair */
    vector_id divisors;   /* stored divisors of those, or NO_ID */
    float magnitude;      /* multiplies cosines and sines */
} rope_frequencies;

/* The output is twice as wide as there are pairs. */
typedef struct angles_op {
    rope_frequencies usual;
    rope_frequencies extended; /* for sequences longer than graph.extended_after, if that is set */
} angles_op;

/* Rotates the first columns of each head, as many as in[1] is wide. */
typedef struct rope_op {
    uint32_t head_size;
    bool adjacent; /* pairs are (2i, 2i + 1) rather than (i, i + pairs) */
} rope_op;

/* Query head h reads cache head h / (heads / kv_heads). Without in[1] and in[2] it stores nothing,
 * and reads the cache of the earlier op with the same `state`. */
typedef struct attention_op {
    uint32_t state; /* counts the ops that keep state, from 0 */
    uint32_t heads, kv_heads, head_size;
    uint32_t window;     /* a token sees this many positions, itself included; 0 is all */
    float scale;         /* of the dot products */
    const float *slopes; /* ALiBi: slope × (key − query position) is added after that; or NULL */
    float cap;           /* scores become cap × tanh(score / cap); 0 is off */
    bool has_sinks;      /* each head has one more score, from `sinks`, with no value */
    vector_id sinks;
} attention_op;

typedef struct scale_op {
    float factor;
    vector_id vector; /* of one value or one for each column; or NO_ID */
    float cap;        /* the result becomes cap × tanh(x / cap); 0 is off */
} scale_op;

/* The output is twice as wide as there are experts in use. Ids are whole numbers, best first, and
 * the lower id wins a tie. */
typedef struct route_op {
    bool renormalised; /* the softmax is over the chosen experts, not over all */
    vector_id scales;  /* multiplies each expert's share; or NO_ID */
} route_op;

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES };

/* Each expert gives down × (f(gate × x) × (up × x)). Their shares are summed by rising id. */
typedef struct experts_op {
    uint32_t first, count; /* of graph.experts; all have the same shapes and types */
    activation function;
    vector_id biases[EXPERT_MATRICES]; /* each with a row for each expert; or NO_ID */
} experts_op;

typedef struct graph_expert {
    weight matrices[EXPERT_MATRICES];
} graph_expert;

/* The gate is the matrix that decides whether a neuron fires: without an up, the FFN's first. */
enum { NEURON_GATE, NEURON_UP, NEURON_DOWN, NEURON_MATRICES };

/* Neurons are ranked and placed in blocks of this many. */
#define NEURON_BLOCK 32

/* Neuron j gives ReLU(gate[j]·x + gate_bias[j]) × up[j]·x × down[j]. They are added to down_bias by
 * rising j. With a gate matrix, in[1] holds a predictor's scores, and a neuron whose score is below
 * the threshold is left out. Without one, in[1] stands for the argument of the ReLU. */
typedef struct neurons_op {
    uint32_t layer; /* of graph.neurons */
    float threshold;
    bool rectified_up;              /* up[j]·x passes a ReLU too */
    vector_id gate_bias, down_bias; /* or NO_ID */
    /* Only in a plan's own op list: a device has run this many of the hottest. Their sum, with the
     * bias, is then in[2], which is the output too. */
    uint32_t on_device;
} neurons_op;

typedef struct graph_neurons {
    weight matrices[NEURON_MATRICES]; /* plain, with a row for each neuron; or with none */
    const uint32_t *order;            /* ids, the hottest first; NULL without statistics */
    const float *rates; /* for each block of those, the share of tokens on which a neuron fires */
} graph_neurons;

static inline uint32_t neurons_count(const graph_neurons *layer) {
    return layer->matrices[NEURON_DOWN].rows;
}

static inline uint32_t neurons_id_at(const graph_neurons *layer, uint32_t rank) {
    return layer->order != NULL ? layer->order[rank] : rank;
}

typedef struct convolve_op {
    uint32_t state;
    uint32_t columns, taps;
    vector_id kernel; /* a row of `taps` for each column, the oldest first */
} convolve_op;

/* in[0] holds all queries, all keys, then all values. Queries and keys are scaled to length 1, and
 * queries by 1 / sqrt(key_size) too. For each value head, with state S of key_size × value_size:
 *   S ×= exp(decay_rate × softplus(in[1] + decay_bias))
 *   S += k × (sigmoid(in[2]) × (v − Sᵀk))ᵀ,  and the output is Sᵀq. */
typedef struct delta_net_op {
    uint32_t state;
    uint32_t key_heads, value_heads, key_size, value_size;
    bool tiled; /* value head h has key head h % key_heads, not h / (value_heads / key_heads) */
    vector_id decay_rate, decay_bias; /* for each value head; the rate is negative */
} delta_net_op;

typedef struct op {
    op_kind kind;
    value_id in[OP_MAX_INPUTS]; /* NO_ID where unused */
    value_id out;
    union {
        embed_op embed;
        norm_op norm;
        matmul_op matmul;
        split_op split;
        angles_op angles;
        rope_op rope;
        attention_op attention;
        activation activate;
        scale_op scale;
        route_op route;
        experts_op experts;
        neurons_op neurons;
        convolve_op convolve;
        delta_net_op delta_net;
        uint32_t segment;
    };
} op;

/* Each layer has one op in which tokens look at others. */
static inline bool op_marks_layer(const op *step) {
    return step->kind == OP_ATTENTION || step->kind == OP_DELTA_NET;
}

static inline bool op_stores_pages(const op *step) {
    return step->kind == OP_ATTENTION && step->in[1] != NO_ID;
}

/* What an op carries from token to token of a sequence, whatever its length. It starts as zeros. */
static inline uint64_t op_recurrent_floats(const op *step) {
    if (step->kind == OP_CONVOLVE) {
        return (uint64_t)step->convolve.columns * (step->convolve.taps - 1);
    }
    const delta_net_op *net = &step->delta_net;
    return step->kind == OP_DELTA_NET ? (uint64_t)net->value_heads * net->key_size * net->value_size
                                      : 0;
}

/* For attention and recurrent ops. */
static inline uint32_t op_state(const op *step) {
    return step->kind == OP_ATTENTION  ? step->attention.state
           : step->kind == OP_CONVOLVE ? step->convolve.state
                                       : step->delta_net.state;
}

typedef struct graph_value {
    uint32_t width;
    bool outputs_only;
} graph_value;

/* A small weight that is held as f32, its rows back to back. */
typedef struct graph_vector {
    weight source;
    bool inverse_row_norms; /* it holds 1 / length for each row of `source` instead */
    bool plus_one;          /* it holds 1 + x */
    bool negative_exp;      /* it holds −exp(x) */
} graph_vector;

typedef struct graph {
    arena memory;
    const char *architecture;
    uint32_t layers, width, heads, kv_heads, head_size; /* for people; ops carry their own */
    uint32_t vocabulary;
    uint32_t trained_context;
    bool context_is_hard_limit; /* positions are rows of a table */
    uint32_t extended_after;    /* LongRoPE's original context, or 0 */

    const op *ops; /* the last one writes the logits */
    uint32_t op_count;
    uint32_t first_output_op; /* from here on, every op writes an outputs_only value */
    const graph_value *values;
    uint32_t value_count;
    const weight *matrices;
    uint32_t matrix_count;
    const graph_vector *vectors;
    uint32_t vector_count;
    uint32_t state_count;
    const graph_expert *experts;
    uint32_t expert_count;
    graph_neurons *neurons; /* for each layer, or NULL */
} graph;

#endif
