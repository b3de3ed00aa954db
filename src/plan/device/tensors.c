#include "plan/device/tensors.h"

#include "backend/device/recode.h"
#include "plan/sizes.h"
#include "plan/host/state.h"

/* At least the positions that the CPU's cache would keep, so that one rule of rewinding serves. */
uint32_t device_cache_cells(const workload *work, const attention_op *attention) {
    const uint64_t pages = cache_page_count(attention, work->context, work->batch);
    return (uint32_t)size_round_up(pages * CACHE_PAGE_TOKENS, WIRE_CELL_STEP);
}

static vector_id scale_or_bias(int place, vector_id scale, vector_id bias) {
    return place == HELD_SCALE ? scale : place == HELD_BIAS ? bias : NO_ID;
}

vector_id op_held_vector(const outline *cut, const op *step, int place) {
    switch (step->kind) {
    case OP_NORM:
        return scale_or_bias(place, step->norm.weight, step->norm.bias);
    case OP_MATMUL:
        return scale_or_bias(place, step->matmul.scale, step->matmul.bias);
    case OP_SCALE:
        return scale_or_bias(place, step->scale.vector, NO_ID);
    case OP_ATTENTION:
        return place == HELD_SINKS && step->attention.has_sinks ? step->attention.sinks : NO_ID;
    case OP_CONVOLVE:
        return place == HELD_KERNEL ? step->convolve.kernel : NO_ID;
    case OP_DELTA_NET:
        return place == HELD_DECAY_RATE   ? step->delta_net.decay_rate
               : place == HELD_DECAY_BIAS ? step->delta_net.decay_bias
                                          : NO_ID;
    case OP_EXPERTS:
        return place == HELD_EXPERT_SCALES   ? outline_writer(cut, step->in[1])->route.scales
               : place >= HELD_EXPERT_BIASES ? step->experts.biases[place - HELD_EXPERT_BIASES]
                                             : NO_ID;
    case OP_NEURONS:
        return place == HELD_DOWN_BIAS ? step->neurons.down_bias : NO_ID;
    default:
        return NO_ID;
    }
}

const weight *op_held_matrix(const graph *model, const op *step, int place, uint32_t index) {
    if (step->kind == OP_EXPERTS && place < EXPERT_MATRICES && index < step->experts.count) {
        return &model->experts[step->experts.first + index].matrices[place];
    }
    return step->kind == OP_MATMUL && place == HELD_MATRIX && index == 0
               ? &model->matrices[step->matmul.matrix]
               : NULL;
}

static wire_tensor list_of(weight_type type, bool present, uint64_t length) {
    return (wire_tensor){.type = type, .columns = length, .rows = present ? 1 : 0};
}

static wire_tensor weight_in(const workload *work, const device_facts *device, const op *step,
                             int place) {
    const graph *model = work->cut->model;
    const weight *view = op_held_matrix(model, step, place, 0);
    if (view != NULL) {
        const bool stacked = step->kind == OP_EXPERTS;
        const uint64_t types = stacked ? device->expert_types : device->matrix_types;
        return (wire_tensor){.type = recode_choose(view, work->symmetric, types),
                             .columns = view->format.columns,
                             .rows = (uint64_t)view->rows * (stacked ? step->experts.count : 1)};
    }
    const vector_id id = op_held_vector(work->cut, step, place);
    if (id == NO_ID) {
        return (wire_tensor){0};
    }
    const weight *source = &model->vectors[id].source;
    return model->vectors[id].inverse_row_norms ? list_of(TYPE_F32, true, source->rows)
                                                : (wire_tensor){.type = TYPE_F32,
                                                                .columns = source->format.columns,
                                                                .rows = source->rows};
}

/* Its slots are those of the host's cache, whose edits it follows. */
static wire_tensor memory_of(const workload *work, const op *step, weight_type type,
                             uint64_t columns, uint64_t slot_rows) {
    const bool fixed = state_of_op(step, work->cache, work->context, work->batch).fixed_bytes > 0;
    const uint64_t slots = (uint64_t)work->sequences * (fixed ? 1 + work->snapshots : 1);
    return (wire_tensor){type, fixed ? TENSOR_FIXED : TENSOR_CELLS, columns, slots * slot_rows,
                         slot_rows};
}

/* ggml cannot multiply by the transpose of a quantised matrix, so the down's values are unpacked.
 */
static void hold_neurons(const workload *work, const device_facts *device, const op *step,
                         wire_tensor held[WIRE_MAX_HELD]) {
    const graph_neurons *layer = &work->cut->model->neurons[step->neurons.layer];
    const uint32_t hot = workload_hot_count(work, step);
    for (int place = 0; place < NEURON_MATRICES; place++) {
        const row_format *format = &layer->matrices[place].format;
        if (place == NEURON_DOWN) {
            const bool wide =
                format->type == TYPE_F32 || format->type == TYPE_BF16 || format->type == TYPE_F64;
            held[place] = (wire_tensor){
                .type = wide ? TYPE_F32 : TYPE_F16, .columns = hot, .rows = format->columns};
        } else if (layer->matrices[place].rows > 0) {
            held[place] =
                (wire_tensor){.type = format->type, .columns = format->columns, .rows = hot};
        }
        if (held[place].rows > 0 && !bit_is_set(device->matrix_types, held[place].type)) {
            held[place].type = RECODE_NO_TYPE;
        }
    }
    held[HELD_NEURON_IDS] = list_of(TYPE_I32, hot < neurons_count(layer), hot);
    held[HELD_GATE_BIAS] = list_of(TYPE_F32, step->neurons.gate_bias != NO_ID, hot);
}

void op_held_tensors(const workload *work, const device_facts *device, const op *step,
                     wire_tensor held[WIRE_MAX_HELD]) {
    const graph *model = work->cut->model;
    for (int place = 0; place < WIRE_MAX_HELD; place++) {
        held[place] = weight_in(work, device, step, place);
    }
    if (step->kind == OP_MATMUL) {
        const weight *view = &model->matrices[step->matmul.matrix];
        held[HELD_ORDER] = list_of(TYPE_I32, view->column_groups != NULL, view->format.columns);
    } else if (step->kind == OP_NEURONS) {
        hold_neurons(work, device, step, held);
    } else if (step->kind == OP_ROPE) {
        const uint64_t pairs = model->values[step->in[1]].width / 2;
        held[HELD_USUAL] = list_of(TYPE_F32, true, pairs);
        held[HELD_EXTENDED] = list_of(TYPE_F32, model->extended_after != 0, pairs);
    } else if (op_stores_pages(step)) {
        const attention_op *attention = &step->attention;
        const uint64_t width = (uint64_t)attention->kv_heads * attention->head_size;
        const uint64_t cells = device_cache_cells(work, attention);
        held[HELD_KEYS] = memory_of(work, step, work->cache.key, width, cells);
        held[HELD_VALUES] = memory_of(work, step, work->cache.value, width, cells);
    } else if (op_recurrent_floats(step) > 0) {
        held[HELD_STATE] = memory_of(work, step, TYPE_F32, op_recurrent_floats(step), 1);
    }
}
