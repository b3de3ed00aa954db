/* A router and its experts, in each layout that checkpoints have: a module for each matrix of each
 * expert, or a tensor that stacks a layer's, where gate and up may be fused and all transposed. */
#include "model/binding.h"
#include "model/blocks/blocks.h"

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

/* No setting says so. One of the stacks may be square, but never both. */
static bool stacks_are_transposed(const Builder *builder) {
    const bool by_down = builder->config.width != builder->config.experts.width;
    const ExpertMatrix matrix = describe_matrix(builder, by_down ? EXPERT_DOWN : EXPERT_GATE);
    const TensorName name =
        names_spell(&builder->names, binding_choose(builder, matrix.stored_as), ".weight");
    const Tensor *stack = checkpoint_find(builder->checkpoint, name.text);
    return !builder_reads_gguf(builder) && stack && stack->rank == 3 &&
           stack->shape[1] == matrix.columns && stack->shape[2] != matrix.columns;
}

static void refuse_unlike(Builder *builder, const Weight *first, const Weight *other) {
    if (first->format.type != other->format.type || first->format.group != other->format.group ||
        first->layout != other->layout) {
        settings_refuse(
            &builder->settings,
            "tensors %.200s and %.200s are stored in different ways, but the experts of "
            "a layer must be alike: use a version that is quantised evenly",
            first->name, other->name);
    }
}

/* GPTQ stores a column order even where it is the plain one, which alone the experts can have. */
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

static void bind_matrices(Builder *builder, uint32_t first, uint32_t which) {
    const ExpertMatrix matrix = describe_matrix(builder, which);
    NameChoice choice = binding_choose(builder, matrix.stored_as);
    const TensorName stack = names_spell(&builder->names, choice, ".weight");
    TensorCut cut = {.count = builder->config.experts.count,
                     .rows = matrix.fused,
                     .transposed = stacks_are_transposed(builder)};
    const Weight *leader = &builder->experts[first].matrices[which];
    for (uint32_t i = 0; i < cut.count && builder_ok(builder); i++) {
        Weight *weight = &builder->experts[first + i].matrices[which];
        choice.expert = cut.index = i;
        builder->settings.status =
            stack.numbered
                ? weight_bind(builder->checkpoint, names_spell(&builder->names, choice, "").text,
                              matrix.rows, matrix.columns, 0, weight, builder->settings.error)
                : weight_bind_cut(builder->checkpoint, stack.text, matrix.rows, matrix.columns,
                                  &cut, weight, builder->settings.error);
        /* Early GPTQ packers add a bias of zeros, which transformers drops too. */
        if (stack.numbered && weight->parts[1]) {
            binding_mark_tensor(
                builder, checkpoint_find(builder->checkpoint,
                                         names_spell(&builder->names, choice, ".bias").text));
        }
        if (builder_ok(builder)) {
            binding_mark_used(builder, weight);
            drop_column_order(builder, weight);
            refuse_unlike(builder, leader, weight);
        }
    }
    binding_record(builder, &(Binding){.kind = BOUND_EXPERTS,
                                       .role = matrix.role,
                                       .layer = builder->layer,
                                       .source = *leader,
                                       .first_expert = first});
}

static VectorId bind_biases(Builder *builder, uint32_t which) {
    const ExpertMatrix matrix = describe_matrix(builder, which);
    return bind_rows(builder, BOUND_BIAS, matrix.role, matrix.stored_as,
                     builder->config.experts.count, matrix.rows,
                     &(TensorCut){.columns = matrix.fused});
}

static ValueId route(Builder *builder, ValueId x) {
    const ExpertsConfig *experts = &builder->config.experts;
    const ValueId scores = block_linear(builder, x, ROLE_ROUTER, experts->count, experts->biased);
    const RouteOp choice = {.renormalised = experts->renormalised,
                            .scales = experts->scaled
                                          ? bind_vector(builder, ROLE_EXPERT_SCALES, experts->count)
                                          : NO_ID};
    return builder_emit(builder, (Op){.kind = OP_ROUTE, .route = choice}, scores, NO_ID, NO_ID,
                        2 * experts->used);
}

ValueId block_experts(Builder *builder, ValueId x, ValueId routed) {
    const ModelConfig *config = &builder->config;
    const ValueId chosen = route(builder, routed);
    /* There may be tens of thousands, so they are bound in place rather than listed and copied. */
    if (!builder->experts) {
        const uint64_t most = (uint64_t)(config->layers - builder->layer) * config->experts.count;
        builder->experts = settings_alloc(&builder->settings, most * sizeof *builder->experts);
    }
    if (!builder->experts) {
        return NO_ID;
    }
    ExpertsOp experts = {.first = builder->graph->expert_count,
                         .count = config->experts.count,
                         .function = config->activation};
    builder->graph->expert_count += experts.count;
    for (uint32_t which = 0; which < EXPERT_MATRICES; which++) {
        bind_matrices(builder, experts.first, which);
        experts.biases[which] = config->experts.biased ? bind_biases(builder, which) : NO_ID;
    }
    return builder_emit(builder, (Op){.kind = OP_EXPERTS, .experts = experts}, x, chosen, NO_ID,
                        config->width);
}

ValueId block_feed_forward(Builder *builder, ValueId x) {
    const ExpertsConfig *experts = &builder->config.experts;
    if (experts->count == 0 || (experts->dense_layer && experts->dense_layer[builder->layer])) {
        return block_gated_ffn(builder, x);
    }
    const ValueId routed = block_experts(builder, x, x);
    if (experts->shared_width == 0) {
        return routed;
    }
    const ValueId shared = block_gated(builder, x, ROLE_SHARED_GATE, experts->shared_width);
    const ValueId share = block_linear(builder, x, ROLE_SHARED_ROUTER, 1, false);
    return block_add(builder, routed, block_activate(builder, ACTIVATION_SIGMOID, share, shared));
}
