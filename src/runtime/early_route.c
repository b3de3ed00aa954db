#include "runtime/early_route.h"

#include "base/size.h"

/* Among the ops from `first` to before `reader`; or NULL. */
static const Op *writer_of(ValueId id, const Op *first, const Op *reader) {
    while (reader > first) {
        if ((--reader)->out == id) {
            return reader;
        }
    }
    return NULL;
}

/* Streamed matrices come only once a pass, and in order. */
static bool can_run_early(const Plan *plan, const Op *op) {
    if (op->kind == OP_MATMUL) {
        const MatrixId id = op->matmul.matrix;
        return plan->placements[id].resident_rows == plan->request.graph->matrices[id].rows;
    }
    return op->kind == OP_ROUTE || op->kind == OP_NORM || op->kind == OP_SCALE;
}

EarlyRoute early_route_find(const Plan *plan, uint32_t first) {
    const Graph *graph = plan->request.graph;
    const Op *const start = graph->ops + first;
    const Op *const end = graph->ops + graph->op_count;
    EarlyRoute found = {.experts = start};
    while (found.experts < end && found.experts->kind != OP_EXPERTS) {
        found.experts++;
    }
    const Op *op =
        found.experts < end ? writer_of(found.experts->in[1], start, found.experts) : NULL;
    while (op != NULL && can_run_early(plan, op) && found.step_count < EARLY_ROUTE_MOST_STEPS) {
        found.steps[found.step_count++] = op;
        found.value_bytes = size_max(
            found.value_bytes, size_round_up(graph->values[op->out].width * sizeof(float), 64));
        op = writer_of(op->in[0], start, op);
    }
    if (op != NULL && op->kind == OP_ADD &&
        2 * found.value_bytes <= plan->memory.regions[REGION_STAGING]) {
        /* The stream is older than what attention adds to it. */
        found.after = writer_of(op->in[0] < op->in[1] ? op->in[0] : op->in[1], start, op);
    }
    return found;
}
