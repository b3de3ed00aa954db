/* Blocks are the parts that architectures are made of. Each emits ops and returns their result,
 * with sizes from the builder's config and weights from the current layer. */
#ifndef SNUG_MODEL_BLOCKS_BLOCKS_H
#define SNUG_MODEL_BLOCKS_BLOCKS_H

#include "model/builder.h"

ValueId block_lookup(Builder *builder, GraphInput input, EmbedOp table, uint32_t width);
ValueId block_tokens(Builder *builder, uint32_t width);
/* Looks up learned position embeddings, in a table whose first `offset` rows are unused. */
ValueId block_positions(Builder *builder, uint32_t offset);

ValueId block_add(Builder *builder, ValueId x, ValueId y);
ValueId block_norm(Builder *builder, ValueId x, WeightRole role);
/* Normalises each group of `run` columns alone. With ROLE_NONE the norm has no weight. */
ValueId block_norm_groups(Builder *builder, ValueId x, WeightRole role, uint32_t run);
/* Returns x × factor. A factor of 0 means that none is set, so like 1 it returns x unchanged. */
ValueId block_scale(Builder *builder, ValueId x, float factor);
ValueId block_scale_by(Builder *builder, ValueId x, VectorId vector, float factor);
ValueId block_add_normed(Builder *builder, ValueId x, ValueId update, WeightRole role);
ValueId block_split(Builder *builder, ValueId x, SplitOp columns, uint32_t width);
/* Returns f(x) × multiplier. The multiplier may be NO_ID. */
ValueId block_activate(Builder *builder, Activation function, ValueId x, ValueId multiplier);
ValueId block_linear(Builder *builder, ValueId x, WeightRole role, uint32_t outputs, bool biased);

/* As block_linear, but only the outputs whose `gates` are above 0 are needed. */
ValueId block_linear_gated(Builder *builder, ValueId x, ValueId gates, WeightRole role,
                           uint32_t outputs, bool biased);

/* The layer's attention or gated delta net, with its input and output projections. */
ValueId block_mixer(Builder *builder, ValueId x);
/* Emits the layer's FFN: dense, experts or neurons. `x` is the FFN's input, and `residual` is the
 * stream before the norm, which PowerInfer's predictors read. */
ValueId block_ffn(Builder *builder, ValueId x, ValueId residual);
/* down(f(gate(x)) × up(x)), with the weights of the role `gate` and the two roles after it. */
ValueId block_gated(Builder *builder, ValueId x, WeightRole gate, uint32_t width);
/* Applies experts to `x`. The router picks them by scoring the value `routed`. */
ValueId block_experts(Builder *builder, ValueId x, ValueId routed);

ValueId block_concat(Builder *builder, ValueId x, ValueId y);
/* Starts a drafting head: gives each token the hidden state of the one before. With `in_passes` the
 * model's own passes run the op too, and not only drafts. */
ValueId block_recall(Builder *builder, bool in_passes);
/* Stores the layer's keys and values, for block_mixer to share. */
void block_store_kv(Builder *builder, ValueId x);

void block_name_output(const Builder *builder, ValueId x, GraphOutput name);
/* Multiplies by the output matrix, and names the result as the graph's logits. */
void block_head(Builder *builder, ValueId x);

/* Locates `part` (ROLE_QUERY, ROLE_KEY or ROLE_VALUE) among a fused QKV's output columns. */
SplitOp block_qkv_columns(const Builder *builder, const LayerConfig *layer, WeightRole part,
                          uint32_t *width);

#endif
