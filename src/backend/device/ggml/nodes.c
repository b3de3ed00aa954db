/* The nodes that probing and lowering both make, so that a probe asks about the real ones. */
#include "backend/device/ggml/module.h"

#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F

/* RoPE's base is 1 here, so pair i rotates by position / periods[i], which covers all scalings. */
Node *lower_rotation(struct ggml_context *context, Node *heads, Node *positions, Node *periods,
                     int rotated, bool adjacent, float magnitude) {
    return ggml_rope_ext(context, heads, positions, periods, rotated,
                         adjacent ? 0 : GGML_ROPE_TYPE_NEOX, 1, 1, 1, 0, magnitude, 1, 1);
}

Node *lower_activation(struct ggml_context *context, Activation function, Node *x, Node *gate) {
    if (function == ACTIVATION_SIGMOID) {
        return ggml_sigmoid(context, x);
    }
    if (function == ACTIVATION_CLAMPED_SWIGLU) {
        return ggml_swiglu_oai(context, x, gate, CLAMPED_SLOPE, CLAMPED_LIMIT);
    }
    static const struct {
        enum ggml_unary_op plain;
        enum ggml_glu_op gated;
    } forms[] = {[ACTIVATION_SILU] = {GGML_UNARY_OP_SILU, GGML_GLU_OP_SWIGLU},
                 [ACTIVATION_GELU] = {GGML_UNARY_OP_GELU_ERF, GGML_GLU_OP_GEGLU_ERF},
                 [ACTIVATION_GELU_TANH] = {GGML_UNARY_OP_GELU, GGML_GLU_OP_GEGLU},
                 [ACTIVATION_RELU] = {GGML_UNARY_OP_RELU, GGML_GLU_OP_REGLU}};
    return gate != NULL ? ggml_glu_split(context, x, gate, forms[function].gated)
                        : ggml_unary(context, x, forms[function].plain);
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
