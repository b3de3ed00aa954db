#include "plan/device/needs.h"

#include "backend/device/recode.h"
#include "plan/sizes.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Up to this many tokens, back ends multiply straight from the stored blocks. */
#define FUSED_TOKENS 8
#define HALF_BYTES 2
/* With several sequences or a batch this large, CUDA's flash attention first scans the mask in
 * whole tiles of rows, the last of which may reach past its end. */
#define SCANNED_BATCH 1024
#define SCANNED_TILE_ROWS 64
/* Each copy behind the result of flash attention starts at an aligned address. */
#define COPY_PADDING_HALVES 1024
/* CUDA convolves only whole blocks of this many columns, and only these numbers of taps. */
#define CONVOLVED_COLUMNS 128
#define LEAST_TAPS 3
#define MOST_TAPS 4

static uint64_t rows_of(const workload *work, graph_value shape) {
    return shape.outputs_only ? work->output_rows : work->batch;
}

bool alibi_as_series(const attention_op *attention, float *max_bias, float *factor) {
    const float *slopes = attention->slopes;
    *max_bias = *factor = 0;
    if (slopes == NULL) {
        return true;
    }
    uint32_t series = 1;
    while (series * 2 <= attention->heads) {
        series *= 2;
    }
    const double fall =
        series > 1 ? log2((double)slopes[0] / slopes[series - 1]) / (series - 1) : 1;
    *max_bias = (float)(fall * series);
    *factor = (float)(slopes[0] * exp2(fall));
    bool matches = fall > 0;
    for (uint32_t head = 0; head < attention->heads; head++) {
        const double steps = head < series ? head + 1 : head - series + 0.5;
        matches &= fabs(*factor * exp2(-fall * steps) / slopes[head] - 1) < 1e-4;
    }
    return matches;
}

typedef struct survey {
    const workload *work;
    const device_facts *device;
    device_load *load;
    obstacle *why; /* its text is empty until something is in the way */
} survey;

static PRINTF_LIKE(3) void require(const survey *job, bool holds, const char *format, ...) {
    if (!holds && job->why->text[0] == '\0') {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(job->why->text, sizeof job->why->text, format, arguments);
        va_end(arguments);
    }
}

static void require_ability(const survey *job, device_ability ability) {
    require(job, bit_is_set(job->device->abilities, ability), "lacks the op %s",
            device_ability_name(ability));
}

static uint64_t tensor_bytes(const survey *job, wire_tensor shape, const char *what) {
    const uint64_t bytes = device_tensor_bytes(job->device, shape.type, shape.columns, shape.rows);
    if (bytes > job->device->max_tensor_bytes) {
        require(job, false, "takes no tensor over %s, and %.80s would be %s",
                size_format(job->device->max_tensor_bytes).text, what, size_format(bytes).text);
    }
    return bytes;
}

static uint64_t working_bytes(const survey *job, weight_type type, uint64_t columns,
                              uint64_t rows) {
    return tensor_bytes(job, (wire_tensor){.type = type, .columns = columns, .rows = rows},
                        "a batch's scratch");
}

static void raise_to(uint64_t *most, uint64_t bytes) {
    *most = size_max(*most, bytes);
}

/* Of `count` f32 results that are alive together within an op. */
static uint64_t steps_bytes(const survey *job, uint64_t count, uint64_t columns, uint64_t rows) {
    return size_mul(count, working_bytes(job, TYPE_F32, columns, rows));
}

/* `inputs` is the number of rows that it multiplies. */
static void survey_matrix(const survey *job, const weight *view, const wire_tensor *matrix,
                          uint64_t inputs) {
    if (matrix->type == RECODE_NO_TYPE) {
        char grouping[48] = "";
        if (view->format.group != 0) {
            (void)snprintf(grouping, sizeof grouping, " in groups of %u", view->format.group);
        }
        require(job, false, "cannot multiply %s%s (%.80s)", type_find(view->format.type)->name,
                grouping, view->name);
        return;
    }
    const uint64_t bytes = tensor_bytes(job, *matrix, view->name);
    /* At worst, 16-bit copies of the input, of the result and of a quantised matrix. */
    uint64_t copied = inputs * (matrix->columns + view->rows);
    if (type_find(matrix->type)->block_values > 1) {
        copied += inputs > FUSED_TOKENS ? matrix->columns * view->rows : 0;
        raise_to(&job->load->largest_matrix_bytes, bytes);
    }
    /* Where it has no kernel for a stack of experts, CUDA sorts their rows into copies in f32. */
    const uint64_t each = matrix->rows > view->rows ? HALF_BYTES + sizeof(float) : HALF_BYTES;
    raise_to(&job->load->pool_bytes, size_mul(copied, each));
}

static void survey_matmul(const survey *job, const op *step, const wire_tensor *held) {
    const graph *model = job->work->cut->model;
    const weight *view = &model->matrices[step->matmul.matrix];
    const uint64_t tokens = rows_of(job->work, model->values[step->out]);
    survey_matrix(job, view, &held[HELD_MATRIX], tokens);
    if (view->column_groups != NULL) {
        require_ability(job, ABILITY_GATHER);
        raise_to(&job->load->temporary_bytes, steps_bytes(job, 3, view->format.columns, tokens));
    }
}

static void survey_experts(const survey *job, const op *step, const wire_tensor *held) {
    const graph *model = job->work->cut->model;
    const experts_op *experts = &step->experts;
    const uint64_t tokens = rows_of(job->work, model->values[step->out]);
    const uint64_t chosen = tokens * outline_experts_used(job->work->cut, step);
    require_ability(job, ABILITY_ROUTE);
    require_ability(job, device_activation_ability(experts->function));
    require(job, experts->function != ACTIVATION_SIGMOID, "cannot gate experts by a sigmoid");
    require(job, experts->count <= DEVICE_MAX_EXPERTS, "takes at most %d experts in a layer",
            DEVICE_MAX_EXPERTS);
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        survey_matrix(job, op_held_matrix(model, step, i, 0), &held[i], chosen);
        if (experts->biases[i] != NO_ID) {
            require_ability(job, ABILITY_EXPERT_BIASES);
        }
    }
    /* Three steps each for the ranking, the shares and the hidden rows; then the experts' results.
     */
    const uint64_t route =
        steps_bytes(job, 3, experts->count, tokens) + steps_bytes(job, 3, 1, chosen);
    raise_to(&job->load->temporary_bytes,
             size_add(size_add(route, steps_bytes(job, 3, held[EXPERT_DOWN].columns, chosen)),
                      steps_bytes(job, 1, model->values[step->out].width, chosen)));
}

static void survey_neurons(const survey *job, const op *step, const wire_tensor *held) {
    const graph *model = job->work->cut->model;
    const graph_neurons *layer = &model->neurons[step->neurons.layer];
    const uint64_t tokens = rows_of(job->work, model->values[step->out]);
    const uint64_t hot = workload_hot_count(job->work, step);
    require_ability(job, ABILITY_RELU);
    if (held[NEURON_GATE].rows > 0) {
        require_ability(job, ABILITY_SCALE);
    }
    for (int i = 0; i < NEURON_MATRICES; i++) {
        weight view = layer->matrices[i];
        view.rows = (uint32_t)held[i].rows;
        if (view.rows > 0) {
            survey_matrix(job, &view, &held[i], tokens);
        }
    }
    /* The gates, the mask and the ups; before them, the gathering of the hot neurons' scores. */
    uint64_t bytes = steps_bytes(job, 3, hot, tokens);
    if (held[HELD_NEURON_IDS].rows > 0) {
        require_ability(job, ABILITY_GATHER);
        bytes +=
            steps_bytes(job, 1, neurons_count(layer), tokens) + steps_bytes(job, 2, hot, tokens);
    }
    raise_to(&job->load->temporary_bytes, bytes);
}

static void survey_convolve(const survey *job, const convolve_op *shape) {
    require_ability(job, ABILITY_CONVOLVE);
    require(job,
            shape->columns % CONVOLVED_COLUMNS == 0 && shape->taps >= LEAST_TAPS &&
                shape->taps <= MOST_TAPS,
            "cannot convolve %u columns with %u taps", shape->columns, shape->taps);
    const uint64_t remembered = (uint64_t)job->work->sequences * (shape->taps - 1);
    raise_to(&job->load->temporary_bytes,
             steps_bytes(job, 1, shape->columns, job->work->batch + remembered));
}

static void survey_delta_net(const survey *job, const delta_net_op *net) {
    const workload *work = job->work;
    const uint64_t size = net->value_size;
    require_ability(job, ABILITY_DELTA_NET);
    require(job,
            net->key_size == size && size >= DEVICE_LEAST_DELTA_HEAD &&
                size <= DEVICE_MAX_DELTA_HEAD && (size & (size - 1)) == 0,
            "has no delta net for keys of %u and values of %u", net->key_size, net->value_size);
    /* Queries and keys, for each key head and again for each value head; the decay and the rate;
     * and the result, which the new states follow. */
    const uint64_t width = size * net->value_heads;
    const uint64_t inputs = steps_bytes(job, 1, 2 * size * net->key_heads, work->batch) +
                            steps_bytes(job, net->tiled ? 0 : 1, 2 * width, work->batch) +
                            steps_bytes(job, 2, net->value_heads, work->batch);
    raise_to(&job->load->temporary_bytes,
             size_add(inputs, steps_bytes(job, 1, width, work->batch + size * work->sequences)));
}

static void survey_activate(const survey *job, const op *step) {
    const graph_value *values = job->work->cut->model->values;
    const graph_value in = values[step->in[0]];
    const bool alike = step->in[1] != NO_ID && in.width == values[step->out].width;
    require_ability(job, device_activation_ability(step->activate));
    require(job, alike || step->activate != ACTIVATION_CLAMPED_SWIGLU, "clamps only in pairs");
    if (step->in[1] != NO_ID && (!alike || step->activate == ACTIVATION_SIGMOID)) {
        raise_to(&job->load->temporary_bytes,
                 steps_bytes(job, 1, in.width, rows_of(job->work, in)));
    }
}

static void survey_scale(const survey *job, float cap) {
    require_ability(job, ABILITY_SCALE);
    if (cap != 0) {
        require_ability(job, ABILITY_TANH);
    }
}

static void survey_attention(const survey *job, const op *step) {
    const workload *work = job->work;
    const attention_op *attention = &step->attention;
    const cache_types types = work->cache;
    const uint64_t cells = device_cache_cells(work, attention);
    const uint32_t mask = outline_mask(work->cut, step);
    float max_bias;
    float factor;
    require(job, mask < WIRE_MAX_MASKS, "takes at most %d sizes of window", WIRE_MAX_MASKS);
    require(job, alibi_as_series(attention, &max_bias, &factor), "has no such ALiBi slopes");
    require(job, outline_keeper(work->cut, step)->attention.window == attention->window,
            "cannot lend a cache to a layer with another window");
    job->load->masks |= UINT64_C(1) << mask;
    (void)working_bytes(job, TYPE_F16, cells, work->batch);

    const bool flash = device_has_flash(job->device, types.key, types.value, attention);
    const bool plain = types.key == TYPE_F16 && types.value == TYPE_F16;
    require(job,
            bit_is_set(job->device->cache_types, types.key) &&
                bit_is_set(job->device->cache_types, types.value) && (flash || plain),
            "cannot attend over %s keys and %s values with heads of %u", type_find(types.key)->name,
            type_find(types.value)->name, attention->head_size);
    const uint64_t width = (uint64_t)attention->kv_heads * attention->head_size;
    if (!flash) {
        /* The scores, the values transposed, and the result before its heads are put in order. */
        require_ability(job, attention->has_sinks ? ABILITY_SINKS : ABILITY_ATTENTION);
        if (attention->cap != 0) {
            survey_scale(job, attention->cap);
        }
        const uint64_t queries = (uint64_t)work->batch * attention->heads;
        raise_to(&job->load->temporary_bytes,
                 size_add(working_bytes(job, TYPE_F32, cells, queries),
                          working_bytes(job, TYPE_F16, width, cells * work->sequences) +
                              working_bytes(job, TYPE_F32, attention->head_size, queries)));
    }
    const uint64_t copying = job->device->flash_copy_types;
    if (flash && (bit_is_set(copying, types.key) || bit_is_set(copying, types.value))) {
        /* Behind the result lie at most 16-bit copies of it, the queries, the keys and the values,
         * and a scale. */
        const uint64_t queries = (uint64_t)work->batch * attention->heads;
        const uint64_t rows =
            size_add(2 * queries, size_mul(2 * attention->kv_heads, cells * work->sequences));
        const uint64_t halves = size_add(size_mul(rows, attention->head_size), COPY_PADDING_HALVES);
        raise_to(&job->load->temporary_bytes,
                 size_add(working_bytes(job, TYPE_F32, attention->head_size, queries),
                          device_tensor_bytes(job->device, TYPE_F16, halves, 1)));
    } else if (!flash || !plain) {
        const uint64_t copied = size_mul(2 * width, cells * work->sequences);
        const uint64_t scores = flash ? 0 : cells * work->batch * attention->heads;
        raise_to(&job->load->pool_bytes, size_mul(size_add(copied, scores), HALF_BYTES));
    }
}

static void survey_value(const survey *job, value_id id) {
    const outline *cut = job->work->cut;
    const graph_value shape = cut->model->values[id];
    (void)working_bytes(job, TYPE_F32, shape.width, rows_of(job->work, shape));
    job->load->slots |= UINT64_C(1) << cut->slot_of[id];
}

static void survey_holdings(const survey *job, const op *step, const wire_tensor *held) {
    const outline *cut = job->work->cut;
    device_load *load = job->load;
    survey_value(job, step->out);
    for (size_t i = 0; i < OP_MAX_INPUTS; i++) {
        if (outline_input(cut, step, i) != NO_ID) {
            survey_value(job, outline_input(cut, step, i));
        }
    }
    for (size_t i = 0; i < WIRE_MAX_HELD && job->why->text[0] == '\0'; i++) {
        uint64_t *sum = held[i].role == TENSOR_WEIGHT ? &load->weight_bytes : &load->cache_bytes;
        *sum = size_add(*sum, tensor_bytes(job, held[i], "a layer's cache"));
    }
    load->graph_tensors += module_op_tensors(step->kind, outline_experts_used(cut, step));
}

static void survey_op(const survey *job, const op *step) {
    const graph *model = job->work->cut->model;
    if (outline_folds(job->work->cut, step)) {
        return;
    }
    wire_tensor held[WIRE_MAX_HELD];
    op_held_tensors(job->work, job->device, step, held);
    switch (step->kind) {
    case OP_NORM:
        require_ability(job, step->norm.centered ? ABILITY_LAYER_NORM : ABILITY_RMS_NORM);
        break;
    case OP_MATMUL:
        survey_matmul(job, step, held);
        break;
    case OP_ROPE:
        require_ability(job, model->values[step->in[1]].width < step->rope.head_size
                                 ? ABILITY_PARTIAL_ROPE
                                 : ABILITY_ROPE);
        break;
    case OP_ATTENTION:
        survey_attention(job, step);
        break;
    case OP_ACTIVATE:
        survey_activate(job, step);
        break;
    case OP_SCALE:
        survey_scale(job, step->scale.cap);
        break;
    case OP_EXPERTS:
        survey_experts(job, step, held);
        break;
    case OP_NEURONS:
        survey_neurons(job, step, held);
        break;
    case OP_CONVOLVE:
        survey_convolve(job, &step->convolve);
        break;
    case OP_DELTA_NET:
        survey_delta_net(job, &step->delta_net);
        break;
    case OP_KEEP_OUTPUTS:
        require_ability(job, ABILITY_GATHER);
        break;
    case OP_SPLIT:
    case OP_ADD:
        break;
    default:
        require(job, false, "gets no lowering of one of its ops");
    }
    survey_holdings(job, step, held);
}

bool load_add_stage(const workload *work, const device_facts *device, uint32_t index, bool experts,
                    device_load *load, obstacle *why) {
    const outline *cut = work->cut;
    const stage *part = &cut->stages[index];
    const survey job = {work, device, load, why};
    why->text[0] = '\0';
    require_ability(&job, ABILITY_ARITHMETIC);
    for (uint32_t i = part->first_op; i < part->end_op; i++) {
        if (op_is_for_experts(&cut->model->ops[i]) == experts &&
            cut->model->ops[i].kind != OP_NEURONS) {
            survey_op(&job, &cut->model->ops[i]);
            load->op_count++;
        }
    }
    load->layers += !experts && index < cut->layers;
    load->has_output |= index == cut->layers;
    return why->text[0] == '\0';
}

bool load_add_neurons(const workload *work, const device_facts *device, const op *step,
                      device_load *load, obstacle *why) {
    const uint64_t before = load->weight_bytes;
    why->text[0] = '\0';
    survey_op(&(survey){work, device, load, why}, step);
    load->op_count++;
    load->neurons += workload_hot_count(work, step);
    load->neuron_bytes += load->weight_bytes - before;
    return why->text[0] == '\0';
}

static wire_slot take(const device_facts *device, wire_scratch *layout, weight_type type,
                      uint64_t columns, uint64_t rows) {
    const wire_slot slot = {layout->bytes, device_tensor_bytes(device, type, columns, rows)};
    layout->bytes = size_add(slot.offset, slot.bytes);
    return slot;
}

static uint64_t mask_rows(const workload *work, graph_value shape) {
    const bool scanned = work->sequences > 1 || work->batch >= SCANNED_BATCH;
    return rows_of(work, shape) + (scanned ? SCANNED_TILE_ROWS : 0);
}

void load_measure(const workload *work, const device_facts *device, const device_load *load,
                  device_use *use) {
    *use = (device_use){.weights = load->weight_bytes, .cache = load->cache_bytes};
    if (load->op_count == 0) {
        return;
    }
    const outline *cut = work->cut;
    wire_scratch *layout = &use->layout;
    for (uint32_t i = 0; i < cut->slot_count; i++) {
        if (bit_is_set(load->slots, i)) {
            use->slots[i] =
                take(device, layout, TYPE_F32, cut->slots[i].width, rows_of(work, cut->slots[i]));
        }
    }
    layout->positions[false] = take(device, layout, TYPE_I32, work->batch, 1);
    layout->positions[true] = take(device, layout, TYPE_I32, work->output_rows, 1);
    layout->output_ids = take(device, layout, TYPE_I32, work->output_rows, 1);
    layout->temporary = take(device, layout, TYPE_I8, load->temporary_bytes, 1);
    use->scratch = layout->bytes;
    for (uint32_t i = 0; i < cut->mask_count; i++) {
        if (bit_is_set(load->masks, i)) {
            wire_mask *mask = &layout->masks[i];
            const attention_op *attention = &cut->masks[i]->attention;
            const graph_value shape = cut->model->values[cut->masks[i]->out];
            float max_bias;
            (void)alibi_as_series(attention, &max_bias, &mask->alibi);
            mask->window = attention->window;
            mask->outputs_only = shape.outputs_only;
            mask->cells = device_cache_cells(work, attention);
            mask->entries = take(device, layout, TYPE_F16, mask->cells, mask_rows(work, shape));
            mask->cell_ids = take(device, layout, TYPE_I64, work->batch, 1);
        }
    }
    use->masks = layout->bytes - use->scratch;
    use->headroom = size_add(device->headroom_bytes, load->pool_bytes);
    use->allocated = size_add(size_add(use->weights, use->cache), layout->bytes);
    use->total = size_add(use->allocated, use->headroom);
}
