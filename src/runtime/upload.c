/* Sends weights and ops to the devices. Weights pass through a small staging buffer, one half of
 * which is filled from the disk while the module empties the other. */
#include "runtime/devices.h"

#include "backend/device/weights.h"
#include "base/error.h"
#include "base/size.h"
#include "plan/device/device_plan.h"
#include "quant/half.h"
#include "weights/rows.h"

#include <math.h>
#include <string.h>

#define RECODED_ROWS 16
/* The period of a pair that RoPE does not rotate. Shaders may mishandle infinity. */
#define NO_ROTATION_PERIOD 1e30F

typedef struct Uploader {
    Runtime *runtime;
    Devices *devices;
    const Checkpoint *checkpoint;
    const Graph *graph;
    const snug_progress *progress;
    uint64_t done_bytes, total_bytes;
    uint64_t half_bytes;
    bool in_second_half, reply_due, device_failed;
    WireOp *ops; /* the ops of the subgraph that is being sent */
    uint32_t op_count;
    ValueId *local_ids; /* for each value, its number within that subgraph */
    snug_error *error;
} Uploader;

static uint64_t staging_offset(const Uploader *uploader) {
    return uploader->devices->staging_offset +
           (uploader->in_second_half ? uploader->half_bytes : 0);
}

static void *staging(const Uploader *uploader) {
    return uploader->devices->link.module.shared + staging_offset(uploader);
}

static snug_status await_reply(Uploader *uploader) {
    const snug_status status =
        uploader->reply_due ? link_receive(&uploader->devices->link, NULL, NULL, uploader->error)
                            : SNUG_OK;
    uploader->reply_due = false;
    uploader->device_failed = status != SNUG_OK;
    return status;
}

static snug_status send_request(Uploader *uploader, const LinkRequest *request) {
    TRY(await_reply(uploader));
    uploader->devices->current = request->target;
    link_send(&uploader->devices->link, request);
    uploader->reply_due = true;
    return SNUG_OK;
}

/* Sends the first `bytes` of the staging buffer's current half, and switches halves. */
static snug_status send_staged(Uploader *uploader, const OpWalk *walk, int which, uint64_t offset,
                               uint64_t bytes) {
    if (!weight_check_finite(walk->held[which].type, staging(uploader), bytes)) {
        return FAIL(uploader->error, SNUG_BAD_MODEL,
                    "%s holds a number that is not finite: its weights are damaged. Download or "
                    "convert it again",
                    uploader->checkpoint->path);
    }
    const WireUpload chunk = {(uint32_t)walk->ids[which], offset, bytes, staging_offset(uploader)};
    uploader->in_second_half = !uploader->in_second_half;
    return send_request(uploader, &(LinkRequest){.kind = REQUEST_UPLOAD,
                                                 .target = walk->device,
                                                 .head = &chunk,
                                                 .head_bytes = sizeof chunk});
}

static snug_status report_sent(Uploader *uploader, uint64_t bytes) {
    uploader->done_bytes += bytes;
    return progress_report(uploader->progress, "uploading", uploader->done_bytes,
                           uploader->total_bytes, uploader->error);
}

static snug_status refuse_range(const Uploader *uploader, const char *what) {
    return FAIL(uploader->error, SNUG_BAD_MODEL,
                "%s cannot be computed rightly on a device: %.200s is so large that its results "
                "leave the range of the 16-bit KV cache and arithmetic. Use --device none, which "
                "checks each number, or a checkpoint that runs in float16",
                uploader->checkpoint->path, what);
}

/* Sends a whole tensor of 32-bit items. Sends nothing if `items` is NULL. */
static snug_status send_list(Uploader *uploader, const OpWalk *walk, int which, const void *items) {
    const uint64_t bytes = walk->held[which].rows * walk->held[which].columns * sizeof(float);
    for (uint64_t done = 0; items != NULL && done < bytes; done += uploader->half_bytes) {
        const uint64_t count = size_min(uploader->half_bytes, bytes - done);
        memmove(staging(uploader), (const uint8_t *)items + done, count);
        TRY(send_staged(uploader, walk, which, done, count));
    }
    return SNUG_OK;
}

static const float *vector_at(const Uploader *uploader, VectorId id) {
    return id == NO_ID ? NULL : uploader->runtime->weights.vectors[id];
}

typedef struct RecodeTask {
    const RowFormat *from;
    RowFormat to;
    const uint8_t *rows;
    uint8_t *out;
    atomic_bool out_of_range;
} RecodeTask;

static void recode_rows(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    RecodeTask *recode = argument;
    for (uint64_t row = first; row < end; row++) {
        if (!recode_row(recode->from, recode->rows + row * recode->from->bytes, recode->to.type,
                        recode->out + row * recode->to.bytes)) {
            atomic_store(&recode->out_of_range, true);
        }
    }
}

/* Reads rows [first, first + count) into the staging buffer, recoded to the format `to`. */
static snug_status stage_rows(Uploader *uploader, const Weight *weight, const RowFormat *to,
                              const uint32_t *order, uint32_t first, uint32_t count) {
    const WeightStore *weights = &uploader->runtime->weights;
    const bool recoded = to->type != weight->format.type;
    uint8_t *out = staging(uploader);
    uint8_t *rows = recoded ? out + count * to->bytes : out;
    TRY(rows_load(weights->checkpoint, weights->pool, weight, order, first, count, rows,
                  uploader->error));
    RecodeTask task = {&weight->format, *to, rows, out, false};
    if (recoded) {
        cpu_run_ranges(weights->pool, count, RECODED_ROWS, recode_rows, &task);
    }
    if (atomic_load(&task.out_of_range)) {
        return FAIL(uploader->error, SNUG_BAD_MODEL,
                    "%s does not fit the devices' type %s: a scale is beyond 16 bits, or the "
                    "settings say \"sym\": true though its zeros are off centre. Correct the "
                    "settings, or use --device none",
                    weight->name, type_find(to->type)->name);
    }
    return SNUG_OK;
}

/* Sends matrix `index` of those, such as experts, stacked in the tensor `walk->held[which]`. */
static snug_status send_rows(Uploader *uploader, const OpWalk *walk, int which, uint32_t index,
                             const uint32_t *order) {
    const Weight *weight = op_held_matrix(uploader->graph, walk->op, which, index);
    const uint64_t above = (uint64_t)index * weight->rows;
    RowFormat to;
    (void)row_format_make(walk->held[which].type, weight->format.columns, 0, &to);
    uint32_t step = weight->rows;
    while (step > WEIGHT_ROW_STEP &&
           upload_staging_bytes(weight, to.type, step) > uploader->half_bytes) {
        step = (uint32_t)size_round_down(size_max(step - step / 8 - 1, WEIGHT_ROW_STEP),
                                         WEIGHT_ROW_STEP);
    }
    for (uint32_t first = 0, count; first < weight->rows; first += count) {
        count = (uint32_t)size_min(step, weight->rows - first);
        TRY(stage_rows(uploader, weight, &to, order, first, count));
        /* An overscaled matrix is too large in every row, so one row of each chunk is checked. */
        if (!weight_check_gain(&to, staging(uploader))) {
            return refuse_range(uploader, weight->name);
        }
        TRY(send_staged(uploader, walk, which, (above + first) * to.bytes, count * to.bytes));
        TRY(report_sent(uploader, count * weight->format.bytes));
    }
    return SNUG_OK;
}

/* Sends a GPTQ matrix and its column order. `order` is scratch for that order and for g_idx. */
static snug_status send_ordered_rows(Uploader *uploader, const OpWalk *walk, const Weight *weight,
                                     uint32_t *order, WireOp *wire) {
    TRY(rows_load_order(&uploader->devices->ledger, uploader->checkpoint, weight,
                        order + weight->format.columns, &order, uploader->error));
    if (order == NULL) {
        wire->held[HELD_ORDER] = NO_ID;
    }
    TRY(send_list(uploader, walk, HELD_ORDER, order));
    return send_rows(uploader, walk, HELD_MATRIX, 0, order);
}

static snug_status send_matrix(Uploader *uploader, const OpWalk *walk, WireOp *wire) {
    const Weight *weight = &uploader->graph->matrices[walk->op->matmul.matrix];
    if (weight->column_groups == NULL) {
        return send_rows(uploader, walk, HELD_MATRIX, 0, NULL);
    }
    Ledger *ledger = &uploader->devices->ledger;
    uint32_t *order =
        ledger_alloc(ledger, weight->format.columns * sizeof *order + weight->column_groups->bytes);
    const snug_status status = order != NULL
                                   ? send_ordered_rows(uploader, walk, weight, order, wire)
                                   : FAIL_MEMORY(ledger, weight->name, uploader->error);
    ledger_free(order);
    return status;
}

static snug_status send_rope(Uploader *uploader, const OpWalk *walk, WireOp *wire) {
    const ValueId angles = walk->op->in[1];
    const Op *writer = view_writer(&walk->plan->view, angles);
    writer = writer->kind == OP_ANGLES ? writer : view_writer(&walk->plan->view, writer->in[0]);
    const AnglesOp *source = &writer->angles;
    wire->rotated_width = uploader->graph->values[angles].width;
    for (int which = HELD_USUAL; which <= HELD_EXTENDED && walk->ids[which] != NO_ID; which++) {
        const RopeFrequencies *rope = which == HELD_USUAL ? &source->usual : &source->extended;
        const float *divisors = vector_at(uploader, rope->divisors);
        float *periods = staging(uploader);
        for (uint32_t i = 0; i < wire->rotated_width / 2; i++) {
            periods[i] =
                fminf((divisors != NULL ? divisors[i] : 1) / rope->radians[i], NO_ROTATION_PERIOD);
        }
        wire->magnitudes[which] = rope->magnitude;
        TRY(send_list(uploader, walk, which, periods));
    }
    return SNUG_OK;
}

static void describe_attention(const OpWalk *walk, WireOp *wire) {
    const AttentionOp *attention = &walk->op->attention;
    const CacheTypes types = walk->plan->placement.workload.cache;
    float factor;
    (void)alibi_as_series(attention, &wire->max_bias, &factor);
    wire->op.attention.slopes = NULL;
    wire->mask = view_mask(&walk->plan->view, walk->op);
    wire->flash = device_has_flash(&walk->plan->choice.devices[walk->device].facts, types.key,
                                   types.value, attention);
    if (!op_stores_pages(walk->op)) {
        const Op *owner = graph_kv_owner(walk->plan->view.graph, walk->op);
        OpWalk owner_walk = op_walk_start(walk->plan, walk->device);
        while (op_walk_next(&owner_walk) && owner_walk.op != owner) {
        }
        wire->held[HELD_KEYS] = owner_walk.ids[HELD_KEYS];
        wire->held[HELD_VALUES] = owner_walk.ids[HELD_VALUES];
    }
}

static snug_status send_experts(Uploader *uploader, const OpWalk *walk, WireOp *wire) {
    const DeviceView *view = &walk->plan->view;
    wire->experts_used = op_experts_used(view->graph, walk->op);
    wire->renormalised = view_writer(view, walk->op->in[1])->route.renormalised;
    for (int which = 0; which < EXPERT_MATRICES; which++) {
        for (uint32_t i = 0; i < walk->op->experts.count; i++) {
            TRY(send_rows(uploader, walk, which, i, NULL));
        }
    }
    return SNUG_OK;
}

/* The hottest neurons of a layer, which a device runs as a dense FFN. */
typedef struct HotNeurons {
    const Checkpoint *checkpoint;
    const GraphNeurons *neurons;
    uint32_t count;
} HotNeurons;

/* The neuron at `index` on the device. If all neurons are hot they keep their order, so that the
 * predictor's scores need no gathering. */
static uint32_t hot_neuron_id(const HotNeurons *hot, uint32_t index) {
    return hot->count < neurons_count(hot->neurons) ? neurons_id_at(hot->neurons, index) : index;
}

static snug_status read_hot_row(const HotNeurons *hot, const Weight *weight, uint32_t index,
                                uint64_t skip, uint64_t bytes, uint8_t *out, snug_error *error) {
    const uint64_t row = weight_offset(weight) + hot_neuron_id(hot, index) * weight->format.bytes;
    return file_read(hot->checkpoint->files[weight->parts[0]->file], row + skip, out, bytes, error);
}

/* A task that builds rows [first, first + count) of a down matrix from its stored transpose. */
typedef struct Transpose {
    const HotNeurons *hot;
    WeightType type; /* F16 or F32 */
    uint32_t first, count;
    uint8_t *out;
    atomic_bool failed;
    snug_error cause; /* the error of the first task that failed */
} Transpose;

/* Writes the columns of one block of neurons. */
static void transpose_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    Transpose *transpose = argument;
    const HotNeurons *hot = transpose->hot;
    const Weight *weight = &hot->neurons->matrices[NEURON_DOWN];
    const uint32_t first = task * NEURON_BLOCK;
    const uint32_t count = (uint32_t)size_min(NEURON_BLOCK, hot->count - first);
    RowFormat before, part;
    (void)row_format_make(weight->format.type, transpose->first, 0, &before);
    (void)row_format_make(weight->format.type, transpose->count, 0, &part);
    const uint64_t skip = transpose->first > 0 ? before.bytes : 0;
    float values[NEURON_BLOCK][TRANSPOSED_OUTPUTS];
    for (uint32_t i = 0; i < count; i++) {
        uint8_t stored[TRANSPOSED_OUTPUTS * sizeof(double)];
        snug_error cause;
        if (read_hot_row(hot, weight, first + i, skip, part.bytes, stored, &cause) != SNUG_OK) {
            if (!atomic_exchange(&transpose->failed, true)) {
                transpose->cause = cause;
            }
            return;
        }
        row_unpack(&part, stored, values[i]);
    }
    for (uint64_t row = 0; row < transpose->count; row++) {
        for (uint64_t i = 0, index = row * hot->count + first; i < count; i++, index++) {
            if (transpose->type == TYPE_F16) {
                store_f16(transpose->out + index * sizeof(uint16_t), values[i][row]);
            } else {
                memcpy(transpose->out + index * sizeof(float), &values[i][row], sizeof(float));
            }
        }
    }
}

static snug_status send_hot_matrix(Uploader *uploader, const OpWalk *walk, const HotNeurons *hot,
                                   int which) {
    const WireTensor *held = &walk->held[which];
    const uint64_t bytes = wire_row_bytes(held);
    for (uint32_t first = 0; first < held->rows; first += TRANSPOSED_OUTPUTS) {
        const uint32_t count = (uint32_t)size_min(TRANSPOSED_OUTPUTS, held->rows - first);
        uint8_t *out = staging(uploader);
        if (which == NEURON_DOWN) {
            Transpose transpose = {hot, held->type, first, count, .out = out};
            pool_run(uploader->runtime->cpu.pool, (uint32_t)size_div_up(hot->count, NEURON_BLOCK),
                     transpose_task, &transpose);
            if (atomic_load(&transpose.failed)) {
                return FAIL(uploader->error, transpose.cause.status, "%s", transpose.cause.message);
            }
        } else {
            const Weight *weight = &hot->neurons->matrices[which];
            for (uint32_t i = first; i < first + count; i++, out += weight->format.bytes) {
                TRY(read_hot_row(hot, weight, i, 0, weight->format.bytes, out, uploader->error));
            }
        }
        TRY(send_staged(uploader, walk, which, first * bytes, count * bytes));
        TRY(report_sent(uploader, count * bytes));
    }
    return SNUG_OK;
}

static snug_status send_neurons(Uploader *uploader, const OpWalk *walk) {
    const NeuronsOp *neurons = &walk->op->neurons;
    const HotNeurons hot = {uploader->checkpoint, &uploader->graph->neurons[walk->op->layer],
                            workload_hot_count(&walk->plan->placement.workload, walk->op)};
    for (int which = 0; which < NEURON_MATRICES; which++) {
        TRY(send_hot_matrix(uploader, walk, &hot, which));
    }
    if (walk->ids[HELD_NEURON_IDS] != NO_ID) {
        uint32_t *ids = staging(uploader);
        for (uint32_t i = 0; i < hot.count; i++) {
            ids[i] = hot_neuron_id(&hot, i);
        }
        TRY(send_list(uploader, walk, HELD_NEURON_IDS, ids));
    }
    const float *all_biases = vector_at(uploader, neurons->gate_bias);
    float *biases = all_biases != NULL ? staging(uploader) : NULL;
    for (uint32_t i = 0; biases != NULL && i < hot.count; i++) {
        biases[i] = all_biases[hot_neuron_id(&hot, i)];
    }
    return send_list(uploader, walk, HELD_GATE_BIAS, biases);
}

static snug_status send_held(Uploader *uploader, const OpWalk *walk, WireOp *wire) {
    for (int which = 0; which < WIRE_MAX_HELD; which++) {
        const VectorId id = op_held_vector(&walk->plan->view, walk->op, which);
        const float *vector = vector_at(uploader, id);
        const uint32_t length = (uint32_t)(walk->held[which].rows * walk->held[which].columns);
        if (vector != NULL && cpu_max_abs(&uploader->runtime->cpu, vector, length) > F16_LARGEST) {
            return refuse_range(uploader, "a norm or a bias");
        }
        TRY(send_list(uploader, walk, which, vector));
    }
    switch (walk->op->kind) {
    case OP_MATMUL:
        return send_matrix(uploader, walk, wire);
    case OP_EXPERTS:
        return send_experts(uploader, walk, wire);
    case OP_NEURONS:
        return send_neurons(uploader, walk);
    case OP_ROPE:
        return send_rope(uploader, walk, wire);
    case OP_ATTENTION:
        describe_attention(walk, wire);
        return SNUG_OK;
    default:
        return SNUG_OK;
    }
}

static bool are_alike(const OpWalk *one, const OpWalk *other) {
    const GraphValue *values = one->plan->view.graph->values;
    const GraphValue shapes[] = {values[one->op->out], values[other->op->out]};
    bool alike = one->op->kind == other->op->kind && shapes[0].width == shapes[1].width &&
                 shapes[0].outputs_only == shapes[1].outputs_only;
    for (size_t i = 0; alike && i < WIRE_MAX_HELD; i++) {
        alike = one->held[i].type == other->held[i].type &&
                one->held[i].columns == other->held[i].columns &&
                one->held[i].rows == other->held[i].rows;
    }
    return alike;
}

/* Whether a warm-up may skip an op, because an earlier one on the device has the same sizes and
 * types. Only the ops that are heavy enough to need scratch are worth skipping. */
static bool repeats_earlier(const OpWalk *walk) {
    if (op_traits(walk->op->kind)->scratch == OP_SCRATCH_NONE) {
        return false;
    }
    for (OpWalk other = op_walk_start(walk->plan, walk->device);
         op_walk_next(&other) && other.op != walk->op;) {
        if (are_alike(walk, &other)) {
            return true;
        }
    }
    return false;
}

static WireValue wire_value(const Uploader *uploader, const DeviceUse *use, ValueId id) {
    return (WireValue){uploader->graph->values[id],
                       use->slots[uploader->devices->plan->view.slot_of[id]],
                       uploader->runtime->plan->value_offsets[id]};
}

static snug_status send_op(Uploader *uploader, const OpWalk *walk, const DeviceUse *use) {
    const DeviceView *view = &walk->plan->view;
    WireOp *wire = &uploader->ops[uploader->op_count];
    *wire = (WireOp){.op = *walk->op,
                     .out = wire_value(uploader, use, walk->op->out),
                     .is_exported = subgraph_exports(view, walk->subgraph, walk->op),
                     .repeats = repeats_earlier(walk)};
    memcpy(wire->held, walk->ids, sizeof wire->held);
    for (size_t i = 0; i < OP_MAX_INPUTS; i++) {
        const ValueId id = view_input(view, walk->op, i);
        wire->op.in[i] = id != NO_ID ? uploader->local_ids[id] : NO_ID;
    }
    uploader->local_ids[walk->op->out] = (ValueId)(OP_MAX_INPUTS + uploader->op_count++);
    return send_held(uploader, walk, wire);
}

static snug_status send_subgraph(Uploader *uploader, const Subgraph *subgraph) {
    const DevicePlan *device_plan = uploader->devices->plan;
    DeviceUse use;
    placement_use(&device_plan->placement, subgraph->device, &use);
    WireSubgraph head = {.device = subgraph->device, .input_count = subgraph->input_count};
    for (uint32_t i = 0; i < subgraph->input_count; i++) {
        head.in[i] = wire_value(uploader, &use, subgraph->in[i]);
        uploader->local_ids[subgraph->in[i]] = (ValueId)i;
    }
    uploader->op_count = 0;
    for (OpWalk walk = op_walk_start(device_plan, subgraph->device);
         op_walk_next(&walk) && walk.subgraph <= subgraph;) {
        if (walk.subgraph == subgraph && !view_is_fused(&device_plan->view, walk.op)) {
            TRY(send_op(uploader, &walk, &use));
        }
    }
    return send_request(uploader,
                        &(LinkRequest){REQUEST_SUBGRAPH, subgraph->device, &head, uploader->ops,
                                       sizeof head, uploader->op_count * sizeof *uploader->ops});
}

static uint64_t matrix_bytes(const OpWalk *walk) {
    uint64_t bytes = 0;
    for (int which = 0; which < WIRE_MAX_HELD; which++) {
        const Weight *weight = op_held_matrix(walk->plan->view.graph, walk->op, which, 0);
        bytes += weight != NULL ? walk->held[which].rows * weight->format.bytes : 0;
        if (op_neurons(walk->plan->view.graph, walk->op) != NULL && which < NEURON_MATRICES) {
            bytes += walk->held[which].rows * wire_row_bytes(&walk->held[which]);
        }
    }
    return bytes;
}

static snug_status send_subgraphs(Uploader *uploader) {
    const DevicePlan *device_plan = uploader->devices->plan;
    if (uploader->ops == NULL || uploader->local_ids == NULL) {
        return FAIL_MEMORY(&uploader->devices->ledger, "the devices' ops", uploader->error);
    }
    for (uint32_t device = 0; device < device_plan->choice.count; device++) {
        for (OpWalk walk = op_walk_start(device_plan, device); op_walk_next(&walk);) {
            uploader->total_bytes += matrix_bytes(&walk);
        }
    }
    for (uint32_t i = 0; i < device_plan->subgraph_count; i++) {
        TRY(send_subgraph(uploader, &device_plan->subgraphs[i]));
    }
    TRY(await_reply(uploader));
    return weight_store_check_files(&uploader->runtime->weights, uploader->error);
}

snug_status devices_upload(Runtime *runtime, const snug_progress *progress, bool *not_device_fault,
                           snug_error *error) {
    Devices *devices = runtime->devices;
    const Graph *graph = devices->plan->view.graph;
    Uploader uploader = {.runtime = runtime,
                         .devices = devices,
                         .checkpoint = runtime->weights.checkpoint,
                         .graph = graph,
                         .progress = progress,
                         .half_bytes = devices->plan->staging_bytes / 2,
                         .ops = ledger_alloc(&devices->ledger, graph->op_count * sizeof(WireOp)),
                         .local_ids =
                             ledger_alloc(&devices->ledger, graph->value_count * sizeof(ValueId)),
                         .error = error};
    const snug_status status = send_subgraphs(&uploader);
    *not_device_fault = status != SNUG_OK && !uploader.device_failed;
    ledger_free(uploader.ops);
    ledger_free(uploader.local_ids);
    return status;
}
