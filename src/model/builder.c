#include "model/builder.h"

#include <string.h>

int32_t builder_append(Builder *builder, Buffer *list, const void *record, size_t bytes) {
    if (builder_ok(builder) && !buffer_append(list, record, bytes)) {
        settings_out_of_memory(&builder->settings);
    }
    return builder_ok(builder) ? (int32_t)(list->size / bytes - 1) : NO_ID;
}

ValueId builder_emit(Builder *builder, Op op, ValueId first, ValueId second, ValueId third,
                     uint32_t width) {
    const GraphValue output = {.width = width};
    op.layer = builder->layer;
    op.in[0] = first;
    op.in[1] = second;
    op.in[2] = third;
    op.out = builder_append(builder, &builder->values, &output, sizeof output);
    return builder_append(builder, &builder->ops, &op, sizeof op) == NO_ID ? NO_ID : op.out;
}

/* Value i is the result of op i. That holds only until builder_finish inserts ops. */
Op *builder_writer(const Builder *builder, ValueId x) {
    return builder_ok(builder) && x != NO_ID ? (Op *)builder->ops.data + x : NULL;
}

uint32_t builder_width(const Builder *builder, ValueId x) {
    return x == NO_ID ? 0 : ((const GraphValue *)builder->values.data)[x].width;
}

bool builder_next_layer(Builder *builder) {
    const bool has_next = builder_ok(builder) && builder->next_layer < builder->config.layers;
    builder->layer = has_next ? builder->next_layer++ : NO_LAYER;
    return has_next;
}

static void rename_inputs(Op *ops, uint32_t count, ValueId from, ValueId to) {
    for (Op *op = ops; op < ops + count; op++) {
        for (int slot = 0; slot < OP_MAX_INPUTS; slot++) {
            op->in[slot] = op->in[slot] == from ? to : op->in[slot];
        }
    }
}

static uint32_t count_ops(const Builder *builder) {
    return (uint32_t)(builder->ops.size / sizeof(Op));
}

static GraphValue *value_at(const Builder *builder, ValueId id) {
    return (GraphValue *)builder->values.data + id;
}

/* Appends ops that run only for the rows whose logits are wanted. Each value of all rows that they
 * read first gets an OP_KEEP_OUTPUTS. */
static void append_narrowed(Builder *builder, Op *ops, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        value_at(builder, ops[i].out)->outputs_only = true;
    }
    for (uint32_t i = 0; i < count; i++) {
        for (int slot = 0; slot < OP_MAX_INPUTS; slot++) {
            const ValueId all_rows = ops[i].in[slot];
            if (all_rows == NO_ID || value_at(builder, all_rows)->outputs_only) {
                continue;
            }
            const ValueId kept = builder_emit(builder, (Op){.kind = OP_KEEP_OUTPUTS}, all_rows,
                                              NO_ID, NO_ID, builder_width(builder, all_rows));
            if (kept == NO_ID) {
                return;
            }
            value_at(builder, kept)->outputs_only = true;
            rename_inputs(ops, count, all_rows, kept);
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        builder_append(builder, &builder->ops, &ops[i], sizeof *ops);
    }
}

/* After the last op that stores state, no row affects another, so later ops are narrowed. If that
 * op is a drafting head's, the model's product with its output matrix moves behind it. */
static void narrow_to_outputs(Builder *builder) {
    Op *ops = builder->ops.data;
    const uint32_t count = count_ops(builder);
    uint32_t stored = count;
    while (stored > 0 && !op_stores_state(&ops[stored - 1])) {
        stored--;
    }
    const uint32_t model_end = builder->first_head_op != 0 ? builder->first_head_op : count;
    const uint32_t head_stores = (uint32_t)size_sub(stored, model_end);
    const uint32_t outputs = head_stores > 0 ? (uint32_t)builder->hidden + 1 : stored;
    const uint32_t output_count = model_end - outputs, rest = count - model_end - head_stores;
    Op *tail = settings_alloc(&builder->settings, (output_count + rest) * sizeof *tail);
    if (!tail) {
        return;
    }
    memcpy(tail, ops + outputs, output_count * sizeof *tail);
    memcpy(tail + output_count, ops + count - rest, rest * sizeof *tail);
    memmove(ops + outputs, ops + model_end, head_stores * sizeof *ops);
    Graph *graph = builder->graph;
    graph->first_output_op = outputs + head_stores;
    builder->ops.size = graph->first_output_op * sizeof *ops;
    builder->layer = stored > 0 ? ops[graph->first_output_op - 1].layer : NO_LAYER;
    append_narrowed(builder, tail, output_count);
    if (graph_has_draft_head(graph)) {
        graph->draft_head.first_op = count_ops(builder);
        graph->draft_head.recall_op = head_stores > 0 ? outputs : count_ops(builder);
        append_narrowed(builder, tail + output_count, rest);
    }
}

/* Copies a list into the graph's own memory. */
static const void *keep_list(Builder *builder, const Buffer *list, size_t record_bytes,
                             uint32_t *count) {
    void *copy = list->size ? settings_alloc(&builder->settings, list->size) : NULL;
    if (copy) {
        memcpy(copy, list->data, list->size);
        *count = (uint32_t)(list->size / record_bytes);
    }
    return copy;
}

void builder_describe_model(Builder *builder) {
    Graph *graph = builder->graph;
    graph->architecture = builder->architecture->name;
    graph->layers = builder->config.layers;
    graph->width = builder->config.width;
    graph->heads = builder->config.heads;
    graph->kv_heads = builder->config.kv_heads;
    graph->head_size = builder->config.head_size;
    graph->vocabulary = builder->config.vocabulary;
    graph->trained_context = builder->config.context;
    graph->context_is_hard_limit = builder->config.positions == POSITIONS_TABLE;
}

void builder_finish(Builder *builder) {
    narrow_to_outputs(builder);
    Graph *graph = builder->graph;
    graph->experts = builder->experts;
    graph->ops = keep_list(builder, &builder->ops, sizeof(Op), &graph->op_count);
    graph->values = keep_list(builder, &builder->values, sizeof(GraphValue), &graph->value_count);
    graph->matrices = keep_list(builder, &builder->matrices, sizeof(Weight), &graph->matrix_count);
    graph->vectors =
        keep_list(builder, &builder->vectors, sizeof(GraphVector), &graph->vector_count);
    if (builder_ok(builder) && graph_has_draft_head(graph)) {
        graph->draft_head.output_op = (uint32_t)(graph_head(graph) - graph->ops);
    }
}

void builder_release(Builder *builder) {
    buffer_release(&builder->ops);
    buffer_release(&builder->values);
    buffer_release(&builder->matrices);
    buffer_release(&builder->vectors);
    buffer_release(&builder->bindings);
    ledger_free(builder->used);
    graph_free(builder->graph);
}
