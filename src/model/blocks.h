/* The parts that architectures are made of. Each takes its sizes from the builder's design and its
 * weights from the current layer. */
#ifndef SNUG_MODEL_BLOCKS_H
#define SNUG_MODEL_BLOCKS_H

#include "model/builder.h"

value_id block_tokens(builder *b, uint32_t width);
/* Learned positions, from a table whose first `offset` rows are not used. */
value_id block_positions(builder *b, uint32_t offset);

value_id block_add(builder *b, value_id x, value_id y);
value_id block_norm(builder *b, value_id x, weight_role role);
value_id block_linear(builder *b, value_id x, weight_role role, uint32_t outputs, bool biased);

/* Projections, positions, causal attention and the output projection. */
value_id block_attention(builder *b, value_id x);
/* down(f(up(x))) */
value_id block_ffn(builder *b, value_id x);
/* down(f(gate(x)) × up(x)) */
value_id block_gated_ffn(builder *b, value_id x);

/* The logits. */
void block_head(builder *b, value_id x);

/* The columns of a fused QKV's output that belong to ROLE_QUERY, ROLE_KEY or ROLE_VALUE. */
split_op block_qkv_columns(const builder *b, weight_role part, uint32_t *width);

#endif
