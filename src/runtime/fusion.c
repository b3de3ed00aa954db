#include "runtime/fusion.h"

#define MAX_FUSED_OPS 2

static bool is_fusable(const Op *op) {
    return op->kind == OP_ADD || op->kind == OP_NORM || op->kind == OP_ACTIVATE;
}

/* Tokens run in any order, so values may share memory only if they do so row for row. */
static bool rows_are_independent(const Runtime *runtime, const ValueId *ids, uint32_t count) {
    const Plan *plan = runtime->plan;
    const GraphValue *values = plan->request.graph->values;
    const GraphValue *model = &values[ids[0]];
    const uint64_t rows = model->outputs_only ? plan->output_rows : plan->batch;
    for (uint32_t i = 0; i < count; i++) {
        const GraphValue *own = &values[ids[i]];
        if (own->width != model->width || own->outputs_only != model->outputs_only) {
            return false;
        }
        for (uint32_t j = 0; j < i; j++) {
            const uint64_t a = plan->value_offsets[ids[i]], b = plan->value_offsets[ids[j]];
            if (a != b && size_max(a, b) - size_min(a, b) < rows * model->width * sizeof(float)) {
                return false;
            }
        }
    }
    return true;
}

FusedOps fusion_find(const Runtime *runtime, const Op *first, const Op *end) {
    ValueId ids[3 * MAX_FUSED_OPS];
    uint32_t count = 0;
    const Op *op = first;
    for (; op < end && op < first + MAX_FUSED_OPS && is_fusable(op); op++) {
        ids[count++] = op->out;
        ids[count++] = op->in[0];
        if (op->in[1] != NO_ID) {
            ids[count++] = op->in[1];
        }
    }
    const bool fuses = op > first && op < end && op->kind == OP_MATMUL && op->in[0] == op[-1].out &&
                       !runtime->plan->placements[op_matrix(op)].by_columns &&
                       rows_are_independent(runtime, ids, count);
    return (FusedOps){runtime, first, fuses ? (uint32_t)(op - first) : 0};
}

static float *value_row(const Runtime *runtime, ValueId id, uint64_t token) {
    if (id == NO_ID) {
        return NULL;
    }
    return (float *)(runtime->activations + runtime->plan->value_offsets[id]) +
           token * runtime->plan->request.graph->values[id].width;
}

static const float *vector_of(const Runtime *runtime, const Op *op, uint32_t index) {
    const VectorId id = op_vector(op, index);
    return id != NO_ID ? runtime->weights.vectors[id] : NULL;
}

/* An op on one token is a single task, which runs on the calling thread. */
void fusion_run(const void *fused, uint32_t token) {
    const FusedOps *ops = fused;
    const Runtime *runtime = ops->runtime;
    const CpuBackend *cpu = &runtime->cpu;
    for (const Op *op = ops->first; op < ops->first + ops->count; op++) {
        const uint32_t width = runtime->plan->request.graph->values[op->out].width;
        const float *in = value_row(runtime, op->in[0], token);
        const float *second = value_row(runtime, op->in[1], token);
        float *out = value_row(runtime, op->out, token);
        if (op->kind == OP_ADD) {
            cpu_add(cpu, in, second, out, 1, width);
        } else if (op->kind == OP_NORM) {
            cpu_norm(cpu, &op->norm, vector_of(runtime, op, 0), vector_of(runtime, op, 1), in, out,
                     1, width);
        } else {
            cpu_activate(cpu, op->activate, in, second, out, 1, width);
        }
    }
}
