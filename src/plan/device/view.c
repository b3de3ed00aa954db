#include "plan/device/view.h"

#include "backend/device/weights.h"
#include "base/size.h"
#include "plan/host/state.h"
#include "plan/sizes.h"

/* Back ends fuse neighbouring ops only if the last one does not overwrite the first one's input, so
 * a value keeps its slot in the device's scratch for this many ops after its last use. */
#define LINGERING_OPS 2

static bool share_mask(const Graph *graph, const Op *one, const Op *other) {
    return one->attention.window == other->attention.window &&
           one->attention.slopes == other->attention.slopes &&
           graph->values[one->out].outputs_only == graph->values[other->out].outputs_only;
}

uint32_t view_mask(const DeviceView *view, const Op *op) {
    uint32_t index = 0;
    while (index < view->mask_count && !share_mask(view->graph, view->masks[index], op)) {
        index++;
    }
    return index;
}

static void find_masks(DeviceView *view) {
    const Graph *graph = view->graph;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_attention(op) != NULL && view->mask_count < WIRE_MAX_MASKS &&
            view_mask(view, op) == view->mask_count) {
            view->masks[view->mask_count++] = op;
        }
    }
}

/* Finds each layer's ops. The final norm counts as the last layer's, not the output matrix's. */
static void describe_layers(DeviceView *view, const LayerCuts *cuts) {
    const Graph *graph = view->graph;
    const Op *head = graph_head(graph);
    const uint32_t end = head ? (uint32_t)(head - graph->ops) : cuts->first_ops[view->layers];
    view->has_output = head != NULL;
    view->layer_ops[view->layers] = (LayerOps){end, .end_op = head ? graph->op_count : end};
    for (uint32_t index = view->layers; index-- > 0;) {
        LayerOps *layer = &view->layer_ops[index];
        *layer =
            (LayerOps){cuts->first_ops[index], layer[1].first_op, .tied = cuts->is_tied[index]};
        for (uint32_t i = layer->first_op; i < layer->end_op; i++) {
            const Op *op = &graph->ops[i];
            layer->neurons = op_neurons(graph, op) != NULL ? op : layer->neurons;
            if (op_experts(op) != NULL) {
                layer->has_experts = true;
                /* A device routes inside this op, so the router's scores live until here. */
                Lifetime *scores = &view->lifetimes[view_input(view, op, 1)];
                scores->last_use = (uint32_t)size_max(scores->last_use, i);
            }
        }
    }
}

static uint32_t choose_slot(DeviceView *view, const uint32_t *free_from, uint32_t now,
                            GraphValue shape) {
    uint32_t oldest = 0;
    for (uint32_t i = 0; i < view->slot_count; i++) {
        if (free_from[i] <= now && view->slots[i].width == shape.width) {
            return i;
        }
        oldest = free_from[i] < free_from[oldest] ? i : oldest;
    }
    if (view->slot_count < MAX_SLOTS) {
        view->slots[view->slot_count] = shape;
        return view->slot_count++;
    }
    view->slots[oldest].width = (uint32_t)size_max(view->slots[oldest].width, shape.width);
    return oldest;
}

/* Gives each value a slot in the device's scratch. A slot keeps the row count of its first value,
 * which is safe because the outputs_only values, which have fewer rows, come last. */
static void find_slots(DeviceView *view) {
    uint32_t free_from[MAX_SLOTS] = {0};
    for (uint32_t i = 0; i < view->graph->op_count; i++) {
        const ValueId id = view->graph->ops[i].out;
        if (!view_is_fused(view, &view->graph->ops[i]) && view->lifetimes[id].writer == i) {
            view->slot_of[id] = (uint8_t)choose_slot(view, free_from, i, view->graph->values[id]);
            free_from[view->slot_of[id]] = view->lifetimes[id].last_use + 1 + LINGERING_OPS;
        }
    }
}

bool view_make(Arena *arena, const Graph *graph, DeviceView *view) {
    LayerCuts cuts;
    if (!layer_cuts_find(arena, graph, &cuts)) {
        return false;
    }
    *view = (DeviceView){.graph = graph,
                         .layer_ops = arena_alloc(arena, (cuts.layers + 1) * sizeof(LayerOps)),
                         .layers = cuts.layers,
                         .lifetimes = cuts.lifetimes,
                         .slot_of = arena_alloc(arena, graph->value_count)};
    if (view->layer_ops == NULL || view->slot_of == NULL) {
        return false;
    }
    find_masks(view);
    describe_layers(view, &cuts);
    find_slots(view);
    return true;
}

/* ---- The tensors that an op holds ---- */

/* A device keeps at least as many positions as the host would, so both can rewind equally far. */
uint32_t device_cache_cells(const Workload *workload, const AttentionOp *attention) {
    const uint64_t pages = cache_page_count(attention, workload->context, workload->batch);
    return (uint32_t)size_round_up(pages * CACHE_PAGE_TOKENS, WIRE_CELL_STEP);
}

VectorId op_held_vector(const DeviceView *view, const Op *op, int which) {
    if (op_experts(op) != NULL && which == HELD_EXPERT_SCALES) {
        return view_writer(view, op->in[1])->route.scales;
    }
    /* A device gets only its own neurons' gate biases, so the whole vector does not apply. */
    const bool is_gathered = op_neurons(view->graph, op) != NULL && which == HELD_GATE_BIAS;
    return which < HELD_VECTORS || is_gathered || view_is_fused(view, op)
               ? NO_ID
               : op_vector(op, (uint32_t)(which - HELD_VECTORS));
}

const Weight *op_held_matrix(const Graph *graph, const Op *op, int which, uint32_t index) {
    if (op_experts(op) != NULL && which < EXPERT_MATRICES && index < op->experts.count) {
        return &graph->experts[op->experts.first + index].matrices[which];
    }
    return op_matrix(op) != NO_ID && which == HELD_MATRIX && index == 0
               ? &graph->matrices[op_matrix(op)]
               : NULL;
}

static WireTensor list_of(WeightType type, bool present, uint64_t length) {
    return (WireTensor){.type = type, .columns = length, .rows = present ? 1 : 0};
}

static WireTensor weight_in(const Workload *workload, const DeviceFacts *device, const Op *op,
                            int which) {
    const Graph *graph = workload->view->graph;
    const Weight *weight = op_held_matrix(graph, op, which, 0);
    if (weight != NULL) {
        const bool stacked = op_experts(op) != NULL;
        const uint64_t types = stacked ? device->expert_types : device->matrix_types;
        return (WireTensor){.type = recode_choose(weight, workload->symmetric, types),
                            .columns = weight->format.columns,
                            .rows = (uint64_t)weight->rows * (stacked ? op->experts.count : 1)};
    }
    const VectorId id = op_held_vector(workload->view, op, which);
    if (id == NO_ID) {
        return (WireTensor){0};
    }
    const Weight *source = &graph->vectors[id].source;
    if (graph->vectors[id].inverse_row_norms) {
        return list_of(TYPE_F32, true, source->rows);
    }
    if (graph->vectors[id].copies > 0) {
        return list_of(TYPE_F32, true, graph->vectors[id].copies);
    }
    return (WireTensor){.type = TYPE_F32, .columns = source->format.columns, .rows = source->rows};
}

/* Describes an op's KV cache or recurrent state. It has the same slots for sequences and snapshots
 * as the host's cache, because it mirrors the host's edits. */
static WireTensor memory_of(const Workload *workload, const Op *op, WeightType type,
                            uint64_t columns, uint64_t slot_rows) {
    const bool fixed =
        state_of_op(op, workload->cache, workload->context, workload->batch).fixed_bytes > 0;
    const uint64_t slots = (uint64_t)workload->sequences * (fixed ? 1 + workload->snapshots : 1);
    return (WireTensor){type, fixed ? TENSOR_FIXED : TENSOR_CELLS, columns, slots * slot_rows,
                        slot_rows};
}

/* ggml cannot multiply by a quantised matrix's transpose, so the down matrix is dequantised. */
static void hold_neurons(const Workload *workload, const DeviceFacts *device, const Op *op,
                         WireTensor held[WIRE_MAX_HELD]) {
    const GraphNeurons *layer = op_neurons(workload->view->graph, op);
    const uint32_t hot = workload_hot_count(workload, op);
    for (int which = 0; which < NEURON_MATRICES; which++) {
        const RowFormat *format = &layer->matrices[which].format;
        if (which == NEURON_DOWN) {
            const bool wide =
                format->type == TYPE_F32 || format->type == TYPE_BF16 || format->type == TYPE_F64;
            held[which] = (WireTensor){
                .type = wide ? TYPE_F32 : TYPE_F16, .columns = hot, .rows = format->columns};
        } else if (layer->matrices[which].rows > 0) {
            held[which] =
                (WireTensor){.type = format->type, .columns = format->columns, .rows = hot};
        }
        if (held[which].rows > 0 && !bit_is_set(device->matrix_types, held[which].type)) {
            held[which].type = RECODE_NO_TYPE;
        }
    }
    held[HELD_NEURON_IDS] = list_of(TYPE_I32, hot < neurons_count(layer), hot);
    held[HELD_GATE_BIAS] = list_of(TYPE_F32, op->neurons.gate_bias != NO_ID, hot);
}

void op_held_tensors(const Workload *workload, const DeviceFacts *device, const Op *op,
                     WireTensor held[WIRE_MAX_HELD]) {
    const Graph *graph = workload->view->graph;
    for (int which = 0; which < WIRE_MAX_HELD; which++) {
        held[which] = weight_in(workload, device, op, which);
    }
    if (op_matrix(op) != NO_ID) {
        const Weight *weight = &graph->matrices[op_matrix(op)];
        held[HELD_ORDER] = list_of(TYPE_I32, weight->column_groups != NULL, weight->format.columns);
    } else if (op_neurons(graph, op) != NULL) {
        hold_neurons(workload, device, op, held);
    } else if (op->kind == OP_ROPE) {
        const uint64_t pairs = graph->values[op->in[1]].width / 2;
        held[HELD_USUAL] = list_of(TYPE_F32, true, pairs);
        held[HELD_EXTENDED] = list_of(TYPE_F32, graph->extended_after != 0, pairs);
    } else if (op_stores_pages(op)) {
        const AttentionOp *attention = &op->attention;
        const uint64_t width = (uint64_t)attention->kv_heads * attention->head_size;
        const uint64_t cells = device_cache_cells(workload, attention);
        held[HELD_KEYS] = memory_of(workload, op, workload->cache.key, width, cells);
        held[HELD_VALUES] = memory_of(workload, op, workload->cache.value, width, cells);
    } else if (op_recurrent_floats(op) > 0) {
        held[HELD_STATE] = memory_of(workload, op, TYPE_F32, op_recurrent_floats(op), 1);
    }
}
