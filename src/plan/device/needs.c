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

static uint64_t rows_of(const Workload *workload, GraphValue shape) {
    return shape.outputs_only ? workload->output_rows : workload->batch;
}

bool alibi_as_series(const AttentionOp *attention, float *max_bias, float *factor) {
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

typedef struct Survey {
    const Workload *workload;
    const DeviceFacts *device;
    DeviceLoad *load;
    Obstacle *obstacle; /* its text is empty until something is in the way */
} Survey;

static PRINTF_LIKE(3) void require(const Survey *survey, bool holds, const char *format, ...) {
    if (!holds && survey->obstacle->text[0] == '\0') {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(survey->obstacle->text, sizeof survey->obstacle->text, format, arguments);
        va_end(arguments);
    }
}

static void require_ability(const Survey *survey, DeviceAbility ability) {
    require(survey, bit_is_set(survey->device->abilities, ability), "lacks the op %s",
            device_ability_name(ability));
}

static uint64_t tensor_bytes(const Survey *survey, WireTensor shape, const char *what) {
    const uint64_t bytes =
        device_tensor_bytes(survey->device, shape.type, shape.columns, shape.rows);
    if (bytes > survey->device->max_tensor_bytes) {
        require(survey, false, "takes no tensor over %s, and %.80s would be %s",
                size_format(survey->device->max_tensor_bytes).text, what, size_format(bytes).text);
    }
    return bytes;
}

static uint64_t working_bytes(const Survey *survey, WeightType type, uint64_t columns,
                              uint64_t rows) {
    return tensor_bytes(survey, (WireTensor){.type = type, .columns = columns, .rows = rows},
                        "a batch's scratch");
}

static void raise_to(uint64_t *most, uint64_t bytes) {
    *most = size_max(*most, bytes);
}

/* Of `count` f32 results that are alive together within an op. */
static uint64_t steps_bytes(const Survey *survey, uint64_t count, uint64_t columns, uint64_t rows) {
    return size_mul(count, working_bytes(survey, TYPE_F32, columns, rows));
}

/* `inputs` is the number of rows that it multiplies. */
static void survey_matrix(const Survey *survey, const Weight *weight, const WireTensor *matrix,
                          uint64_t inputs) {
    if (matrix->type == RECODE_NO_TYPE) {
        char grouping[48] = "";
        if (weight->format.group != 0) {
            (void)snprintf(grouping, sizeof grouping, " in groups of %u", weight->format.group);
        }
        require(survey, false, "cannot multiply %s%s (%.80s)", type_find(weight->format.type)->name,
                grouping, weight->name);
        return;
    }
    const uint64_t bytes = tensor_bytes(survey, *matrix, weight->name);
    /* At worst, 16-bit copies of the input, of the result and of a quantised matrix. */
    uint64_t copied = inputs * (matrix->columns + weight->rows);
    if (type_find(matrix->type)->block_values > 1) {
        copied += inputs > FUSED_TOKENS ? matrix->columns * weight->rows : 0;
        raise_to(&survey->load->largest_matrix_bytes, bytes);
    }
    /* Where it has no kernel for a stack of experts, CUDA sorts their rows into copies in f32. */
    const uint64_t each = matrix->rows > weight->rows ? HALF_BYTES + sizeof(float) : HALF_BYTES;
    raise_to(&survey->load->pool_bytes, size_mul(copied, each));
}

static void survey_matmul(const Survey *survey, const Op *op, const WireTensor *held) {
    const Graph *graph = survey->workload->cut->graph;
    const Weight *weight = &graph->matrices[op->matmul.matrix];
    const uint64_t tokens = rows_of(survey->workload, graph->values[op->out]);
    survey_matrix(survey, weight, &held[HELD_MATRIX], tokens);
    if (weight->column_groups != NULL) {
        require_ability(survey, ABILITY_GATHER);
        raise_to(&survey->load->temporary_bytes,
                 steps_bytes(survey, 3, weight->format.columns, tokens));
    }
}

static void survey_experts(const Survey *survey, const Op *op, const WireTensor *held) {
    const Graph *graph = survey->workload->cut->graph;
    const ExpertsOp *experts = &op->experts;
    const uint64_t tokens = rows_of(survey->workload, graph->values[op->out]);
    const uint64_t chosen = tokens * op_experts_used(survey->workload->cut->graph, op);
    require_ability(survey, ABILITY_ROUTE);
    require_ability(survey, device_activation_ability(experts->function));
    require(survey, experts->function != ACTIVATION_SIGMOID, "cannot gate experts by a sigmoid");
    require(survey, experts->count <= DEVICE_MAX_EXPERTS, "takes at most %d experts in a layer",
            DEVICE_MAX_EXPERTS);
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        survey_matrix(survey, op_held_matrix(graph, op, i, 0), &held[i], chosen);
        if (experts->biases[i] != NO_ID) {
            require_ability(survey, ABILITY_EXPERT_BIASES);
        }
    }
    /* Three steps each for the ranking, the shares and the hidden rows; then the experts' results.
     */
    const uint64_t route =
        steps_bytes(survey, 3, experts->count, tokens) + steps_bytes(survey, 3, 1, chosen);
    raise_to(&survey->load->temporary_bytes,
             size_add(size_add(route, steps_bytes(survey, 3, held[EXPERT_DOWN].columns, chosen)),
                      steps_bytes(survey, 1, graph->values[op->out].width, chosen)));
}

static void survey_neurons(const Survey *survey, const Op *op, const WireTensor *held) {
    const Graph *graph = survey->workload->cut->graph;
    const GraphNeurons *layer = op_neurons(graph, op);
    const uint64_t tokens = rows_of(survey->workload, graph->values[op->out]);
    const uint64_t hot = workload_hot_count(survey->workload, op);
    require_ability(survey, ABILITY_RELU);
    if (held[NEURON_GATE].rows > 0) {
        require_ability(survey, ABILITY_SCALE);
    }
    for (int i = 0; i < NEURON_MATRICES; i++) {
        Weight weight = layer->matrices[i];
        weight.rows = (uint32_t)held[i].rows;
        if (weight.rows > 0) {
            survey_matrix(survey, &weight, &held[i], tokens);
        }
    }
    /* The gates, the mask and the ups; before them, the gathering of the hot neurons' scores. */
    uint64_t bytes = steps_bytes(survey, 3, hot, tokens);
    if (held[HELD_NEURON_IDS].rows > 0) {
        require_ability(survey, ABILITY_GATHER);
        bytes += steps_bytes(survey, 1, neurons_count(layer), tokens) +
                 steps_bytes(survey, 2, hot, tokens);
    }
    raise_to(&survey->load->temporary_bytes, bytes);
}

static void survey_convolve(const Survey *survey, const ConvolveOp *convolve) {
    require_ability(survey, ABILITY_CONVOLVE);
    require(survey,
            convolve->columns % CONVOLVED_COLUMNS == 0 && convolve->taps >= LEAST_TAPS &&
                convolve->taps <= MOST_TAPS,
            "cannot convolve %u columns with %u taps", convolve->columns, convolve->taps);
    const uint64_t remembered = (uint64_t)survey->workload->sequences * (convolve->taps - 1);
    raise_to(&survey->load->temporary_bytes,
             steps_bytes(survey, 1, convolve->columns, survey->workload->batch + remembered));
}

static void survey_delta_net(const Survey *survey, const DeltaNetOp *net) {
    const Workload *workload = survey->workload;
    const uint64_t size = net->value_size;
    require_ability(survey, ABILITY_DELTA_NET);
    require(survey,
            net->key_size == size && size >= DEVICE_LEAST_DELTA_HEAD &&
                size <= DEVICE_MAX_DELTA_HEAD && (size & (size - 1)) == 0,
            "has no delta net for keys of %u and values of %u", net->key_size, net->value_size);
    /* Queries and keys, for each key head and again for each value head; the decay and the rate;
     * and the result, which the new states follow. */
    const uint64_t width = size * net->value_heads;
    const uint64_t inputs = steps_bytes(survey, 1, 2 * size * net->key_heads, workload->batch) +
                            steps_bytes(survey, net->tiled ? 0 : 1, 2 * width, workload->batch) +
                            steps_bytes(survey, 2, net->value_heads, workload->batch);
    raise_to(&survey->load->temporary_bytes,
             size_add(inputs,
                      steps_bytes(survey, 1, width, workload->batch + size * workload->sequences)));
}

static void survey_activate(const Survey *survey, const Op *op) {
    const GraphValue *values = survey->workload->cut->graph->values;
    const GraphValue in = values[op->in[0]];
    const bool alike = op->in[1] != NO_ID && in.width == values[op->out].width;
    require_ability(survey, device_activation_ability(op->activate));
    require(survey, alike || op->activate != ACTIVATION_CLAMPED_SWIGLU, "clamps only in pairs");
    if (op->in[1] != NO_ID && (!alike || op->activate == ACTIVATION_SIGMOID)) {
        raise_to(&survey->load->temporary_bytes,
                 steps_bytes(survey, 1, in.width, rows_of(survey->workload, in)));
    }
}

static void survey_scale(const Survey *survey, float cap) {
    require_ability(survey, ABILITY_SCALE);
    if (cap != 0) {
        require_ability(survey, ABILITY_TANH);
    }
}

static void survey_attention(const Survey *survey, const Op *op) {
    const Workload *workload = survey->workload;
    const AttentionOp *attention = &op->attention;
    const CacheTypes types = workload->cache;
    const uint64_t cells = device_cache_cells(workload, attention);
    const uint32_t mask = outline_mask(workload->cut, op);
    float max_bias;
    float factor;
    require(survey, mask < WIRE_MAX_MASKS, "takes at most %d sizes of window", WIRE_MAX_MASKS);
    require(survey, alibi_as_series(attention, &max_bias, &factor), "has no such ALiBi slopes");
    require(survey, graph_kv_owner(workload->cut->graph, op)->attention.window == attention->window,
            "cannot lend a cache to a layer with another window");
    survey->load->masks |= UINT64_C(1) << mask;
    (void)working_bytes(survey, TYPE_F16, cells, workload->batch);

    const bool flash = device_has_flash(survey->device, types.key, types.value, attention);
    const bool plain = types.key == TYPE_F16 && types.value == TYPE_F16;
    require(survey,
            bit_is_set(survey->device->cache_types, types.key) &&
                bit_is_set(survey->device->cache_types, types.value) && (flash || plain),
            "cannot attend over %s keys and %s values with heads of %u", type_find(types.key)->name,
            type_find(types.value)->name, attention->head_size);
    const uint64_t width = (uint64_t)attention->kv_heads * attention->head_size;
    if (!flash) {
        /* The scores, the values transposed, and the result before its heads are put in order. */
        require_ability(survey, attention->has_sinks ? ABILITY_SINKS : ABILITY_ATTENTION);
        if (attention->cap != 0) {
            survey_scale(survey, attention->cap);
        }
        const uint64_t queries = (uint64_t)workload->batch * attention->heads;
        raise_to(&survey->load->temporary_bytes,
                 size_add(working_bytes(survey, TYPE_F32, cells, queries),
                          working_bytes(survey, TYPE_F16, width, cells * workload->sequences) +
                              working_bytes(survey, TYPE_F32, attention->head_size, queries)));
    }
    const uint64_t copying = survey->device->flash_copy_types;
    if (flash && (bit_is_set(copying, types.key) || bit_is_set(copying, types.value))) {
        /* Behind the result lie at most 16-bit copies of it, the queries, the keys and the values,
         * and a scale. */
        const uint64_t queries = (uint64_t)workload->batch * attention->heads;
        const uint64_t rows =
            size_add(2 * queries, size_mul(2 * attention->kv_heads, cells * workload->sequences));
        const uint64_t halves = size_add(size_mul(rows, attention->head_size), COPY_PADDING_HALVES);
        raise_to(&survey->load->temporary_bytes,
                 size_add(working_bytes(survey, TYPE_F32, attention->head_size, queries),
                          device_tensor_bytes(survey->device, TYPE_F16, halves, 1)));
    } else if (!flash || !plain) {
        const uint64_t copied = size_mul(2 * width, cells * workload->sequences);
        const uint64_t scores = flash ? 0 : cells * workload->batch * attention->heads;
        raise_to(&survey->load->pool_bytes, size_mul(size_add(copied, scores), HALF_BYTES));
    }
}

static void survey_value(const Survey *survey, ValueId id) {
    const Outline *cut = survey->workload->cut;
    const GraphValue shape = cut->graph->values[id];
    (void)working_bytes(survey, TYPE_F32, shape.width, rows_of(survey->workload, shape));
    survey->load->slots |= UINT64_C(1) << cut->slot_of[id];
}

static void survey_holdings(const Survey *survey, const Op *op, const WireTensor *held) {
    const Outline *cut = survey->workload->cut;
    DeviceLoad *load = survey->load;
    survey_value(survey, op->out);
    for (size_t i = 0; i < OP_MAX_INPUTS; i++) {
        if (outline_input(cut, op, i) != NO_ID) {
            survey_value(survey, outline_input(cut, op, i));
        }
    }
    for (size_t i = 0; i < WIRE_MAX_HELD && survey->obstacle->text[0] == '\0'; i++) {
        uint64_t *sum = held[i].role == TENSOR_WEIGHT ? &load->weight_bytes : &load->cache_bytes;
        *sum = size_add(*sum, tensor_bytes(survey, held[i], "a layer's cache"));
    }
    load->graph_tensors += module_op_tensors(op->kind, op_experts_used(cut->graph, op));
}

static void survey_op(const Survey *survey, const Op *op) {
    const Graph *graph = survey->workload->cut->graph;
    if (outline_folds(survey->workload->cut, op)) {
        return;
    }
    if (outline_lacks_lowering(survey->workload->cut, op)) {
        /* The op runs on the CPU, which does not get the values that a device fuses away. */
        for (size_t i = 0; i < OP_MAX_INPUTS; i++) {
            require(survey, outline_input(survey->workload->cut, op, i) == op->in[i],
                    "has no lowering for the op %s", op_traits(op->kind)->name);
        }
        return;
    }
    WireTensor held[WIRE_MAX_HELD];
    op_held_tensors(survey->workload, survey->device, op, held);
    switch (op->kind) {
    case OP_NORM:
        require_ability(survey, op->norm.centered ? ABILITY_LAYER_NORM : ABILITY_RMS_NORM);
        break;
    case OP_MATMUL:
        survey_matmul(survey, op, held);
        break;
    case OP_ROPE:
        require_ability(survey, graph->values[op->in[1]].width < op->rope.head_size
                                    ? ABILITY_PARTIAL_ROPE
                                    : ABILITY_ROPE);
        break;
    case OP_ATTENTION:
        survey_attention(survey, op);
        break;
    case OP_ACTIVATE:
        survey_activate(survey, op);
        break;
    case OP_SCALE:
        survey_scale(survey, op->scale.cap);
        break;
    case OP_EXPERTS:
        survey_experts(survey, op, held);
        break;
    case OP_NEURONS:
        survey_neurons(survey, op, held);
        break;
    case OP_CONVOLVE:
        survey_convolve(survey, &op->convolve);
        break;
    case OP_DELTA_NET:
        survey_delta_net(survey, &op->delta_net);
        break;
    case OP_KEEP_OUTPUTS:
        require_ability(survey, ABILITY_GATHER);
        break;
    default: /* the op needs only ABILITY_ARITHMETIC, which every layer requires */
        break;
    }
    survey_holdings(survey, op, held);
}

bool load_add_stage(const Workload *workload, const DeviceFacts *device, uint32_t index,
                    bool experts, DeviceLoad *load, Obstacle *obstacle) {
    const Outline *cut = workload->cut;
    const Stage *part = &cut->stages[index];
    const Survey survey = {workload, device, load, obstacle};
    obstacle->text[0] = '\0';
    require_ability(&survey, ABILITY_ARITHMETIC);
    for (uint32_t i = part->first_op; i < part->end_op; i++) {
        if (op_is_for_experts(&cut->graph->ops[i]) == experts &&
            &cut->graph->ops[i] != part->neurons) {
            survey_op(&survey, &cut->graph->ops[i]);
            load->op_count++;
        }
    }
    load->layers += !experts && index < cut->layers;
    load->has_output |= index == cut->layers;
    return obstacle->text[0] == '\0';
}

bool load_add_neurons(const Workload *workload, const DeviceFacts *device, const Op *op,
                      DeviceLoad *load, Obstacle *obstacle) {
    const uint64_t before = load->weight_bytes;
    obstacle->text[0] = '\0';
    survey_op(&(Survey){workload, device, load, obstacle}, op);
    load->op_count++;
    load->neurons += workload_hot_count(workload, op);
    load->neuron_bytes += load->weight_bytes - before;
    return obstacle->text[0] == '\0';
}

static WireSlot take(const DeviceFacts *device, WireScratch *layout, WeightType type,
                     uint64_t columns, uint64_t rows) {
    const WireSlot slot = {layout->bytes, device_tensor_bytes(device, type, columns, rows)};
    layout->bytes = size_add(slot.offset, slot.bytes);
    return slot;
}

static uint64_t mask_rows(const Workload *workload, GraphValue shape) {
    const bool scanned = workload->sequences > 1 || workload->batch >= SCANNED_BATCH;
    return rows_of(workload, shape) + (scanned ? SCANNED_TILE_ROWS : 0);
}

void load_measure(const Workload *workload, const DeviceFacts *device, const DeviceLoad *load,
                  DeviceUse *use) {
    *use = (DeviceUse){.weights = load->weight_bytes, .cache = load->cache_bytes};
    if (load->op_count == 0) {
        return;
    }
    const Outline *cut = workload->cut;
    WireScratch *layout = &use->layout;
    for (uint32_t i = 0; i < cut->slot_count; i++) {
        if (bit_is_set(load->slots, i)) {
            use->slots[i] = take(device, layout, TYPE_F32, cut->slots[i].width,
                                 rows_of(workload, cut->slots[i]));
        }
    }
    layout->positions[false] = take(device, layout, TYPE_I32, workload->batch, 1);
    layout->positions[true] = take(device, layout, TYPE_I32, workload->output_rows, 1);
    layout->output_ids = take(device, layout, TYPE_I32, workload->output_rows, 1);
    layout->temporary = take(device, layout, TYPE_I8, load->temporary_bytes, 1);
    use->scratch = layout->bytes;
    for (uint32_t i = 0; i < cut->mask_count; i++) {
        if (bit_is_set(load->masks, i)) {
            WireMask *mask = &layout->masks[i];
            const AttentionOp *attention = &cut->masks[i]->attention;
            const GraphValue shape = cut->graph->values[cut->masks[i]->out];
            float max_bias;
            (void)alibi_as_series(attention, &max_bias, &mask->alibi);
            mask->window = attention->window;
            mask->outputs_only = shape.outputs_only;
            mask->cells = device_cache_cells(workload, attention);
            mask->entries = take(device, layout, TYPE_F16, mask->cells, mask_rows(workload, shape));
            mask->cell_ids = take(device, layout, TYPE_I64, workload->batch, 1);
        }
    }
    use->masks = layout->bytes - use->scratch;
    use->headroom = size_add(device->headroom_bytes, load->pool_bytes);
    use->allocated = size_add(size_add(use->weights, use->cache), layout->bytes);
    use->total = size_add(use->allocated, use->headroom);
}
