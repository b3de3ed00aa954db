#include "model/binding.h"
#include "model/blocks/blocks.h"

#include <inttypes.h>
#include <math.h>

static bool is_local(const builder *b) {
    return design_has_window(&b->design, b->layer);
}

static uint32_t head_size(const builder *b) {
    return is_local(b) ? b->design.local.head_size : b->design.head_size;
}

static uint32_t kv_heads(const builder *b) {
    return is_local(b) ? b->design.local.kv_heads : b->design.kv_heads;
}

split_op block_qkv_columns(const builder *b, weight_role part, uint32_t *width) {
    const bool grouped = b->kind->grouped_qkv && !builder_reads_gguf(b);
    const uint32_t groups = grouped ? kv_heads(b) : 1;
    const uint32_t queries = b->design.heads / groups * head_size(b);
    const uint32_t keys = kv_heads(b) / groups * head_size(b);
    const split_op columns = {.first = part == ROLE_QUERY ? 0
                                       : part == ROLE_KEY ? queries
                                                          : queries + keys,
                              .run = part == ROLE_QUERY ? queries : keys,
                              .stride = queries + 2 * keys};
    *width = columns.run * groups;
    return columns;
}

static bool qkv_is_fused(const builder *b) {
    if (!builder_reads_gguf(b)) {
        return b->names.modules[ROLE_QKV] != NULL;
    }
    return !b->design.gated_attention &&
           (binding_exists(b, ROLE_QKV) ||
            (b->kind->gguf.fused_qkv && !binding_exists(b, ROLE_QUERY)));
}

/* GGUF says that keys are values by having no values. */
static bool keys_are_values(const builder *b) {
    return b->design.keys_are_values && !is_local(b) &&
           !(builder_reads_gguf(b) && binding_exists(b, ROLE_VALUE));
}

enum { QUERIES, KEYS, VALUES, PARTS };

/* Makes the first `count` parts. */
static void project_qkv(builder *b, value_id x, uint32_t count, value_id parts[PARTS]) {
    const design *shape = &b->design;
    const bool is_fused = qkv_is_fused(b);
    const uint32_t fused_width = (shape->heads + 2 * kv_heads(b)) * head_size(b);
    const value_id fused =
        is_fused ? block_linear(b, x, ROLE_QKV, fused_width, shape->qkv_bias) : NO_ID;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t width;
        const split_op columns = block_qkv_columns(b, ROLE_QUERY + i, &width);
        width *= shape->gated_attention && i == QUERIES ? 2 : 1;
        parts[i] = is_fused ? block_split(b, fused, columns, width)
                   : i == VALUES && keys_are_values(b)
                       ? parts[KEYS]
                       : block_linear(b, x, ROLE_QUERY + i, width, shape->qkv_bias);
    }
}

/* `computed` divisors come from config.json; GGUF has the `stored` role instead. */
static rope_frequencies frequencies(builder *b, const rope_settings *rope, const float *computed,
                                    weight_role stored) {
    return (rope_frequencies){.radians = rope_radians(&b->settings, rope, computed),
                              .divisors =
                                  stored != ROLE_NONE ? bind_vector(b, stored, rope->pairs) : NO_ID,
                              .magnitude = (float)rope->magnitude};
}

static value_id emit_angles(builder *b, bool local) {
    const rope_settings *rope = local ? &b->design.local.rope : &b->design.rope;
    const bool stored = builder_reads_gguf(b) && !local;
    angles_op angles;
    if (rope->scaling == ROPE_LONG || (stored && binding_exists(b, ROLE_ROPE_LONG_DIVISORS))) {
        angles.usual =
            frequencies(b, rope, rope->divisors, stored ? ROLE_ROPE_SHORT_DIVISORS : ROLE_NONE);
        angles.extended = frequencies(b, rope, rope->extended_divisors,
                                      stored ? ROLE_ROPE_LONG_DIVISORS : ROLE_NONE);
        b->model->extended_after = rope->original_context;
    } else {
        const bool divided =
            stored && (b->kind->gguf.needs_divisors || binding_exists(b, ROLE_ROPE_DIVISORS));
        angles.usual =
            frequencies(b, rope, rope->divisors, divided ? ROLE_ROPE_DIVISORS : ROLE_NONE);
        angles.extended = angles.usual;
    }
    return builder_emit(b, (op){.kind = OP_ANGLES, .angles = angles}, NO_ID, NO_ID, NO_ID,
                        2 * rope->pairs);
}

static value_id rotate(builder *b, value_id x) {
    const bool local = is_local(b) && b->design.local.rope.layer_type;
    if (b->angles[local] == NO_ID) {
        b->angles[local] = emit_angles(b, local);
    }
    const rope_op rope = {.head_size = head_size(b),
                          .adjacent = b->kind->gguf.adjacent_pairs && builder_reads_gguf(b)};
    return builder_emit(b, (op){.kind = OP_ROPE, .rope = rope}, x, b->angles[local], NO_ID,
                        builder_width(b, x));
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

/* Norms and positions for the first `count` parts. */
static void prepare_heads(builder *b, uint32_t count, value_id parts[PARTS]) {
    const design *shape = &b->design;
    const uint32_t turned = count < VALUES ? count : VALUES;
    for (uint32_t i = 0; shape->head_norms && i < turned; i++) {
        parts[i] = block_norm_runs(b, parts[i], ROLE_QUERY_NORM + i, head_size(b));
    }
    if (shape->value_norms && count == PARTS) {
        parts[VALUES] = block_norm_runs(b, parts[VALUES], ROLE_NONE, head_size(b));
    }
    for (uint32_t i = 0; shape->positions == POSITIONS_ROTARY && i < turned; i++) {
        parts[i] = rotate(b, parts[i]);
    }
    if (shape->positions == POSITIONS_ALIBI && !b->slopes) {
        b->slopes = alibi_slopes(b);
    }
}

/* A layer borrows from the last one of its kind that has a cache. */
static uint32_t choose_state(builder *b, bool borrows) {
    uint32_t *last = &b->last_state[is_local(b)];
    if (!borrows) {
        *last = ++b->model->state_count;
        return *last - 1;
    }
    if (*last == 0) {
        settings_refuse(&b->settings,
                        "layer %" PRIu32
                        " shares keys and values, but no earlier layer of its type "
                        "has any: the model's settings are damaged",
                        b->layer);
    }
    binding_pass_over(b, ROLE_KEY);
    binding_pass_over(b, ROLE_VALUE);
    binding_pass_over(b, ROLE_KEY_NORM);
    return *last - 1;
}

value_id block_attention(builder *b, value_id x) {
    const design *shape = &b->design;
    const uint32_t size = head_size(b), width = shape->heads * size;
    const bool borrows = design_borrows(shape, b->layer);
    value_id parts[PARTS] = {NO_ID, NO_ID, NO_ID}, gates = NO_ID;
    project_qkv(b, x, borrows ? 1 : PARTS, parts);
    if (shape->gated_attention) {
        gates = block_split(b, parts[QUERIES], (split_op){size, size, 2 * size}, width);
        parts[QUERIES] = block_split(b, parts[QUERIES], (split_op){0, size, 2 * size}, width);
    }
    prepare_heads(b, borrows ? 1 : PARTS, parts);
    const attention_op attention = {.state = choose_state(b, borrows),
                                    .heads = shape->heads,
                                    .kv_heads = kv_heads(b),
                                    .head_size = size,
                                    .window = is_local(b) ? shape->window : 0,
                                    .scale = b->attention_scale,
                                    .slopes = b->slopes,
                                    .cap = shape->attention_cap,
                                    .has_sinks = shape->sinks,
                                    .sinks = shape->sinks ? bind_vector(b, ROLE_SINKS, shape->heads)
                                                          : NO_ID};
    value_id mixed = builder_emit(b, (op){.kind = OP_ATTENTION, .attention = attention},
                                  parts[QUERIES], parts[KEYS], parts[VALUES], width);
    mixed = gates != NO_ID ? block_activate(b, ACTIVATION_SIGMOID, gates, mixed) : mixed;
    return block_linear(b, mixed, ROLE_ATTENTION_OUTPUT, shape->width, shape->output_bias);
}
