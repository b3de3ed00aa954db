#include "backend/device/ggml/lowering.h"

#include <math.h>

/* Added to the squared length of a query or a key. */
#define LENGTH_EPSILON 1e-6F

/* A row for each of the pass's sequences. */
static Node *states_of(const Lowering *lowering) {
    Node *all = held(lowering, HELD_STATE);
    return ggml_view_2d(lowering->context, all, all->ne[0], lowering->shape->streams, all->nb[1],
                        lowering->shape->first_sequence * all->nb[1]);
}

Node *lower_convolve(Lowering *lowering, const ConvolveOp *convolve) {
    struct ggml_context *context = lowering->context;
    const int64_t kept = convolve->taps - 1;
    const uint32_t tokens = lowering->shape->tokens;
    const uint32_t streams = lowering->shape->streams;
    Node *past = ggml_reshape_3d(context, states_of(lowering), kept, convolve->columns, streams);
    Node *x =
        ggml_reshape_3d(context, matrix_operand(lowering, 0), convolve->columns, tokens, streams);
    Node *joined =
        in_temporary(lowering, ggml_concat(context, past, ggml_transpose(context, x), 0));
    Node *latest = ggml_view_3d(context, joined, kept, convolve->columns, streams, joined->nb[1],
                                joined->nb[2], tokens * sizeof(float));
    run_now(lowering, ggml_cpy(context, latest, past));
    Node *sums = in_result(lowering, ggml_ssm_conv(context, joined, held(lowering, HELD_KERNEL)));
    return in_result(lowering, ggml_silu(context, sums));
}

Node *lower_delta_rule(struct ggml_context *context, Node *const heads[3], Node *decay, Node *rate,
                       Node *states) {
#if DELTA_NET_ARGUMENTS == 7
    const int64_t *sizes = heads[2]->ne;
    states = ggml_reshape_4d(context, states, sizes[0], sizes[0], sizes[1], sizes[3]);
    return ggml_gated_delta_net(context, heads[0], heads[1], heads[2], decay, rate, states, 1);
#elif DELTA_NET_ARGUMENTS == 6
    states = ggml_reshape_3d(context, states, states->ne[0], 1, states->ne[1]);
    return ggml_gated_delta_net(context, heads[0], heads[1], heads[2], decay, rate, states);
#else
    (void)context, (void)heads, (void)decay, (void)rate, (void)states;
    return NULL;
#endif
}

/* [size, count, tokens, streams] of `rows`, which is contiguous, from its head `first` on. */
static Node *view_heads(const Lowering *lowering, Node *rows, int64_t size, int64_t first,
                        int64_t count) {
    const PassShape *shape = lowering->shape;
    const size_t head_bytes = (size_t)size * sizeof(float);
    const size_t row_bytes = ggml_nbytes(rows) / shape->tokens / shape->streams;
    return ggml_view_4d(lowering->context, rows, size, count, shape->tokens, shape->streams,
                        head_bytes, row_bytes, row_bytes * shape->tokens,
                        (size_t)first * head_bytes);
}

/* The queries and then the keys, each of length 1. ggml's own l2_norm treats epsilon otherwise. */
static Node *unit_heads(Lowering *lowering, const DeltaNetOp *net) {
    struct ggml_context *context = lowering->context;
    const int64_t count = 2 * (int64_t)net->key_heads;
    const float size = (float)net->key_size;
    Node *heads = view_heads(lowering, matrix_operand(lowering, 0), net->key_size, 0, count);
    heads = in_temporary(lowering, ggml_rms_norm(context, heads, LENGTH_EPSILON / size));
    heads = in_place(lowering, ggml_scale(context, heads, 1 / sqrtf(size)));
    if (net->tiled) {
        return heads;
    }
    /* ggml only tiles them, so each value head gets its own. */
    heads = ggml_reshape_3d(context, heads, net->key_size, 1, ggml_nrows(heads));
    return in_temporary(lowering,
                        ggml_repeat_4d(context, heads, net->key_size,
                                       net->value_heads / net->key_heads, heads->ne[2], 1));
}

Node *lower_delta_net(Lowering *lowering, const DeltaNetOp *net) {
    struct ggml_context *context = lowering->context;
    const int64_t size = net->value_size;
    const int64_t count = net->tiled ? net->key_heads : net->value_heads;
    Node *unit = unit_heads(lowering, net);
    Node *const heads[] = {view_heads(lowering, unit, size, 0, count),
                           view_heads(lowering, unit, size, count, count),
                           view_heads(lowering, matrix_operand(lowering, 0), size,
                                      2 * (int64_t)net->key_heads, net->value_heads)};
    Node *decay = ggml_add(context, matrix_operand(lowering, 1), held(lowering, HELD_DECAY_BIAS));
    decay = in_place(lowering, ggml_softplus(context, in_temporary(lowering, decay)));
    decay = in_place(lowering, ggml_mul(context, decay, held(lowering, HELD_DECAY_RATE)));
    Node *rate = in_temporary(lowering, ggml_sigmoid(context, matrix_operand(lowering, 2)));
    Node *states = states_of(lowering);
    Node *both =
        lower_delta_rule(context, heads, view_heads(lowering, decay, 1, 0, net->value_heads),
                         view_heads(lowering, rate, 1, 0, net->value_heads), states);
    if (both == NULL) {
        return NULL;
    }
    /* The new states follow the rows of the result. */
    const int64_t rows = (int64_t)lowering->shape->tokens * lowering->shape->streams;
    Node *result =
        ggml_view_2d(context, in_temporary(lowering, both), both->ne[0], rows, both->nb[1], 0);
    Node *latest = ggml_view_2d(context, both, states->ne[0], states->ne[1], states->nb[1],
                                ggml_nbytes(result));
    run_now(lowering, ggml_cpy(context, latest, states));
    return in_result(lowering, ggml_cont(context, result));
}
