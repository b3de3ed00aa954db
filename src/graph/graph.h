/* A graph lists a model's ops, values and weights, and is all that the planner and the back ends
 * know of the model. This file also finds values' lifetimes, and the cuts between layers. */
#ifndef SNUG_GRAPH_GRAPH_H
#define SNUG_GRAPH_GRAPH_H

#include "format/weight.h"
#include "graph/op.h"

typedef struct GraphValue {
    uint32_t width;
    bool outputs_only; /* the value has rows only for the tokens whose logits are wanted */
} GraphValue;

/* A small weight, such as a norm's or a bias. It is held as f32, with its rows back to back. */
typedef struct GraphVector {
    Weight source;
    bool inverse_row_norms; /* the vector holds 1 / length for each row of `source` instead */
    bool plus_one;          /* the vector holds 1 + x for each stored x */
    bool negative_exp;      /* the vector holds −exp(x) for each stored x */
    uint32_t copies;        /* unless 0, the vector holds the one stored value this many times */
} GraphVector;

typedef struct GraphExpert {
    Weight matrices[EXPERT_MATRICES];
} GraphExpert;

/* Neurons are ranked and placed in blocks of this many. */
#define NEURON_BLOCK 32

/* One layer's sparse FFN. */
typedef struct GraphNeurons {
    Weight matrices[NEURON_MATRICES]; /* a row for each neuron; an absent matrix has 0 rows */
    const uint32_t *order; /* neuron ids, the most active first; NULL without statistics */
    const float *rates;    /* mean firing rate of each NEURON_BLOCK neurons along `order` */
} GraphNeurons;

/* A drafting head guesses tokens from the model's hidden state. Its ops lie among the model's:
 *
 *   the model | the head's keys and values | the model's outputs | the rest of the head
 *             ^ recall_op                  ^ first_output_op     ^ first_op
 *
 * A pass of the model ends at `first_op`, so it fills the head's KV cache as it goes. A draft runs
 * the head's two parts alone. A head that reads the model's KV cache has only the second. */
typedef struct GraphHead {
    const char *name;   /* as messages call it; NULL if the graph has no head */
    uint32_t recall_op; /* the head's first op, an OP_RECALL */
    uint32_t first_op;
    uint32_t output_op; /* the model's product with its output matrix, or the head's own */
} GraphHead;

typedef struct Graph {
    Arena arena;
    const char *architecture;
    uint32_t layers, width, heads, kv_heads, head_size; /* model-wide; each op has its own */
    uint32_t vocabulary;
    uint32_t trained_context;
    bool context_is_hard_limit; /* positions index a learned table, which has no further rows */
    uint32_t extended_after;    /* LongRoPE's original context, or 0 */

    const Op *ops; /* in the order that they run */
    uint32_t op_count;
    uint32_t first_output_op; /* from this op on, every op writes an outputs_only value */
    const GraphValue *values;
    uint32_t value_count;
    const Weight *matrices;
    uint32_t matrix_count;
    const GraphVector *vectors;
    uint32_t vector_count;
    uint32_t state_count; /* the number of KV caches and recurrent states */
    const GraphExpert *experts;
    uint32_t expert_count;
    GraphNeurons *neurons; /* one for each layer, or NULL */
    GraphHead draft_head;
} Graph;

/* Frees a graph that model_describe made. Accepts NULL. */
void graph_free(Graph *graph);

/* Returns the value of a named output, or NO_ID if the graph lacks that output. */
ValueId graph_output(const Graph *graph, GraphOutput name);

/* Returns the op that multiplies by the output matrix, or NULL if the graph has no logits. */
const Op *graph_head(const Graph *graph);

static inline bool graph_has_draft_head(const Graph *graph) {
    return graph->draft_head.name != NULL;
}

/* The number of ops that a pass with logits runs. */
static inline uint32_t graph_pass_op_count(const Graph *graph) {
    return graph_has_draft_head(graph) ? graph->draft_head.first_op : graph->op_count;
}

/* Whether a draft by the graph's head runs op `index`. */
static inline bool graph_op_drafts(const Graph *graph, uint32_t index) {
    const GraphHead *head = &graph->draft_head;
    return graph_has_draft_head(graph) &&
           (index >= head->first_op || index == head->output_op ||
            (index >= head->recall_op && index < graph->first_output_op));
}

/* Returns the op that writes the KV cache which `attention` reads. That may be `attention`. */
const Op *graph_kv_owner(const Graph *graph, const Op *attention);

/* Returns the sparse FFN that the op runs, or NULL for any other kind of op. */
static inline const GraphNeurons *op_neurons(const Graph *graph, const Op *op) {
    return op_traits(op->kind)->weights == OP_WEIGHTS_NEURONS ? &graph->neurons[op->layer] : NULL;
}

/* The number of experts that each token uses, or 0 for an op without experts. */
static inline uint32_t op_experts_used(const Graph *graph, const Op *op) {
    return op_experts(op) != NULL ? graph->values[op->in[1]].width / 2 : 0;
}

static inline uint32_t neurons_count(const GraphNeurons *layer) {
    return layer->matrices[NEURON_DOWN].rows;
}

static inline uint32_t neurons_id_at(const GraphNeurons *layer, uint32_t rank) {
    return layer->order != NULL ? layer->order[rank] : rank;
}

/* The indices of the op that first writes a value and of the last op that needs it. The graph's
 * outputs have a `last_use` past the last op. */
typedef struct Lifetime {
    uint32_t writer, last_use;
} Lifetime;

/* Fills `lifetimes`, which has an entry for each value. */
void graph_find_lifetimes(const Graph *graph, Lifetime *lifetimes);

/* The places where a graph can be cut, to give its layers to several devices or ranks. Layers are
 * counted from the first one that the graph has. */
typedef struct LayerCuts {
    const Graph *graph;
    uint32_t layers;
    uint32_t *first_ops; /* the first op of each layer, then the first op after the last layer */
    bool *is_tied; /* a layer must stay with the one before, as a KV cache is read across the cut */
    Lifetime *lifetimes;
} LayerCuts;

/* Fills `cuts` for the graph. Returns false if the arena runs out of memory. */
bool layer_cuts_find(Arena *arena, const Graph *graph, LayerCuts *cuts);

#endif
