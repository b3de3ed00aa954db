#include "model/builder.h"

#include "model/binding.h"
#include "model/model.h"
#include "model/config/unsupported.h"

#include <math.h>
#include <string.h>

int32_t builder_append(builder *b, buffer *list, const void *record, size_t bytes) {
    if (builder_ok(b) && !buffer_append(list, record, bytes)) {
        settings_out_of_memory(&b->settings);
    }
    return builder_ok(b) ? (int32_t)(list->size / bytes - 1) : NO_ID;
}

value_id builder_emit(builder *b, op step, value_id first, value_id second, value_id third,
                      uint32_t width) {
    const graph_value output = {.width = width};
    step.in[0] = first;
    step.in[1] = second;
    step.in[2] = third;
    step.out = builder_append(b, &b->values, &output, sizeof output);
    return builder_append(b, &b->ops, &step, sizeof step) == NO_ID ? NO_ID : step.out;
}

uint32_t builder_width(const builder *b, value_id x) {
    return x == NO_ID ? 0 : ((const graph_value *)b->values.data)[x].width;
}

bool builder_next_layer(builder *b) {
    b->layer = b->next_layer++;
    return builder_ok(b) && b->layer < b->design.layers;
}

static void rename_inputs(op *steps, uint32_t count, value_id from, value_id to) {
    for (uint32_t i = 0; i < count; i++) {
        for (int slot = 0; slot < OP_MAX_INPUTS; slot++) {
            steps[i].in[slot] = steps[i].in[slot] == from ? to : steps[i].in[slot];
        }
    }
}

static bool stores_state(const op *step) {
    return op_stores_pages(step) || step->kind == OP_CONVOLVE || step->kind == OP_DELTA_NET;
}

/* After the last op that stores state, no row affects another, so the rest of the model runs only
 * for the rows whose logits are wanted. Values are numbered as their ops until this moves some. */
static void narrow_to_outputs(builder *b) {
    const uint32_t count = (uint32_t)(b->ops.size / sizeof(op));
    uint32_t first = count;
    while (first > 0 && !stores_state((const op *)b->ops.data + first - 1)) {
        first--;
    }
    const uint32_t tail_count = count - first;
    op *tail = settings_alloc(&b->settings, tail_count * sizeof *tail);
    if (!tail) {
        return;
    }
    memcpy(tail, (const op *)b->ops.data + first, tail_count * sizeof *tail);
    b->ops.size = first * sizeof(op);
    for (uint32_t i = 0; i < tail_count; i++) {
        for (int slot = 0; slot < OP_MAX_INPUTS; slot++) {
            const value_id all_rows = tail[i].in[slot];
            if (all_rows != NO_ID && (uint32_t)all_rows < first) {
                const value_id kept = builder_emit(b, (op){.kind = OP_KEEP_OUTPUTS}, all_rows,
                                                   NO_ID, NO_ID, builder_width(b, all_rows));
                rename_inputs(tail, tail_count, all_rows, kept);
            }
        }
    }
    for (uint32_t i = 0; i < tail_count; i++) {
        builder_append(b, &b->ops, &tail[i], sizeof *tail);
    }
    graph_value *values = b->values.data;
    for (size_t i = first; i < b->values.size / sizeof *values; i++) {
        values[i].outputs_only = true;
    }
    b->model->first_output_op = first;
}

/* Copies a list into the graph's own memory. */
static const void *keep_list(builder *b, const buffer *list, size_t record_bytes, uint32_t *count) {
    void *copy = list->size ? settings_alloc(&b->settings, list->size) : NULL;
    if (copy) {
        memcpy(copy, list->data, list->size);
        *count = (uint32_t)(list->size / record_bytes);
    }
    return copy;
}

static void fill_graph(builder *b) {
    graph *model = b->model;
    model->architecture = b->kind->name;
    model->layers = b->design.layers;
    model->width = b->design.width;
    model->heads = b->design.heads;
    model->kv_heads = b->design.kv_heads;
    model->head_size = b->design.head_size;
    model->vocabulary = b->design.vocabulary;
    model->trained_context = b->design.context;
    model->context_is_hard_limit = b->design.positions == POSITIONS_TABLE;
    model->experts = b->experts;
    model->ops = keep_list(b, &b->ops, sizeof(op), &model->op_count);
    model->values = keep_list(b, &b->values, sizeof(graph_value), &model->value_count);
    model->matrices = keep_list(b, &b->matrices, sizeof(weight), &model->matrix_count);
    model->vectors = keep_list(b, &b->vectors, sizeof(graph_vector), &model->vector_count);
}

static void read_design(builder *b) {
    b->design = b->kind->defaults;
    design_read(&b->settings, b->kind->keys, &b->design);
    binding_start(b);
    if (b->kind->read) {
        b->kind->read(&b->settings, &b->design);
    }
    design_complete(&b->settings, &b->design);
    if (b->source->has_predictors && (!b->kind->gguf.predictors || b->design.experts.count > 0)) {
        settings_refuse(&b->settings,
                        "this PowerInfer file holds a %s model%s, but only llama, bamboo, falcon "
                        "and opt without experts are supported: use an ordinary GGUF of it",
                        b->kind->name, b->design.experts.count > 0 ? " with experts" : "");
    }
    unsupported_check(&b->settings, b->kind->own_keys);
}

static snug_status run_with(builder *b, ledger *book, const checkpoint *source,
                            prediction_choice choice, snug_error *error) {
    const buffer empty = {.book = book};
    *b = (builder){.source = source,
                   .model = ledger_alloc(book, sizeof *b->model),
                   .prediction = choice,
                   .token_table = NO_ID,
                   .angles = {NO_ID, NO_ID},
                   .ops = empty,
                   .values = empty,
                   .matrices = empty,
                   .vectors = empty,
                   .bindings = empty};
    if (!b->model) {
        return FAIL_MEMORY(book, "the model's description", error);
    }
    b->model->memory.book = book;
    b->settings = (settings){.root = source->settings, .memory = &b->model->memory, .error = error};
    b->kind = architecture_find(&b->settings, source->format == FORMAT_GGUF);
    if (b->kind) {
        read_design(b);
    }
    if (b->kind && builder_ok(b)) {
        b->attention_scale = b->design.attention_scale != 0 ? b->design.attention_scale
                                                            : 1 / sqrtf((float)b->design.head_size);
        b->kind->build(b);
        binding_refuse_unused(b);
        narrow_to_outputs(b);
        fill_graph(b);
    }
    return b->settings.status;
}

snug_status builder_run(builder *b, ledger *book, const checkpoint *source, snug_error *error) {
    return run_with(b, book, source, (prediction_choice){0}, error);
}

void builder_release(builder *b) {
    buffer_release(&b->ops);
    buffer_release(&b->values);
    buffer_release(&b->matrices);
    buffer_release(&b->vectors);
    buffer_release(&b->bindings);
    ledger_free(b->used);
    graph_free(b->model);
}

snug_status model_describe(ledger *book, const checkpoint *source, prediction_choice choice,
                           graph **described, snug_error *error) {
    builder b;
    const snug_status status = run_with(&b, book, source, choice, error);
    *described = NULL;
    if (status == SNUG_OK) {
        *described = b.model;
        b.model = NULL;
    }
    builder_release(&b);
    return status;
}

void graph_free(graph *model) {
    if (model) {
        arena_release(&model->memory);
        ledger_free(model);
    }
}
