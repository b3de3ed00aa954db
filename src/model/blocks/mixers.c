/* The blocks in which tokens look at earlier ones: attention, and the gated delta net. */
#include "model/blocks/blocks.h"

#include <math.h>

SplitOp block_qkv_columns(const Builder *builder, const LayerConfig *layer, WeightRole part,
                          uint32_t *width) {
    const bool grouped = builder->architecture->grouped_qkv && !builder_reads_gguf(builder);
    const uint32_t groups = grouped ? layer->kv_heads : 1;
    const uint32_t queries = layer->heads / groups * layer->head_size;
    const uint32_t keys = layer->kv_heads / groups * layer->head_size;
    const uint32_t first = part == ROLE_QUERY ? 0 : part == ROLE_KEY ? queries : queries + keys;
    const uint32_t run = part == ROLE_QUERY ? queries : keys;
    *width = run * groups;
    return (SplitOp){first, run, queries + 2 * keys};
}

static bool qkv_is_fused(const Builder *builder) {
    if (!builder_reads_gguf(builder)) {
        return builder->names.modules[ROLE_QKV] != NULL;
    }
    return !builder->config.gated_attention &&
           (binding_exists(builder, ROLE_QKV) ||
            (builder->architecture->gguf.fused_qkv && !binding_exists(builder, ROLE_QUERY)));
}

/* A GGUF file shows that a layer's keys are also its values by having no value projection. */
static bool keys_are_values(const Builder *builder) {
    return builder_layer(builder)->keys_are_values &&
           !(builder_reads_gguf(builder) && binding_exists(builder, ROLE_VALUE));
}

enum { QUERIES, KEYS, VALUES, PARTS };

/* A layer that shares a KV cache makes only the queries. */
static void project_qkv(Builder *builder, ValueId x, ValueId parts[PARTS]) {
    const LayerConfig *layer = builder_layer(builder);
    const ModelConfig *config = &builder->config;
    const bool is_fused = qkv_is_fused(builder);
    const uint32_t fused_width = (layer->heads + 2 * layer->kv_heads) * layer->head_size;
    const ValueId fused =
        is_fused ? block_linear(builder, x, ROLE_QKV, fused_width, config->attention_bias) : NO_ID;
    for (uint32_t i = 0; i < (layer->shares_kv ? KEYS : PARTS); i++) {
        uint32_t width;
        const SplitOp columns = block_qkv_columns(builder, layer, ROLE_QUERY + i, &width);
        width *= config->gated_attention && i == QUERIES ? 2 : 1;
        parts[i] = is_fused ? block_split(builder, fused, columns, width)
                   : i == VALUES && keys_are_values(builder)
                       ? parts[KEYS]
                       : block_linear(builder, x, ROLE_QUERY + i, width, config->attention_bias);
    }
}

/* RoPE's frequencies are divided by `computed`, if given, and by the tensor of role `stored`. */
static RopeFrequencies frequencies(Builder *builder, const RopeSettings *rope,
                                   const float *computed, WeightRole stored) {
    return (RopeFrequencies){
        .radians = rope_radians(&builder->settings, rope, computed),
        .divisors = stored != ROLE_NONE ? bind_vector(builder, stored, rope->pairs) : NO_ID,
        .magnitude = (float)rope->magnitude};
}

static ValueId emit_angles(Builder *builder, const RopeSettings *rope, bool local) {
    const bool stored = builder_reads_gguf(builder) && !local;
    AnglesOp angles = {.position_offset = builder->config.position_offset};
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
    const Op op = {.kind = OP_ANGLES, .input = GRAPH_INPUT_POSITIONS, .angles = angles};
    return builder_emit(builder, op, NO_ID, NO_ID, NO_ID, 2 * rope->pairs);
}

static ValueId rotate(Builder *builder, ValueId x) {
    const LayerConfig *layer = builder_layer(builder);
    const bool local = layer->rope == &builder->config.local.rope;
    if (builder->angles[local] == NO_ID) {
        builder->angles[local] = emit_angles(builder, layer->rope, local);
    }
    const RopeOp rope = {.head_size = layer->head_size,
                         .adjacent = builder->architecture->gguf.adjacent_pairs &&
                                     builder_reads_gguf(builder)};
    return builder_emit(builder, (Op){.kind = OP_ROPE, .rope = rope}, x, builder->angles[local],
                        NO_ID, builder_width(builder, x));
}

/* ALiBi's slopes form a geometric series over the largest power of two of heads. The remaining
 * heads get slopes halfway between those. */
static const float *alibi_slopes(Builder *builder) {
    const LayerConfig *layer = builder_layer(builder);
    const ModelConfig *config = &builder->config;
    const uint32_t series = 1U << ilogb(layer->heads);
    const double scale = config->alibi_before_scale ? layer->attention_scale : 1;
    float *slopes = settings_alloc(&builder->settings, layer->heads * sizeof *slopes);
    for (uint32_t head = 0; slopes && head < layer->heads; head++) {
        const double step = head < series ? head + 1 : head - series + 0.5;
        slopes[head] = (float)(scale * exp2(-config->alibi_bias * step / series));
    }
    return slopes;
}

static void prepare_heads(Builder *builder, ValueId parts[PARTS]) {
    const LayerConfig *layer = builder_layer(builder);
    const ModelConfig *config = &builder->config;
    const uint32_t count = layer->shares_kv ? KEYS : VALUES;
    for (uint32_t i = 0; config->head_norms && i < count; i++) {
        parts[i] = block_norm_groups(builder, parts[i], ROLE_QUERY_NORM + i, layer->head_size);
    }
    if (config->value_norms && !layer->shares_kv) {
        parts[VALUES] = block_norm_groups(builder, parts[VALUES], ROLE_NONE, layer->head_size);
    }
    for (uint32_t i = 0; layer->rope && i < count; i++) {
        parts[i] = rotate(builder, parts[i]);
    }
    if (config->positions == POSITIONS_ALIBI && !builder->slopes) {
        builder->slopes = alibi_slopes(builder);
    }
}

static uint32_t choose_state(Builder *builder, const LayerConfig *layer) {
    if (!layer->shares_kv || !builder_ok(builder)) {
        return builder->graph->state_count++;
    }
    binding_ignore(builder, ROLE_KEY);
    binding_ignore(builder, ROLE_VALUE);
    binding_ignore(builder, ROLE_KEY_NORM);
    const Op *owner = builder->ops.data;
    while (owner->layer != layer->kv_layer || !op_stores_pages(owner)) {
        owner++;
    }
    return op_state(owner);
}

static ValueId attention(Builder *builder, ValueId x) {
    const LayerConfig *layer = builder_layer(builder);
    const ModelConfig *config = &builder->config;
    const uint32_t size = layer->head_size, width = layer->heads * size;
    ValueId parts[PARTS] = {NO_ID, NO_ID, NO_ID}, gates = NO_ID;
    project_qkv(builder, x, parts);
    if (config->gated_attention) {
        gates = block_split(builder, parts[QUERIES], (SplitOp){size, size, 2 * size}, width);
        parts[QUERIES] = block_split(builder, parts[QUERIES], (SplitOp){0, size, 2 * size}, width);
    }
    prepare_heads(builder, parts);
    const AttentionOp parameters = {
        .state = choose_state(builder, layer),
        .heads = layer->heads,
        .kv_heads = layer->kv_heads,
        .head_size = size,
        .window = layer->window,
        .scale = layer->attention_scale,
        .slopes = builder->slopes,
        .cap = config->attention_cap,
        .has_sinks = config->sinks,
        .skips_first = layer->skips_first,
        .sinks = config->sinks ? bind_vector(builder, ROLE_SINKS, layer->heads) : NO_ID};
    ValueId mixed = builder_emit(builder, (Op){.kind = OP_ATTENTION, .attention = parameters},
                                 parts[QUERIES], parts[KEYS], parts[VALUES], width);
    mixed = gates != NO_ID ? block_activate(builder, ACTIVATION_SIGMOID, gates, mixed) : mixed;
    return block_linear(builder, mixed, ROLE_ATTENTION_OUTPUT, config->width,
                        config->attention_bias && !config->unbiased_output);
}

void block_store_kv(Builder *builder, ValueId x) {
    const LayerConfig *layer = builder_layer(builder);
    const uint32_t width = layer->kv_heads * layer->head_size;
    const bool biased = builder->config.attention_bias;
    ValueId keys = block_linear(builder, x, ROLE_KEY, width, biased);
    const ValueId values = block_linear(builder, x, ROLE_VALUE, width, biased);
    keys = rotate(builder, block_norm_groups(builder, keys, ROLE_KEY_NORM, layer->head_size));
    const AttentionOp store = {.state = builder->graph->state_count++,
                               .heads = layer->heads,
                               .kv_heads = layer->kv_heads,
                               .head_size = layer->head_size,
                               .sinks = NO_ID};
    builder_emit(builder, (Op){.kind = OP_ATTENTION, .attention = store}, NO_ID, keys, values, 1);
}

static ValueId convolve(Builder *builder, ValueId x) {
    ConvolveOp step = {.state = builder->graph->state_count++,
                       .columns = builder_width(builder, x),
                       .taps = builder->config.delta.taps};
    step.kernel = bind_rows(builder, BOUND_VECTOR, ROLE_DELTA_KERNEL, ROLE_DELTA_KERNEL,
                            step.columns, step.taps, &(TensorCut){0});
    return builder_emit(builder, (Op){.kind = OP_CONVOLVE, .convolve = step}, x, NO_ID, NO_ID,
                        step.columns);
}

typedef struct Projection {
    WeightRole role;
    uint32_t width;
    ValueId result;
} Projection;

/* Applies two projections to `x`, which the tensor of role `fused` may hold one after the other. */
static void project_pair(Builder *builder, ValueId x, WeightRole fused, Projection pair[2]) {
    const uint32_t width = pair[0].width + pair[1].width;
    const bool is_fused = binding_exists(builder, fused);
    const ValueId both = is_fused ? block_linear(builder, x, fused, width, false) : NO_ID;
    for (uint32_t i = 0; i < 2; i++) {
        const SplitOp columns = {i * pair[0].width, pair[i].width, width};
        pair[i].result = is_fused ? block_split(builder, both, columns, pair[i].width)
                                  : block_linear(builder, x, pair[i].role, pair[i].width, false);
    }
}

static ValueId delta_net(Builder *builder, ValueId x) {
    const DeltaNetConfig *shape = &builder->config.delta;
    const uint32_t keys = shape->key_heads * shape->key_size;
    const uint32_t values = shape->value_heads * shape->value_size;
    Projection wide[] = {{ROLE_DELTA_QKV, .width = 2 * keys + values},
                         {ROLE_DELTA_GATE, .width = values}};
    Projection narrow[] = {{ROLE_DELTA_RATE, .width = shape->value_heads},
                           {ROLE_DELTA_DECAY, .width = shape->value_heads}};
    project_pair(builder, x, ROLE_DELTA_QKV_GATE, wide);
    project_pair(builder, x, ROLE_DELTA_RATE_DECAY, narrow);
    const ValueId gates = wide[1].result, rate = narrow[0].result, decay = narrow[1].result;
    const ValueId mixed = convolve(builder, wide[0].result);
    /* llama.cpp's converter reorders the value heads, so in GGUF the key heads are tiled. */
    DeltaNetOp net = {.state = builder->graph->state_count++,
                      .key_heads = shape->key_heads,
                      .value_heads = shape->value_heads,
                      .key_size = shape->key_size,
                      .value_size = shape->value_size,
                      .tiled = builder_reads_gguf(builder)};
    net.decay_rate = bind_vector(builder, ROLE_DELTA_DECAY_RATE, shape->value_heads);
    net.decay_bias = bind_vector(builder, ROLE_DELTA_DECAY_BIAS, shape->value_heads);
    const ValueId recalled = builder_emit(builder, (Op){.kind = OP_DELTA_NET, .delta_net = net},
                                          mixed, decay, rate, values);
    const ValueId normed = block_norm_groups(builder, recalled, ROLE_DELTA_NORM, shape->value_size);
    return block_linear(builder, block_activate(builder, ACTIVATION_SILU, gates, normed),
                        ROLE_DELTA_OUTPUT, builder->config.width, false);
}

ValueId block_mixer(Builder *builder, ValueId x) {
    return builder_layer(builder)->mixer == MIXER_DELTA_NET ? delta_net(builder, x)
                                                            : attention(builder, x);
}
