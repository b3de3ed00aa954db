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

static void find_masks(Outline *cut) {
    const Graph *graph = cut->graph;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_attention(op) != NULL && cut->mask_count < WIRE_MAX_MASKS &&
            outline_mask(cut, op) == cut->mask_count) {
            cut->masks[cut->mask_count++] = op;
        }
    }
}

/* The last layer takes the final norm along, so the output matrix's entry starts at its matmul. */
static void describe_layers(Outline *cut, const LayerCuts *cuts) {
    const Graph *graph = cut->graph;
    const Op *head = graph_head(graph);
    const uint32_t end = head ? (uint32_t)(head - graph->ops) : cuts->first_ops[cut->layers];
    cut->has_output = head != NULL;
    cut->stages[cut->layers] = (Stage){end, .end_op = head ? graph->op_count : end};
    for (uint32_t index = cut->layers; index-- > 0;) {
        Stage *layer = &cut->stages[index];
        *layer = (Stage){cuts->first_ops[index], layer[1].first_op, .tied = cuts->is_tied[index]};
        for (uint32_t i = layer->first_op; i < layer->end_op; i++) {
            const Op *op = &graph->ops[i];
            layer->neurons = op_neurons(graph, op) != NULL ? op : layer->neurons;
            if (op_experts(op) != NULL) {
                layer->has_experts = true;
                /* A device routes inside the experts' op, so the router's scores live until then.
                 */
                Lifetime *scores = &cut->lifetimes[outline_input(cut, op, 1)];
                scores->last_use = (uint32_t)size_max(scores->last_use, i);
            }
        }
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
        if (!outline_folds(cut, &cut->graph->ops[i]) && cut->lifetimes[id].writer == i) {
            cut->slot_of[id] = (uint8_t)choose_slot(cut, free_from, i, cut->graph->values[id]);
            free_from[cut->slot_of[id]] = cut->lifetimes[id].last_use + 1 + LINGERING_OPS;
        }
    }
}

bool outline_make(Arena *arena, const Graph *graph, Outline *cut) {
    LayerCuts cuts;
    if (!layer_cuts_find(arena, graph, &cuts)) {
        return false;
    }
    *cut = (Outline){.graph = graph,
                     .stages = arena_alloc(arena, (cuts.layers + 1) * sizeof(Stage)),
                     .layers = cuts.layers,
                     .lifetimes = cuts.lifetimes,
                     .slot_of = arena_alloc(arena, graph->value_count)};
    if (cut->stages == NULL || cut->slot_of == NULL) {
        return false;
    }
    find_masks(cut);
    describe_layers(cut, &cuts);
    find_slots(cut);
    return true;
}
