/* Sizes the scratch that an op's kernel needs on the CPU, by the formula that its traits name. */
#ifndef SNUG_BACKEND_OP_SCRATCH_H
#define SNUG_BACKEND_OP_SCRATCH_H

#include "backend/cpu/cpu.h"

/* The result serves any pass of up to `tokens` rows, in sequences of up to `context` tokens. */
CpuScratchSize op_scratch_size(const Graph *graph, const Op *op, const CpuKernels *kernels,
                               uint32_t tokens, uint32_t context);

ExpertsShape op_experts_shape(const Graph *graph, const Op *op);

#endif
