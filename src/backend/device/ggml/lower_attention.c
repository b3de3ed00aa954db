#include "backend/device/ggml/lowering.h"

static void store_fresh(lowering *job, node *cache, node *fresh) {
    const uint32_t mask = job->current->mask;
    node *ids = list_input(job, &job->result->cell_ids[mask], GGML_TYPE_I64, job->shape->tokens,
                           job->layout->masks[mask].cell_ids);
    fresh = ggml_view_2d(job->context, fresh, cache->ne[0], ids->ne[0],
                         (size_t)cache->ne[0] * sizeof(float), 0);
    run_now(job, ggml_set_rows(job->context, cache, fresh, ids));
}

/* Stores the pass's keys or values, unless the cache is borrowed. Returns [head size, cells, heads,
 * streams] of the cache. */
static node *store_and_view(lowering *job, const attention_op *attention, int which) {
    const uint32_t mask = job->current->mask;
    const wire_mask *ring = &job->layout->masks[mask];
    const value_id fresh = job->current->step.in[1 + which];
    node *cache = held(job, which);
    if (fresh != NO_ID) {
        store_fresh(job, cache, job->result->values[fresh]);
    }
    const size_t sequence_bytes = cache->nb[1] * ring->cells;
    node *cells = ggml_view_4d(job->context, cache, attention->head_size, attention->kv_heads,
                               job->result->key.cells[mask], job->shape->streams,
                               ggml_row_size(cache->type, attention->head_size), cache->nb[1],
                               sequence_bytes, job->shape->first_sequence * sequence_bytes);
    return ggml_permute(job->context, cells, 0, 2, 1, 3);
}

static node *mask_input(lowering *job, uint32_t which, uint32_t rows) {
    node **mask = &job->result->masks[which];
    if (*mask == NULL) {
        *mask = ggml_new_tensor_4d(job->context, GGML_TYPE_F16, job->result->key.cells[which], rows,
                                   1, job->shape->streams);
        ggml_set_input(place(job, *mask, job->layout->masks[which].entries));
    }
    return *mask;
}

node *lower_attention(lowering *job, const attention_op *attention) {
    struct ggml_context *context = job->context;
    const float max_bias = job->current->max_bias;
    node *keys = store_and_view(job, attention, HELD_KEYS);
    node *values = store_and_view(job, attention, HELD_VALUES);
    const uint32_t rows = rows_in_stream(job->shape, job->current->out.shape.outputs_only);
    node *mask = mask_input(job, job->current->mask, rows);
    node *queries =
        ggml_reshape_4d(context, job->result->values[job->current->step.in[0]],
                        attention->head_size, attention->heads, rows, job->shape->streams);
    queries = ggml_permute(context, queries, 0, 2, 1, 3);
    if (job->current->flash) {
        node *mixed = ggml_flash_attn_ext(context, queries, keys, values, mask, attention->scale,
                                          max_bias, attention->cap);
        ggml_flash_attn_ext_add_sinks(mixed, held(job, HELD_SINKS));
        ggml_flash_attn_ext_set_prec(mixed, GGML_PREC_F32);
        return in_result(job, mixed);
    }
    node *scores = in_temporary(job, ggml_mul_mat(context, keys, queries));
    ggml_mul_mat_set_prec(scores, GGML_PREC_F32);
    float scale = attention->scale;
    if (attention->cap != 0) {
        scores = in_place(job, ggml_scale(context, scores, scale / attention->cap));
        scores = in_place(job, ggml_tanh(context, scores));
        scale = attention->cap;
    }
    node *shares = in_place(job, ggml_soft_max_ext(context, scores, mask, scale, max_bias));
    ggml_soft_max_add_sinks(shares, held(job, HELD_SINKS));
    values = in_temporary(job, ggml_cont(context, ggml_transpose(context, values)));
    node *mixed = in_temporary(job, ggml_mul_mat(context, values, shares));
    return in_result(job, ggml_cont(context, ggml_permute(context, mixed, 0, 2, 1, 3)));
}
