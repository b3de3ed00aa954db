#include "plan/speed.h"

#include "plan/sizes.h"

#include <math.h>

#define MEMORY_BYTES_PER_SECOND 40e9
#define DISK_BYTES_PER_SECOND 2.5e9
/* Weights of 16 bits or more take twice as long to multiply. */
#define WEIGHTS_PER_SECOND 750e9
#define SECONDS_PER_OP 1e-6
/* The share of a sparse FFN's neurons that one token is taken to fire. */
#define FIRING_SHARE 0.2
/* The share of a large output matrix that a head is taken to read for a text in one language. */
#define HEAD_USUAL_SHARE 0.4

/* Returns the time to read `share` of a matrix, and adds the time to multiply a row by that. */
static double count_weights(PassCost *cost, const RowFormat *format, uint32_t rows, double share) {
    const double width = format->bytes >= 2 * (uint64_t)format->columns ? 2 : 1;
    cost->per_row += share * rows * format->columns * width / WEIGHTS_PER_SECOND;
    return share * rows * (double)format->bytes / MEMORY_BYTES_PER_SECOND;
}

static void count_sparse(PassCost *cost, const Weight matrices[EXPERT_MATRICES], double count) {
    for (const Weight *weight = matrices; weight < matrices + EXPERT_MATRICES; weight++) {
        cost->sparse_memory += count_weights(cost, &weight->format, weight->rows, count);
    }
}

double disk_seconds(uint64_t bytes) {
    return (double)bytes / DISK_BYTES_PER_SECOND;
}

PassCost pass_cost(const Plan *plan, bool through_copy) {
    const Graph *graph = plan_whole_model(plan);
    PassCost cost = {.fixed = graph->op_count * SECONDS_PER_OP, .sparse_share = 1};
    for (const Op *op = graph->ops; op < graph->ops + graph_pass_op_count(graph); op++) {
        if (op_matrix(op) != NO_ID) {
            const Weight *weight = &graph->matrices[op_matrix(op)];
            const RowFormat format =
                through_copy && plan->placements[op_matrix(op)].draft_rows == DRAFT_ROWS_COPIED
                    ? cpu_low_bit_format(&weight->format)
                    : weight->format;
            cost.dense_memory += count_weights(&cost, &format, weight->rows, 1);
        } else if (op_experts(op) != NULL) {
            count_sparse(&cost, graph->experts[op->experts.first].matrices,
                         op_experts_used(graph, op));
            cost.sparse_share = (double)op_experts_used(graph, op) / op->experts.count;
        } else if (op_neurons(graph, op) != NULL) {
            count_sparse(&cost, op_neurons(graph, op)->matrices, FIRING_SHARE);
            cost.sparse_share = FIRING_SHARE;
        }
    }
    if (!through_copy) {
        const uint64_t sparse = plan->experts.bytes_per_token + plan->neurons.bytes_per_token;
        cost.sparse_disk = disk_seconds(sparse);
        cost.dense_disk = disk_seconds(size_sub(plan->streamed_bytes_per_token, sparse));
    }
    return cost;
}

PassCost pass_cost_without_copy(const Plan *plan) {
    PassCost cost = pass_cost(plan, false);
    const double freed = disk_seconds(plan->memory.regions[REGION_COPY]);
    cost.dense_disk = fmax(cost.dense_disk - freed, 0);
    return cost;
}

PassCost head_step_cost(const Plan *plan) {
    const Graph *graph = plan->request.graph;
    const double vocabulary_share =
        fmax(HEAD_USUAL_SHARE, fmin((double)HEAD_COMMON_TOKENS / graph->vocabulary, 1));
    PassCost cost = {.sparse_share = 1};
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (!graph_op_drafts(graph, i)) {
            continue;
        }
        cost.fixed += SECONDS_PER_OP;
        if (op_matrix(op) != NO_ID) {
            const Weight *weight = &graph->matrices[op_matrix(op)];
            const double share = i == graph->draft_head.output_op ? vocabulary_share : 1;
            cost.dense_memory += count_weights(&cost, &weight->format, weight->rows, share);
        } else if (op_experts(op) != NULL) {
            count_sparse(&cost, graph->experts[op->experts.first].matrices,
                         op_experts_used(graph, op));
            cost.sparse_share = (double)op_experts_used(graph, op) / op->experts.count;
            cost.sparse_disk = (double)plan->experts.bytes_per_token / plan->experts.layers /
                               DISK_BYTES_PER_SECOND;
        }
    }
    return cost;
}

bool plan_holds_head(const Plan *plan) {
    const Graph *graph = plan->request.graph;
    bool holds = true;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const MatrixId id = graph_op_drafts(graph, i) ? op_matrix(&graph->ops[i]) : NO_ID;
        holds &= id == NO_ID || plan->placements[id].resident_rows == graph->matrices[id].rows;
    }
    return holds;
}

uint64_t head_weight_bytes(const Graph *graph) {
    const GraphHead *head = &graph->draft_head;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        const bool is_own =
            graph_op_drafts(graph, i) && (i != head->output_op || i >= head->first_op);
        if (is_own && op_matrix(op) != NO_ID) {
            bytes +=
                graph->matrices[op_matrix(op)].rows * graph->matrices[op_matrix(op)].format.bytes;
        }
        for (size_t k = 0; is_own && op_experts(op) != NULL && k < EXPERT_MATRICES; k++) {
            const Weight *weight = &graph->experts[op->experts.first].matrices[k];
            bytes += weight->format.bytes * weight->rows * op->experts.count;
        }
    }
    return bytes;
}

double pass_seconds(const PassCost *cost, uint32_t rows) {
    /* More rows use more experts, until they use all. */
    const double sets = (1 - pow(1 - cost->sparse_share, rows)) / cost->sparse_share;
    /* Reading and multiplying overlap, though not perfectly. Reads on demand overlap nothing. */
    const double compute =
        cost->fixed + hypot(cost->dense_memory + cost->sparse_memory * sets, cost->per_row * rows);
    return hypot(compute, cost->dense_disk) + cost->sparse_disk * sets;
}

double expected_speed(const PassCost *target, const PassCost *draft, double acceptance,
                      uint32_t most) {
    const double step = most > 0 ? pass_seconds(draft, 1) : 0;
    double best = 0, tokens = 0, chance = 1;
    for (uint32_t guesses = 0; guesses <= most; guesses++) {
        tokens += chance;
        chance *= acceptance;
        best = fmax(best, tokens / (pass_seconds(target, guesses + 1) + guesses * step));
    }
    return best;
}
