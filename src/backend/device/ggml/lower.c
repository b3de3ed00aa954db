#include "backend/device/ggml/lowering.h"

#include "base/size.h"

#include <string.h>

/* gpt-oss's activation. */
#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F

/* A back end may write past the end of a result, into room that it asks for here. */
static uint64_t room_for(const Lowering *lowering, const Node *item) {
    ggml_backend_buffer_t scratch = lowering->program->store->scratch;
    return size_round_up(ggml_backend_buffer_get_alloc_size(scratch, item),
                         ggml_backend_buffer_get_alignment(scratch));
}

Node *place(Lowering *lowering, Node *item, WireSlot slot) {
    if (lowering->misplaced == NULL &&
        !store_place(lowering->program->store, item, slot.offset, slot.offset + slot.bytes)) {
        lowering->misplaced = item;
    }
    return item;
}

Node *in_temporary(Lowering *lowering, Node *item) {
    const WireSlot all = lowering->layout->temporary;
    const WireSlot rest = {all.offset + lowering->temporary_used,
                           size_sub(all.bytes, lowering->temporary_used)};
    lowering->temporary_used += room_for(lowering, item);
    return place(lowering, item, rest);
}

Node *in_result(Lowering *lowering, Node *item) {
    const WireSlot slot = lowering->current->out.slot;
    if (room_for(lowering, item) > slot.bytes) {
        item = ggml_cont(lowering->context, in_temporary(lowering, item));
    }
    return place(lowering, item, slot);
}

Node *in_place(Lowering *lowering, Node *item) {
    const char *base = ggml_backend_buffer_get_base(lowering->program->store->scratch);
    const char *over = item->src[0]->data;
    return over != NULL
               ? place(lowering, item,
                       (WireSlot){(uint64_t)(over - base), room_for(lowering, item->src[0])})
               : item;
}

Node *run_now(const Lowering *lowering, Node *item) {
    ggml_build_forward_expand(lowering->result->nodes, item);
    return item;
}

static int64_t rows_of(const Lowering *lowering, GraphValue form) {
    return (int64_t)lowering->shape->streams * rows_in_stream(lowering->shape, form.outputs_only);
}

static Node *fresh_value(Lowering *lowering, WireValue form) {
    Node *item = ggml_new_tensor_2d(lowering->context, GGML_TYPE_F32, form.shape.width,
                                    rows_of(lowering, form.shape));
    return place(lowering, item, form.slot);
}

Node *list_input(Lowering *lowering, Node **input, enum ggml_type type, uint32_t each,
                 WireSlot slot) {
    if (*input == NULL) {
        *input =
            ggml_new_tensor_1d(lowering->context, type, (int64_t)lowering->shape->streams * each);
        ggml_set_input(place(lowering, *input, slot));
    }
    return *input;
}

Node *held(const Lowering *lowering, int which) {
    const int32_t index = lowering->current->held[which];
    return index == NO_ID ? NULL : lowering->program->store->tensors[index];
}

/* An input of the current op, with each row cut into `runs`. Back ends fuse only neighbouring
 * nodes, so a value that has the shape already gets no view. */
static Node *operand(const Lowering *lowering, int which, int64_t runs) {
    const Program *program = lowering->program;
    const ValueId id = lowering->current->op.in[which];
    if (id == NO_ID) {
        return NULL;
    }
    const GraphValue form =
        (id < OP_MAX_INPUTS ? program->head.in[id] : program->ops[id - OP_MAX_INPUTS].out).shape;
    const int64_t rows = rows_of(lowering, form);
    const int64_t length = runs == 0 ? form.width : form.width / runs;
    const int64_t middle = runs == 0 ? rows : runs;
    Node *item = lowering->result->values[id];
    return item->ne[0] == length && item->ne[1] == middle
               ? item
               : ggml_reshape_3d(lowering->context, item, length, middle, runs == 0 ? 1 : rows);
}

Node *matrix_operand(const Lowering *lowering, int which) {
    return operand(lowering, which, 0);
}

static Node *scale_and_bias(Lowering *lowering, Node *x) {
    if (held(lowering, HELD_SCALE) != NULL) {
        x = in_result(lowering, ggml_mul(lowering->context, x, held(lowering, HELD_SCALE)));
    }
    if (held(lowering, HELD_BIAS) != NULL) {
        x = in_result(lowering, ggml_add(lowering->context, x, held(lowering, HELD_BIAS)));
    }
    return x;
}

static Node *lower_norm(Lowering *lowering, const NormOp *norm) {
    const int64_t runs = lowering->current->out.shape.width / norm->width;
    Node *x = operand(lowering, 0, runs > 1 ? runs : 0);
    x = norm->centered ? ggml_norm(lowering->context, x, norm->epsilon)
                       : ggml_rms_norm(lowering->context, x, norm->epsilon);
    return scale_and_bias(lowering, in_result(lowering, x));
}

/* ggml gathers only rows, so the columns become rows for a moment. */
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

static Node *lower_matmul(Lowering *lowering) {
    Node *x = matrix_operand(lowering, 0);
    if (held(lowering, HELD_ORDER) != NULL) {
        x = reorder_columns(lowering, x, held(lowering, HELD_ORDER));
    }
    return scale_and_bias(
        lowering,
        in_result(lowering, ggml_mul_mat(lowering->context, held(lowering, HELD_MATRIX), x)));
}

static Node *lower_split(Lowering *lowering, const SplitOp *split) {
    Node *x = matrix_operand(lowering, 0);
    const int64_t width = lowering->current->out.shape.width;
    Node *runs =
        ggml_view_3d(lowering->context, x, split->run, width / split->run, x->ne[1],
                     split->stride * sizeof(float), x->nb[1], split->first * sizeof(float));
    return in_result(lowering, ggml_cont_2d(lowering->context, runs, width, x->ne[1]));
}

/* With a base of 1, pair i turns by position / periods[i], which covers every kind of scaling. */
Node *lower_rotation(struct ggml_context *context, Node *heads, Node *positions, Node *periods,
                     int rotated, bool adjacent, float magnitude) {
    return ggml_rope_ext(context, heads, positions, periods, rotated,
                         adjacent ? 0 : GGML_ROPE_TYPE_NEOX, 1, 1, 1, 0, magnitude, 1, 1);
}

static Node *lower_rope(Lowering *lowering, const RopeOp *rope) {
    const WireOp *current = lowering->current;
    const int which = lowering->shape->extended ? HELD_EXTENDED : HELD_USUAL;
    const bool kept = current->out.shape.outputs_only;
    Node *positions =
        list_input(lowering, &lowering->result->positions[kept], GGML_TYPE_I32,
                   rows_in_stream(lowering->shape, kept), lowering->layout->positions[kept]);
    Node *heads = operand(lowering, 0, current->out.shape.width / rope->head_size);
    return in_result(lowering, lower_rotation(lowering->context, heads, positions,
                                              held(lowering, which), (int)current->rotated_width,
                                              rope->adjacent, current->magnitudes[which]));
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

static Node *lower_activate(Lowering *lowering, Activation function) {
    Node *x = matrix_operand(lowering, 0);
    Node *gate = matrix_operand(lowering, 1);
    if (gate == NULL || (gate->ne[0] == x->ne[0] && function != ACTIVATION_SIGMOID)) {
        return in_result(lowering, lower_activation(lowering->context, function, x, gate));
    }
    x = in_temporary(lowering, lower_activation(lowering->context, function, x, NULL));
    return in_result(lowering, ggml_mul(lowering->context, gate, x));
}

static Node *lower_scale(Lowering *lowering, const ScaleOp *scale) {
    struct ggml_context *context = lowering->context;
    Node *x = scale_and_bias(lowering, matrix_operand(lowering, 0));
    if (scale->cap != 0) {
        x = in_result(lowering, ggml_scale(context, x, scale->factor / scale->cap));
        return in_result(
            lowering, ggml_scale(context, in_result(lowering, ggml_tanh(context, x)), scale->cap));
    }
    return scale->factor == 1 && held(lowering, HELD_SCALE) != NULL
               ? x
               : in_result(lowering, ggml_scale(context, x, scale->factor));
}

static Node *lower_keep_outputs(Lowering *lowering) {
    Node *ids = list_input(lowering, &lowering->result->output_ids, GGML_TYPE_I32,
                           lowering->shape->outputs, lowering->layout->output_ids);
    return in_result(lowering, ggml_get_rows(lowering->context, matrix_operand(lowering, 0), ids));
}

/* NULL for an op that stays on the host. */
static Node *lower_op(Lowering *lowering) {
    const Op *op = &lowering->current->op;
    switch (op->kind) {
    case OP_NORM:
        return lower_norm(lowering, &op->norm);
    case OP_MATMUL:
        return lower_matmul(lowering);
    case OP_SPLIT:
        return lower_split(lowering, &op->split);
    case OP_ROPE:
        return lower_rope(lowering, &op->rope);
    case OP_ATTENTION:
        return lower_attention(lowering, &op->attention);
    case OP_ACTIVATE:
        return lower_activate(lowering, op->activate);
    case OP_SCALE:
        return lower_scale(lowering, &op->scale);
    case OP_EXPERTS:
        return lower_experts(lowering, &op->experts);
    case OP_NEURONS:
        return lower_neurons(lowering, &op->neurons);
    case OP_CONVOLVE:
        return lower_convolve(lowering, &op->convolve);
    case OP_DELTA_NET:
        return lower_delta_net(lowering, &op->delta_net);
    case OP_ADD:
        return in_result(lowering, ggml_add(lowering->context, matrix_operand(lowering, 0),
                                            matrix_operand(lowering, 1)));
    case OP_KEEP_OUTPUTS:
        return lower_keep_outputs(lowering);
    default:
        return NULL;
    }
}

/* The plan rests on a few questions; here the device answers for the very nodes that it gets. */
static snug_status finish_nodes(const Lowering *lowering, snug_error *error) {
    if (lowering->misplaced != NULL) {
        return FAIL(error, SNUG_FAILED,
                    "it wants %s of scratch for %s, more than its answers promised",
                    size_format(room_for(lowering, lowering->misplaced)).text,
                    ggml_op_desc(lowering->misplaced));
    }
    for (Node *item = ggml_get_first_tensor(lowering->context); item != NULL;
         item = ggml_get_next_tensor(lowering->context, item)) {
        if ((item->view_src != NULL && ggml_backend_view_init(item) != GGML_STATUS_SUCCESS) ||
            (item->op != GGML_OP_NONE &&
             !ggml_backend_dev_supports_op(lowering->program->store->device, item))) {
            return FAIL(error, SNUG_FAILED, "it cannot run %s with a result of %ld x %ld x %ld",
                        ggml_op_desc(item), (long)item->ne[0], (long)item->ne[1],
                        (long)item->ne[2]);
        }
    }
    return SNUG_OK;
}

static void start_graph(const Program *program, Lowered *result) {
    size_t most = MODULE_TENSORS_PER_GRAPH;
    for (uint32_t i = 0; i < program->op_count; i++) {
        most += module_op_tensors(program->ops[i].op.kind, program->ops[i].experts_used);
    }
    struct ggml_context *context = result->context;
    if (context == NULL) {
        const size_t bytes =
            most * ggml_tensor_overhead() + ggml_graph_overhead_custom(most, false);
        context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    }
    ggml_reset(context);
    *result = (Lowered){.key = result->key,
                        .context = context,
                        .values = result->values,
                        .nodes = ggml_new_graph_custom(context, most, false)};
}

snug_status lower_program(const Program *program, Lowered *result, snug_error *error) {
    start_graph(program, result);
    const PassShape *shape = &result->key.shape;
    Lowering lowering = {program, result, result->context, &program->store->layout, shape, NULL,
                         0,       NULL};
    Node **values = memset(result->values, 0, (OP_MAX_INPUTS + program->op_count) * sizeof(Node *));
    for (uint32_t i = 0; i < program->head.input_count; i++) {
        if (rows_of(&lowering, program->head.in[i].shape) > 0) {
            values[i] = fresh_value(&lowering, program->head.in[i]);
            ggml_set_input(values[i]);
        }
    }
    for (uint32_t i = 0; i < program->op_count && rows_of(&lowering, program->ops[i].out.shape) > 0;
         i++) {
        lowering.current = &program->ops[i];
        lowering.temporary_used = 0;
        Node *made = shape->rehearsal && lowering.current->repeats
                         ? fresh_value(&lowering, lowering.current->out)
                         : lower_op(&lowering);
        if (made == NULL) {
            return FAIL(error, SNUG_FAILED, "op %d has no lowering", lowering.current->op.kind);
        }
        if (lowering.current->leaves) {
            ggml_set_output(made);
        }
        /* Ops share the scratch, so the nodes must run in this very order. */
        values[OP_MAX_INPUTS + i] = run_now(&lowering, made);
    }
    return finish_nodes(&lowering, error);
}
