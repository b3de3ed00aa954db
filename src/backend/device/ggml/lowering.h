/* What the files that lower ops share. The plan has sized each op's temporary results, in
 * src/plan/device/needs.c. */
#ifndef SNUG_BACKEND_DEVICE_GGML_LOWERING_H
#define SNUG_BACKEND_DEVICE_GGML_LOWERING_H

#include "backend/device/ggml/lower.h"

typedef struct ggml_tensor Node;

typedef struct Lowering {
    const Program *program;
    Lowered *result;
    struct ggml_context *context;
    const WireScratch *layout;
    const PassShape *shape;
    const WireOp *current;
    uint64_t temporary_used;
    const Node *misplaced; /* the first tensor that did not fit its slot, or NULL */
} Lowering;

/* Sets `misplaced` if the back end wants more room for the tensor than the slot has. */
Node *place(Lowering *lowering, Node *item, WireSlot slot);
/* A step of the current op that writes where its result goes, maybe over the step before. */
Node *in_result(Lowering *lowering, Node *item);
Node *in_temporary(Lowering *lowering, Node *item);
/* A step that writes over its first operand, which is a temporary. */
Node *in_place(Lowering *lowering, Node *item);

/* Runs a step now, though the op's result does not need it yet. */
Node *run_now(const Lowering *lowering, Node *item);

/* A list that the host fills before each pass. */
Node *list_input(Lowering *lowering, Node **input, enum ggml_type type, uint32_t each,
                 WireSlot slot);

/* These give NULL for what the current op lacks. */
Node *held(const Lowering *lowering, int which);
Node *matrix_operand(const Lowering *lowering, int which);

/* Column i of the result is column order[i] of `x`. Takes three temporaries. */
Node *reorder_columns(Lowering *lowering, Node *x, Node *order);

Node *lower_attention(Lowering *lowering, const AttentionOp *attention);
Node *lower_experts(Lowering *lowering, const ExpertsOp *experts);
Node *lower_neurons(Lowering *lowering, const NeuronsOp *neurons);
Node *lower_convolve(Lowering *lowering, const ConvolveOp *convolve);
Node *lower_delta_net(Lowering *lowering, const DeltaNetOp *net);

#endif
