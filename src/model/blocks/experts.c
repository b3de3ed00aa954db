/* A router and its experts, in each layout that checkpoints have: a module for each matrix of each
 * expert, or a tensor that stacks a layer's, where gate and up may be fused and all transposed. */
#include "model/binding.h"
#include "model/blocks/blocks.h"

typedef struct expert_matrix {
    weight_role role, stored_as;
    uint32_t rows, columns;
    axis_cut fused;
} expert_matrix;

static expert_matrix describe_matrix(const builder *b, uint32_t which) {
    const uint32_t outer = b->design.width, inner = b->design.experts.width;
    const weight_role role = ROLE_EXPERT_GATE + which;
    if (which == EXPERT_DOWN) {
        return (expert_matrix){role, role, outer, inner, {0}};
    }
    if (!binding_exists(b, ROLE_EXPERT_GATE_UP) && b->names.modules[role]) {
        return (expert_matrix){role, role, inner, outer, {0}};
    }
    const bool interleaved = b->kind->interleaved_experts && !builder_reads_gguf(b);
    return (expert_matrix){role, ROLE_EXPERT_GATE_UP, inner, outer, {2, which, interleaved}};
}

/* No setting says so. One of the stacks may be square, but never both. */
static bool stacks_are_transposed(const builder *b) {
    const bool by_down = b->design.width != b->design.experts.width;
    const expert_matrix matrix = describe_matrix(b, by_down ? EXPERT_DOWN : EXPERT_GATE);
    const tensor_name name = names_spell(&b->names, binding_choose(b, matrix.stored_as), ".weight");
    const tensor *stack = checkpoint_find(b->source, name.text);
    return !builder_reads_gguf(b) && stack && stack->rank == 3 &&
           stack->shape[1] == matrix.columns && stack->shape[2] != matrix.columns;
}

static void refuse_unlike(builder *b, const weight *first, const weight *other) {
    if (first->format.type != other->format.type || first->format.group != other->format.group ||
        first->layout != other->layout) {
        settings_refuse(
            &b->settings,
            "tensors %.200s and %.200s are stored in different ways, but the experts of "
            "a layer must be alike: use a version that is quantised evenly",
            first->name, other->name);
    }
}

/* GPTQ stores a column order even where it is the plain one, which alone the experts can have. */
static void drop_column_order(builder *b, weight *view) {
    const value *reordered = value_get(b->source->packing, "desc_act");
    if (view->column_groups && view->format.group < view->format.columns &&
        (!reordered || reordered->kind != VALUE_BOOL || reordered->boolean)) {
        settings_refuse(&b->settings,
                        "tensor %.200s reorders an expert's columns (desc_act), which is not "
                        "supported: use a version without act-order, or an AWQ or GGUF one",
                        view->column_groups->name);
    }
    view->column_groups = NULL;
}

static void bind_matrices(builder *b, uint32_t first, uint32_t which) {
    const expert_matrix matrix = describe_matrix(b, which);
    name_choice choice = binding_choose(b, matrix.stored_as);
    const tensor_name stack = names_spell(&b->names, choice, ".weight");
    tensor_cut cut = {.count = b->design.experts.count,
                      .rows = matrix.fused,
                      .transposed = stacks_are_transposed(b)};
    const weight *leader = &b->experts[first].matrices[which];
    for (uint32_t i = 0; i < cut.count && builder_ok(b); i++) {
        weight *view = &b->experts[first + i].matrices[which];
        choice.expert = cut.index = i;
        b->settings.status =
            stack.numbered ? weight_bind(b->source, names_spell(&b->names, choice, "").text,
                                         matrix.rows, matrix.columns, 0, view, b->settings.error)
                           : weight_bind_cut(b->source, stack.text, matrix.rows, matrix.columns,
                                             &cut, view, b->settings.error);
        /* Early GPTQ packers add a bias of zeros, which transformers drops too. */
        if (stack.numbered && view->parts[1]) {
            binding_mark_tensor(
                b, checkpoint_find(b->source, names_spell(&b->names, choice, ".bias").text));
        }
        if (builder_ok(b)) {
            binding_mark_used(b, view);
            drop_column_order(b, view);
            refuse_unlike(b, leader, view);
        }
    }
    binding_record(b, &(binding){.kind = BOUND_EXPERTS,
                                 .role = matrix.role,
                                 .layer = b->layer,
                                 .source = *leader,
                                 .first_expert = first});
}

static vector_id bind_biases(builder *b, uint32_t which) {
    const expert_matrix matrix = describe_matrix(b, which);
    return bind_rows(b, BOUND_BIAS, matrix.role, matrix.stored_as, b->design.experts.count,
                     matrix.rows, &(tensor_cut){.columns = matrix.fused});
}

static value_id route(builder *b, value_id x) {
    const experts_design *experts = &b->design.experts;
    const value_id scores = block_linear(b, x, ROLE_ROUTER, experts->count, experts->biased);
    const route_op choice = {
        .renormalised = experts->renormalised,
        .scales = experts->scaled ? bind_vector(b, ROLE_EXPERT_SCALES, experts->count) : NO_ID};
    return builder_emit(b, (op){.kind = OP_ROUTE, .route = choice}, scores, NO_ID, NO_ID,
                        2 * experts->used);
}

value_id block_experts(builder *b, value_id x, value_id routed) {
    const design *shape = &b->design;
    const value_id chosen = route(b, routed);
    /* There may be tens of thousands, so they are bound in place rather than listed and copied. */
    if (!b->experts) {
        const uint64_t most = (uint64_t)(shape->layers - b->layer) * shape->experts.count;
        b->experts = settings_alloc(&b->settings, most * sizeof *b->experts);
    }
    if (!b->experts) {
        return NO_ID;
    }
    experts_op experts = {.first = b->model->expert_count,
                          .count = shape->experts.count,
                          .function = shape->activation};
    b->model->expert_count += experts.count;
    for (uint32_t which = 0; which < EXPERT_MATRICES; which++) {
        bind_matrices(b, experts.first, which);
        experts.biases[which] = shape->experts.biased ? bind_biases(b, which) : NO_ID;
    }
    return builder_emit(b, (op){.kind = OP_EXPERTS, .experts = experts}, x, chosen, NO_ID,
                        shape->width);
}

value_id block_feed_forward(builder *b, value_id x) {
    const experts_design *experts = &b->design.experts;
    if (experts->count == 0 || (experts->dense_layer && experts->dense_layer[b->layer])) {
        return block_gated_ffn(b, x);
    }
    const value_id routed = block_experts(b, x, x);
    if (experts->shared_width == 0) {
        return routed;
    }
    const value_id shared = block_gated(b, x, ROLE_SHARED_GATE, experts->shared_width);
    const value_id share = block_linear(b, x, ROLE_SHARED_ROUTER, 1, false);
    return block_add(b, routed, block_activate(b, ACTIVATION_SIGMOID, share, shared));
}
