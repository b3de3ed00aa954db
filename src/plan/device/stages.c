#include "plan/device/stages.h"

#include "base/size.h"

/* Back ends fuse neighbouring ops only if the last one does not write over the first one's input,
 * so a slot stays taken for this many ops after its last use. */
#define LINGERING_OPS 2

static bool share_mask(const Graph *graph, const Op *one, const Op *other) {
    return one->attention.window == other->attention.window &&
           one->attention.slopes == other->attention.slopes &&
           graph->values[one->out].outputs_only == graph->values[other->out].outputs_only;
}

uint32_t outline_mask(const Outline *cut, const Op *op) {
    uint32_t index = 0;
    while (index < cut->mask_count && !share_mask(cut->graph, cut->masks[index], op)) {
        index++;
    }
    return index;
}

const Op *outline_keeper(const Outline *cut, const Op *op) {
    const Op *keeper = op;
    while (keeper > cut->graph->ops &&
           (!op_stores_pages(keeper) || keeper->attention.state != op->attention.state)) {
        keeper--;
    }
    return keeper;
}

static void find_uses(Outline *cut) {
    const Graph *graph = cut->graph;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        cut->writers[op->out] = i;
        cut->last_use[op->out] = i + 1 < graph->op_count ? i : graph->op_count;
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            const ValueId id = outline_input(cut, op, k);
            if (id != NO_ID) {
                cut->last_use[id] = i;
            }
        }
        if (op->kind == OP_ATTENTION && cut->mask_count < WIRE_MAX_MASKS &&
            outline_mask(cut, op) == cut->mask_count) {
            cut->masks[cut->mask_count++] = op;
        }
    }
}

/* As Gemma 4's inputs for each layer do. Such a value crosses wherever it is needed. */
static bool serves_many_layers(const Outline *cut, ValueId id) {
    uint32_t layers = 0;
    for (uint32_t i = cut->writers[id] + 1; i < cut->last_use[id] && layers < 2; i++) {
        layers += op_marks_layer(&cut->graph->ops[i]);
    }
    return layers == 2;
}

/* A stage starts at the last cut before the op that marks its layer, or before the last matmul. */
static void find_stages(Outline *cut) {
    const Graph *graph = cut->graph;
    uint32_t head = graph->op_count - 1;
    while (head > 0 && graph->ops[head].kind != OP_MATMUL) {
        head--;
    }
    uint32_t count = 0;
    uint32_t latest_cut = 0;
    uint32_t furthest = 0; /* the last uses of the two values so far that live longest */
    uint32_t second = 0;
    for (uint32_t i = 1; i < graph->op_count; i++) {
        const ValueId newest = graph->ops[i - 1].out;
        const uint32_t reach = serves_many_layers(cut, newest) ? 0 : cut->last_use[newest];
        second = (uint32_t)size_max(second, size_min(furthest, reach));
        furthest = (uint32_t)size_max(furthest, reach);
        if (second < i && !outline_folds(cut, &graph->ops[i - 1])) {
            latest_cut = i;
        }
        const bool is_new_cut = latest_cut > (count > 0 ? cut->stages[count - 1].first_op : 0);
        if (is_new_cut && (op_marks_layer(&graph->ops[i]) || i == head)) {
            cut->stages[count++] = (Stage){.first_op = latest_cut};
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        cut->stages[i].end_op = i + 1 < count ? cut->stages[i + 1].first_op : graph->op_count;
    }
    cut->layers = count > 0 ? count - 1 : 0;
}

static void describe_stages(Outline *cut) {
    const Op *ops = cut->graph->ops;
    uint32_t earliest_keeper = cut->graph->op_count;
    for (uint32_t index = cut->layers + 1; index-- > 0;) {
        Stage *part = &cut->stages[index];
        for (const Op *op = ops + part->first_op; op < ops + part->end_op; op++) {
            part->has_experts |= op->kind == OP_EXPERTS;
            part->neurons = op->kind == OP_NEURONS ? op : part->neurons;
            if (op->kind == OP_ATTENTION) {
                earliest_keeper =
                    (uint32_t)size_min(earliest_keeper, (uint64_t)(outline_keeper(cut, op) - ops));
            }
        }
        part->tied = index > 0 && earliest_keeper < part->first_op;
    }
}

static uint32_t choose_slot(Outline *cut, const uint32_t *free_from, uint32_t now,
                            GraphValue shape) {
    uint32_t oldest = 0;
    for (uint32_t i = 0; i < cut->slot_count; i++) {
        if (free_from[i] <= now && cut->slots[i].width == shape.width) {
            return i;
        }
        oldest = free_from[i] < free_from[oldest] ? i : oldest;
    }
    if (cut->slot_count < MAX_SLOTS) {
        cut->slots[cut->slot_count] = shape;
        return cut->slot_count++;
    }
    cut->slots[oldest].width = (uint32_t)size_max(cut->slots[oldest].width, shape.width);
    return oldest;
}

/* Values with a row for each output come last, so they never make a slot taller. */
static void find_slots(Outline *cut) {
    uint32_t free_from[MAX_SLOTS] = {0};
    for (uint32_t i = 0; i < cut->graph->op_count; i++) {
        const ValueId id = cut->graph->ops[i].out;
        if (!outline_folds(cut, &cut->graph->ops[i])) {
            cut->slot_of[id] = (uint8_t)choose_slot(cut, free_from, i, cut->graph->values[id]);
            free_from[cut->slot_of[id]] = cut->last_use[id] + 1 + LINGERING_OPS;
        }
    }
}

bool outline_make(Arena *arena, const Graph *graph, Outline *made) {
    const uint64_t values = graph->value_count;
    uint64_t stages = 1;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        stages += op_marks_layer(&graph->ops[i]);
    }
    *made = (Outline){.graph = graph,
                      .stages = arena_alloc(arena, stages * sizeof(Stage)),
                      .writers = arena_alloc(arena, values * sizeof *made->writers),
                      .last_use = arena_alloc(arena, values * sizeof *made->last_use),
                      .slot_of = arena_alloc(arena, values)};
    if (made->stages == NULL || made->writers == NULL || made->last_use == NULL ||
        made->slot_of == NULL) {
        return false;
    }
    find_uses(made);
    find_stages(made);
    describe_stages(made);
    find_slots(made);
    return true;
}
