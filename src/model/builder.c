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

/* After the last op that stores state, no row affects another, so later ops run only for the rows
 * whose logits are wanted. Each earlier value that they read gets an OP_KEEP_OUTPUTS. */
static void narrow_to_outputs(Builder *builder) {
    const uint32_t count = (uint32_t)(builder->ops.size / sizeof(Op));
    uint32_t first = count;
    while (first > 0 && !op_stores_state((const Op *)builder->ops.data + first - 1)) {
        first--;
    }
    const uint32_t tail_count = count - first;
    Op *tail = settings_alloc(&builder->settings, tail_count * sizeof *tail);
    if (!tail) {
        return;
    }
    memcpy(tail, (const Op *)builder->ops.data + first, tail_count * sizeof *tail);
    builder->ops.size = first * sizeof(Op);
    builder->layer = first > 0 ? ((const Op *)builder->ops.data)[first - 1].layer : NO_LAYER;
    for (uint32_t i = 0; i < tail_count; i++) {
        for (int slot = 0; slot < OP_MAX_INPUTS; slot++) {
            const ValueId all_rows = tail[i].in[slot];
            if (all_rows != NO_ID && (uint32_t)all_rows < first) {
                const ValueId kept = builder_emit(builder, (Op){.kind = OP_KEEP_OUTPUTS}, all_rows,
                                                  NO_ID, NO_ID, builder_width(builder, all_rows));
                rename_inputs(tail, tail_count, all_rows, kept);
            }
        }
    }
    for (uint32_t i = 0; i < tail_count; i++) {
        builder_append(builder, &builder->ops, &tail[i], sizeof *tail);
    }
    GraphValue *values = builder->values.data;
    for (size_t i = first; i < builder->values.size / sizeof *values; i++) {
        values[i].outputs_only = true;
    }
    builder->graph->first_output_op = first;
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

void builder_finish(Builder *builder) {
    narrow_to_outputs(builder);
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
    graph->experts = builder->experts;
    graph->ops = keep_list(builder, &builder->ops, sizeof(Op), &graph->op_count);
    graph->values = keep_list(builder, &builder->values, sizeof(GraphValue), &graph->value_count);
    graph->matrices = keep_list(builder, &builder->matrices, sizeof(Weight), &graph->matrix_count);
    graph->vectors =
        keep_list(builder, &builder->vectors, sizeof(GraphVector), &graph->vector_count);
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
