/* Back ends fuse runs of nodes that they recognise, so the order of the steps here matters. */
#include "backend/device/ggml/lowering.h"

typedef struct route {
    node *ids;    /* [used, tokens] */
    node *shares; /* [1, used, tokens] */
} route;

static route lower_route(lowering *job) {
    struct ggml_context *context = job->context;
    const bool renormalised = job->current->renormalised;
    node *scores = matrix_operand(job, 1);
    const int64_t count = scores->ne[0];
    const int64_t used = job->current->experts_used;
    const int64_t tokens = scores->ne[1];
    if (!renormalised) {
        scores = in_temporary(job, ggml_soft_max(context, scores));
    }
    node *ranking = in_temporary(job, ggml_argsort(context, scores, GGML_SORT_ORDER_DESC));
    node *ids = ggml_view_2d(context, ranking, used, tokens, ranking->nb[1], 0);
    node *shares = in_temporary(
        job, ggml_get_rows(context, ggml_reshape_3d(context, scores, 1, count, tokens), ids));
    if (renormalised) {
        shares = ggml_soft_max(context, ggml_reshape_2d(context, shares, used, tokens));
        shares = ggml_reshape_3d(context, in_temporary(job, shares), 1, used, tokens);
    }
    if (held(job, HELD_EXPERT_SCALES) != NULL) {
        node *scales = ggml_reshape_2d(context, held(job, HELD_EXPERT_SCALES), 1, count);
        scales = in_temporary(job, ggml_repeat_4d(context, scales, 1, count, tokens, 1));
        scales = in_temporary(job, ggml_get_rows(context, scales, ids));
        shares = in_place(job, ggml_mul(context, scales, shares));
    }
    return (route){ids, run_now(job, shares)};
}

static node *multiply(lowering *job, node *const stacks[], int which, node *x, node *ids) {
    node *biases = held(job, HELD_EXPERT_BIASES + which);
    x = in_temporary(job, ggml_mul_mat_id(job->context, stacks[which], x, ids));
    return biases != NULL ? in_place(job, ggml_add_id(job->context, x, biases, ids)) : x;
}

static node *result_of(const lowering *job, node *results, int64_t rank) {
    return ggml_view_2d(job->context, results, results->ne[0], results->ne[2], results->nb[2],
                        (size_t)rank * results->nb[1]);
}

/* The views come first, so that the additions are neighbours. */
static node *sum_results(lowering *job, node *results) {
    node *parts[WIRE_MAX_EXPERTS_USED];
    node *sum = run_now(job, result_of(job, results, 0));
    for (int64_t i = 1; i < results->ne[1]; i++) {
        parts[i] = run_now(job, result_of(job, results, i));
    }
    for (int64_t i = 1; i < results->ne[1]; i++) {
        sum = in_result(job, ggml_add(job->context, sum, parts[i]));
    }
    return results->ne[1] > 1 ? sum : in_result(job, ggml_cont(job->context, sum));
}

node *lower_experts(lowering *job, const experts_op *experts) {
    struct ggml_context *context = job->context;
    const route chosen = lower_route(job);
    node *stacks[EXPERT_MATRICES];
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        node *rows = held(job, i);
        stacks[i] = run_now(job, ggml_reshape_3d(context, rows, rows->ne[0],
                                                 rows->ne[1] / experts->count, experts->count));
    }
    node *x = matrix_operand(job, 0);
    x = run_now(job, ggml_reshape_3d(context, x, x->ne[0], 1, x->ne[1]));
    node *gate = multiply(job, stacks, EXPERT_GATE, x, chosen.ids);
    node *up = multiply(job, stacks, EXPERT_UP, x, chosen.ids);
    node *hidden = in_temporary(job, lower_activation(context, experts->function, gate, up));
    node *results = multiply(job, stacks, EXPERT_DOWN, hidden, chosen.ids);
    return sum_results(job, in_place(job, ggml_mul(context, results, chosen.shares)));
}
