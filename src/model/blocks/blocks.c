#include "model/blocks/blocks.h"

static ValueId emit_unary(Builder *builder, Op op, ValueId x, uint32_t width) {
    return builder_emit(builder, op, x, NO_ID, NO_ID, width);
}

ValueId block_scale_by(Builder *builder, ValueId x, VectorId vector, float factor) {
    const Op scale = {.kind = OP_SCALE, .scale = {.factor = factor, .vector = vector}};
    return emit_unary(builder, scale, x, builder_width(builder, x));
}

ValueId block_scale(Builder *builder, ValueId x, float factor) {
    return factor == 0 || factor == 1 ? x : block_scale_by(builder, x, NO_ID, factor);
}

ValueId block_activate(Builder *builder, Activation function, ValueId x, ValueId multiplier) {
    return builder_emit(builder, (Op){.kind = OP_ACTIVATE, .activate = function}, x, multiplier,
                        NO_ID, builder_width(builder, multiplier == NO_ID ? x : multiplier));
}

ValueId block_lookup(Builder *builder, GraphInput input, EmbedOp table, uint32_t width) {
    return emit_unary(builder, (Op){OP_EMBED, .input = input, .embed = table}, NO_ID, width);
}

ValueId block_tokens(Builder *builder, uint32_t width) {
    builder->token_table = bind_table(builder, ROLE_TOKEN_TABLE, builder->config.vocabulary, width);
    const ValueId x =
        block_lookup(builder, GRAPH_INPUT_TOKENS, (EmbedOp){builder->token_table, 0}, width);
    return block_scale(builder, x, builder->config.embedding_scale);
}

ValueId block_positions(Builder *builder, uint32_t offset) {
    const uint32_t rows = builder->config.context + offset, width = builder->config.width;
    const MatrixId table = bind_table(builder, ROLE_POSITION_TABLE, rows, width);
    return block_lookup(builder, GRAPH_INPUT_POSITIONS, (EmbedOp){table, offset}, width);
}

ValueId block_add(Builder *builder, ValueId x, ValueId y) {
    return builder_emit(builder, (Op){.kind = OP_ADD}, x, y, NO_ID, builder_width(builder, x));
}

ValueId block_norm_groups(Builder *builder, ValueId x, WeightRole role, uint32_t run) {
    NormOp norm = {.centered = builder->config.centered_norms,
                   .width = run,
                   .epsilon = builder->config.epsilon,
                   .weight = NO_ID,
                   .bias = NO_ID};
    if (!builder->config.bare_norms && role != ROLE_NONE) {
        norm.weight = bind_vector(builder, role, run);
        norm.bias = norm.centered ? bind_bias(builder, role, run, true) : NO_ID;
    }
    return emit_unary(builder, (Op){.kind = OP_NORM, .norm = norm}, x, builder_width(builder, x));
}

ValueId block_norm(Builder *builder, ValueId x, WeightRole role) {
    return block_norm_groups(builder, x, role, builder_width(builder, x));
}

ValueId block_add_normed(Builder *builder, ValueId x, ValueId update, WeightRole role) {
    return block_add(builder, x, block_norm(builder, update, role));
}

ValueId block_linear_gated(Builder *builder, ValueId x, ValueId gates, WeightRole role,
                           uint32_t outputs, bool biased) {
    MatmulOp product = {.matrix = bind_matrix(builder, role, outputs, builder_width(builder, x))};
    /* Gemma 4 stores a vector for the router's input under the name of the router's scale. */
    product.scale = role != ROLE_ROUTER ? bind_matrix_scale(builder, role, outputs) : NO_ID;
    product.bias = bind_bias(builder, role, outputs, biased);
    const Op *writer = builder_writer(builder, x);
    product.follows_relu =
        writer && writer->kind == OP_ACTIVATE && writer->activate == ACTIVATION_RELU;
    if (product.follows_relu) {
        bind_sparse_input(builder, product.matrix);
    }
    return builder_emit(builder, (Op){.kind = OP_MATMUL, .matmul = product}, x, gates, NO_ID,
                        outputs);
}

ValueId block_linear(Builder *builder, ValueId x, WeightRole role, uint32_t outputs, bool biased) {
    return block_linear_gated(builder, x, NO_ID, role, outputs, biased);
}

ValueId block_split(Builder *builder, ValueId x, SplitOp columns, uint32_t width) {
    return emit_unary(builder, (Op){.kind = OP_SPLIT, .split = columns}, x, width);
}

ValueId block_concat(Builder *builder, ValueId x, ValueId y) {
    return builder_emit(builder, (Op){.kind = OP_CONCAT}, x, y, NO_ID,
                        builder_width(builder, x) + builder_width(builder, y));
}

ValueId block_recall(Builder *builder, bool in_passes) {
    return emit_unary(builder, (Op){.kind = OP_RECALL}, in_passes ? builder->hidden : NO_ID,
                      builder_width(builder, builder->hidden));
}

void block_name_output(const Builder *builder, ValueId x, GraphOutput name) {
    if (builder_ok(builder)) {
        builder_writer(builder, x)->output = name;
    }
}

void block_head(Builder *builder, ValueId x) {
    const ModelConfig *config = &builder->config;
    builder->hidden = builder->first_head_op == 0 ? x : builder->hidden;
    /* Dividing the head's input costs far less than dividing the logits. */
    const bool divided = config->logit_divisor != 0;
    x = divided ? block_scale(builder, x, 1 / config->logit_divisor) : x;
    MatmulOp product = {.matrix = bind_head(builder, builder_width(builder, x))};
    product.scale = config->unit_head_rows
                        ? bind_inverse_row_norms(builder, product.matrix)
                        : bind_matrix_scale(builder, ROLE_HEAD, config->vocabulary);
    product.bias = divided ? NO_ID : bind_bias(builder, ROLE_HEAD, config->vocabulary, false);
    x = emit_unary(builder, (Op){.kind = OP_MATMUL, .matmul = product}, x, config->vocabulary);
    if (config->logit_cap != 0) {
        const ScaleOp cap = {.factor = 1, .vector = NO_ID, .cap = config->logit_cap};
        x = emit_unary(builder, (Op){.kind = OP_SCALE, .scale = cap}, x, config->vocabulary);
    }
    block_name_output(builder, x, GRAPH_OUTPUT_LOGITS);
}
