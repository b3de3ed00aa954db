/* A layer's feed-forward network (FFN): dense, a mixture of experts, or sparse neurons. */
#include "model/blocks/blocks.h"

#include <float.h>

static ValueId activate_and_project(Builder *builder, ValueId x, ValueId multiplier,
                                    WeightRole down) {
    const ValueId active = block_activate(builder, builder->config.activation, x, multiplier);
    return block_linear(builder, active, down, builder->config.width, builder->config.ffn_bias);
}

ValueId block_gated(Builder *builder, ValueId x, WeightRole gate, uint32_t width) {
    const ValueId gated = block_linear(builder, x, gate, width, builder->config.ffn_bias);
    const ValueId gates = builder->config.activation == ACTIVATION_RELU ? gated : NO_ID;
    const ValueId up =
        block_linear_gated(builder, x, gates, gate + 1, width, builder->config.ffn_bias);
    return activate_and_project(builder, gated, up, gate + 2);
}

static ValueId dense_ffn(Builder *builder, ValueId x) {
    const uint32_t width = builder_layer(builder)->ffn_width;
    const bool biased = builder->config.ffn_bias;
    if (builder->config.ungated_ffn) {
        const ValueId up = block_linear(builder, x, ROLE_UP, width, biased);
        return activate_and_project(builder, up, NO_ID, ROLE_DOWN);
    }
    if (!builder->architecture->names->modules[ROLE_GATE_UP]) {
        return block_gated(builder, x, ROLE_GATE, width);
    }
    const ValueId fused = block_linear(builder, x, ROLE_GATE_UP, 2 * width, biased);
    const ValueId gate = block_split(builder, fused, (SplitOp){0, width, width}, width);
    const ValueId up = block_split(builder, fused, (SplitOp){width, width, width}, width);
    return activate_and_project(builder, gate, up, ROLE_DOWN);
}

/* ---- Experts ----
 *
 * A checkpoint has either a module for each matrix of each expert, or tensors that stack all of a
 * layer's experts. In a stack, gate and up may be fused, and the matrices may be transposed. */

typedef struct ExpertMatrix {
    WeightRole role, stored_as;
    uint32_t rows, columns;
    AxisCut fused;
} ExpertMatrix;

static ExpertMatrix describe_matrix(const Builder *builder, uint32_t which) {
    const uint32_t outer = builder->config.width, inner = builder->config.experts.width;
    const WeightRole role = ROLE_EXPERT_GATE + which;
    if (which == EXPERT_DOWN) {
        return (ExpertMatrix){role, role, outer, inner, {0}};
    }
    if (!binding_exists(builder, ROLE_EXPERT_GATE_UP) && builder->names.modules[role]) {
        return (ExpertMatrix){role, role, inner, outer, {0}};
    }
    const bool interleaved =
        builder->architecture->interleaved_experts && !builder_reads_gguf(builder);
    return (ExpertMatrix){role, ROLE_EXPERT_GATE_UP, inner, outer, {2, which, interleaved}};
}

/* No setting says whether stacked experts are transposed, so the down matrix's shape decides. If
 * that is square, the shape of the gate's tensor decides: fused with up, it has twice the rows. */
static bool stacks_are_transposed(const Builder *builder) {
    const bool by_down = builder->config.width != builder->config.experts.width;
    const ExpertMatrix matrix = describe_matrix(builder, by_down ? EXPERT_DOWN : EXPERT_GATE);
    const Tensor *stack = binding_find(builder, matrix.stored_as, ".weight");
    return !builder_reads_gguf(builder) && stack && stack->rank == 3 &&
           stack->shape[1] == matrix.columns && stack->shape[2] != matrix.columns;
}

static void refuse_mixed_types(Builder *builder, const Weight *first, const Weight *other) {
    if (first->format.type != other->format.type || first->format.group != other->format.group ||
        first->layout != other->layout) {
        settings_refuse(
            &builder->settings,
            "tensors %.200s and %.200s are stored in different ways, but the experts of "
            "a layer must be alike: use a version that is quantised evenly",
            first->name, other->name);
    }
}

/* Experts cannot reorder their columns. GPTQ stores a column order even when it is the identity, so
 * the order is dropped if desc_act is false, and refused otherwise. */
static void drop_column_order(Builder *builder, Weight *weight) {
    const Value *reordered = value_get(builder->checkpoint->packing, "desc_act");
    if (weight->column_groups && weight->format.group < weight->format.columns &&
        (!reordered || reordered->kind != VALUE_BOOL || reordered->boolean)) {
        settings_refuse(&builder->settings,
                        "tensor %.200s reorders an expert's columns (desc_act), which is not "
                        "supported: use a version without act-order, or an AWQ or GGUF one",
                        weight->column_groups->name);
    }
    weight->column_groups = NULL;
}

/* Binds matrix `which` (gate, up or down) of a layer's experts. Returns their biases' vector. */
static VectorId bind_experts(Builder *builder, uint32_t first, uint32_t which) {
    const ExpertMatrix matrix = describe_matrix(builder, which);
    NameChoice choice = binding_choose(builder, matrix.stored_as);
    const TensorName stack = names_spell(&builder->names, choice, ".weight");
    TensorCut cut = {.count = builder->config.experts.count,
                     .rows = matrix.fused,
                     .transposed = stacks_are_transposed(builder)};
    const Checkpoint *checkpoint = builder->checkpoint;
    SettingsReader *reader = &builder->settings;
    const Weight *leader = &builder->experts[first].matrices[which];
    for (uint32_t i = 0; i < cut.count && builder_ok(builder); i++) {
        Weight *weight = &builder->experts[first + i].matrices[which];
        choice.expert = cut.index = i;
        reader->status =
            stack.numbered ? weight_bind(checkpoint, names_spell(&builder->names, choice, "").text,
                                         matrix.rows, matrix.columns, 0, weight, reader->error)
                           : weight_bind_cut(checkpoint, stack.text, matrix.rows, matrix.columns,
                                             &cut, weight, reader->error);
        /* Early GPTQ packers give each expert a bias of zeros, which transformers drops too. */
        if (stack.numbered && weight->parts[1]) {
            const TensorName bias = names_spell(&builder->names, choice, ".bias");
            binding_mark_tensor(builder, checkpoint_find(checkpoint, bias.text));
        }
        if (builder_ok(builder)) {
            binding_mark_used(builder, weight);
            drop_column_order(builder, weight);
            refuse_mixed_types(builder, leader, weight);
        }
    }
    const Binding binding = {BOUND_EXPERTS, matrix.role, builder->layer, *leader,
                             .first_expert = first};
    binding_record(builder, &binding);
    if (!builder->config.experts.biased) {
        return NO_ID;
    }
    return bind_rows(builder, BOUND_BIAS, matrix.role, matrix.stored_as, cut.count, matrix.rows,
                     &(TensorCut){.columns = matrix.fused});
}

static ValueId route(Builder *builder, ValueId x) {
    const ExpertsConfig *experts = &builder->config.experts;
    const ValueId scores = block_linear(builder, x, ROLE_ROUTER, experts->count, experts->biased);
    /* The down matrix's scale can go into the routing weight, unless that would scale a bias too.
     */
    const VectorId scales = experts->scaled
                                ? bind_vector(builder, ROLE_EXPERT_SCALES, experts->count)
                            : experts->biased ? NO_ID
                                              : bind_stack_scales(builder, ROLE_EXPERT_DOWN);
    const Op op = {OP_ROUTE, .route = {.renormalised = experts->renormalised, .scales = scales}};
    return builder_emit(builder, op, scores, NO_ID, NO_ID, 2 * experts->used);
}

ValueId block_experts(Builder *builder, ValueId x, ValueId routed) {
    const ModelConfig *config = &builder->config;
    const ValueId chosen = route(builder, routed);
    /* This list can be huge, so it is built in the graph's arena, not copied by builder_finish. */
    if (!builder->experts) {
        const uint64_t layers =
            config->layers - builder->layer + graph_has_draft_head(builder->graph);
        const uint64_t max = layers * config->experts.count;
        builder->experts = settings_alloc(&builder->settings, max * sizeof *builder->experts);
    }
    if (!builder->experts) {
        return NO_ID;
    }
    ExpertsOp experts = {.first = builder->graph->expert_count,
                         .count = config->experts.count,
                         .function = config->activation};
    builder->graph->expert_count += experts.count;
    for (uint32_t which = 0; which < EXPERT_MATRICES; which++) {
        experts.biases[which] = bind_experts(builder, experts.first, which);
    }
    for (uint32_t which = 0; which < EXPERT_DOWN; which++) {
        experts.scales[which] =
            bind_stack_scales(builder, describe_matrix(builder, which).stored_as);
    }
    return builder_emit(builder, (Op){.kind = OP_EXPERTS, .experts = experts}, x, chosen, NO_ID,
                        config->width);
}

/* ---- Neurons ----
 *
 * PowerInfer stores a ReLU FFN with a row of each matrix for each neuron, and adds a small network
 * that predicts which neurons fire. */

static ValueId predict(Builder *builder, ValueId residual) {
    const uint32_t hidden = binding_count_rows(builder, ROLE_PREDICTOR_IN, 1, MAX_WIDTH);
    ValueId x = block_linear(builder, residual, ROLE_PREDICTOR_IN, hidden, false);
    x = block_activate(builder, ACTIVATION_RELU, x, NO_ID);
    return block_linear(builder, x, ROLE_PREDICTOR_OUT, builder_layer(builder)->ffn_width, false);
}

static float read_threshold(Builder *builder) {
    const Value *stated = value_get(builder->settings.root, "powerinfer.sparse_threshold");
    return builder->prediction.has_threshold
               ? builder->prediction.threshold
               : (float)settings_real(&builder->settings, stated, 0, -FLT_MAX, FLT_MAX);
}

static ValueId neurons_ffn(Builder *builder, ValueId x, ValueId residual) {
    const ModelConfig *config = &builder->config;
    const uint32_t count = builder_layer(builder)->ffn_width;
    if (!builder->graph->neurons) {
        builder->graph->neurons =
            settings_alloc(&builder->settings, config->layers * sizeof(GraphNeurons));
    }
    if (!builder_ok(builder)) {
        return NO_ID;
    }
    Weight *matrices = builder->graph->neurons[builder->layer].matrices;
    const WeightRole gate = config->ungated_ffn ? ROLE_UP : ROLE_GATE;
    NeuronsOp neurons = {.threshold = read_threshold(builder),
                         .rectified_up = config->rectified_up,
                         .gate_bias = NO_ID};
    ValueId scores;
    if (builder->prediction.off) {
        binding_ignore(builder, ROLE_PREDICTOR_IN);
        binding_ignore(builder, ROLE_PREDICTOR_OUT);
        scores = block_linear(builder, x, gate, count, config->ffn_bias);
    } else {
        scores = predict(builder, residual);
        matrices[NEURON_GATE] = bind_view(builder, gate, count, config->width);
        neurons.gate_bias = bind_bias(builder, gate, count, config->ffn_bias);
    }
    if (!config->ungated_ffn) {
        matrices[NEURON_UP] = bind_view(builder, ROLE_UP, count, config->width);
    }
    matrices[NEURON_DOWN] = bind_view(builder, ROLE_NEURON_DOWN, count, config->width);
    neurons.down_bias = bind_bias(builder, ROLE_NEURON_DOWN, config->width, config->ffn_bias);
    return builder_emit(builder, (Op){.kind = OP_NEURONS, .neurons = neurons}, x, scores, NO_ID,
                        config->width);
}

ValueId block_ffn(Builder *builder, ValueId x, ValueId residual) {
    const FfnKind kind = builder_layer(builder)->ffn;
    if (kind != FFN_EXPERTS) {
        return kind == FFN_NEURONS ? neurons_ffn(builder, x, residual) : dense_ffn(builder, x);
    }
    const uint32_t shared_width = builder->config.experts.shared_width;
    const ValueId routed = block_experts(builder, x, x);
    if (shared_width == 0) {
        return routed;
    }
    const ValueId shared = block_gated(builder, x, ROLE_SHARED_GATE, shared_width);
    const ValueId gate = block_linear(builder, x, ROLE_SHARED_ROUTER, 1, false);
    return block_add(builder, routed, block_activate(builder, ACTIVATION_SIGMOID, gate, shared));
}
