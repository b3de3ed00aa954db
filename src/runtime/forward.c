/* One forward pass: runs a graph's ops in order, and prefetches the experts that it can predict. */
#include "base/size.h"
#include "runtime/ops.h"

#define EARLY_ROUTE_MAX_STEPS 6

/* A layer's router, applied to the residual stream before the layer's attention, names most of the
 * experts that it will choose afterwards. The disk can start reading those while attention runs. */
typedef struct EarlyRoute {
    const Op *after; /* the op that writes that residual stream; NULL if no guess can be made */
    const Op *experts;
    const Op *steps[EARLY_ROUTE_MAX_STEPS]; /* the router's ops, the last one first */
    uint32_t step_count;
    uint64_t value_bytes; /* the size of their widest result; REGION_STAGING must hold two */
} EarlyRoute;

/* Returns the op in [first, reader) that writes a value, or NULL. */
static const Op *writer_of(ValueId id, const Op *first, const Op *reader) {
    while (reader > first) {
        if ((--reader)->out == id) {
            return reader;
        }
    }
    return NULL;
}

/* Whether an op can run an extra time. A streamed matrix cannot, as it arrives only once a pass. */
static bool can_run_early(const Plan *plan, const Op *op) {
    const OpTraits *traits = op_traits(op->kind);
    const MatrixId id = op_matrix(op);
    return id != NO_ID
               ? plan->placements[id].resident_rows == plan->request.graph->matrices[id].rows
               : traits->inputs == 1 && traits->state == OP_STATE_NONE;
}

/* Finds the early route to the first experts from op `first` on. A pass of several tokens gets
 * none, since it misses enough experts to keep the disk busy without a guess. */
static EarlyRoute next_early_route(const Pass *pass, uint32_t first) {
    const Plan *plan = pass->runtime->plan;
    if (!plan->experts.on_demand || pass->tokens != 1 || pass->outputs != 1) {
        return (EarlyRoute){0};
    }
    const Graph *graph = pass->graph;
    const Op *const start = graph->ops + first;
    const Op *const end = graph->ops + graph->op_count;
    EarlyRoute found = {.experts = start};
    while (found.experts < end && op_experts(found.experts) == NULL) {
        found.experts++;
    }
    const Op *op =
        found.experts < end ? writer_of(found.experts->in[1], start, found.experts) : NULL;
    while (op != NULL && can_run_early(plan, op) && found.step_count < EARLY_ROUTE_MAX_STEPS) {
        found.steps[found.step_count++] = op;
        found.value_bytes = size_max(
            found.value_bytes, size_round_up(graph->values[op->out].width * sizeof(float), 64));
        op = writer_of(op->in[0], start, op);
    }
    if (op != NULL && op->kind == OP_ADD &&
        2 * found.value_bytes <= plan->memory.regions[REGION_STAGING]) {
        /* The residual stream is the older input of the addition, so it has the lower id. */
        found.after = writer_of(op->in[0] < op->in[1] ? op->in[0] : op->in[1], start, op);
    }
    return found;
}

static snug_status prefetch_experts(Pass *pass, const EarlyRoute *route, snug_error *error) {
    WeightStore *weights = &pass->runtime->weights;
    float *in = pass_value(pass, route->after->out);
    for (uint32_t i = route->step_count; i-- > 0;) {
        float *out = (float *)(weights->staging + i % 2 * route->value_bytes);
        pass->prepared = NULL;
        TRY(op_run(pass, route->steps[i], in, out, error));
        in = out;
    }
    pass->prepared = NULL;
    weight_store_prefetch_experts(weights, route->experts, in,
                                  op_experts_used(pass->graph, route->experts));
    return SNUG_OK;
}

static snug_status run_pass(Pass *pass, snug_error *error) {
    const Graph *graph = pass->graph;
    const PassWatcher *watcher = pass->runtime->watcher;
    const uint32_t op_count = watcher != NULL     ? watcher->op_count
                              : pass->outputs > 0 ? graph->op_count
                                                  : graph->first_output_op;
    weight_store_begin_pass(&pass->runtime->weights, op_count);
    EarlyRoute route = next_early_route(pass, 0);
    for (uint32_t i = 0; i < op_count; i++) {
        const Op *op = &graph->ops[i];
        TRY(op_run(pass, op, pass_value(pass, op->in[0]), pass_value(pass, op->out), error));
        if (watcher != NULL) {
            TRY(watcher->see(watcher->user, op->out, pass_value(pass, op->out),
                             pass_rows(pass, op->out), error));
        }
        if (route.after != NULL && op == route.after) {
            TRY(prefetch_experts(pass, &route, error));
        } else if (op == route.experts) {
            route = next_early_route(pass, i + 1);
        }
    }
    return weight_store_check_files(&pass->runtime->weights, error);
}

snug_status runtime_forward(Runtime *runtime, const TokenBatch *batch, const float **logits,
                            snug_error *error) {
    Pass pass = {.runtime = runtime, .graph = runtime->plan->request.graph, .batch = batch};
    for (uint32_t i = 0; i < batch->span_count; i++) {
        pass.tokens += batch->spans[i].count;
        pass.outputs += batch->spans[i].outputs;
    }
    *logits = pass_value(&pass, graph_output(pass.graph, GRAPH_OUTPUT_LOGITS));
    if (runtime->fault.status != SNUG_OK || run_pass(&pass, &runtime->fault) != SNUG_OK) {
        return FAIL(error, runtime->fault.status, "%s", runtime->fault.message);
    }
    return SNUG_OK;
}
