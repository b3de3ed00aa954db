#include "backend/device/ggml/lowering.h"

#include "base/size.h"

#include <string.h>

/* gpt-oss's activation. */
#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F

/* A back end may write past the end of a result, into room that it asks for here. */
static uint64_t room_for(const lowering *job, const node *item) {
    ggml_backend_buffer_t scratch = job->source->home->scratch;
    return size_round_up(ggml_backend_buffer_get_alloc_size(scratch, item),
                         ggml_backend_buffer_get_alignment(scratch));
}

node *place(lowering *job, node *item, wire_slot slot) {
    if (job->misplaced == NULL &&
        !store_place(job->source->home, item, slot.offset, slot.offset + slot.bytes)) {
        job->misplaced = item;
    }
    return item;
}

node *in_temporary(lowering *job, node *item) {
    const wire_slot all = job->layout->temporary;
    const wire_slot rest = {all.offset + job->temporary_used,
                            size_sub(all.bytes, job->temporary_used)};
    job->temporary_used += room_for(job, item);
    return place(job, item, rest);
}

node *in_result(lowering *job, node *item) {
    const wire_slot slot = job->current->out.slot;
    if (room_for(job, item) > slot.bytes) {
        item = ggml_cont(job->context, in_temporary(job, item));
    }
    return place(job, item, slot);
}

node *in_place(lowering *job, node *item) {
    const char *base = ggml_backend_buffer_get_base(job->source->home->scratch);
    const char *over = item->src[0]->data;
    return over != NULL
               ? place(job, item, (wire_slot){(uint64_t)(over - base), room_for(job, item->src[0])})
               : item;
}

node *run_now(const lowering *job, node *item) {
    ggml_build_forward_expand(job->result->nodes, item);
    return item;
}

static int64_t rows_of(const lowering *job, graph_value form) {
    return (int64_t)job->shape->streams * rows_in_stream(job->shape, form.outputs_only);
}

static node *fresh_value(lowering *job, wire_value form) {
    node *item =
        ggml_new_tensor_2d(job->context, GGML_TYPE_F32, form.shape.width, rows_of(job, form.shape));
    return place(job, item, form.slot);
}

node *list_input(lowering *job, node **input, enum ggml_type type, uint32_t each, wire_slot slot) {
    if (*input == NULL) {
        *input = ggml_new_tensor_1d(job->context, type, (int64_t)job->shape->streams * each);
        ggml_set_input(place(job, *input, slot));
    }
    return *input;
}

node *held(const lowering *job, int which) {
    const int32_t index = job->current->held[which];
    return index == NO_ID ? NULL : job->source->home->tensors[index];
}

/* An input of the current op, with each row cut into `runs`. Back ends fuse only neighbouring
 * nodes, so a value that has the shape already gets no view. */
static node *operand(const lowering *job, int which, int64_t runs) {
    const program *source = job->source;
    const value_id id = job->current->step.in[which];
    if (id == NO_ID) {
        return NULL;
    }
    const graph_value form =
        (id < OP_MAX_INPUTS ? source->head.in[id] : source->ops[id - OP_MAX_INPUTS].out).shape;
    const int64_t rows = rows_of(job, form);
    const int64_t length = runs == 0 ? form.width : form.width / runs;
    const int64_t middle = runs == 0 ? rows : runs;
    node *item = job->result->values[id];
    return item->ne[0] == length && item->ne[1] == middle
               ? item
               : ggml_reshape_3d(job->context, item, length, middle, runs == 0 ? 1 : rows);
}

node *matrix_operand(const lowering *job, int which) {
    return operand(job, which, 0);
}

static node *scale_and_bias(lowering *job, node *x) {
    if (held(job, HELD_SCALE) != NULL) {
        x = in_result(job, ggml_mul(job->context, x, held(job, HELD_SCALE)));
    }
    if (held(job, HELD_BIAS) != NULL) {
        x = in_result(job, ggml_add(job->context, x, held(job, HELD_BIAS)));
    }
    return x;
}

static node *lower_norm(lowering *job, const norm_op *norm) {
    const int64_t runs = job->current->out.shape.width / norm->width;
    node *x = operand(job, 0, runs > 1 ? runs : 0);
    x = norm->centered ? ggml_norm(job->context, x, norm->epsilon)
                       : ggml_rms_norm(job->context, x, norm->epsilon);
    return scale_and_bias(job, in_result(job, x));
}

/* ggml gathers only rows, so the columns become rows for a moment. */
node *reorder_columns(lowering *job, node *x, node *order) {
    struct ggml_context *context = job->context;
    if (x->ne[1] == 1) {
        node *column = ggml_reshape_2d(context, x, 1, x->ne[0]);
        return ggml_reshape_2d(context, in_temporary(job, ggml_get_rows(context, column, order)),
                               order->ne[0], 1);
    }
    x = in_temporary(job, ggml_cont(context, ggml_transpose(context, x)));
    x = in_temporary(job, ggml_get_rows(context, x, order));
    return in_temporary(job, ggml_cont(context, ggml_transpose(context, x)));
}

static node *lower_matmul(lowering *job) {
    node *x = matrix_operand(job, 0);
    if (held(job, HELD_ORDER) != NULL) {
        x = reorder_columns(job, x, held(job, HELD_ORDER));
    }
    return scale_and_bias(job,
                          in_result(job, ggml_mul_mat(job->context, held(job, HELD_MATRIX), x)));
}

static node *lower_split(lowering *job, const split_op *split) {
    node *x = matrix_operand(job, 0);
    const int64_t width = job->current->out.shape.width;
    node *runs =
        ggml_view_3d(job->context, x, split->run, width / split->run, x->ne[1],
                     split->stride * sizeof(float), x->nb[1], split->first * sizeof(float));
    return in_result(job, ggml_cont_2d(job->context, runs, width, x->ne[1]));
}

/* With a base of 1, pair i turns by position / periods[i], which covers every kind of scaling. */
node *lower_rotation(struct ggml_context *context, node *heads, node *positions, node *periods,
                     int rotated, bool adjacent, float magnitude) {
    return ggml_rope_ext(context, heads, positions, periods, rotated,
                         adjacent ? 0 : GGML_ROPE_TYPE_NEOX, 1, 1, 1, 0, magnitude, 1, 1);
}

static node *lower_rope(lowering *job, const rope_op *rope) {
    const wire_op *current = job->current;
    const int which = job->shape->extended ? HELD_EXTENDED : HELD_USUAL;
    const bool kept = current->out.shape.outputs_only;
    node *positions = list_input(job, &job->result->positions[kept], GGML_TYPE_I32,
                                 rows_in_stream(job->shape, kept), job->layout->positions[kept]);
    node *heads = operand(job, 0, current->out.shape.width / rope->head_size);
    return in_result(job, lower_rotation(job->context, heads, positions, held(job, which),
                                         (int)current->rotated_width, rope->adjacent,
                                         current->magnitudes[which]));
}

node *lower_activation(struct ggml_context *context, activation function, node *x, node *gate) {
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

static node *lower_activate(lowering *job, activation function) {
    node *x = matrix_operand(job, 0);
    node *gate = matrix_operand(job, 1);
    if (gate == NULL || (gate->ne[0] == x->ne[0] && function != ACTIVATION_SIGMOID)) {
        return in_result(job, lower_activation(job->context, function, x, gate));
    }
    x = in_temporary(job, lower_activation(job->context, function, x, NULL));
    return in_result(job, ggml_mul(job->context, gate, x));
}

static node *lower_scale(lowering *job, const scale_op *scale) {
    struct ggml_context *context = job->context;
    node *x = scale_and_bias(job, matrix_operand(job, 0));
    if (scale->cap != 0) {
        x = in_result(job, ggml_scale(context, x, scale->factor / scale->cap));
        return in_result(job,
                         ggml_scale(context, in_result(job, ggml_tanh(context, x)), scale->cap));
    }
    return scale->factor == 1 && held(job, HELD_SCALE) != NULL
               ? x
               : in_result(job, ggml_scale(context, x, scale->factor));
}

static node *lower_keep_outputs(lowering *job) {
    node *ids = list_input(job, &job->result->output_ids, GGML_TYPE_I32, job->shape->outputs,
                           job->layout->output_ids);
    return in_result(job, ggml_get_rows(job->context, matrix_operand(job, 0), ids));
}

/* NULL for an op that stays on the host. */
static node *lower_op(lowering *job) {
    const op *step = &job->current->step;
    switch (step->kind) {
    case OP_NORM:
        return lower_norm(job, &step->norm);
    case OP_MATMUL:
        return lower_matmul(job);
    case OP_SPLIT:
        return lower_split(job, &step->split);
    case OP_ROPE:
        return lower_rope(job, &step->rope);
    case OP_ATTENTION:
        return lower_attention(job, &step->attention);
    case OP_ACTIVATE:
        return lower_activate(job, step->activate);
    case OP_SCALE:
        return lower_scale(job, &step->scale);
    case OP_EXPERTS:
        return lower_experts(job, &step->experts);
    case OP_NEURONS:
        return lower_neurons(job, &step->neurons);
    case OP_CONVOLVE:
        return lower_convolve(job, &step->convolve);
    case OP_DELTA_NET:
        return lower_delta_net(job, &step->delta_net);
    case OP_ADD:
        return in_result(job,
                         ggml_add(job->context, matrix_operand(job, 0), matrix_operand(job, 1)));
    case OP_KEEP_OUTPUTS:
        return lower_keep_outputs(job);
    default:
        return NULL;
    }
}

/* The plan rests on a few questions; here the device answers for the very nodes that it gets. */
static snug_status finish_nodes(const lowering *job, snug_error *error) {
    if (job->misplaced != NULL) {
        return FAIL(error, SNUG_FAILED,
                    "it wants %s of scratch for %s, more than its answers promised",
                    size_format(room_for(job, job->misplaced)).text, ggml_op_desc(job->misplaced));
    }
    for (node *item = ggml_get_first_tensor(job->context); item != NULL;
         item = ggml_get_next_tensor(job->context, item)) {
        if ((item->view_src != NULL && ggml_backend_view_init(item) != GGML_STATUS_SUCCESS) ||
            (item->op != GGML_OP_NONE &&
             !ggml_backend_dev_supports_op(job->source->home->device, item))) {
            return FAIL(error, SNUG_FAILED, "it cannot run %s with a result of %ld x %ld x %ld",
                        ggml_op_desc(item), (long)item->ne[0], (long)item->ne[1],
                        (long)item->ne[2]);
        }
    }
    return SNUG_OK;
}

static void start_graph(const program *source, lowered *result) {
    size_t most = MODULE_TENSORS_PER_GRAPH;
    for (uint32_t i = 0; i < source->op_count; i++) {
        most += module_op_tensors(source->ops[i].step.kind, source->ops[i].experts_used);
    }
    struct ggml_context *context = result->context;
    if (context == NULL) {
        const size_t bytes =
            most * ggml_tensor_overhead() + ggml_graph_overhead_custom(most, false);
        context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    }
    ggml_reset(context);
    *result = (lowered){.key = result->key,
                        .context = context,
                        .values = result->values,
                        .nodes = ggml_new_graph_custom(context, most, false)};
}

snug_status lower_program(const program *source, lowered *result, snug_error *error) {
    start_graph(source, result);
    const pass_shape *shape = &result->key.shape;
    lowering job = {source, result, result->context, &source->home->layout, shape, NULL, 0, NULL};
    node **values = memset(result->values, 0, (OP_MAX_INPUTS + source->op_count) * sizeof(node *));
    for (uint32_t i = 0; i < source->head.input_count; i++) {
        if (rows_of(&job, source->head.in[i].shape) > 0) {
            values[i] = fresh_value(&job, source->head.in[i]);
            ggml_set_input(values[i]);
        }
    }
    for (uint32_t i = 0; i < source->op_count && rows_of(&job, source->ops[i].out.shape) > 0; i++) {
        job.current = &source->ops[i];
        job.temporary_used = 0;
        node *made = shape->rehearsal && job.current->repeats ? fresh_value(&job, job.current->out)
                                                              : lower_op(&job);
        if (made == NULL) {
            return FAIL(error, SNUG_FAILED, "op %d has no lowering", job.current->step.kind);
        }
        if (job.current->leaves) {
            ggml_set_output(made);
        }
        /* Ops share the scratch, so the nodes must run in this very order. */
        values[OP_MAX_INPUTS + i] = run_now(&job, made);
    }
    return finish_nodes(&job, error);
}
