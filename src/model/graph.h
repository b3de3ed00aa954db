/* The op list: all that the planner and the back ends know of a model.
 *
 * A value is a matrix of f32 with a row for each token of the batch. Each is written by one op and
 * never changed. Ops after OP_KEEP_OUTPUTS see only the rows whose logits are wanted. */
#ifndef SNUG_MODEL_GRAPH_H
#define SNUG_MODEL_GRAPH_H

#include "format/weight.h"

/* Ids index the arrays of `graph`. */
typedef int32_t value_id;
typedef int32_t matrix_id;
typedef int32_t vector_id;
#define NO_ID (-1)

#define OP_MAX_INPUTS 3

typedef enum op_kind {
    OP_EMBED,        /* a row of a matrix for each token or position */
    OP_NORM,         /* in[0] normalised, times weight, plus bias */
    OP_MATMUL,       /* in[0] times a matrix, times scale, plus bias */
    OP_SPLIT,        /* some columns of in[0]: a part of a fused projection */
    OP_ANGLES,       /* for each position, the cosines and then the sines of RoPE's angles */
    OP_ROPE,         /* each head of in[0] rotated by the angles in[1] */
    OP_ATTENTION,    /* stores keys in[1] and values in[2], then attends causally from in[0] */
    OP_ACTIVATE,     /* f(in[0]), times in[1] if there is one */
    OP_ADD,          /* in[0] + in[1] */
    OP_KEEP_OUTPUTS, /* the rows of in[0] whose logits are wanted */
    OP_DEVICE        /* a run of ops on a device; only a plan's own op list has these */
} op_kind;

typedef enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU,      /* with erf */
    ACTIVATION_GELU_TANH, /* GPT-2's approximation */
    ACTIVATION_RELU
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

typedef struct matmul_op {
    matrix_id matrix;      /* each matrix has at most one OP_MATMUL */
    vector_id scale, bias; /* a value for each output, or NO_ID */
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

/* Query head h reads cache head h / (heads / kv_heads). */
typedef struct attention_op {
    uint32_t state; /* counts attention ops from 0; each has a cache of its own */
    uint32_t heads, kv_heads, head_size;
    uint32_t window;     /* a token sees this many positions, itself included; 0 is all */
    float scale;         /* of the dot products */
    const float *slopes; /* ALiBi: slope × (key − query position) is added after that; or NULL */
} attention_op;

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
        uint32_t segment;
    };
} op;

typedef struct graph_value {
    uint32_t width;
    bool outputs_only;
} graph_value;

/* A small weight that is held as f32. */
typedef struct graph_vector {
    weight source;
    bool inverse_row_norms; /* it holds 1 / length for each row of `source`, not its one row */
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
} graph;

#endif
