#include "plan/device/needs.h"

#include "backend/device/weights.h"
#include "plan/sizes.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Up to this many tokens, back ends multiply by a quantised matrix without dequantising it. */
#define FUSED_TOKENS 8
#define HALF_BYTES 2
/* With several sequences, or a batch this large, CUDA's flash attention scans the mask in whole
 * tiles of rows. The last tile may reach past the mask's end, so the mask is padded. */
#define SCANNED_BATCH 1024
#define SCANNED_TILE_ROWS 64
/* Flash attention aligns each of its working copies, which takes at most this many f16 values. */
#define COPY_PADDING_HALVES 1024
/* CUDA convolves only whole blocks of this many columns, and only these numbers of taps. */
#define CONVOLVED_COLUMNS 128
#define MIN_CUDA_TAPS 3
#define MAX_CUDA_TAPS 4

static uint64_t rows_of(const Workload *workload, GraphValue shape) {
    return shape.outputs_only ? workload->output_rows : workload->batch;
}

bool alibi_as_series(const AttentionOp *attention, float *max_bias, float *factor) {
    const float *slopes = attention->slopes;
    *max_bias = *factor = 0;
    if (slopes == NULL) {
        return true;
    }
    const uint32_t series = 1U << ilogb(attention->heads); /* the largest power of two of heads */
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

typedef struct Tally {
    const Workload *workload;
    const Graph *graph;
    const DeviceFacts *device;
    DeviceLoad load;
    uint64_t tokens, temporary_bytes; /* the rows and the temporaries of the current op */
    Obstacle *obstacle;               /* its text stays empty while the device can run every op */
} Tally;

static PRINTF_LIKE(3) void require(Tally *tally, bool holds, const char *format, ...) {
    char *text = tally->obstacle->text;
    if (!holds && text[0] == '\0') {
        const size_t used = (size_t)snprintf(text, sizeof(Obstacle), "%s ", tally->device->name);
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(text + used, sizeof(Obstacle) - used, format, arguments);
        va_end(arguments);
    }
}

static void require_ability(Tally *tally, DeviceAbility ability) {
    require(tally, bit_is_set(tally->device->abilities, ability), "lacks the op %s",
            device_ability_name(ability));
}

static uint64_t tensor_bytes(Tally *tally, WireTensor shape, const char *what) {
    const uint64_t bytes =
        device_tensor_bytes(tally->device, shape.type, shape.columns, shape.rows);
    if (bytes > tally->device->max_tensor_bytes) {
        require(tally, false, "takes no tensor over %s, and %.80s would be %s",
                size_format(tally->device->max_tensor_bytes).text, what, size_format(bytes).text);
    }
    return bytes;
}

static uint64_t working_bytes(Tally *tally, WeightType type, uint64_t columns, uint64_t rows) {
    return tensor_bytes(tally, (WireTensor){.type = type, .columns = columns, .rows = rows},
                        "a batch's scratch");
}

/* Counts `count` f32 temporaries of one shape. All of an op's temporaries are alive together. */
static void add_temporaries(Tally *tally, uint64_t count, uint64_t columns, uint64_t rows) {
    const uint64_t bytes = size_mul(count, working_bytes(tally, TYPE_F32, columns, rows));
    tally->temporary_bytes = size_add(tally->temporary_bytes, bytes);
}

/* Checks that the device can multiply `inputs` rows by a matrix, and counts the copies it makes. */
static void count_matrix(Tally *tally, const Weight *weight, const WireTensor *matrix,
                         uint64_t inputs) {
    if (matrix->type == RECODE_NO_TYPE) {
        char grouping[48] = "";
        if (weight->format.group != 0) {
            (void)snprintf(grouping, sizeof grouping, " in groups of %u", weight->format.group);
        }
        require(tally, false, "cannot multiply %s%s (%.80s)", type_find(weight->format.type)->name,
                grouping, weight->name);
        return;
    }
    const uint64_t bytes = tensor_bytes(tally, *matrix, weight->name);
    /* At worst the back end makes 16-bit copies of the input, the result and a quantised matrix. */
    uint64_t copied = inputs * (matrix->columns + weight->rows);
    if (type_find(matrix->type)->block_values > 1) {
        copied += inputs > FUSED_TOKENS ? matrix->columns * weight->rows : 0;
        tally->load.largest_matrix_bytes = size_max(tally->load.largest_matrix_bytes, bytes);
    }
    /* Where CUDA has no kernel for a stack of experts, it also sorts the rows into f32 copies. */
    const uint64_t each = matrix->rows > weight->rows ? HALF_BYTES + sizeof(float) : HALF_BYTES;
    tally->load.pool_bytes = size_max(tally->load.pool_bytes, size_mul(copied, each));
}

static void count_matmul(Tally *tally, const Op *op, const WireTensor *held) {
    const Weight *weight = &tally->graph->matrices[op->matmul.matrix];
    count_matrix(tally, weight, &held[HELD_MATRIX], tally->tokens);
    if (weight->column_groups != NULL) {
        require_ability(tally, ABILITY_GATHER);
        add_temporaries(tally, 3, weight->format.columns, tally->tokens);
    }
}

static void count_experts(Tally *tally, const Op *op, const WireTensor *held) {
    const ExpertsOp *experts = &op->experts;
    const uint64_t chosen = tally->tokens * op_experts_used(tally->graph, op);
    require_ability(tally, ABILITY_ROUTE);
    require_ability(tally, device_activation_ability(experts->function));
    require(tally, experts->function != ACTIVATION_SIGMOID, "cannot gate experts by a sigmoid");
    require(tally, experts->count <= DEVICE_MAX_EXPERTS, "takes at most %d experts in a layer",
            DEVICE_MAX_EXPERTS);
    require(tally, experts->scales[EXPERT_GATE] == NO_ID && experts->scales[EXPERT_UP] == NO_ID,
            "cannot apply a scale to each expert's matrices");
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        count_matrix(tally, op_held_matrix(tally->graph, op, i, 0), &held[i], chosen);
        if (experts->biases[i] != NO_ID) {
            require_ability(tally, ABILITY_EXPERT_BIASES);
        }
    }
    add_temporaries(tally, 3, experts->count, tally->tokens);               /* ranking */
    add_temporaries(tally, 3, 1, chosen);                                   /* routing weights */
    add_temporaries(tally, 1, tally->graph->values[op->out].width, chosen); /* results */
    add_temporaries(tally, 3, held[EXPERT_DOWN].columns, chosen);           /* hidden rows */
}

static void count_neurons(Tally *tally, const Op *op, const WireTensor *held) {
    const GraphNeurons *layer = op_neurons(tally->graph, op);
    const uint64_t hot = workload_hot_count(tally->workload, op);
    require_ability(tally, ABILITY_RELU);
    if (held[NEURON_GATE].rows > 0) {
        require_ability(tally, ABILITY_SCALE);
    }
    for (int i = 0; i < NEURON_MATRICES; i++) {
        Weight weight = layer->matrices[i];
        weight.rows = (uint32_t)held[i].rows;
        if (weight.rows > 0) {
            count_matrix(tally, &weight, &held[i], tally->tokens);
        }
    }
    /* The gates, the mask and the up values take a temporary each. Gathering scores takes three. */
    add_temporaries(tally, 3, hot, tally->tokens);
    if (held[HELD_NEURON_IDS].rows > 0) {
        require_ability(tally, ABILITY_GATHER);
        add_temporaries(tally, 1, neurons_count(layer), tally->tokens);
        add_temporaries(tally, 2, hot, tally->tokens);
    }
}

static void count_convolve(Tally *tally, const ConvolveOp *convolve) {
    require_ability(tally, ABILITY_CONVOLVE);
    require(tally,
            convolve->columns % CONVOLVED_COLUMNS == 0 && convolve->taps >= MIN_CUDA_TAPS &&
                convolve->taps <= MAX_CUDA_TAPS,
            "cannot convolve %u columns with %u taps", convolve->columns, convolve->taps);
    const uint64_t remembered = (uint64_t)tally->workload->sequences * (convolve->taps - 1);
    add_temporaries(tally, 1, convolve->columns, tally->workload->batch + remembered);
}

static void count_delta_net(Tally *tally, const DeltaNetOp *net) {
    const Workload *workload = tally->workload;
    const uint64_t size = net->value_size;
    require_ability(tally, ABILITY_DELTA_NET);
    require(tally,
            net->key_size == size && size >= DEVICE_MIN_DELTA_HEAD &&
                size <= DEVICE_MAX_DELTA_HEAD && (size & (size - 1)) == 0,
            "has no delta net for keys of %u and values of %u", net->key_size, net->value_size);
    /* The temporaries are the queries and keys (once for each key head, and unless tiled again for
     * each value head), the decay, the rate, and the result with the new states after it. */
    const uint64_t width = size * net->value_heads;
    add_temporaries(tally, 1, 2 * size * net->key_heads, workload->batch);
    add_temporaries(tally, net->tiled ? 0 : 1, 2 * width, workload->batch);
    add_temporaries(tally, 2, net->value_heads, workload->batch);
    add_temporaries(tally, 1, width, workload->batch + size * workload->sequences);
}

static void count_activate(Tally *tally, const Op *op) {
    const GraphValue *values = tally->graph->values;
    const GraphValue in = values[op->in[0]];
    const bool alike = op->in[1] != NO_ID && in.width == values[op->out].width;
    require_ability(tally, device_activation_ability(op->activate));
    require(tally, alike || op->activate != ACTIVATION_CLAMPED_SWIGLU, "clamps only in pairs");
    if (op->in[1] != NO_ID && (!alike || op->activate == ACTIVATION_SIGMOID)) {
        add_temporaries(tally, 1, in.width, rows_of(tally->workload, in));
    }
}

static void count_scale(Tally *tally, float cap) {
    require_ability(tally, ABILITY_SCALE);
    if (cap != 0) {
        require_ability(tally, ABILITY_TANH);
    }
}

static void count_attention(Tally *tally, const Op *op) {
    const Workload *workload = tally->workload;
    const AttentionOp *attention = &op->attention;
    const CacheTypes types = workload->cache;
    const uint64_t cells = device_cache_cells(workload, attention);
    const uint32_t mask = view_mask(workload->view, op);
    float max_bias;
    float factor;
    require(tally, mask < WIRE_MAX_MASKS, "takes at most %d sizes of window", WIRE_MAX_MASKS);
    require(tally, alibi_as_series(attention, &max_bias, &factor), "has no such ALiBi slopes");
    require(tally, graph_kv_owner(tally->graph, op)->attention.window == attention->window,
            "cannot lend a cache to a layer with another window");
    tally->load.masks |= UINT64_C(1) << mask;
    (void)working_bytes(tally, TYPE_F16, cells, workload->batch);

    const bool flash = device_has_flash(tally->device, types.key, types.value, attention);
    const bool plain = types.key == TYPE_F16 && types.value == TYPE_F16;
    require(tally,
            bit_is_set(tally->device->cache_types, types.key) &&
                bit_is_set(tally->device->cache_types, types.value) && (flash || plain),
            "cannot attend over %s keys and %s values with heads of %u", type_find(types.key)->name,
            type_find(types.value)->name, attention->head_size);
    const uint64_t width = (uint64_t)attention->kv_heads * attention->head_size;
    const uint64_t queries = (uint64_t)workload->batch * attention->heads;
    const uint64_t all_cells = cells * workload->sequences;
    if (!flash) {
        require_ability(tally, attention->has_sinks ? ABILITY_SINKS : ABILITY_ATTENTION);
        if (attention->cap != 0) {
            count_scale(tally, attention->cap);
        }
        /* The temporaries are the transposed values, the unpermuted result and the scores. */
        tally->temporary_bytes = working_bytes(tally, TYPE_F16, width, all_cells);
        add_temporaries(tally, 1, attention->head_size, queries);
        add_temporaries(tally, 1, cells, queries);
    }
    const uint64_t copying = tally->device->flash_copy_types;
    if (flash && (bit_is_set(copying, types.key) || bit_is_set(copying, types.value))) {
        /* After its result, the back end puts at most a scale and 16-bit copies of the result, the
         * queries, the keys and the values. */
        const uint64_t rows = size_add(2 * queries, size_mul(2 * attention->kv_heads, all_cells));
        const uint64_t halves = size_add(size_mul(rows, attention->head_size), COPY_PADDING_HALVES);
        tally->temporary_bytes = device_tensor_bytes(tally->device, TYPE_F16, halves, 1);
        add_temporaries(tally, 1, attention->head_size, queries);
    } else if (!flash || !plain) {
        const uint64_t copied =
            size_add(size_mul(2 * width, all_cells), flash ? 0 : cells * queries);
        tally->load.pool_bytes = size_max(tally->load.pool_bytes, size_mul(copied, HALF_BYTES));
    }
}

static void count_tensors(Tally *tally, const Op *op, const WireTensor *held) {
    const DeviceView *view = tally->workload->view;
    DeviceLoad *load = &tally->load;
    const ValueId values[] = {op->out, view_input(view, op, 0), view_input(view, op, 1),
                              view_input(view, op, 2)};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        if (values[i] != NO_ID) {
            const GraphValue shape = view->graph->values[values[i]];
            (void)working_bytes(tally, TYPE_F32, shape.width, rows_of(tally->workload, shape));
            load->slots |= UINT64_C(1) << view->slot_of[values[i]];
        }
    }
    load->temporary_bytes = size_max(load->temporary_bytes, tally->temporary_bytes);
    for (size_t i = 0; i < WIRE_MAX_HELD && tally->obstacle->text[0] == '\0'; i++) {
        uint64_t *sum = held[i].role == TENSOR_WEIGHT ? &load->weight_bytes : &load->cache_bytes;
        *sum = size_add(*sum, tensor_bytes(tally, held[i], "a layer's cache"));
    }
    load->graph_tensors += module_op_tensors(op->kind, op_experts_used(view->graph, op));
}

static void count_op(Tally *tally, const Op *op) {
    const DeviceView *view = tally->workload->view;
    tally->load.op_count++;
    if (view_is_fused(view, op)) {
        return;
    }
    if (view_lacks_lowering(view, op)) {
        /* The op runs on the CPU, so it cannot read a value that exists only inside device ops. */
        for (size_t i = 0; i < OP_MAX_INPUTS; i++) {
            require(tally, view_input(view, op, i) == op->in[i], "has no lowering for the op %s",
                    op_traits(op->kind)->name);
        }
        return;
    }
    WireTensor held[WIRE_MAX_HELD];
    op_held_tensors(tally->workload, tally->device, op, held);
    tally->tokens = rows_of(tally->workload, view->graph->values[op->out]);
    tally->temporary_bytes = 0;
    switch (op->kind) {
    case OP_NORM:
        require_ability(tally, op->norm.centered ? ABILITY_LAYER_NORM : ABILITY_RMS_NORM);
        break;
    case OP_MATMUL:
        count_matmul(tally, op, held);
        break;
    case OP_ROPE:
        require_ability(tally, view->graph->values[op->in[1]].width < op->rope.head_size
                                   ? ABILITY_PARTIAL_ROPE
                                   : ABILITY_ROPE);
        break;
    case OP_ATTENTION:
        count_attention(tally, op);
        break;
    case OP_ACTIVATE:
        count_activate(tally, op);
        break;
    case OP_SCALE:
        count_scale(tally, op->scale.cap);
        break;
    case OP_EXPERTS:
        count_experts(tally, op, held);
        break;
    case OP_NEURONS:
        count_neurons(tally, op, held);
        break;
    case OP_CONVOLVE:
        count_convolve(tally, &op->convolve);
        break;
    case OP_DELTA_NET:
        count_delta_net(tally, &op->delta_net);
        break;
    case OP_KEEP_OUTPUTS:
        require_ability(tally, ABILITY_GATHER);
        break;
    default: /* the op needs only ABILITY_ARITHMETIC, which every layer requires */
        break;
    }
    count_tensors(tally, op, held);
}

/* Copies the tally's sums to `*load` and returns true, unless the device cannot run an op. */
static bool commit_load(const Tally *tally, DeviceLoad *load) {
    const bool runs = tally->obstacle->text[0] == '\0';
    *load = runs ? tally->load : *load;
    return runs;
}

bool needs_count_layer(const Workload *workload, const DeviceFacts *device, uint32_t index,
                       bool experts, DeviceLoad *load, Obstacle *obstacle) {
    const DeviceView *view = workload->view;
    const LayerOps *layer = &view->layer_ops[index];
    Tally tally = {workload, view->graph, device, *load, .obstacle = obstacle};
    obstacle->text[0] = '\0';
    require_ability(&tally, ABILITY_ARITHMETIC);
    for (uint32_t i = layer->first_op; i < layer->end_op; i++) {
        const Op *op = &view->graph->ops[i];
        if (op_is_for_experts(op) == experts && op != layer->neurons) {
            count_op(&tally, op);
        }
    }
    tally.load.layers += !experts && index < view->layers;
    tally.load.has_output |= index == view->layers;
    return commit_load(&tally, load);
}

bool needs_count_neurons(const Workload *workload, const DeviceFacts *device, const Op *op,
                         DeviceLoad *load, Obstacle *obstacle) {
    Tally tally = {workload, workload->view->graph, device, *load, .obstacle = obstacle};
    obstacle->text[0] = '\0';
    count_op(&tally, op);
    tally.load.neurons += workload_hot_count(workload, op);
    tally.load.neuron_bytes += tally.load.weight_bytes - load->weight_bytes;
    return commit_load(&tally, load);
}

static WireSlot reserve_slot(const DeviceFacts *device, WireScratch *layout, WeightType type,
                             uint64_t columns, uint64_t rows) {
    const WireSlot slot = {layout->bytes, device_tensor_bytes(device, type, columns, rows)};
    layout->bytes = size_add(slot.offset, slot.bytes);
    return slot;
}

void needs_lay_out_memory(const Workload *workload, const DeviceFacts *device,
                          const DeviceLoad *load, DeviceUse *use) {
    *use = (DeviceUse){.weights = load->weight_bytes, .cache = load->cache_bytes};
    if (load->op_count == 0) {
        return;
    }
    const DeviceView *view = workload->view;
    WireScratch *layout = &use->layout;
    for (uint32_t i = 0; i < view->slot_count; i++) {
        if (bit_is_set(load->slots, i)) {
            use->slots[i] = reserve_slot(device, layout, TYPE_F32, view->slots[i].width,
                                         rows_of(workload, view->slots[i]));
        }
    }
    layout->positions[false] = reserve_slot(device, layout, TYPE_I32, workload->batch, 1);
    layout->positions[true] = reserve_slot(device, layout, TYPE_I32, workload->output_rows, 1);
    layout->output_ids = reserve_slot(device, layout, TYPE_I32, workload->output_rows, 1);
    layout->temporary = reserve_slot(device, layout, TYPE_I8, load->temporary_bytes, 1);
    use->scratch = layout->bytes;
    const bool scanned = workload->sequences > 1 || workload->batch >= SCANNED_BATCH;
    for (uint32_t i = 0; i < view->mask_count; i++) {
        if (bit_is_set(load->masks, i)) {
            WireMask *mask = &layout->masks[i];
            const AttentionOp *attention = &view->masks[i]->attention;
            const GraphValue shape = view->graph->values[view->masks[i]->out];
            float max_bias;
            (void)alibi_as_series(attention, &max_bias, &mask->alibi);
            mask->window = attention->window;
            mask->outputs_only = shape.outputs_only;
            mask->cells = device_cache_cells(workload, attention);
            const uint64_t rows = rows_of(workload, shape) + (scanned ? SCANNED_TILE_ROWS : 0);
            mask->entries = reserve_slot(device, layout, TYPE_F16, mask->cells, rows);
            mask->cell_ids = reserve_slot(device, layout, TYPE_I64, workload->batch, 1);
        }
    }
    use->masks = layout->bytes - use->scratch;
    use->headroom = size_add(device->headroom_bytes, load->pool_bytes);
    use->allocated = size_add(size_add(use->weights, use->cache), layout->bytes);
    use->total = size_add(use->allocated, use->headroom);
}
