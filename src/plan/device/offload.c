#include "plan/device/offload.h"

#include "base/size.h"
#include "plan/device/uploads.h"

#include <string.h>

#define MODULE_PROGRAM_BYTES (8 * MIB)

Offload *offload_create(Ledger *ledger, const Graph *graph, const DeviceChoice *choice) {
    Offload *offload = ledger_alloc(ledger, sizeof *offload);
    if (offload == NULL) {
        return NULL;
    }
    Arena *arena = &offload->arena;
    arena->ledger = ledger;
    offload->choice = *choice;
    if (!outline_make(arena, graph, &offload->cut)) {
        offload_free(offload);
        return NULL;
    }
    const uint64_t stages = (uint64_t)offload->cut.layers + 1;
    offload->layers =
        (DevicePlacement){.choice = &offload->choice,
                          .workload = {.cut = &offload->cut, .symmetric = choice->symmetric},
                          .owners = arena_alloc(arena, stages),
                          .with_experts = arena_alloc(arena, stages * sizeof(bool))};
    offload->layers.workload.hot_counts =
        arena_alloc(arena, (graph->layers + 1) * sizeof(uint32_t));
    offload->segments = arena_alloc(arena, graph->op_count * sizeof *offload->segments);
    offload->host_ops = arena_alloc(arena, graph->op_count * sizeof *offload->host_ops);
    offload->host_matrices =
        arena_alloc(arena, graph->matrix_count * sizeof *offload->host_matrices);
    if (offload->layers.owners == NULL || offload->layers.with_experts == NULL ||
        offload->layers.workload.hot_counts == NULL || offload->segments == NULL ||
        offload->host_ops == NULL || offload->host_matrices == NULL) {
        offload_free(offload);
        return NULL;
    }
    return offload;
}

void offload_free(Offload *offload) {
    if (offload != NULL) {
        arena_release(&offload->arena);
        ledger_free(offload);
    }
}

/* Adds the next op, unless the segment would then read more values than an OP_DEVICE can name. */
static bool extend(const Outline *cut, Segment *run) {
    Segment longer = *run;
    const Op *op = &cut->graph->ops[longer.end_op++];
    for (size_t k = 0; k < OP_MAX_INPUTS && !outline_folds(cut, op); k++) {
        const ValueId id = outline_input(cut, op, k);
        bool known = id == NO_ID || cut->lifetimes[id].writer >= run->first_op;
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

static bool is_shared_with_host(const Offload *offload, const Op *op) {
    const GraphNeurons *neurons = op_neurons(offload->cut.graph, op);
    return neurons != NULL &&
           workload_hot_count(&offload->layers.workload, op) < neurons_count(neurons);
}

static void find_segments(Offload *offload) {
    const Outline *cut = &offload->cut;
    Segment *run = NULL;
    offload->segment_count = 0;
    for (uint32_t index = 0; index <= cut->layers; index++) {
        for (uint32_t i = cut->stages[index].first_op; i < cut->stages[index].end_op; i++) {
            const uint8_t device = placement_owner(&offload->layers, index, &cut->graph->ops[i]);
            if (device == ON_CPU) {
                continue;
            }
            if (run == NULL || run->device != device || run->end_op != i || run->shared != NULL ||
                !extend(cut, run)) {
                run = &offload->segments[offload->segment_count++];
                *run = (Segment){.device = device, .first_op = i, .end_op = i};
                (void)extend(cut, run);
            }
            run->shared =
                is_shared_with_host(offload, &cut->graph->ops[i]) ? &cut->graph->ops[i] : NULL;
        }
    }
}

/* The inputs go to the last op, so that they stay alive until every result has its place. */
static void add_device_ops(Offload *offload, const Segment *run) {
    const Op *ops = offload->cut.graph->ops;
    for (const Op *op = ops + run->first_op; op < ops + run->end_op; op++) {
        if (segment_gives(&offload->cut, run, op)) {
            offload->host_ops[offload->host.op_count++] = (Op){.kind = OP_DEVICE,
                                                               .layer = op->layer,
                                                               .in = {NO_ID, NO_ID, NO_ID},
                                                               .out = op->out,
                                                               .output = op->output,
                                                               .subgraph = NO_SEGMENT};
        }
    }
    Op *last = &offload->host_ops[offload->host.op_count - 1];
    last->subgraph = (uint32_t)(run - offload->segments);
    memcpy(last->in, run->in, run->input_count * sizeof *run->in);
}

static void make_host_graph(Offload *offload) {
    const Graph *graph = offload->cut.graph;
    Graph *host = &offload->host;
    *host = *graph;
    host->arena = (Arena){0};
    host->ops = offload->host_ops;
    host->matrices =
        memcpy(offload->host_matrices, graph->matrices, graph->matrix_count * sizeof(Weight));
    host->op_count = 0;
    const Segment *next = offload->segments;
    const Segment *const end = next + offload->segment_count;
    const bool rotates = memchr(offload->layers.owners, ON_CPU, offload->cut.layers) != NULL;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        const bool moved = next < end && i >= next->first_op;
        const uint32_t start = moved ? next->first_op : i;
        if (!moved || (op->input == GRAPH_INPUT_POSITIONS && rotates)) {
            offload->host_ops[host->op_count++] = *op;
        } else if (op_matrix(op) != NO_ID) {
            offload->host_matrices[op_matrix(op)].column_groups = NULL;
        }
        if (moved && i + 1 == next->end_op) {
            add_device_ops(offload, next++);
        }
        if (start < graph->first_output_op) {
            host->first_output_op = host->op_count;
        }
        if (moved && is_shared_with_host(offload, op)) {
            Op *rest = &offload->host_ops[host->op_count++];
            *rest = *op;
            rest->in[2] = op->out;
            rest->neurons.on_device = workload_hot_count(&offload->layers.workload, op);
            host->first_output_op += i < graph->first_output_op;
        }
    }
}

static bool shares_driver_with_earlier(const Offload *offload, uint32_t device) {
    const ChosenDevice *devices = offload->choice.devices;
    for (uint32_t i = 0; i < device; i++) {
        if (offload->layers.loads[i].op_count > 0 &&
            strcmp(devices[i].facts.backend, devices[device].facts.backend) == 0) {
            return true;
        }
    }
    return false;
}

static void size_module(Offload *offload) {
    uint64_t tensors = (uint64_t)offload->segment_count * MODULE_TENSORS_PER_GRAPH;
    uint64_t transformed = 0;
    offload->module_bytes = MODULE_PROGRAM_BYTES + MODULE_COPY_BYTES;
    offload->in_host_bytes = 0;
    for (uint32_t i = 0; i < offload->choice.count; i++) {
        const DeviceFacts *device = &offload->choice.devices[i].facts;
        const DeviceLoad *load = &offload->layers.loads[i];
        if (load->op_count == 0) {
            continue;
        }
        tensors += load->graph_tensors;
        offload->module_bytes += device->host_bytes;
        offload->module_bytes += shares_driver_with_earlier(offload, i) ? 0 : device->driver_bytes;
        /* The module gathers a quantised matrix for CANN, which rearranges it into a copy. */
        if (strcmp(device->backend, "cann") == 0) {
            transformed = size_max(transformed, 2 * load->largest_matrix_bytes);
        }
        DeviceUse use;
        placement_use(&offload->layers, i, &use);
        offload->in_host_bytes =
            size_add(offload->in_host_bytes, device->kind != DEVICE_DISCRETE ? use.total : 0);
    }
    offload->module_bytes += transformed + tensors * (MODULE_GRAPHS + 1) * MODULE_TENSOR_BYTES;
}

void offload_settle(Offload *offload) {
    find_segments(offload);
    make_host_graph(offload);
    uploads_size(offload);
    size_module(offload);
}

uint64_t offload_host_bytes(const Offload *offload) {
    const Graph *graph = offload->cut.graph;
    /* This struct and its arena, which grows in blocks. */
    const uint64_t own =
        128 * KIB + 2 * (graph->op_count * (sizeof(Op) + sizeof(Stage) + sizeof(Segment)) +
                         graph->matrix_count * sizeof(Weight));
    const uint64_t running = offload->staging_bytes + offload->table_bytes + offload->module_bytes;
    return own + (offload->segment_count > 0 ? size_add(running, offload->in_host_bytes) : 0);
}
