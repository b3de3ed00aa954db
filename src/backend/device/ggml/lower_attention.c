#include "backend/device/ggml/lowering.h"

static void store_fresh(Lowering *lowering, Node *cache, Node *fresh) {
    const uint32_t mask = lowering->current->mask;
    Node *ids = list_input(lowering, &lowering->result->cell_ids[mask], GGML_TYPE_I64,
                           lowering->shape->tokens, lowering->layout->masks[mask].cell_ids);
    fresh = ggml_view_2d(lowering->context, fresh, cache->ne[0], ids->ne[0],
                         (size_t)cache->ne[0] * sizeof(float), 0);
    run_now(lowering, ggml_set_rows(lowering->context, cache, fresh, ids));
}

/* Stores the pass's keys or values, unless the cache is borrowed. Returns [head size, cells, heads,
 * streams] of the cache. */
static Node *store_and_view(Lowering *lowering, const AttentionOp *attention, int which) {
    const uint32_t mask = lowering->current->mask;
    const WireMask *ring = &lowering->layout->masks[mask];
    const ValueId fresh = lowering->current->op.in[1 + which];
    Node *cache = held(lowering, which);
    if (fresh != NO_ID) {
        store_fresh(lowering, cache, lowering->result->values[fresh]);
    }
    const size_t sequence_bytes = cache->nb[1] * ring->cells;
    Node *cells = ggml_view_4d(lowering->context, cache, attention->head_size, attention->kv_heads,
                               lowering->result->key.cells[mask], lowering->shape->streams,
                               ggml_row_size(cache->type, attention->head_size), cache->nb[1],
                               sequence_bytes, lowering->shape->first_sequence * sequence_bytes);
    return ggml_permute(lowering->context, cells, 0, 2, 1, 3);
}

static Node *mask_input(Lowering *lowering, uint32_t which, uint32_t rows) {
    Node **mask = &lowering->result->masks[which];
    if (*mask == NULL) {
        *mask =
            ggml_new_tensor_4d(lowering->context, GGML_TYPE_F16, lowering->result->key.cells[which],
                               rows, 1, lowering->shape->streams);
        ggml_set_input(place(lowering, *mask, lowering->layout->masks[which].entries));
    }
    return *mask;
}

Node *lower_attention(Lowering *lowering, const AttentionOp *attention) {
    struct ggml_context *context = lowering->context;
    const float max_bias = lowering->current->max_bias;
    Node *keys = store_and_view(lowering, attention, HELD_KEYS);
    Node *values = store_and_view(lowering, attention, HELD_VALUES);
    const uint32_t rows =
        rows_in_stream(lowering->shape, lowering->current->out.shape.outputs_only);
    Node *mask = mask_input(lowering, lowering->current->mask, rows);
    Node *queries =
        ggml_reshape_4d(context, lowering->result->values[lowering->current->op.in[0]],
                        attention->head_size, attention->heads, rows, lowering->shape->streams);
    queries = ggml_permute(context, queries, 0, 2, 1, 3);
    if (lowering->current->flash) {
        Node *mixed = ggml_flash_attn_ext(context, queries, keys, values, mask, attention->scale,
                                          max_bias, attention->cap);
        ggml_flash_attn_ext_add_sinks(mixed, held(lowering, HELD_SINKS));
        ggml_flash_attn_ext_set_prec(mixed, GGML_PREC_F32);
        return in_result(lowering, mixed);
    }
    Node *scores = in_temporary(lowering, ggml_mul_mat(context, keys, queries));
    ggml_mul_mat_set_prec(scores, GGML_PREC_F32);
    float scale = attention->scale;
    if (attention->cap != 0) {
        scores = in_place(lowering, ggml_scale(context, scores, scale / attention->cap));
        scores = in_place(lowering, ggml_tanh(context, scores));
        scale = attention->cap;
    }
    Node *shares = in_place(lowering, ggml_soft_max_ext(context, scores, mask, scale, max_bias));
    ggml_soft_max_add_sinks(shares, held(lowering, HELD_SINKS));
    values = in_temporary(lowering, ggml_cont(context, ggml_transpose(context, values)));
    Node *mixed = in_temporary(lowering, ggml_mul_mat(context, values, shares));
    return in_result(lowering, ggml_cont(context, ggml_permute(context, mixed, 0, 2, 1, 3)));
}
