#include "plan/host/copy.h"

#include "plan/sizes.h"
#include "plan/speed.h"

/* The share of the matrices that the draft takes as they are is tried in this many steps. */
#define SHARING_STEPS 16
#define MOST_GUESSES_ASSUMED 32

#define EACH_MATMUL(graph, op)                                                                     \
    for (const Op *(op) = (graph)->ops; (op) < (graph)->ops + (graph)->op_count; (op)++)           \
        if (op_matrix(op) != NO_ID)

bool matrix_can_be_copied(const Graph *graph, const Op *op) {
    const Weight *weight = &graph->matrices[op_matrix(op)];
    return weight->format.bytes >= weight->format.columns && weight->rows >= WEIGHT_ROW_STEP &&
           row_format_is_regular(&weight->format) && weight->column_groups == NULL &&
           !is_held_by_columns(graph, op);
}

uint64_t copy_least_bytes(const Graph *graph) {
    uint64_t copied = 0, shared = 0;
    EACH_MATMUL(graph, op) {
        const Weight *weight = &graph->matrices[op_matrix(op)];
        if (matrix_can_be_copied(graph, op)) {
            copied = size_add(copied, copy_bytes(weight));
        } else {
            shared = size_add(shared, pinned_bytes(weight, weight->rows));
        }
    }
    /* A draft would need every expert in memory, and checking it would read most of them. */
    const bool is_dense = graph->expert_count == 0 && graph->neurons == NULL;
    return is_dense && copied > 0 ? size_add(size_add(copied, shared), copy_scale_bytes(graph)) : 0;
}

uint64_t copy_place_resident(Plan *plan, uint64_t room) {
    const Graph *graph = plan->request.graph;
    const uint64_t scales = copy_scale_bytes(graph);
    uint64_t bytes = scales;
    bool is_full = false;
    EACH_MATMUL(graph, op) {
        const bool is_wanted = matrix_can_be_copied(graph, op);
        const uint64_t more = is_wanted ? copy_bytes(&graph->matrices[op_matrix(op)]) : 0;
        is_full |= bytes + more > room;
        bytes += is_full ? 0 : more;
        plan->placements[op_matrix(op)].draft_rows =
            is_wanted && !is_full ? DRAFT_ROWS_COPIED : DRAFT_ROWS_SHARED;
    }
    return bytes > scales ? bytes : 0;
}

/* Shares `step` sixteenths of the matrices and copies the others. Returns the size of the copy, or
 * 0 if the draft does not fit `room`. */
static uint64_t place_sharing(Plan *plan, Ring ring, uint64_t room, uint32_t step, uint64_t *kept) {
    const Graph *graph = plan->request.graph;
    uint64_t copied = copy_scale_bytes(graph), shared = 0;
    uint32_t priority = 0;
    const Op *head = graph_head(graph);
    EACH_MATMUL(graph, op) {
        const Weight *weight = &graph->matrices[op_matrix(op)];
        priority += GOLDEN_RATIO_FRACTION;
        /* The output matrix is shared first, since its rounding goes straight into the logits. */
        const bool is_shared = !matrix_can_be_copied(graph, op) ||
                               (op == head ? 0 : priority) < UINT32_MAX / SHARING_STEPS * step;
        plan->placements[op_matrix(op)].draft_rows =
            is_shared ? DRAFT_ROWS_SHARED : DRAFT_ROWS_COPIED;
        shared += is_shared ? pinned_bytes(weight, weight->rows) : 0;
        copied += is_shared ? 0 : copy_bytes(weight);
    }
    if (copied + shared > room) {
        return 0;
    }
    *kept = matrices_keep_share(graph, ring, room - copied, plan->placements);
    plan->streamed_bytes_per_token = matrices_streamed_bytes(graph, plan->placements);
    return copied;
}

/* Sharing a matrix saves its copy, so the disk reads less, but makes each draft step slower. */
uint64_t copy_place_streamed(Plan *plan, Ring ring, uint64_t room, uint64_t *kept) {
    uint32_t best_step = 0;
    double best_speed = 0;
    for (uint32_t step = 0; step < SHARING_STEPS && place_sharing(plan, ring, room, step, kept) > 0;
         step++) {
        const PassCost target = pass_cost(plan, false), draft = pass_cost(plan, true);
        /* A shared matrix adds no rounding, so fewer guesses miss. */
        const double misses = (1 - COPY_ACCEPTANCE) * (1 - 0.5 * step / SHARING_STEPS);
        const double speed = expected_speed(&target, &draft, 1 - misses, MOST_GUESSES_ASSUMED);
        if (speed > best_speed) {
            best_speed = speed;
            best_step = step;
        }
    }
    return place_sharing(plan, ring, room, best_step, kept);
}
