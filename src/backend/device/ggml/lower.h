/* Turns a segment's ops into a ggml graph. Every node has the address that the plan gave it, so
 * neither ggml's scheduler nor its allocator is involved. */
#ifndef SNUG_BACKEND_DEVICE_GGML_LOWER_H
#define SNUG_BACKEND_DEVICE_GGML_LOWER_H

#include "backend/device/ggml/store.h"

typedef struct GraphKey {
    PassShape shape;
    uint32_t cells[WIRE_MAX_MASKS]; /* that attention reads */
} GraphKey;

/* A tensor that the graph has no use for is NULL. */
typedef struct Lowered {
    GraphKey key;
    struct ggml_context *context;
    struct ggml_cgraph *nodes;   /* NULL until it is built */
    struct ggml_tensor **values; /* numbered as in wire_op */
    struct ggml_tensor *positions[2], *output_ids;
    struct ggml_tensor *masks[WIRE_MAX_MASKS], *cell_ids[WIRE_MAX_MASKS];
} Lowered;

typedef struct Program {
    Store *store;
    WireSegment head;
    WireOp *ops;
    uint32_t op_count;
} Program;

static inline uint32_t rows_in_stream(const PassShape *shape, bool outputs_only) {
    return outputs_only ? shape->outputs : shape->tokens;
}

/* Builds `result` anew for its key, in the memory that it had. */
snug_status lower_program(const Program *program, Lowered *result, snug_error *error);

/* These are asked about as they are used. `gate` may be NULL, and must be for a sigmoid. */
struct ggml_tensor *lower_activation(struct ggml_context *context, Activation function,
                                     struct ggml_tensor *x, struct ggml_tensor *gate);
struct ggml_tensor *lower_rotation(struct ggml_context *context, struct ggml_tensor *heads,
                                   struct ggml_tensor *positions, struct ggml_tensor *periods,
                                   int rotated, bool adjacent, float magnitude);
/* As ggml_gated_delta_net, for a row of `states` for each stream. NULL if this ggml lacks it. */
struct ggml_tensor *lower_delta_rule(struct ggml_context *context,
                                     struct ggml_tensor *const heads[3], struct ggml_tensor *decay,
                                     struct ggml_tensor *rate, struct ggml_tensor *states);

#endif
