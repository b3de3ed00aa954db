/* The parts that architectures are made of. Each takes its sizes from the builder's design and its
 * weights from the current layer. */
#ifndef SNUG_MODEL_BLOCKS_BLOCKS_H
#define SNUG_MODEL_BLOCKS_BLOCKS_H

#include "model/builder.h"

ValueId block_tokens(Builder *builder, uint32_t width);
/* Learned positions, from a table whose first `offset` rows are not used. */
ValueId block_positions(Builder *builder, uint32_t offset);

ValueId block_add(Builder *builder, ValueId x, ValueId y);
ValueId block_norm(Builder *builder, ValueId x, WeightRole role);
/* Normalises each `run` of columns alone. With ROLE_NONE there is no weight. */
ValueId block_norm_runs(Builder *builder, ValueId x, WeightRole role, uint32_t run);
/* A factor of 0 or 1 emits nothing. */
ValueId block_scale(Builder *builder, ValueId x, float factor);
ValueId block_scale_by(Builder *builder, ValueId x, VectorId vector, float factor);
/* x + the norm of `change` */
ValueId block_add_normed(Builder *builder, ValueId x, ValueId change, WeightRole role);
ValueId block_split(Builder *builder, ValueId x, SplitOp columns, uint32_t width);
/* f(x) × multiplier, which may be NO_ID. */
ValueId block_activate(Builder *builder, Activation function, ValueId x, ValueId multiplier);
ValueId block_linear(Builder *builder, ValueId x, WeightRole role, uint32_t outputs, bool biased);

/* Projections, positions, causal attention and the output projection. */
ValueId block_attention(Builder *builder, ValueId x);
/* down(f(up(x))) */
ValueId block_ffn(Builder *builder, ValueId x);
/* down(f(gate(x)) × up(x)) */
ValueId block_gated_ffn(Builder *builder, ValueId x);

/* The same from the role `gate` and the two after it. */
ValueId block_gated(Builder *builder, ValueId x, WeightRole gate, uint32_t width);
/* The experts that the router picks from `routed`, applied to `x`. */
ValueId block_experts(Builder *builder, ValueId x, ValueId routed);
/* The layer's gated FFN, or its experts and the shared one. */
ValueId block_feed_forward(Builder *builder, ValueId x);
/* The FFN of a PowerInfer file. Its predictor reads `residual`, which is not normalised. */
ValueId block_neurons(Builder *builder, ValueId x, ValueId residual, bool gated);
/* Projections, convolution, the gated delta rule, a gated norm and the output projection. */
ValueId block_delta_net(Builder *builder, ValueId x);

/* The logits. */
void block_head(Builder *builder, ValueId x);

/* The columns of a fused QKV's output that belong to ROLE_QUERY, ROLE_KEY or ROLE_VALUE. */
SplitOp block_qkv_columns(const Builder *builder, WeightRole part, uint32_t *width);

#endif
