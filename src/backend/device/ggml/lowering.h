/* What the files that lower ops share. The plan has sized each op's temporary results, in
 * src/plan/device/needs.c. */
#ifndef SNUG_BACKEND_DEVICE_GGML_LOWERING_H
#define SNUG_BACKEND_DEVICE_GGML_LOWERING_H

#include "backend/device/ggml/lower.h"

typedef struct ggml_tensor node;

typedef struct lowering {
    const program *source;
    lowered *result;
    struct ggml_context *context;
    const wire_scratch *layout;
    const pass_shape *shape;
    const wire_op *current;
    uint64_t temporary_used;
    const node *misplaced; /* the first tensor that did not fit its slot, or NULL */
} lowering;

/* Sets `misplaced` if the back end wants more room for the tensor than the slot has. */
node *place(lowering *job, node *item, wire_slot slot);
/* A step of the current op that writes where its result goes, maybe over the step before. */
node *in_result(lowering *job, node *item);
node *in_temporary(lowering *job, node *item);
/* A step that writes over its first operand, which is a temporary. */
node *in_place(lowering *job, node *item);

/* Runs a step now, though the op's result does not need it yet. */
node *run_now(const lowering *job, node *item);

/* A list that the host fills before each pass. */
node *list_input(lowering *job, node **input, enum ggml_type type, uint32_t each, wire_slot slot);

/* These give NULL for what the current op lacks. */
node *held(const lowering *job, int which);
node *matrix_operand(const lowering *job, int which);

/* Column i of the result is column order[i] of `x`. Takes three temporaries. */
node *reorder_columns(lowering *job, node *x, node *order);

node *lower_attention(lowering *job, const attention_op *attention);
node *lower_experts(lowering *job, const experts_op *experts);
node *lower_neurons(lowering *job, const neurons_op *neurons);
node *lower_convolve(lowering *job, const convolve_op *shape);
node *lower_delta_net(lowering *job, const delta_net_op *net);

#endif
