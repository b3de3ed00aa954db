#include "device/ggml/lower.h"

#include "base/size.h"

typedef struct ggml_tensor node;

typedef struct lowering {
    const program *source;
    lowered *result;
    struct ggml_context *context;
    const wire_scratch *layout;
    const pass_shape *shape;
    const wire_op *current;
    uint64_t temporary_used;
    bool misplaced;
} lowering;

static node *place(lowering *job, node *item, uint64_t offset) {
    job->misplaced |= !store_place(job->source->home, item, offset, job->layout->bytes);
    return item;
}

/* A step of the current op that writes where its result goes, maybe over the step before. */
static node *in_result(lowering *job, node *item) {
    return place(job, item, job->current->out.offset);
}

static node *in_temporary(lowering *job, node *item) {
    const uint64_t offset = job->layout->temporary_offset + job->temporary_used;
    job->temporary_used += size_round_up(
        ggml_nbytes(item), ggml_backend_buffer_get_alignment(job->source->home->scratch));
    job->misplaced |= job->temporary_used > job->layout->temporary_bytes;
    return place(job, item, offset);
}

static int64_t rows_of(const lowering *job, graph_value form) {
    return (int64_t)job->shape->streams *
           (form.outputs_only ? job->shape->outputs : job->shape->tokens);
}

static node *fresh_value(lowering *job, wire_value form) {
    node *item =
        ggml_new_tensor_2d(job->context, GGML_TYPE_F32, form.shape.width, rows_of(job, form.shape));
    return place(job, item, form.offset);
}

/* A list that the host fills before each pass. */
static node *list_input(lowering *job, node **input, enum ggml_type type, uint32_t each,
                        uint64_t offset) {
    if (*input == NULL) {
        *input = ggml_new_tensor_1d(job->context, type, (int64_t)job->shape->streams * each);
        ggml_set_input(place(job, *input, offset));
    }
    return *input;
}

static node *held(const lowering *job, int which) {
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
    const graph_value form = (id == 0 ? source->head.in : source->ops[id - 1].out).shape;
    const int64_t rows = rows_of(job, form);
    const int64_t length = runs == 0 ? form.width : form.width / runs;
    const int64_t middle = runs == 0 ? rows : runs;
    node *item = source->values[id];
    return item->ne[0] == length && item->ne[1] == middle
               ? item
               : ggml_reshape_3d(job->context, item, length, middle, runs == 0 ? 1 : rows);
}

static node *matrix_operand(const lowering *job, int which) {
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
static node *reorder_columns(lowering *job, node *x, node *order) {
    struct ggml_context *context = job->context;
    if (x->ne[1] == 1) {
        node *column = ggml_reshape_2d(context, x, 1, x->ne[0]);
        return ggml_reshape_2d(context, in_temporary(job, ggml_get_rows(context, column, order)),
                               x->ne[0], 1);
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
    node *positions = list_input(job, &job->result->positions, GGML_TYPE_I32, job->shape->tokens,
                                 job->layout->positions_offset);
    node *heads = operand(job, 0, current->out.shape.width / rope->head_size);
    return in_result(job, lower_rotation(job->context, heads, positions, held(job, which),
                                         (int)current->rotated_width, rope->adjacent,
                                         current->magnitudes[which]));
}

/* Stores the pass's keys or values, and returns [head size, cells, heads, streams] of the cache. */
static node *store_and_view(lowering *job, const attention_op *attention, int which) {
    const uint32_t mask = job->current->mask;
    const wire_mask *ring = &job->layout->masks[mask];
    node *cache = held(job, which);
    node *ids = list_input(job, &job->result->cell_ids[mask], GGML_TYPE_I64, job->shape->tokens,
                           ring->cell_ids_offset);
    node *fresh = job->source->values[job->current->step.in[1 + which]];
    fresh = ggml_view_2d(job->context, fresh, cache->ne[0], ids->ne[0],
                         (size_t)cache->ne[0] * sizeof(float), 0);
    ggml_build_forward_expand(job->result->nodes, ggml_set_rows(job->context, cache, fresh, ids));
    const size_t sequence_bytes = cache->nb[1] * ring->cells;
    node *cells = ggml_view_4d(job->context, cache, attention->head_size, attention->kv_heads,
                               job->result->key.cells[mask], job->shape->streams,
                               ggml_row_size(cache->type, attention->head_size), cache->nb[1],
                               sequence_bytes, job->shape->first_sequence * sequence_bytes);
    return ggml_permute(job->context, cells, 0, 2, 1, 3);
}

static node *mask_input(lowering *job, uint32_t which) {
    node **mask = &job->result->masks[which];
    if (*mask == NULL) {
        *mask = ggml_new_tensor_4d(job->context, GGML_TYPE_F16, job->result->key.cells[which],
                                   job->shape->tokens, 1, job->shape->streams);
        ggml_set_input(place(job, *mask, job->layout->masks[which].offset));
    }
    return *mask;
}

static node *lower_attention(lowering *job, const attention_op *attention) {
    struct ggml_context *context = job->context;
    const float max_bias = job->current->max_bias;
    node *keys = store_and_view(job, attention, HELD_KEYS);
    node *values = store_and_view(job, attention, HELD_VALUES);
    node *mask = mask_input(job, job->current->mask);
    node *queries = ggml_reshape_4d(context, job->source->values[job->current->step.in[0]],
                                    attention->head_size, attention->heads, job->shape->tokens,
                                    job->shape->streams);
    queries = ggml_permute(context, queries, 0, 2, 1, 3);
    if (job->current->flash) {
        node *mixed = ggml_flash_attn_ext(context, queries, keys, values, mask, attention->scale,
                                          max_bias, 0);
        ggml_flash_attn_ext_set_prec(mixed, GGML_PREC_F32);
        return in_result(job, mixed);
    }
    node *scores = in_temporary(job, ggml_mul_mat(context, keys, queries));
    ggml_mul_mat_set_prec(scores, GGML_PREC_F32);
    node *shares = place(job, ggml_soft_max_ext(context, scores, mask, attention->scale, max_bias),
                         job->layout->temporary_offset);
    values = in_temporary(job, ggml_cont(context, ggml_transpose(context, values)));
    node *mixed = in_temporary(job, ggml_mul_mat(context, values, shares));
    return in_result(job, ggml_cont(context, ggml_permute(context, mixed, 0, 2, 1, 3)));
}

node *lower_activation(struct ggml_context *context, activation function, node *x, node *gate) {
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

static node *lower_keep_outputs(lowering *job) {
    node *ids = list_input(job, &job->result->output_ids, GGML_TYPE_I32, job->shape->outputs,
                           job->layout->output_ids_offset);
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
        return in_result(job, lower_activation(job->context, step->activate, matrix_operand(job, 0),
                                               matrix_operand(job, 1)));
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
    if (job->misplaced) {
        return FAIL(error, SNUG_FAILED, "its tensors need more scratch than its answers promised");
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
    const size_t most = (size_t)source->op_count * MODULE_TENSORS_PER_OP + MODULE_TENSORS_PER_GRAPH;
    struct ggml_context *context = result->context;
    if (context == NULL) {
        const size_t bytes =
            most * ggml_tensor_overhead() + ggml_graph_overhead_custom(most, false);
        context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    }
    ggml_reset(context);
    *result = (lowered){.key = result->key,
                        .context = context,
                        .nodes = ggml_new_graph_custom(context, most, false)};
}

snug_status lower_program(const program *source, lowered *result, snug_error *error) {
    start_graph(source, result);
    const pass_shape *shape = &result->key.shape;
    lowering job = {source, result, result->context, &source->home->layout, shape, NULL, 0, false};
    result->in = source->values[0] = fresh_value(&job, source->head.in);
    ggml_set_input(result->in);
    const uint32_t count = shape->outputs > 0 ? source->op_count : source->head.first_output_op;
    for (uint32_t i = 0; i < count; i++) {
        job.current = &source->ops[i];
        job.temporary_used = 0;
        node *made = shape->rehearsal && job.current->repeats ? fresh_value(&job, job.current->out)
                                                              : lower_op(&job);
        if (made == NULL) {
            return FAIL(error, SNUG_FAILED, "op %d has no lowering", job.current->step.kind);
        }
        /* Ops share the scratch, so the nodes must run in this very order. */
        ggml_build_forward_expand(result->nodes, made);
        source->values[i + 1] = made;
    }
    if (count == source->op_count) {
        result->out = source->values[count];
        ggml_set_output(result->out);
    }
    return finish_nodes(&job, error);
}
