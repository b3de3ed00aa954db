#include "plan/device/tensors.h"

#include "backend/device/recode.h"
#include "plan/host/state.h"
#include "plan/sizes.h"

/* At least the positions that the CPU's cache would keep, so that one rule of rewinding serves. */
uint32_t device_cache_cells(const Workload *workload, const AttentionOp *attention) {
    const uint64_t pages = cache_page_count(attention, workload->context, workload->batch);
    return (uint32_t)size_round_up(pages * CACHE_PAGE_TOKENS, WIRE_CELL_STEP);
}

VectorId op_held_vector(const Outline *cut, const Op *op, int place) {
    if (op_experts(op) != NULL && place == HELD_EXPERT_SCALES) {
        return outline_writer(cut, op->in[1])->route.scales;
    }
    /* A device gets the gate biases of only its hot neurons, which hold_neurons describes. */
    const bool is_gathered = op_neurons(cut->graph, op) != NULL && place == HELD_GATE_BIAS;
    return place < HELD_VECTORS || is_gathered || outline_folds(cut, op)
               ? NO_ID
               : op_vector(op, (uint32_t)(place - HELD_VECTORS));
}

const Weight *op_held_matrix(const Graph *graph, const Op *op, int place, uint32_t index) {
    if (op_experts(op) != NULL && place < EXPERT_MATRICES && index < op->experts.count) {
        return &graph->experts[op->experts.first + index].matrices[place];
    }
    return op_matrix(op) != NO_ID && place == HELD_MATRIX && index == 0
               ? &graph->matrices[op_matrix(op)]
               : NULL;
}

static WireTensor list_of(WeightType type, bool present, uint64_t length) {
    return (WireTensor){.type = type, .columns = length, .rows = present ? 1 : 0};
}

static WireTensor weight_in(const Workload *workload, const DeviceFacts *device, const Op *op,
                            int place) {
    const Graph *graph = workload->cut->graph;
    const Weight *weight = op_held_matrix(graph, op, place, 0);
    if (weight != NULL) {
        const bool stacked = op_experts(op) != NULL;
        const uint64_t types = stacked ? device->expert_types : device->matrix_types;
        return (WireTensor){.type = recode_choose(weight, workload->symmetric, types),
                            .columns = weight->format.columns,
                            .rows = (uint64_t)weight->rows * (stacked ? op->experts.count : 1)};
    }
    const VectorId id = op_held_vector(workload->cut, op, place);
    if (id == NO_ID) {
        return (WireTensor){0};
    }
    const Weight *source = &graph->vectors[id].source;
    return graph->vectors[id].inverse_row_norms ? list_of(TYPE_F32, true, source->rows)
                                                : (WireTensor){.type = TYPE_F32,
                                                               .columns = source->format.columns,
                                                               .rows = source->rows};
}

/* Its slots are those of the host's cache, whose edits it follows. */
static WireTensor memory_of(const Workload *workload, const Op *op, WeightType type,
                            uint64_t columns, uint64_t slot_rows) {
    const bool fixed =
        state_of_op(op, workload->cache, workload->context, workload->batch).fixed_bytes > 0;
    const uint64_t slots = (uint64_t)workload->sequences * (fixed ? 1 + workload->snapshots : 1);
    return (WireTensor){type, fixed ? TENSOR_FIXED : TENSOR_CELLS, columns, slots * slot_rows,
                        slot_rows};
}

/* ggml cannot multiply by the transpose of a quantised matrix, so the down's values are unpacked.
 */
static void hold_neurons(const Workload *workload, const DeviceFacts *device, const Op *op,
                         WireTensor held[WIRE_MAX_HELD]) {
    const GraphNeurons *layer = op_neurons(workload->cut->graph, op);
    const uint32_t hot = workload_hot_count(workload, op);
    for (int place = 0; place < NEURON_MATRICES; place++) {
        const RowFormat *format = &layer->matrices[place].format;
        if (place == NEURON_DOWN) {
            const bool wide =
                format->type == TYPE_F32 || format->type == TYPE_BF16 || format->type == TYPE_F64;
            held[place] = (WireTensor){
                .type = wide ? TYPE_F32 : TYPE_F16, .columns = hot, .rows = format->columns};
        } else if (layer->matrices[place].rows > 0) {
            held[place] =
                (WireTensor){.type = format->type, .columns = format->columns, .rows = hot};
        }
        if (held[place].rows > 0 && !bit_is_set(device->matrix_types, held[place].type)) {
            held[place].type = RECODE_NO_TYPE;
        }
    }
    held[HELD_NEURON_IDS] = list_of(TYPE_I32, hot < neurons_count(layer), hot);
    held[HELD_GATE_BIAS] = list_of(TYPE_F32, op->neurons.gate_bias != NO_ID, hot);
}

void op_held_tensors(const Workload *workload, const DeviceFacts *device, const Op *op,
                     WireTensor held[WIRE_MAX_HELD]) {
    const Graph *graph = workload->cut->graph;
    for (int place = 0; place < WIRE_MAX_HELD; place++) {
        held[place] = weight_in(workload, device, op, place);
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
