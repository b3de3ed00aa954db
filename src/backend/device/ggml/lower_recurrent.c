#include "backend/device/ggml/lowering.h"

#include <math.h>

/* Added to the squared length of a query or a key. */
#define LENGTH_EPSILON 1e-6F

/* A row for each of the pass's sequences. */
static node *states_of(const lowering *job) {
    node *all = held(job, HELD_STATE);
    return ggml_view_2d(job->context, all, all->ne[0], job->shape->streams, all->nb[1],
                        job->shape->first_sequence * all->nb[1]);
}

node *lower_convolve(lowering *job, const convolve_op *shape) {
    struct ggml_context *context = job->context;
    const int64_t kept = shape->taps - 1;
    const uint32_t tokens = job->shape->tokens;
    const uint32_t streams = job->shape->streams;
    node *past = ggml_reshape_3d(context, states_of(job), kept, shape->columns, streams);
    node *x = ggml_reshape_3d(context, matrix_operand(job, 0), shape->columns, tokens, streams);
    node *joined = in_temporary(job, ggml_concat(context, past, ggml_transpose(context, x), 0));
    node *latest = ggml_view_3d(context, joined, kept, shape->columns, streams, joined->nb[1],
                                joined->nb[2], tokens * sizeof(float));
    run_now(job, ggml_cpy(context, latest, past));
    node *sums = in_result(job, ggml_ssm_conv(context, joined, held(job, HELD_KERNEL)));
    return in_result(job, ggml_silu(context, sums));
}

node *lower_delta_rule(struct ggml_context *context, node *const heads[3], node *decay, node *rate,
                       node *states) {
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
static node *view_heads(const lowering *job, node *rows, int64_t size, int64_t first,
                        int64_t count) {
    const pass_shape *shape = job->shape;
    const size_t head_bytes = (size_t)size * sizeof(float);
    const size_t row_bytes = ggml_nbytes(rows) / shape->tokens / shape->streams;
    return ggml_view_4d(job->context, rows, size, count, shape->tokens, shape->streams, head_bytes,
                        row_bytes, row_bytes * shape->tokens, (size_t)first * head_bytes);
}

/* The queries and then the keys, each of length 1. ggml's own l2_norm treats epsilon otherwise. */
static node *unit_heads(lowering *job, const delta_net_op *net) {
    struct ggml_context *context = job->context;
    const int64_t count = 2 * (int64_t)net->key_heads;
    const float size = (float)net->key_size;
    node *heads = view_heads(job, matrix_operand(job, 0), net->key_size, 0, count);
    heads = in_temporary(job, ggml_rms_norm(context, heads, LENGTH_EPSILON / size));
    heads = in_place(job, ggml_scale(context, heads, 1 / sqrtf(size)));
    if (net->tiled) {
        return heads;
    }
    /* ggml only tiles them, so each value head gets its own. */
    heads = ggml_reshape_3d(context, heads, net->key_size, 1, ggml_nrows(heads));
    return in_temporary(job, ggml_repeat_4d(context, heads, net->key_size,
                                            net->value_heads / net->key_heads, heads->ne[2], 1));
}

node *lower_delta_net(lowering *job, const delta_net_op *net) {
    struct ggml_context *context = job->context;
    const int64_t size = net->value_size;
    const int64_t count = net->tiled ? net->key_heads : net->value_heads;
    node *unit = unit_heads(job, net);
    node *const heads[] = {view_heads(job, unit, size, 0, count),
                           view_heads(job, unit, size, count, count),
                           view_heads(job, matrix_operand(job, 0), size,
                                      2 * (int64_t)net->key_heads, net->value_heads)};
    node *decay = ggml_add(context, matrix_operand(job, 1), held(job, HELD_DECAY_BIAS));
    decay = in_place(job, ggml_softplus(context, in_temporary(job, decay)));
    decay = in_place(job, ggml_mul(context, decay, held(job, HELD_DECAY_RATE)));
    node *rate = in_temporary(job, ggml_sigmoid(context, matrix_operand(job, 2)));
    node *states = states_of(job);
    node *both = lower_delta_rule(context, heads, view_heads(job, decay, 1, 0, net->value_heads),
                                  view_heads(job, rate, 1, 0, net->value_heads), states);
    if (both == NULL) {
        return NULL;
    }
    /* The new states follow the rows of the result. */
    const int64_t rows = (int64_t)job->shape->tokens * job->shape->streams;
    node *result =
        ggml_view_2d(context, in_temporary(job, both), both->ne[0], rows, both->nb[1], 0);
    node *latest = ggml_view_2d(context, both, states->ne[0], states->ne[1], states->nb[1],
                                ggml_nbytes(result));
    run_now(job, ggml_cpy(context, latest, states));
    return in_result(job, ggml_cont(context, result));
}
