#include "model/blocks.h"

#include "model/binding.h"

#include <math.h>

static value_id emit_unary(builder *b, op step, value_id x, uint32_t width) {
    return builder_emit(b, step, x, NO_ID, NO_ID, width);
}

static value_id emit_binary(builder *b, op step, value_id x, value_id y) {
    return builder_emit(b, step, x, y, NO_ID, builder_width(b, x));
}

value_id block_tokens(builder *b, uint32_t width) {
    b->token_table = bind_table(b, ROLE_TOKEN_TABLE, b->design.vocabulary, width);
    return emit_unary(b, (op){.kind = OP_EMBED, .embed = {.table = b->token_table}}, NO_ID, width);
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

static value_id norm_runs(builder *b, value_id x, weight_role role, uint32_t run) {
    norm_op norm = {.centered = b->design.centered_norms,
                    .width = run,
                    .epsilon = b->design.epsilon,
                    .weight = NO_ID,
                    .bias = NO_ID};
    if (!b->design.bare_norms) {
        norm.weight = bind_vector(b, role, run);
        norm.bias = norm.centered ? bind_bias(b, role, run, true) : NO_ID;
    }
    return emit_unary(b, (op){.kind = OP_NORM, .norm = norm}, x, builder_width(b, x));
}

value_id block_norm(builder *b, value_id x, weight_role role) {
    return norm_runs(b, x, role, builder_width(b, x));
}

value_id block_linear(builder *b, value_id x, weight_role role, uint32_t outputs, bool biased) {
    matmul_op product = {.matrix = bind_matrix(b, role, outputs, builder_width(b, x)),
                         .scale = NO_ID};
    product.bias = bind_bias(b, role, outputs, biased);
    return emit_unary(b, (op){.kind = OP_MATMUL, .matmul = product}, x, outputs);
}

static value_id split(builder *b, value_id x, split_op columns, uint32_t width) {
    return emit_unary(b, (op){.kind = OP_SPLIT, .split = columns}, x, width);
}

split_op block_qkv_columns(const builder *b, weight_role part, uint32_t *width) {
    const design *shape = &b->design;
    const bool grouped = b->kind->grouped_qkv && b->source->format != FORMAT_GGUF;
    const uint32_t groups = grouped ? shape->kv_heads : 1;
    const uint32_t queries = shape->heads / groups * shape->head_size;
    const uint32_t keys = shape->kv_heads / groups * shape->head_size;
    const split_op columns = {.first = part == ROLE_QUERY ? 0
                                       : part == ROLE_KEY ? queries
                                                          : queries + keys,
                              .run = part == ROLE_QUERY ? queries : keys,
                              .stride = queries + 2 * keys};
    *width = columns.run * groups;
    return columns;
}

static void project_qkv(builder *b, value_id x, value_id parts[3]) {
    static const weight_role roles[3] = {ROLE_QUERY, ROLE_KEY, ROLE_VALUE};
    const design *shape = &b->design;
    const bool is_fused = b->source->format == FORMAT_GGUF
                              ? binding_exists(b, ROLE_QKV) ||
                                    (b->kind->gguf.fused_qkv && !binding_exists(b, ROLE_QUERY))
                              : b->names.modules[ROLE_QKV] != NULL;
    const uint32_t fused_width = (shape->heads + 2 * shape->kv_heads) * shape->head_size;
    const value_id fused =
        is_fused ? block_linear(b, x, ROLE_QKV, fused_width, shape->qkv_bias) : NO_ID;
    for (int i = 0; i < 3; i++) {
        uint32_t width;
        const split_op columns = block_qkv_columns(b, roles[i], &width);
        parts[i] = is_fused ? split(b, fused, columns, width)
                            : block_linear(b, x, roles[i], width, shape->qkv_bias);
    }
}

/* `computed` divisors come from config.json; GGUF has the `stored` role instead. */
static rope_frequencies frequencies(builder *b, const float *computed, weight_role stored,
                                    bool is_stored) {
    const rope_settings *rope = &b->design.rope;
    return (rope_frequencies){.radians = rope_radians(&b->settings, rope, computed),
                              .divisors = is_stored ? bind_vector(b, stored, rope->pairs) : NO_ID,
                              .magnitude = (float)rope->magnitude};
}

static value_id emit_angles(builder *b) {
    const rope_settings *rope = &b->design.rope;
    angles_op angles;
    if (rope->scaling == ROPE_LONG || binding_exists(b, ROLE_ROPE_LONG_DIVISORS)) {
        const bool is_stored = b->source->format == FORMAT_GGUF;
        angles.usual = frequencies(b, rope->divisors, ROLE_ROPE_SHORT_DIVISORS, is_stored);
        angles.extended =
            frequencies(b, rope->extended_divisors, ROLE_ROPE_LONG_DIVISORS, is_stored);
        b->model->extended_after = rope->original_context;
    } else {
        angles.usual = frequencies(b, rope->divisors, ROLE_ROPE_DIVISORS,
                                   binding_exists(b, ROLE_ROPE_DIVISORS));
        angles.extended = angles.usual;
    }
    return emit_unary(b, (op){.kind = OP_ANGLES, .angles = angles}, NO_ID, 2 * rope->pairs);
}

static value_id rotate(builder *b, value_id x) {
    if (b->angles == NO_ID) {
        b->angles = emit_angles(b);
    }
    const rope_op rope = {.head_size = b->design.head_size,
                          .adjacent =
                              b->kind->gguf.adjacent_pairs && b->source->format == FORMAT_GGUF};
    return emit_binary(b, (op){.kind = OP_ROPE, .rope = rope}, x, b->angles);
}

/* A geometric series over the largest power of two of heads; the other heads fall in between. */
static const float *alibi_slopes(builder *b) {
    const design *shape = &b->design;
    uint32_t series = 1;
    while (series * 2 <= shape->heads) {
        series *= 2;
    }
    const double scale = shape->alibi_before_scale ? b->attention_scale : 1;
    float *slopes = settings_alloc(&b->settings, shape->heads * sizeof *slopes);
    for (uint32_t head = 0; slopes && head < shape->heads; head++) {
        const double step = head < series ? head + 1 : head - series + 0.5;
        slopes[head] = (float)(scale * exp2(-shape->alibi_bias * step / series));
    }
    return slopes;
}

value_id block_attention(builder *b, value_id x) {
    const design *shape = &b->design;
    value_id parts[3];
    project_qkv(b, x, parts);
    value_id queries = parts[0], keys = parts[1];
    if (shape->head_norms) {
        queries = norm_runs(b, queries, ROLE_QUERY_NORM, shape->head_size);
        keys = norm_runs(b, keys, ROLE_KEY_NORM, shape->head_size);
    }
    if (shape->positions == POSITIONS_ROTARY) {
        queries = rotate(b, queries);
        keys = rotate(b, keys);
    } else if (shape->positions == POSITIONS_ALIBI && !b->slopes) {
        b->slopes = alibi_slopes(b);
    }
    const bool windowed = !shape->window_layer || shape->window_layer[b->layer];
    const attention_op attention = {.state = b->model->state_count++,
                                    .heads = shape->heads,
                                    .kv_heads = shape->kv_heads,
                                    .head_size = shape->head_size,
                                    .window = windowed ? shape->window : 0,
                                    .scale = b->attention_scale,
                                    .slopes = b->slopes};
    const value_id mixed = builder_emit(b, (op){.kind = OP_ATTENTION, .attention = attention},
                                        queries, keys, parts[2], builder_width(b, queries));
    return block_linear(b, mixed, ROLE_ATTENTION_OUTPUT, shape->width, shape->output_bias);
}

static value_id activate_and_project(builder *b, value_id x, value_id multiplier) {
    const op activate = {.kind = OP_ACTIVATE, .activate = b->design.activation};
    return block_linear(b, emit_binary(b, activate, x, multiplier), ROLE_DOWN, b->design.width,
                        b->design.ffn_bias);
}

value_id block_ffn(builder *b, value_id x) {
    const value_id up = block_linear(b, x, ROLE_UP, b->design.ffn_width, b->design.ffn_bias);
    return activate_and_project(b, up, NO_ID);
}

value_id block_gated_ffn(builder *b, value_id x) {
    const uint32_t width = b->design.ffn_width;
    const bool biased = b->design.ffn_bias;
    value_id gate, up;
    if (b->kind->names->modules[ROLE_GATE_UP]) {
        const value_id fused = block_linear(b, x, ROLE_GATE_UP, 2 * width, biased);
        gate = split(b, fused, (split_op){.first = 0, .run = width, .stride = width}, width);
        up = split(b, fused, (split_op){.first = width, .run = width, .stride = width}, width);
    } else {
        gate = block_linear(b, x, ROLE_GATE, width, biased);
        up = block_linear(b, x, ROLE_UP, width, biased);
    }
    return activate_and_project(b, gate, up);
}

void block_head(builder *b, value_id x) {
    matmul_op product = {.matrix = bind_head(b, builder_width(b, x))};
    product.scale = b->design.unit_head_rows ? bind_inverse_row_norms(b, product.matrix) : NO_ID;
    product.bias = bind_bias(b, ROLE_HEAD, b->design.vocabulary, false);
    emit_unary(b, (op){.kind = OP_MATMUL, .matmul = product}, x, b->design.vocabulary);
}
