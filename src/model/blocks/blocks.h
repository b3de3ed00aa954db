/* The parts that architectures are made of. Each takes its sizes from the builder's design and its
 * weights from the current layer. */
#ifndef SNUG_MODEL_BLOCKS_BLOCKS_H
#define SNUG_MODEL_BLOCKS_BLOCKS_H

#include "model/builder.h"

value_id block_tokens(builder *b, uint32_t width);
/* Learned positions, from a table whose first `offset` rows are not used. */
value_id block_positions(builder *b, uint32_t offset);

value_id block_add(builder *b, value_id x, value_id y);
value_id block_norm(builder *b, value_id x, weight_role role);
/* Normalises each `run` of columns alone. With ROLE_NONE there is no weight. */
value_id block_norm_runs(builder *b, value_id x, weight_role role, uint32_t run);
/* A factor of 0 or 1 emits nothing. */
value_id block_scale(builder *b, value_id x, float factor);
value_id block_scale_by(builder *b, value_id x, vector_id vector, float factor);
/* x + the norm of `change` */
value_id block_add_normed(builder *b, value_id x, value_id change, weight_role role);
value_id block_split(builder *b, value_id x, split_op columns, uint32_t width);
/* f(x) × multiplier, which may be NO_ID. */
value_id block_activate(builder *b, activation function, value_id x, value_id multiplier);
value_id block_linear(builder *b, value_id x, weight_role role, uint32_t outputs, bool biased);

/* Projections, positions, causal attention and the output projection. */
value_id block_attention(builder *b, value_id x);
/* down(f(up(x))) */
value_id block_ffn(builder *b, value_id x);
/* down(f(gate(x)) × up(x)) */
value_id block_gated_ffn(builder *b, value_id x);

/* The same from the role `gate` and the two after it. */
value_id block_gated(builder *b, value_id x, weight_role gate, uint32_t width);
/* The experts that the router picks from `routed`, applied to `x`. */
value_id block_experts(builder *b, value_id x, value_id routed);
/* The layer's gated FFN, or its experts and the shared one. */
value_id block_feed_forward(builder *b, value_id x);
/* The FFN of a PowerInfer file. Its predictor reads `residual`, which is not normalised. */
value_id block_neurons(builder *b, value_id x, value_id residual, bool gated);
/* Projections, convolution, the gated delta rule, a gated norm and the output projection. */
value_id block_delta_net(builder *b, value_id x);

/* The logits. */
void block_head(builder *b, value_id x);

/* The columns of a fused QKV's output that belong to ROLE_QUERY, ROLE_KEY or ROLE_VALUE. */
split_op block_qkv_columns(const builder *b, weight_role part, uint32_t *width);

#endif
