#include "model/blocks/blocks.h"

#include "model/binding.h"

static value_id emit_unary(builder *b, op step, value_id x, uint32_t width) {
    return builder_emit(b, step, x, NO_ID, NO_ID, width);
}

static value_id emit_binary(builder *b, op step, value_id x, value_id y) {
    return builder_emit(b, step, x, y, NO_ID, builder_width(b, x));
}

value_id block_scale_by(builder *b, value_id x, vector_id vector, float factor) {
    const op scale = {.kind = OP_SCALE, .scale = {.factor = factor, .vector = vector}};
    return emit_unary(b, scale, x, builder_width(b, x));
}

value_id block_scale(builder *b, value_id x, float factor) {
    return factor == 0 || factor == 1 ? x : block_scale_by(b, x, NO_ID, factor);
}

value_id block_activate(builder *b, activation function, value_id x, value_id multiplier) {
    return builder_emit(b, (op){.kind = OP_ACTIVATE, .activate = function}, x, multiplier, NO_ID,
                        builder_width(b, multiplier == NO_ID ? x : multiplier));
}

value_id block_tokens(builder *b, uint32_t width) {
    b->token_table = bind_table(b, ROLE_TOKEN_TABLE, b->design.vocabulary, width);
    const op lookup = {.kind = OP_EMBED, .embed = {.table = b->token_table}};
    return block_scale(b, emit_unary(b, lookup, NO_ID, width), b->design.embedding_scale);
}

value_id block_positions(builder *b, uint32_t offset) {
    const embed_op lookup = {
        .table = bind_table(b, ROLE_POSITION_TABLE, b->design.context + offset, b->design.width),
        .by_position = true,
        .position_offset = offset};
    return emit_unary(b, (op){.kind = OP_EMBED, .embed = lookup}, NO_ID, b->design.width);
}

value_id block_add(builder *b, value_id x, value_id y) {
    return emit_binary(b, (op){.kind = OP_ADD}, x, y);
}

value_id block_norm_runs(builder *b, value_id x, weight_role role, uint32_t run) {
    norm_op norm = {.centered = b->design.centered_norms,
                    .width = run,
                    .epsilon = b->design.epsilon,
                    .weight = NO_ID,
                    .bias = NO_ID};
    if (!b->design.bare_norms && role != ROLE_NONE) {
        norm.weight = bind_vector(b, role, run);
        norm.bias = norm.centered ? bind_bias(b, role, run, true) : NO_ID;
    }
    return emit_unary(b, (op){.kind = OP_NORM, .norm = norm}, x, builder_width(b, x));
}

value_id block_norm(builder *b, value_id x, weight_role role) {
    return block_norm_runs(b, x, role, builder_width(b, x));
}

value_id block_add_normed(builder *b, value_id x, value_id change, weight_role role) {
    return block_add(b, x, block_norm(b, change, role));
}

/* Values are numbered as their ops while the layers are built. */
static bool is_rectified(const builder *b, value_id x) {
    const op *writer = x != NO_ID ? (const op *)b->ops.data + x : NULL;
    return builder_ok(b) && writer && writer->kind == OP_ACTIVATE &&
           writer->activate == ACTIVATION_RELU;
}

static value_id linear_where(builder *b, value_id x, value_id gates, weight_role role,
                             uint32_t outputs, bool biased) {
    matmul_op product = {.matrix = bind_matrix(b, role, outputs, builder_width(b, x)),
                         .scale = NO_ID};
    product.bias = bind_bias(b, role, outputs, biased);
    product.follows_relu = is_rectified(b, x);
    return builder_emit(b, (op){.kind = OP_MATMUL, .matmul = product}, x, gates, NO_ID, outputs);
}

value_id block_linear(builder *b, value_id x, weight_role role, uint32_t outputs, bool biased) {
    return linear_where(b, x, NO_ID, role, outputs, biased);
}

value_id block_split(builder *b, value_id x, split_op columns, uint32_t width) {
    return emit_unary(b, (op){.kind = OP_SPLIT, .split = columns}, x, width);
}

static value_id activate_and_project(builder *b, value_id x, value_id multiplier,
                                     weight_role down) {
    const value_id active = block_activate(b, b->design.activation, x, multiplier);
    return block_linear(b, active, down, b->design.width, b->design.ffn_bias);
}

value_id block_ffn(builder *b, value_id x) {
    const value_id up = block_linear(b, x, ROLE_UP, b->design.ffn_width, b->design.ffn_bias);
    return activate_and_project(b, up, NO_ID, ROLE_DOWN);
}

value_id block_gated(builder *b, value_id x, weight_role gate, uint32_t width) {
    const value_id gated = block_linear(b, x, gate, width, b->design.ffn_bias);
    const value_id gates = b->design.activation == ACTIVATION_RELU ? gated : NO_ID;
    const value_id up = linear_where(b, x, gates, gate + 1, width, b->design.ffn_bias);
    return activate_and_project(b, gated, up, gate + 2);
}

value_id block_gated_ffn(builder *b, value_id x) {
    const uint32_t width = b->design.ffn_width;
    if (!b->kind->names->modules[ROLE_GATE_UP]) {
        return block_gated(b, x, ROLE_GATE, width);
    }
    const value_id fused = block_linear(b, x, ROLE_GATE_UP, 2 * width, b->design.ffn_bias);
    const value_id gate =
        block_split(b, fused, (split_op){.first = 0, .run = width, .stride = width}, width);
    const value_id up =
        block_split(b, fused, (split_op){.first = width, .run = width, .stride = width}, width);
    return activate_and_project(b, gate, up, ROLE_DOWN);
}

void block_head(builder *b, value_id x) {
    const design *shape = &b->design;
    /* The head's input is far narrower than the logits. */
    x = shape->logit_divisor != 0 ? block_scale(b, x, 1 / shape->logit_divisor) : x;
    matmul_op product = {.matrix = bind_head(b, builder_width(b, x))};
    product.scale = shape->unit_head_rows ? bind_inverse_row_norms(b, product.matrix) : NO_ID;
    product.bias =
        shape->logit_divisor != 0 ? NO_ID : bind_bias(b, ROLE_HEAD, shape->vocabulary, false);
    x = emit_unary(b, (op){.kind = OP_MATMUL, .matmul = product}, x, shape->vocabulary);
    if (shape->logit_cap != 0) {
        const scale_op cap = {.factor = 1, .vector = NO_ID, .cap = shape->logit_cap};
        emit_unary(b, (op){.kind = OP_SCALE, .scale = cap}, x, shape->vocabulary);
    }
}
