#include "plan/device/device_plan.h"

#include "base/size.h"
#include "plan/host/rows.h"

#include <string.h>

#define MODULE_PROGRAM_BYTES (8 * MIB)

DevicePlan *device_plan_create(Ledger *ledger, const Graph *graph, const DeviceChoice *choice) {
    DevicePlan *plan = ledger_alloc(ledger, sizeof *plan);
    if (plan == NULL) {
        return NULL;
    }
    Arena *arena = &plan->arena;
    arena->ledger = ledger;
    plan->choice = *choice;
    const uint64_t stages = (uint64_t)graph->layers + 1; /* the layers and the output matrix */
    uint32_t *hot_counts = arena_alloc(arena, stages * sizeof *hot_counts);
    plan->placement = (DevicePlacement){
        .choice = &plan->choice,
        .workload = {&plan->view, .symmetric = choice->symmetric, .hot_counts = hot_counts},
        .layer_devices = arena_alloc(arena, stages),
        .with_experts = arena_alloc(arena, stages * sizeof(bool))};
    plan->subgraphs = arena_alloc(arena, graph->op_count * sizeof *plan->subgraphs);
    plan->host_ops = arena_alloc(arena, graph->op_count * sizeof *plan->host_ops);
    plan->host_matrices = arena_alloc(arena, graph->matrix_count * sizeof *plan->host_matrices);
    if (plan->placement.layer_devices == NULL || plan->placement.with_experts == NULL ||
        hot_counts == NULL || plan->subgraphs == NULL || plan->host_ops == NULL ||
        plan->host_matrices == NULL || !view_make(arena, graph, &plan->view)) {
        device_plan_free(plan);
        return NULL;
    }
    return plan;
}

void device_plan_free(DevicePlan *plan) {
    if (plan != NULL) {
        arena_release(&plan->arena);
        ledger_free(plan);
    }
}

/* Adds the next op to a subgraph, unless the subgraph would get over OP_MAX_INPUTS inputs. */
static bool extend(const DeviceView *view, Subgraph *subgraph) {
    Subgraph longer = *subgraph;
    const Op *op = &view->graph->ops[longer.end_op++];
    for (size_t k = 0; k < OP_MAX_INPUTS && !view_is_fused(view, op); k++) {
        const ValueId id = view_input(view, op, k);
        bool known = id == NO_ID || view->lifetimes[id].writer >= subgraph->first_op;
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
    *subgraph = longer;
    return true;
}

static bool is_shared_with_host(const DevicePlan *plan, const Op *op) {
    const GraphNeurons *neurons = op_neurons(plan->view.graph, op);
    return neurons != NULL &&
           workload_hot_count(&plan->placement.workload, op) < neurons_count(neurons);
}

static void find_subgraphs(DevicePlan *plan) {
    const DeviceView *view = &plan->view;
    Subgraph *subgraph = NULL;
    plan->subgraph_count = 0;
    for (uint32_t index = 0; index <= view->layers; index++) {
        for (uint32_t i = view->layer_ops[index].first_op; i < view->layer_ops[index].end_op; i++) {
            const Op *op = &view->graph->ops[i];
            const uint8_t device = placement_owner(&plan->placement, index, op);
            /* Skip CPU ops, and RoPE's angles if the next op cannot run on a device to use them. */
            if (device == ON_CPU ||
                (op->input == GRAPH_INPUT_POSITIONS && view_lacks_lowering(view, op + 1))) {
                continue;
            }
            if (subgraph == NULL || subgraph->device != device || subgraph->end_op != i ||
                subgraph->shared != NULL || !extend(view, subgraph)) {
                subgraph = &plan->subgraphs[plan->subgraph_count++];
                *subgraph = (Subgraph){.device = device, .first_op = i, .end_op = i};
                (void)extend(view, subgraph);
            }
            subgraph->shared = is_shared_with_host(plan, op) ? op : NULL;
        }
    }
}

/* Adds an OP_DEVICE for each value that leaves the subgraph. The last of these ops runs the
 * subgraph and takes its inputs, which so stay alive until every result has been given memory. */
static void add_device_ops(DevicePlan *plan, const Subgraph *subgraph) {
    const Op *ops = plan->view.graph->ops;
    for (const Op *op = ops + subgraph->first_op; op < ops + subgraph->end_op; op++) {
        if (subgraph_exports(&plan->view, subgraph, op)) {
            plan->host_ops[plan->host.op_count++] = (Op){.kind = OP_DEVICE,
                                                         .layer = op->layer,
                                                         .in = {NO_ID, NO_ID, NO_ID},
                                                         .out = op->out,
                                                         .output = op->output,
                                                         .subgraph = NO_SUBGRAPH};
        }
    }
    Op *last = &plan->host_ops[plan->host.op_count - 1];
    last->subgraph = (uint32_t)(subgraph - plan->subgraphs);
    memcpy(last->in, subgraph->in, subgraph->input_count * sizeof *subgraph->in);
}

static void make_host_graph(DevicePlan *plan) {
    const Graph *graph = plan->view.graph;
    Graph *host = &plan->host;
    *host = *graph;
    host->arena = (Arena){0};
    host->ops = plan->host_ops;
    host->matrices =
        memcpy(plan->host_matrices, graph->matrices, graph->matrix_count * sizeof(Weight));
    host->op_count = 0;
    const Subgraph *next = plan->subgraphs;
    const Subgraph *const end = next + plan->subgraph_count;
    const bool rotates = memchr(plan->placement.layer_devices, ON_CPU, plan->view.layers) != NULL;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        const bool moved = next < end && i >= next->first_op;
        const uint32_t start = moved ? next->first_op : i;
        if (!moved || (op->input == GRAPH_INPUT_POSITIONS && rotates)) {
            plan->host_ops[host->op_count++] = *op;
        } else if (op_matrix(op) != NO_ID) {
            plan->host_matrices[op_matrix(op)].column_groups = NULL;
        }
        if (moved && i + 1 == next->end_op) {
            add_device_ops(plan, next++);
        }
        if (start < graph->first_output_op) {
            host->first_output_op = host->op_count;
        }
        if (moved && is_shared_with_host(plan, op)) {
            Op *rest = &plan->host_ops[host->op_count++];
            *rest = *op;
            rest->in[2] = op->out;
            rest->neurons.on_device = workload_hot_count(&plan->placement.workload, op);
            host->first_output_op += i < graph->first_output_op;
        }
    }
}

static void size_module(DevicePlan *plan) {
    uint64_t tensors = (uint64_t)plan->subgraph_count * MODULE_TENSORS_PER_GRAPH;
    uint64_t transformed = 0;
    plan->module_bytes = MODULE_PROGRAM_BYTES + MODULE_COPY_BYTES;
    plan->in_host_bytes = 0;
    for (uint32_t i = 0; i < plan->choice.count; i++) {
        const DeviceFacts *device = &plan->choice.devices[i].facts;
        const DeviceLoad *load = &plan->placement.loads[i];
        if (load->op_count == 0) {
            continue;
        }
        tensors += load->graph_tensors;
        bool has_driver = false; /* the devices of one back end share a driver */
        for (uint32_t other = 0; other < i; other++) {
            has_driver |= plan->placement.loads[other].op_count > 0 &&
                          strcmp(plan->choice.devices[other].facts.backend, device->backend) == 0;
        }
        plan->module_bytes += device->host_bytes + (has_driver ? 0 : device->driver_bytes);
        /* For CANN, the device process buffers a whole quantised matrix, and CANN copies it. */
        if (strcmp(device->backend, "cann") == 0) {
            transformed = size_max(transformed, 2 * load->largest_matrix_bytes);
        }
        DeviceUse use;
        placement_use(&plan->placement, i, &use);
        plan->in_host_bytes =
            size_add(plan->in_host_bytes, device->kind != DEVICE_DISCRETE ? use.total : 0);
    }
    plan->module_bytes += transformed + tensors * (MODULE_GRAPHS + 1) * MODULE_TENSOR_BYTES;
}

/* ---- Uploads ---- */

#define STAGING_HALF_BYTES (4 * MIB)
#define RUNTIME_STRUCT_BYTES (128 * KIB)
/* Sorting a GPTQ matrix's columns by group takes a few numbers for each column. */
#define ORDER_BYTES_PER_COLUMN 32

OpWalk op_walk_start(const DevicePlan *plan, uint32_t device) {
    return (OpWalk){.plan = plan, .device = device, .subgraph = plan->subgraphs};
}

bool op_walk_next(OpWalk *walk) {
    const DevicePlan *plan = walk->plan;
    const Subgraph *const end = plan->subgraphs + plan->subgraph_count;
    while (walk->subgraph < end &&
           (walk->subgraph->device != walk->device || walk->next_op >= walk->subgraph->end_op)) {
        walk->subgraph++;
    }
    if (walk->subgraph == end) {
        return false;
    }
    walk->next_op = (uint32_t)size_max(walk->next_op, walk->subgraph->first_op);
    walk->op = &plan->view.graph->ops[walk->next_op++];
    op_held_tensors(&plan->placement.workload, &plan->choice.devices[walk->device].facts, walk->op,
                    walk->held);
    for (size_t i = 0; i < WIRE_MAX_HELD; i++) {
        walk->ids[i] = walk->held[i].rows > 0 ? walk->next_id++ : NO_ID;
    }
    return true;
}

uint64_t upload_staging_bytes(const Weight *weight, WeightType type, uint32_t rows) {
    const TypeTraits *traits = type_find(type);
    uint64_t row_bytes = weight->format.bytes;
    if (type != weight->format.type) {
        row_bytes += (uint64_t)weight->format.columns / traits->block_values * traits->block_bytes;
    }
    const uint64_t stored = weight->layout != NULL ? row_group_measure(weight, 0, rows).slot : 0;
    return size_round_up(size_add(stored, size_mul(rows, row_bytes)), 64);
}

/* Returns what half of the staging buffer must hold to upload one tensor: a few rows of a matrix,
 * or one row of anything else. */
static uint64_t staging_for(const OpWalk *at, int which) {
    const WireTensor *held = &at->held[which];
    const Graph *graph = at->plan->view.graph;
    const Weight *weight = op_held_matrix(graph, at->op, which, 0);
    if (op_neurons(graph, at->op) != NULL && which < NEURON_MATRICES && held->rows > 0) {
        return wire_row_bytes(held) * size_min(held->rows, TRANSPOSED_OUTPUTS);
    }
    if (weight == NULL) {
        return held->rows > 0 && held->role == TENSOR_WEIGHT ? held->columns * sizeof(float) : 0;
    }
    const uint32_t least = (uint32_t)size_min(WEIGHT_ROW_STEP, weight->rows);
    uint64_t bytes =
        size_min(upload_staging_bytes(weight, held->type, weight->rows), STAGING_HALF_BYTES);
    for (uint32_t next = 1; weight != NULL; next++) {
        bytes = size_max(bytes, upload_staging_bytes(weight, held->type, least));
        /* Quantised experts may store their scales in different types, so each is measured. */
        weight = weight->layout != NULL ? op_held_matrix(graph, at->op, which, next) : NULL;
    }
    return bytes;
}

static void size_uploads(DevicePlan *plan) {
    const Graph *graph = plan->view.graph;
    uint64_t half = 0;
    uint64_t sorting = 0;
    for (uint32_t device = 0; device < plan->choice.count; device++) {
        for (OpWalk walk = op_walk_start(plan, device); op_walk_next(&walk);) {
            for (int which = 0; which < WIRE_MAX_HELD; which++) {
                half = size_max(half, staging_for(&walk, which));
            }
            if (op_matrix(walk.op) != NO_ID && walk.ids[HELD_ORDER] != NO_ID) {
                sorting = size_max(sorting, walk.held[HELD_ORDER].columns);
            }
        }
    }
    plan->staging_bytes = 2 * size_round_up(half, 4 * KIB);
    plan->table_bytes = RUNTIME_STRUCT_BYTES + sorting * ORDER_BYTES_PER_COLUMN +
                        graph->op_count * (sizeof(WireOp) + WIRE_MAX_HELD * sizeof(WireTensor)) +
                        graph->value_count * sizeof(ValueId);
}

void device_plan_update(DevicePlan *plan) {
    find_subgraphs(plan);
    make_host_graph(plan);
    size_uploads(plan);
    size_module(plan);
}

uint64_t device_plan_host_bytes(const DevicePlan *plan) {
    const Graph *graph = plan->view.graph;
    /* The DevicePlan's own memory. Its lists count twice, because an arena grows in blocks. */
    const uint64_t own =
        128 * KIB + 2 * (graph->op_count * (sizeof(Op) + sizeof(LayerOps) + sizeof(Subgraph)) +
                         graph->matrix_count * sizeof(Weight));
    const uint64_t running = plan->staging_bytes + plan->table_bytes + plan->module_bytes;
    return own + (plan->subgraph_count > 0 ? size_add(running, plan->in_host_bytes) : 0);
}
