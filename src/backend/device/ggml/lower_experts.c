/* Back ends fuse runs of nodes that they recognise, so the order of the steps here matters. */
#include "backend/device/ggml/lowering.h"

typedef struct Route {
    Node *ids;    /* [used, tokens] */
    Node *shares; /* [1, used, tokens] */
} Route;

static Route lower_route(Lowering *lowering) {
    struct ggml_context *context = lowering->context;
    const bool renormalised = lowering->current->renormalised;
    Node *scores = matrix_operand(lowering, 1);
    const int64_t count = scores->ne[0];
    const int64_t used = lowering->current->experts_used;
    const int64_t tokens = scores->ne[1];
    if (!renormalised) {
        scores = in_temporary(lowering, ggml_soft_max(context, scores));
    }
    Node *ranking = in_temporary(lowering, ggml_argsort(context, scores, GGML_SORT_ORDER_DESC));
    Node *ids = ggml_view_2d(context, ranking, used, tokens, ranking->nb[1], 0);
    Node *shares = in_temporary(
        lowering, ggml_get_rows(context, ggml_reshape_3d(context, scores, 1, count, tokens), ids));
    if (renormalised) {
        shares = ggml_soft_max(context, ggml_reshape_2d(context, shares, used, tokens));
        shares = ggml_reshape_3d(context, in_temporary(lowering, shares), 1, used, tokens);
    }
    if (held(lowering, HELD_EXPERT_SCALES) != NULL) {
        Node *scales = ggml_reshape_2d(context, held(lowering, HELD_EXPERT_SCALES), 1, count);
        scales = in_temporary(lowering, ggml_repeat_4d(context, scales, 1, count, tokens, 1));
        scales = in_temporary(lowering, ggml_get_rows(context, scales, ids));
        shares = in_place(lowering, ggml_mul(context, scales, shares));
    }
    return (Route){ids, run_now(lowering, shares)};
}

static Node *multiply(Lowering *lowering, Node *const stacks[], int which, Node *x, Node *ids) {
    Node *biases = held(lowering, HELD_EXPERT_BIASES + which);
    x = in_temporary(lowering, ggml_mul_mat_id(lowering->context, stacks[which], x, ids));
    return biases != NULL ? in_place(lowering, ggml_add_id(lowering->context, x, biases, ids)) : x;
}

static Node *result_of(const Lowering *lowering, Node *results, int64_t rank) {
    return ggml_view_2d(lowering->context, results, results->ne[0], results->ne[2], results->nb[2],
                        (size_t)rank * results->nb[1]);
}

/* The views come first, so that the additions are neighbours. */
static Node *sum_results(Lowering *lowering, Node *results) {
    Node *parts[WIRE_MAX_EXPERTS_USED];
    Node *sum = run_now(lowering, result_of(lowering, results, 0));
    for (int64_t i = 1; i < results->ne[1]; i++) {
        parts[i] = run_now(lowering, result_of(lowering, results, i));
    }
    for (int64_t i = 1; i < results->ne[1]; i++) {
        sum = in_result(lowering, ggml_add(lowering->context, sum, parts[i]));
    }
    return results->ne[1] > 1 ? sum : in_result(lowering, ggml_cont(lowering->context, sum));
}

Node *lower_experts(Lowering *lowering, const ExpertsOp *experts) {
    struct ggml_context *context = lowering->context;
    const Route chosen = lower_route(lowering);
    Node *stacks[EXPERT_MATRICES];
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        Node *rows = held(lowering, i);
        stacks[i] =
            run_now(lowering, ggml_reshape_3d(context, rows, rows->ne[0],
                                              rows->ne[1] / experts->count, experts->count));
    }
    Node *x = matrix_operand(lowering, 0);
    x = run_now(lowering, ggml_reshape_3d(context, x, x->ne[0], 1, x->ne[1]));
    Node *gate = multiply(lowering, stacks, EXPERT_GATE, x, chosen.ids);
    Node *up = multiply(lowering, stacks, EXPERT_UP, x, chosen.ids);
    Node *hidden = in_temporary(lowering, lower_activation(context, experts->function, gate, up));
    Node *results = multiply(lowering, stacks, EXPERT_DOWN, hidden, chosen.ids);
    return sum_results(lowering, in_place(lowering, ggml_mul(context, results, chosen.shares)));
}
