/* Builds and runs the ggml graph of a subgraph: lower.c turns ops into nodes, nodes.c places them,
 * and pass.c runs them. Every node gets the address that the plan gave it, so ggml's scheduler and
 * allocator are not used. plan/device/needs.c must agree on each op's temporaries. */
#ifndef SNUG_BACKEND_DEVICE_GGML_SUBGRAPH_H
#define SNUG_BACKEND_DEVICE_GGML_SUBGRAPH_H

#include "backend/device/ggml/device.h"

typedef struct ggml_tensor Node;

typedef struct GraphKey {
    PassShape shape;
    uint32_t cells[WIRE_MAX_MASKS]; /* for each mask, the KV cells that attention reads */
} GraphKey;

/* The ggml graph of a subgraph for one GraphKey. An input that the graph does not need is NULL. */
typedef struct LoweredGraph {
    GraphKey key;
    struct ggml_context *context;
    struct ggml_cgraph *nodes; /* NULL until the graph is built */
    Node **values;             /* numbered as WireOp.op numbers them */
    Node *positions[2], *output_ids;
    Node *masks[WIRE_MAX_MASKS], *cell_ids[WIRE_MAX_MASKS];
} LoweredGraph;

typedef struct LoadedSubgraph {
    OpenDevice *device;
    WireSubgraph head;
    WireOp *ops;
    uint32_t op_count;
} LoadedSubgraph;

static inline uint32_t rows_in_stream(const PassShape *shape, bool outputs_only) {
    return outputs_only ? shape->outputs : shape->tokens;
}

/* A subgraph with the ggml graphs that its latest passes used. */
typedef struct GraphCache {
    LoadedSubgraph subgraph;
    LoweredGraph graphs[MODULE_GRAPHS];
    uint64_t last_used[MODULE_GRAPHS];
} GraphCache;

/* Runs the subgraph for one pass. `staging` must hold MODULE_COPY_BYTES. */
snug_status pass_run(GraphCache *cache, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error);
/* Rebuilds `result` for its key, reusing its memory. */
snug_status lower_subgraph(const LoadedSubgraph *subgraph, LoweredGraph *result, snug_error *error);

typedef struct Lowering {
    const LoadedSubgraph *subgraph;
    LoweredGraph *result;
    struct ggml_context *context;
    const WireScratch *layout;
    const PassShape *shape;
    const WireOp *current;
    uint64_t temporary_used;
    const Node *misplaced; /* the first tensor that did not fit its slot, or NULL */
} Lowering;

/* The bytes that the back end wants for a node. It may write past the end of the node's data. */
uint64_t node_bytes(const Lowering *lowering, const Node *node);
int64_t value_rows(const Lowering *lowering, GraphValue value);

/* These four give a node its address and return it. A node that does not fit sets `misplaced`. */
Node *in_slot(Lowering *lowering, Node *node, WireSlot slot);
/* The node writes to the slot of the current op's result, perhaps over an earlier step. */
Node *in_result(Lowering *lowering, Node *node);
Node *in_temporary(Lowering *lowering, Node *node);
/* The node overwrites its first operand, which must be a temporary. */
Node *in_place(Lowering *lowering, Node *node);

/* Adds a node to the graph at this point, although no later node depends on it yet. */
Node *run_now(const Lowering *lowering, Node *node);

/* A node for a value that the graph does not compute. */
Node *input_value(Lowering *lowering, WireValue value);
/* Returns `*input`, making it on first use: a list with `each` entries for each stream, which is
 * filled before every pass. */
Node *list_input(Lowering *lowering, Node **input, enum ggml_type type, uint32_t each,
                 WireSlot slot);

/* These return a weight, state or input of the current op, or NULL if the op lacks it. `operand`
 * cuts each row into `runs` equal parts along a new axis, unless `runs` is 0. */
Node *held_tensor(const Lowering *lowering, int which);
Node *operand(const Lowering *lowering, int which, int64_t runs);
Node *matrix_operand(const Lowering *lowering, int which);

/* Column i of the result is column order[i] of `x`. Takes three temporaries. */
Node *reorder_columns(Lowering *lowering, Node *x, Node *order);

/* Probing a device uses these three too, so that it asks about the very nodes that lowering makes.
 * `gate` may be NULL, and must be for a sigmoid. */
Node *lower_activation(struct ggml_context *context, Activation function, Node *x, Node *gate);
Node *lower_rotation(struct ggml_context *context, Node *heads, Node *positions, Node *periods,
                     int rotated, bool adjacent, float magnitude);
/* Calls ggml_gated_delta_net with a row of `states` for each stream. NULL if this ggml lacks it. */
Node *lower_delta_rule(struct ggml_context *context, Node *const heads[3], Node *decay, Node *rate,
                       Node *states);

#endif
