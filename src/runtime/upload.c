#include "runtime/upload.h"

#include "base/progress.h"
#include "base/size.h"
#include "backend/device/recode.h"
#include "backend/device/weight_check.h"
#include "plan/device/uploads.h"
#include "quant/half.h"
#include "weights/hot_rows.h"
#include "weights/rows.h"

#include <math.h>
#include <string.h>

#define RECODED_ROWS 16
/* For a pair that RoPE does not turn. Shaders need not handle infinity. */
#define STILL_PERIOD 1e30F

typedef struct uploader {
    runtime *machine;
    devices *running;
    const graph *model;
    const snug_progress *progress;
    uint64_t done_bytes, total_bytes;
    uint64_t half_bytes;
    bool in_second_half, reply_due, device_failed;
    wire_op *ops; /* of the segment so far */
    uint32_t op_count;
    value_id *local_ids; /* for each value, its number within the segment */
    snug_error *error;
} uploader;

static uint64_t staging_offset(const uploader *job) {
    return job->running->staging_offset + (job->in_second_half ? job->half_bytes : 0);
}

static void *staging(const uploader *job) {
    return job->running->link.module.shared + staging_offset(job);
}

static snug_status await_reply(uploader *job) {
    const snug_status status =
        job->reply_due ? link_receive(&job->running->link, NULL, NULL, job->error) : SNUG_OK;
    job->reply_due = false;
    job->device_failed = status != SNUG_OK;
    return status;
}

static snug_status post(uploader *job, const link_request *request) {
    TRY(await_reply(job));
    job->running->blamed = request->target;
    link_send(&job->running->link, request);
    job->reply_due = true;
    return SNUG_OK;
}

/* Sends the start of the current half, and turns to the other. */
static snug_status send_staged(uploader *job, const op_walk *at, int which, uint64_t offset,
                               uint64_t bytes) {
    if (!weight_check_finite(at->held[which].type, staging(job), bytes)) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "%s holds a number that is not finite: its weights are damaged. Download or "
                    "convert it again",
                    job->machine->loaded.source->path);
    }
    const wire_upload part = {(uint32_t)at->ids[which], offset, bytes, staging_offset(job)};
    job->in_second_half = !job->in_second_half;
    return post(job, &(link_request){.kind = REQUEST_UPLOAD,
                                     .target = at->device,
                                     .head = &part,
                                     .head_bytes = sizeof part});
}

static snug_status refuse_range(const uploader *job, const char *what) {
    return FAIL(job->error, SNUG_BAD_MODEL,
                "%s cannot be computed rightly on a device: %.200s is so large that its results "
                "leave the range of the 16-bit KV cache and arithmetic. Use --device none, which "
                "checks each number, or a checkpoint that runs in float16",
                job->machine->loaded.source->path, what);
}

/* For a tensor of 32-bit items; NULL sends nothing. */
static snug_status send_list(uploader *job, const op_walk *at, int which, const void *items) {
    const uint64_t bytes = at->held[which].rows * at->held[which].columns * sizeof(float);
    for (uint64_t done = 0; items != NULL && done < bytes; done += job->half_bytes) {
        const uint64_t count = size_min(job->half_bytes, bytes - done);
        memmove(staging(job), (const uint8_t *)items + done, count);
        TRY(send_staged(job, at, which, done, count));
    }
    return SNUG_OK;
}

static const float *vector_at(const uploader *job, vector_id id) {
    return id == NO_ID ? NULL : job->machine->loaded.vectors[id];
}

typedef struct recode_job {
    const row_format *from;
    row_format to;
    const uint8_t *rows;
    uint8_t *out;
    uint32_t count;
    atomic_bool out_of_range;
} recode_job;

static void recode_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    recode_job *job = argument;
    const uint64_t first = (uint64_t)task * RECODED_ROWS;
    for (uint64_t row = first; row < size_min(first + RECODED_ROWS, job->count); row++) {
        if (!recode_row(job->from, job->rows + row * job->from->bytes, job->to.type,
                        job->out + row * job->to.bytes)) {
            atomic_store(&job->out_of_range, true);
        }
    }
}

/* Leaves rows [first, first + count) at the start of the staging, in the type `to`. */
static snug_status stage_rows(uploader *job, const weight *view, const row_format *to,
                              const uint32_t *order, uint32_t first, uint32_t count) {
    const weights *loaded = &job->machine->loaded;
    const bool recoded = to->type != view->format.type;
    uint8_t *out = staging(job);
    uint8_t *rows = recoded ? out + count * to->bytes : out;
    stored_rows stored;
    TRY(rows_read_stored(loaded->source, view, first, count, rows, &stored, job->error));
    if (view->layout != NULL) {
        rows_repack(loaded->workers, view, &stored, order, first, count, rows);
    }
    recode_job task = {&view->format, *to, rows, out, count, false};
    if (recoded) {
        pool_run(loaded->workers, (uint32_t)size_div_up(count, RECODED_ROWS), recode_task, &task);
    }
    if (atomic_load(&task.out_of_range)) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "%s does not fit the devices' type %s: a scale is beyond 16 bits, or the "
                    "settings say \"sym\": true though its zeros are off centre. Correct the "
                    "settings, or use --device none",
                    view->name, type_find(to->type)->name);
    }
    return SNUG_OK;
}

/* Sends one of the matrices that op_held_matrix gives. */
static snug_status send_rows(uploader *job, const op_walk *at, int which, uint32_t index,
                             const uint32_t *order) {
    const weight *view = op_held_matrix(job->model, at->step, which, index);
    const uint64_t above = (uint64_t)index * view->rows;
    row_format to;
    (void)row_format_make(at->held[which].type, view->format.columns, 0, &to);
    uint32_t step = view->rows;
    while (step > WEIGHT_ROW_STEP && upload_staging_bytes(view, to.type, step) > job->half_bytes) {
        step = (uint32_t)size_round_down(size_max(step - step / 8 - 1, WEIGHT_ROW_STEP),
                                         WEIGHT_ROW_STEP);
    }
    for (uint32_t first = 0, count; first < view->rows; first += count) {
        count = (uint32_t)size_min(step, view->rows - first);
        TRY(stage_rows(job, view, &to, order, first, count));
        /* A matrix is scaled as a whole, so one row stands for many. */
        if (!weight_check_gain(&to, staging(job))) {
            return refuse_range(job, view->name);
        }
        TRY(send_staged(job, at, which, (above + first) * to.bytes, count * to.bytes));
        job->done_bytes += count * view->format.bytes;
        TRY(progress_report(job->progress, "uploading", job->done_bytes, job->total_bytes,
                            job->error));
    }
    return SNUG_OK;
}

static snug_status send_ordered_rows(uploader *job, const op_walk *at, const weight *view,
                                     uint32_t *order, wire_op *sent) {
    const tensor *groups = view->column_groups;
    void *stored = order + view->format.columns;
    bool reordered;
    TRY(file_read(job->machine->loaded.source->files[groups->file], groups->offset, stored,
                  groups->bytes, job->error));
    TRY(weight_order_columns(&job->running->book, view, stored, order, &reordered, job->error));
    if (!reordered) {
        order = NULL;
        sent->held[HELD_ORDER] = NO_ID;
    }
    TRY(send_list(job, at, HELD_ORDER, order));
    return send_rows(job, at, HELD_MATRIX, 0, order);
}

static snug_status send_matrix(uploader *job, const op_walk *at, wire_op *sent) {
    const weight *view = &job->model->matrices[at->step->matmul.matrix];
    if (view->column_groups == NULL) {
        return send_rows(job, at, HELD_MATRIX, 0, NULL);
    }
    ledger *book = &job->running->book;
    uint32_t *order =
        ledger_alloc(book, view->format.columns * sizeof *order + view->column_groups->bytes);
    const snug_status status = order != NULL ? send_ordered_rows(job, at, view, order, sent)
                                             : FAIL_MEMORY(book, view->name, job->error);
    ledger_free(order);
    return status;
}

static snug_status send_rope(uploader *job, const op_walk *at, wire_op *sent) {
    const value_id angles = at->step->in[1];
    const op *writer = outline_writer(&at->split->cut, angles);
    writer = writer->kind == OP_ANGLES ? writer : outline_writer(&at->split->cut, writer->in[0]);
    const angles_op *source = &writer->angles;
    sent->rotated_width = job->model->values[angles].width;
    for (int which = HELD_USUAL; which <= HELD_EXTENDED && at->ids[which] != NO_ID; which++) {
        const rope_frequencies *rope = which == HELD_USUAL ? &source->usual : &source->extended;
        const float *divisors = vector_at(job, rope->divisors);
        float *periods = staging(job);
        for (uint32_t i = 0; i < sent->rotated_width / 2; i++) {
            periods[i] =
                fminf((divisors != NULL ? divisors[i] : 1) / rope->radians[i], STILL_PERIOD);
        }
        sent->magnitudes[which] = rope->magnitude;
        TRY(send_list(job, at, which, periods));
    }
    return SNUG_OK;
}

static void describe_attention(const op_walk *at, wire_op *sent) {
    const attention_op *attention = &at->step->attention;
    const cache_types types = at->split->layers.work.cache;
    float factor;
    (void)alibi_as_series(attention, &sent->max_bias, &factor);
    sent->step.attention.slopes = NULL;
    sent->mask = outline_mask(&at->split->cut, at->step);
    sent->flash = device_has_flash(&at->split->choice.devices[at->device].facts, types.key,
                                   types.value, attention);
    if (!op_stores_pages(at->step)) {
        const op *keeper = outline_keeper(&at->split->cut, at->step);
        op_walk lender = op_walk_start(at->split, at->device);
        while (op_walk_next(&lender) && lender.step != keeper) {
        }
        sent->held[HELD_KEYS] = lender.ids[HELD_KEYS];
        sent->held[HELD_VALUES] = lender.ids[HELD_VALUES];
    }
}

static snug_status send_experts(uploader *job, const op_walk *at, wire_op *sent) {
    const outline *cut = &at->split->cut;
    sent->experts_used = outline_experts_used(cut, at->step);
    sent->renormalised = outline_writer(cut, at->step->in[1])->route.renormalised;
    for (int which = 0; which < EXPERT_MATRICES; which++) {
        for (uint32_t i = 0; i < at->step->experts.count; i++) {
            TRY(send_rows(job, at, which, i, NULL));
        }
    }
    return SNUG_OK;
}

static uint64_t row_bytes_of(const wire_tensor *held) {
    const type_traits *traits = type_find(held->type);
    return held->columns / traits->block_values * traits->block_bytes;
}

static snug_status send_hot_matrix(uploader *job, const op_walk *at, const hot_layer *layer,
                                   int which) {
    const wire_tensor *held = &at->held[which];
    const uint64_t bytes = row_bytes_of(held);
    for (uint32_t first = 0; first < held->rows; first += TURNED_OUTPUTS) {
        const uint32_t count = (uint32_t)size_min(TURNED_OUTPUTS, held->rows - first);
        TRY(which == NEURON_DOWN
                ? hot_rows_turn(layer, held->type, first, count, staging(job), job->error)
                : hot_rows_gather(layer, (size_t)which, first, count, staging(job), job->error));
        TRY(send_staged(job, at, which, first * bytes, count * bytes));
        job->done_bytes += count * bytes;
        TRY(progress_report(job->progress, "uploading", job->done_bytes, job->total_bytes,
                            job->error));
    }
    return SNUG_OK;
}

static snug_status send_neurons(uploader *job, const op_walk *at) {
    const neurons_op *shape = &at->step->neurons;
    const hot_layer layer = {&job->machine->loaded, &job->model->neurons[shape->layer],
                             workload_hot_count(&at->split->layers.work, at->step)};
    for (int which = 0; which < NEURON_MATRICES; which++) {
        TRY(send_hot_matrix(job, at, &layer, which));
    }
    if (at->ids[HELD_NEURON_IDS] != NO_ID) {
        uint32_t *ids = staging(job);
        for (uint32_t i = 0; i < layer.hot; i++) {
            ids[i] = hot_layer_id(&layer, i);
        }
        TRY(send_list(job, at, HELD_NEURON_IDS, ids));
    }
    const float *all_biases = vector_at(job, shape->gate_bias);
    float *biases = all_biases != NULL ? staging(job) : NULL;
    for (uint32_t i = 0; biases != NULL && i < layer.hot; i++) {
        biases[i] = all_biases[hot_layer_id(&layer, i)];
    }
    return send_list(job, at, HELD_GATE_BIAS, biases);
}

static snug_status send_held(uploader *job, const op_walk *at, wire_op *sent) {
    for (int which = 0; which < WIRE_MAX_HELD; which++) {
        const vector_id id = op_held_vector(&at->split->cut, at->step, which);
        const float *vector = vector_at(job, id);
        const uint32_t length = (uint32_t)(at->held[which].rows * at->held[which].columns);
        if (vector != NULL && cpu_largest(&job->machine->backend, vector, length) > F16_LARGEST) {
            return refuse_range(job, "a norm or a bias");
        }
        TRY(send_list(job, at, which, vector));
    }
    switch (at->step->kind) {
    case OP_MATMUL:
        return send_matrix(job, at, sent);
    case OP_EXPERTS:
        return send_experts(job, at, sent);
    case OP_NEURONS:
        return send_neurons(job, at);
    case OP_ROPE:
        return send_rope(job, at, sent);
    case OP_ATTENTION:
        describe_attention(at, sent);
        return SNUG_OK;
    default:
        return SNUG_OK;
    }
}

static bool are_alike(const op_walk *one, const op_walk *other) {
    const graph_value *values = one->split->cut.model->values;
    const graph_value shapes[] = {values[one->step->out], values[other->step->out]};
    bool alike = one->step->kind == other->step->kind && shapes[0].width == shapes[1].width &&
                 shapes[0].outputs_only == shapes[1].outputs_only;
    for (size_t i = 0; alike && i < WIRE_MAX_HELD; i++) {
        alike = one->held[i].type == other->held[i].type &&
                one->held[i].columns == other->held[i].columns &&
                one->held[i].rows == other->held[i].rows;
    }
    return alike;
}

/* Whether an op is costly, and an earlier op of the device has the same sizes and types. */
static bool repeats_earlier(const op_walk *at) {
    const op_kind kind = at->step->kind;
    if (kind != OP_MATMUL && kind != OP_ATTENTION && kind != OP_EXPERTS && kind != OP_DELTA_NET &&
        kind != OP_NEURONS) {
        return false;
    }
    for (op_walk other = op_walk_start(at->split, at->device);
         op_walk_next(&other) && other.step != at->step;) {
        if (are_alike(at, &other)) {
            return true;
        }
    }
    return false;
}

static wire_value locate(const uploader *job, const device_use *use, value_id id) {
    return (wire_value){job->model->values[id], use->slots[job->running->split->cut.slot_of[id]],
                        job->machine->chosen->value_offsets[id]};
}

static snug_status send_op(uploader *job, const op_walk *at, const device_use *use) {
    const outline *cut = &at->split->cut;
    wire_op *sent = &job->ops[job->op_count];
    *sent = (wire_op){.step = *at->step,
                      .out = locate(job, use, at->step->out),
                      .leaves = segment_gives(cut, at->run, at->step),
                      .repeats = repeats_earlier(at)};
    memcpy(sent->held, at->ids, sizeof sent->held);
    for (size_t i = 0; i < OP_MAX_INPUTS; i++) {
        const value_id id = outline_input(cut, at->step, i);
        sent->step.in[i] = id != NO_ID ? job->local_ids[id] : NO_ID;
    }
    job->local_ids[at->step->out] = (value_id)(OP_MAX_INPUTS + job->op_count++);
    return send_held(job, at, sent);
}

static snug_status send_segment(uploader *job, const segment *run) {
    const offload *split = job->running->split;
    device_use use;
    placement_use(&split->layers, run->device, &use);
    wire_segment head = {.device = run->device, .input_count = run->input_count};
    for (uint32_t i = 0; i < run->input_count; i++) {
        head.in[i] = locate(job, &use, run->in[i]);
        job->local_ids[run->in[i]] = (value_id)i;
    }
    job->op_count = 0;
    for (op_walk at = op_walk_start(split, run->device); op_walk_next(&at) && at.run <= run;) {
        if (at.run == run && !outline_folds(&split->cut, at.step)) {
            TRY(send_op(job, &at, &use));
        }
    }
    return post(job, &(link_request){REQUEST_SEGMENT, run->device, &head, job->ops, sizeof head,
                                     job->op_count * sizeof *job->ops});
}

static uint64_t matrix_bytes(const op_walk *at) {
    uint64_t bytes = 0;
    for (int which = 0; which < WIRE_MAX_HELD; which++) {
        const weight *view = op_held_matrix(at->split->cut.model, at->step, which, 0);
        bytes += view != NULL ? at->held[which].rows * view->format.bytes : 0;
        if (at->step->kind == OP_NEURONS && which < NEURON_MATRICES) {
            bytes += at->held[which].rows * row_bytes_of(&at->held[which]);
        }
    }
    return bytes;
}

static snug_status send_segments(uploader *job) {
    const offload *split = job->running->split;
    if (job->ops == NULL || job->local_ids == NULL) {
        return FAIL_MEMORY(&job->running->book, "the devices' ops", job->error);
    }
    for (uint32_t device = 0; device < split->choice.count; device++) {
        for (op_walk at = op_walk_start(split, device); op_walk_next(&at);) {
            job->total_bytes += matrix_bytes(&at);
        }
    }
    for (uint32_t i = 0; i < split->segment_count; i++) {
        TRY(send_segment(job, &split->segments[i]));
    }
    TRY(await_reply(job));
    return weights_check_files(&job->machine->loaded, job->error);
}

snug_status upload_all(runtime *machine, const snug_progress *progress, bool *blameless,
                       snug_error *error) {
    devices *running = machine->accelerators;
    const graph *model = running->split->cut.model;
    uploader job = {.machine = machine,
                    .running = running,
                    .model = model,
                    .progress = progress,
                    .half_bytes = running->split->staging_bytes / 2,
                    .ops = ledger_alloc(&running->book, model->op_count * sizeof(wire_op)),
                    .local_ids =
                        ledger_alloc(&running->book, model->value_count * sizeof(value_id)),
                    .error = error};
    const snug_status status = send_segments(&job);
    *blameless = status != SNUG_OK && !job.device_failed;
    ledger_free(job.ops);
    ledger_free(job.local_ids);
    return status;
}
