#include "backend/device/ggml/subgraph.h"

#include "base/size.h"

/* These are the constants of ACTIVATION_CLAMPED_SWIGLU. */
#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F

uint64_t node_bytes(const Lowering *lowering, const Node *node) {
    ggml_backend_buffer_t scratch = lowering->subgraph->device->scratch;
    return size_round_up(ggml_backend_buffer_get_alloc_size(scratch, node),
                         ggml_backend_buffer_get_alignment(scratch));
}

Node *in_slot(Lowering *lowering, Node *node, WireSlot slot) {
    if (lowering->misplaced == NULL &&
        !device_place(lowering->subgraph->device, node, slot.offset, slot.offset + slot.bytes)) {
        lowering->misplaced = node;
    }
    return node;
}

Node *in_temporary(Lowering *lowering, Node *node) {
    const WireSlot all = lowering->layout->temporary;
    const WireSlot rest = {all.offset + lowering->temporary_used,
                           size_sub(all.bytes, lowering->temporary_used)};
    lowering->temporary_used += node_bytes(lowering, node);
    return in_slot(lowering, node, rest);
}

Node *in_result(Lowering *lowering, Node *node) {
    const WireSlot slot = lowering->current->out.slot;
    if (node_bytes(lowering, node) > slot.bytes) {
        node = ggml_cont(lowering->context, in_temporary(lowering, node));
    }
    return in_slot(lowering, node, slot);
}

Node *in_place(Lowering *lowering, Node *node) {
    const char *base = ggml_backend_buffer_get_base(lowering->subgraph->device->scratch);
    const char *over = node->src[0]->data;
    return over != NULL
               ? in_slot(lowering, node,
                         (WireSlot){(uint64_t)(over - base), node_bytes(lowering, node->src[0])})
               : node;
}

Node *run_now(const Lowering *lowering, Node *node) {
    ggml_build_forward_expand(lowering->result->nodes, node);
    return node;
}

int64_t value_rows(const Lowering *lowering, GraphValue value) {
    return (int64_t)lowering->shape->streams * rows_in_stream(lowering->shape, value.outputs_only);
}

Node *input_value(Lowering *lowering, WireValue value) {
    Node *node = ggml_new_tensor_2d(lowering->context, GGML_TYPE_F32, value.shape.width,
                                    value_rows(lowering, value.shape));
    return in_slot(lowering, node, value.slot);
}

Node *list_input(Lowering *lowering, Node **input, enum ggml_type type, uint32_t each,
                 WireSlot slot) {
    if (*input == NULL) {
        *input =
            ggml_new_tensor_1d(lowering->context, type, (int64_t)lowering->shape->streams * each);
        ggml_set_input(in_slot(lowering, *input, slot));
    }
    return *input;
}

Node *held_tensor(const Lowering *lowering, int which) {
    const int32_t index = lowering->current->held[which];
    return index == NO_ID ? NULL : lowering->subgraph->device->tensors[index];
}

/* Back ends fuse only neighbouring nodes, so a value that already has the shape gets no view. */
Node *operand(const Lowering *lowering, int which, int64_t runs) {
    const LoadedSubgraph *subgraph = lowering->subgraph;
    const ValueId id = lowering->current->op.in[which];
    if (id == NO_ID) {
        return NULL;
    }
    const GraphValue value =
        (id < OP_MAX_INPUTS ? subgraph->head.in[id] : subgraph->ops[id - OP_MAX_INPUTS].out).shape;
    const int64_t rows = value_rows(lowering, value);
    const int64_t length = runs == 0 ? value.width : value.width / runs;
    const int64_t middle = runs == 0 ? rows : runs;
    Node *node = lowering->result->values[id];
    return node->ne[0] == length && node->ne[1] == middle
               ? node
               : ggml_reshape_3d(lowering->context, node, length, middle, runs == 0 ? 1 : rows);
}

Node *matrix_operand(const Lowering *lowering, int which) {
    return operand(lowering, which, 0);
}

/* ggml gathers only rows, so `x` is transposed before the gather and back after it. */
Node *reorder_columns(Lowering *lowering, Node *x, Node *order) {
    struct ggml_context *context = lowering->context;
    if (x->ne[1] == 1) {
        Node *column = ggml_reshape_2d(context, x, 1, x->ne[0]);
        return ggml_reshape_2d(context,
                               in_temporary(lowering, ggml_get_rows(context, column, order)),
                               order->ne[0], 1);
    }
    x = in_temporary(lowering, ggml_cont(context, ggml_transpose(context, x)));
    x = in_temporary(lowering, ggml_get_rows(context, x, order));
    return in_temporary(lowering, ggml_cont(context, ggml_transpose(context, x)));
}

/* With a base of 1, pair i rotates by position / periods[i], which covers all RoPE scalings. */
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
