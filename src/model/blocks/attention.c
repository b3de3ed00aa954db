#include "model/binding.h"
#include "model/blocks/blocks.h"

#include <inttypes.h>
#include <math.h>

static bool is_local(const Builder *builder) {
    return config_has_window(&builder->config, builder->layer);
}

static uint32_t head_size(const Builder *builder) {
    return is_local(builder) ? builder->config.local.head_size : builder->config.head_size;
}

static uint32_t kv_heads(const Builder *builder) {
    return is_local(builder) ? builder->config.local.kv_heads : builder->config.kv_heads;
}

SplitOp block_qkv_columns(const Builder *builder, WeightRole part, uint32_t *width) {
    const bool grouped = builder->architecture->grouped_qkv && !builder_reads_gguf(builder);
    const uint32_t groups = grouped ? kv_heads(builder) : 1;
    const uint32_t queries = builder->config.heads / groups * head_size(builder);
    const uint32_t keys = kv_heads(builder) / groups * head_size(builder);
    const SplitOp columns = {.first = part == ROLE_QUERY ? 0
                                      : part == ROLE_KEY ? queries
                                                         : queries + keys,
                             .run = part == ROLE_QUERY ? queries : keys,
                             .stride = queries + 2 * keys};
    *width = columns.run * groups;
    return columns;
}

static bool qkv_is_fused(const Builder *builder) {
    if (!builder_reads_gguf(builder)) {
        return builder->names.modules[ROLE_QKV] != NULL;
    }
    return !builder->config.gated_attention &&
           (binding_exists(builder, ROLE_QKV) ||
            (builder->architecture->gguf.fused_qkv && !binding_exists(builder, ROLE_QUERY)));
}

/* GGUF says that keys are values by having no values. */
static bool keys_are_values(const Builder *builder) {
    return builder->config.keys_are_values && !is_local(builder) &&
           !(builder_reads_gguf(builder) && binding_exists(builder, ROLE_VALUE));
}

enum { QUERIES, KEYS, VALUES, PARTS };

/* Makes the first `count` parts. */
static void project_qkv(Builder *builder, ValueId x, uint32_t count, ValueId parts[PARTS]) {
    const ModelConfig *config = &builder->config;
    const bool is_fused = qkv_is_fused(builder);
    const uint32_t fused_width = (config->heads + 2 * kv_heads(builder)) * head_size(builder);
    const ValueId fused =
        is_fused ? block_linear(builder, x, ROLE_QKV, fused_width, config->qkv_bias) : NO_ID;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t width;
        const SplitOp columns = block_qkv_columns(builder, ROLE_QUERY + i, &width);
        width *= config->gated_attention && i == QUERIES ? 2 : 1;
        parts[i] = is_fused ? block_split(builder, fused, columns, width)
                   : i == VALUES && keys_are_values(builder)
                       ? parts[KEYS]
                       : block_linear(builder, x, ROLE_QUERY + i, width, config->qkv_bias);
    }
}

/* `computed` divisors come from config.json; GGUF has the `stored` role instead. */
static RopeFrequencies frequencies(Builder *builder, const RopeSettings *rope,
                                   const float *computed, WeightRole stored) {
    return (RopeFrequencies){
        .radians = rope_radians(&builder->settings, rope, computed),
        .divisors = stored != ROLE_NONE ? bind_vector(builder, stored, rope->pairs) : NO_ID,
        .magnitude = (float)rope->magnitude};
}

static ValueId emit_angles(Builder *builder, bool local) {
    const RopeSettings *rope = local ? &builder->config.local.rope : &builder->config.rope;
    const bool stored = builder_reads_gguf(builder) && !local;
    AnglesOp angles;
    if (rope->scaling == ROPE_LONG ||
        (stored && binding_exists(builder, ROLE_ROPE_LONG_DIVISORS))) {
        angles.usual = frequencies(builder, rope, rope->divisors,
                                   stored ? ROLE_ROPE_SHORT_DIVISORS : ROLE_NONE);
        angles.extended = frequencies(builder, rope, rope->extended_divisors,
                                      stored ? ROLE_ROPE_LONG_DIVISORS : ROLE_NONE);
        builder->graph->extended_after = rope->original_context;
    } else {
        const bool divided = stored && (builder->architecture->gguf.needs_divisors ||
                                        binding_exists(builder, ROLE_ROPE_DIVISORS));
        angles.usual =
            frequencies(builder, rope, rope->divisors, divided ? ROLE_ROPE_DIVISORS : ROLE_NONE);
        angles.extended = angles.usual;
    }
    return builder_emit(builder,
                        (Op){.kind = OP_ANGLES, .input = GRAPH_INPUT_POSITIONS, .angles = angles},
                        NO_ID, NO_ID, NO_ID, 2 * rope->pairs);
}

static ValueId rotate(Builder *builder, ValueId x) {
    const bool local = is_local(builder) && builder->config.local.rope.layer_type;
    if (builder->angles[local] == NO_ID) {
        builder->angles[local] = emit_angles(builder, local);
    }
    const RopeOp rope = {.head_size = head_size(builder),
                         .adjacent = builder->architecture->gguf.adjacent_pairs &&
                                     builder_reads_gguf(builder)};
    return builder_emit(builder, (Op){.kind = OP_ROPE, .rope = rope}, x, builder->angles[local],
                        NO_ID, builder_width(builder, x));
}

/* A geometric series over the largest power of two of heads; the other heads fall in between. */
static const float *alibi_slopes(Builder *builder) {
    const ModelConfig *config = &builder->config;
    uint32_t series = 1;
    while (series * 2 <= config->heads) {
        series *= 2;
    }
    const double scale = config->alibi_before_scale ? builder->attention_scale : 1;
    float *slopes = settings_alloc(&builder->settings, config->heads * sizeof *slopes);
    for (uint32_t head = 0; slopes && head < config->heads; head++) {
        const double step = head < series ? head + 1 : head - series + 0.5;
        slopes[head] = (float)(scale * exp2(-config->alibi_bias * step / series));
    }
    return slopes;
}

/* Norms and positions for the first `count` parts. */
static void prepare_heads(Builder *builder, uint32_t count, ValueId parts[PARTS]) {
    const ModelConfig *config = &builder->config;
    const uint32_t turned = count < VALUES ? count : VALUES;
    for (uint32_t i = 0; config->head_norms && i < turned; i++) {
        parts[i] = block_norm_runs(builder, parts[i], ROLE_QUERY_NORM + i, head_size(builder));
    }
    if (config->value_norms && count == PARTS) {
        parts[VALUES] = block_norm_runs(builder, parts[VALUES], ROLE_NONE, head_size(builder));
    }
    for (uint32_t i = 0; config->positions == POSITIONS_ROTARY && i < turned; i++) {
        parts[i] = rotate(builder, parts[i]);
    }
    if (config->positions == POSITIONS_ALIBI && !builder->slopes) {
        builder->slopes = alibi_slopes(builder);
    }
}

/* A layer borrows from the last one of its kind that has a cache. */
static uint32_t choose_state(Builder *builder, bool borrows) {
    uint32_t *last = &builder->last_state[is_local(builder)];
    if (!borrows) {
        *last = ++builder->graph->state_count;
        return *last - 1;
    }
    if (*last == 0) {
        settings_refuse(&builder->settings,
                        "layer %" PRIu32
                        " shares keys and values, but no earlier layer of its type "
                        "has any: the model's settings are damaged",
                        builder->layer);
    }
    binding_pass_over(builder, ROLE_KEY);
    binding_pass_over(builder, ROLE_VALUE);
    binding_pass_over(builder, ROLE_KEY_NORM);
    return *last - 1;
}

ValueId block_attention(Builder *builder, ValueId x) {
    const ModelConfig *config = &builder->config;
    const uint32_t size = head_size(builder), width = config->heads * size;
    const bool borrows = config_borrows(config, builder->layer);
    ValueId parts[PARTS] = {NO_ID, NO_ID, NO_ID}, gates = NO_ID;
    project_qkv(builder, x, borrows ? 1 : PARTS, parts);
    if (config->gated_attention) {
        gates = block_split(builder, parts[QUERIES], (SplitOp){size, size, 2 * size}, width);
        parts[QUERIES] = block_split(builder, parts[QUERIES], (SplitOp){0, size, 2 * size}, width);
    }
    prepare_heads(builder, borrows ? 1 : PARTS, parts);
    const AttentionOp attention = {
        .state = choose_state(builder, borrows),
        .heads = config->heads,
        .kv_heads = kv_heads(builder),
        .head_size = size,
        .window = is_local(builder) ? config->window : 0,
        .scale = builder->attention_scale,
        .slopes = builder->slopes,
        .cap = config->attention_cap,
        .has_sinks = config->sinks,
        .sinks = config->sinks ? bind_vector(builder, ROLE_SINKS, config->heads) : NO_ID};
    ValueId mixed = builder_emit(builder, (Op){.kind = OP_ATTENTION, .attention = attention},
                                 parts[QUERIES], parts[KEYS], parts[VALUES], width);
    mixed = gates != NO_ID ? block_activate(builder, ACTIVATION_SIGMOID, gates, mixed) : mixed;
    return block_linear(builder, mixed, ROLE_ATTENTION_OUTPUT, config->width, config->output_bias);
}
