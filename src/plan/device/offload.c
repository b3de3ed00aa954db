#include "plan/device/offload.h"

#include "base/size.h"
#include "plan/host/neurons.h"
#include "plan/device/uploads.h"

#include <string.h>

#define MODULE_PROGRAM_BYTES (8 * MIB)

offload *offload_create(ledger *book, const graph *model, const device_choice *choice) {
    offload *split = ledger_alloc(book, sizeof *split);
    if (split == NULL) {
        return NULL;
    }
    arena *memory = &split->memory;
    memory->book = book;
    split->choice = *choice;
    if (!outline_make(memory, model, &split->cut)) {
        offload_free(split);
        return NULL;
    }
    const uint64_t stages = (uint64_t)split->cut.layers + 1;
    split->layers = (placement){.choice = &split->choice,
                                .work = {.cut = &split->cut, .symmetric = choice->symmetric},
                                .owners = arena_alloc(memory, stages),
                                .with_experts = arena_alloc(memory, stages * sizeof(bool))};
    split->layers.work.hot_counts = arena_alloc(memory, (model->layers + 1) * sizeof(uint32_t));
    split->segments = arena_alloc(memory, model->op_count * sizeof *split->segments);
    split->host_ops = arena_alloc(memory, model->op_count * sizeof *split->host_ops);
    split->host_matrices = arena_alloc(memory, model->matrix_count * sizeof *split->host_matrices);
    if (split->layers.owners == NULL || split->layers.with_experts == NULL ||
        split->layers.work.hot_counts == NULL || split->segments == NULL ||
        split->host_ops == NULL || split->host_matrices == NULL) {
        offload_free(split);
        return NULL;
    }
    return split;
}

void offload_free(offload *split) {
    if (split != NULL) {
        arena_release(&split->memory);
        ledger_free(split);
    }
}

/* Adds the next op, unless the segment would then read more values than an OP_DEVICE can name. */
static bool extend(const outline *cut, segment *run) {
    segment longer = *run;
    const op *step = &cut->model->ops[longer.end_op++];
    for (size_t k = 0; k < OP_MAX_INPUTS && !outline_folds(cut, step); k++) {
        const value_id id = outline_input(cut, step, k);
        bool known = id == NO_ID || cut->writers[id] >= run->first_op;
        for (uint32_t i = 0; i < longer.input_count; i++) {
            known |= longer.in[i] == id;
        }
        if (!known && longer.input_count == OP_MAX_INPUTS) {
            return false;
        }
        if (!known) {
            longer.in[longer.input_count++] = id;
        }
    }
    *run = longer;
    return true;
}

static bool is_shared_with_host(const offload *split, const op *step) {
    return step->kind == OP_NEURONS && workload_hot_count(&split->layers.work, step) <
                                           neurons_count(neurons_of(split->cut.model, step));
}

static void find_segments(offload *split) {
    const outline *cut = &split->cut;
    segment *run = NULL;
    split->segment_count = 0;
    for (uint32_t index = 0; index <= cut->layers; index++) {
        for (uint32_t i = cut->stages[index].first_op; i < cut->stages[index].end_op; i++) {
            const uint8_t device = placement_owner(&split->layers, index, &cut->model->ops[i]);
            if (device == ON_CPU) {
                continue;
            }
            if (run == NULL || run->device != device || run->end_op != i || run->shared != NULL ||
                !extend(cut, run)) {
                run = &split->segments[split->segment_count++];
                *run = (segment){.device = device, .first_op = i, .end_op = i};
                (void)extend(cut, run);
            }
            run->shared =
                is_shared_with_host(split, &cut->model->ops[i]) ? &cut->model->ops[i] : NULL;
        }
    }
}

/* The inputs go to the last op, so that they stay alive until every result has its place. */
static void add_device_ops(offload *split, const segment *run) {
    const op *ops = split->cut.model->ops;
    for (const op *step = ops + run->first_op; step < ops + run->end_op; step++) {
        if (segment_gives(&split->cut, run, step)) {
            split->host_ops[split->host.op_count++] = (op){.kind = OP_DEVICE,
                                                           .in = {NO_ID, NO_ID, NO_ID},
                                                           .out = step->out,
                                                           .segment = NO_SEGMENT};
        }
    }
    op *last = &split->host_ops[split->host.op_count - 1];
    last->segment = (uint32_t)(run - split->segments);
    memcpy(last->in, run->in, run->input_count * sizeof *run->in);
}

static void make_host_graph(offload *split) {
    const graph *model = split->cut.model;
    graph *host = &split->host;
    *host = *model;
    host->memory = (arena){0};
    host->ops = split->host_ops;
    host->matrices =
        memcpy(split->host_matrices, model->matrices, model->matrix_count * sizeof(weight));
    host->op_count = 0;
    const segment *next = split->segments;
    const segment *const end = next + split->segment_count;
    const bool rotates = memchr(split->layers.owners, ON_CPU, split->cut.layers) != NULL;
    for (uint32_t i = 0; i < model->op_count; i++) {
        const op *step = &model->ops[i];
        const bool moved = next < end && i >= next->first_op;
        const uint32_t start = moved ? next->first_op : i;
        if (!moved || (step->kind == OP_ANGLES && rotates)) {
            split->host_ops[host->op_count++] = *step;
        } else if (step->kind == OP_MATMUL) {
            split->host_matrices[step->matmul.matrix].column_groups = NULL;
        }
        if (moved && i + 1 == next->end_op) {
            add_device_ops(split, next++);
        }
        if (start < model->first_output_op) {
            host->first_output_op = host->op_count;
        }
        if (moved && is_shared_with_host(split, step)) {
            op *rest = &split->host_ops[host->op_count++];
            *rest = *step;
            rest->in[2] = step->out;
            rest->neurons.on_device = workload_hot_count(&split->layers.work, step);
            host->first_output_op += i < model->first_output_op;
        }
    }
}

static bool shares_driver_with_earlier(const offload *split, uint32_t device) {
    const chosen_device *devices = split->choice.devices;
    for (uint32_t i = 0; i < device; i++) {
        if (split->layers.loads[i].op_count > 0 &&
            strcmp(devices[i].facts.backend, devices[device].facts.backend) == 0) {
            return true;
        }
    }
    return false;
}

static void size_module(offload *split) {
    uint64_t tensors = (uint64_t)split->segment_count * MODULE_TENSORS_PER_GRAPH;
    uint64_t transformed = 0;
    split->module_bytes = MODULE_PROGRAM_BYTES + MODULE_COPY_BYTES;
    split->in_host_bytes = 0;
    for (uint32_t i = 0; i < split->choice.count; i++) {
        const device_facts *device = &split->choice.devices[i].facts;
        const device_load *load = &split->layers.loads[i];
        if (load->op_count == 0) {
            continue;
        }
        tensors += load->graph_tensors;
        split->module_bytes += device->host_bytes;
        split->module_bytes += shares_driver_with_earlier(split, i) ? 0 : device->driver_bytes;
        /* The module gathers a quantised matrix for CANN, which rearranges it into a copy. */
        if (strcmp(device->backend, "cann") == 0) {
            transformed = size_max(transformed, 2 * load->largest_matrix_bytes);
        }
        device_use use;
        placement_use(&split->layers, i, &use);
        split->in_host_bytes =
            size_add(split->in_host_bytes, device->kind != DEVICE_DISCRETE ? use.total : 0);
    }
    split->module_bytes += transformed + tensors * (MODULE_GRAPHS + 1) * MODULE_TENSOR_BYTES;
}

void offload_settle(offload *split) {
    find_segments(split);
    make_host_graph(split);
    uploads_size(split);
    size_module(split);
}

uint64_t offload_host_bytes(const offload *split) {
    const graph *model = split->cut.model;
    /* This struct and its arena, which grows in blocks. */
    const uint64_t own =
        128 * KIB + 2 * (model->op_count * (sizeof(op) + sizeof(stage) + sizeof(segment)) +
                         model->matrix_count * sizeof(weight));
    const uint64_t running = split->staging_bytes + split->table_bytes + split->module_bytes;
    return own + (split->segment_count > 0 ? size_add(running, split->in_host_bytes) : 0);
}
