/* Runs one op on the CPU: finds its values, weights and state, and calls its kernel. */
#ifndef SNUG_RUNTIME_OPS_H
#define SNUG_RUNTIME_OPS_H

#include "runtime/runtime.h"

/* A forward pass that is under way. */
typedef struct Pass {
    Runtime *runtime;
    const Graph *graph;
    const TokenBatch *batch;
    uint32_t tokens, outputs; /* the rows of the batch, and those whose logits are wanted */
    const Op *prepared;       /* the matmul whose input the shared scratch holds, or NULL */
    bool attended;            /* the next matmul projects the result of attention */
} Pass;

/* The place of a value in the activation arena, or NULL for NO_ID. */
static inline float *pass_value(const Pass *pass, ValueId id) {
    const Runtime *runtime = pass->runtime;
    return id == NO_ID ? NULL : (float *)(runtime->activations + runtime->plan->value_offsets[id]);
}

static inline uint32_t pass_rows(const Pass *pass, ValueId id) {
    return pass->graph->values[id].outputs_only ? pass->outputs : pass->tokens;
}

/* The op reads in[0] from `first_input` and writes to `out`, at any addresses. */
snug_status op_run(Pass *pass, const Op *op, float *first_input, float *out, snug_error *error);

#endif
