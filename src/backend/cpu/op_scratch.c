/* Sizes the CPU scratch that an op needs, by the formula that OpTraits.scratch selects. */
#include "backend/cpu/cpu.h"

ExpertsShape op_experts_shape(const Graph *graph, const Op *op) {
    ExpertsShape shape = {.count = op->experts.count,
                          .used = op_experts_used(graph, op),
                          .function = op->experts.function};
    for (size_t matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        shape.formats[matrix] = graph->experts[op->experts.first].matrices[matrix].format;
    }
    return shape;
}

CpuScratchSize op_scratch_size(const Graph *graph, const Op *op, const CpuKernels *kernels,
                               uint32_t tokens, uint32_t context) {
    /* The switch has no default, so that a formula without a case does not compile. */
    switch (op_traits(op->kind)->scratch) {
    case OP_SCRATCH_MATMUL:
        return cpu_matmul_scratch(kernels, &graph->matrices[op_matrix(op)].format, tokens);
    case OP_SCRATCH_ATTENTION:
        return cpu_attention_scratch(kernels, &op->attention, tokens, context);
    case OP_SCRATCH_EXPERTS: {
        const ExpertsShape shape = op_experts_shape(graph, op);
        return cpu_experts_scratch(kernels, &shape, tokens);
    }
    case OP_SCRATCH_NEURONS:
        return cpu_neurons_scratch(kernels, op_neurons(graph, op), tokens);
    case OP_SCRATCH_DELTA_NET:
        return cpu_delta_net_scratch(&op->delta_net, tokens);
    case OP_SCRATCH_NONE:
        break;
    }
    return (CpuScratchSize){0};
}
