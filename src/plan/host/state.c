#include "plan/host/state.h"

#include "plan/sizes.h"

OpMemory state_of_op(const Op *op, CacheTypes types, uint32_t context, uint32_t batch) {
    if (!op_stores_pages(op)) {
        const uint64_t bytes = size_mul(op_recurrent_floats(op), sizeof(float));
        return (OpMemory){.fixed_bytes = size_round_up(bytes, 64)};
    }
    const uint64_t page_bytes = cpu_cache_page_bytes(&op->attention, types);
    const uint32_t pages = cache_page_count(&op->attention, context, batch);
    if (pages == size_div_up(context, CACHE_PAGE_TOKENS)) {
        return (OpMemory){.pool_page_bytes = page_bytes};
    }
    return (OpMemory){.fixed_bytes = size_mul(pages, page_bytes), .ring_pages = pages};
}

uint64_t state_pool_pages(const PlanRequest *request, uint32_t context) {
    const uint64_t each = size_div_up(context, CACHE_PAGE_TOKENS);
    const uint64_t all = each * request->sequences;
    const uint64_t shared = size_max(each, size_div_up(request->shared_tokens, CACHE_PAGE_TOKENS));
    return request->shared_tokens != 0 ? size_min(shared, all) : all;
}

uint64_t state_bytes(const Graph *graph, const PlanRequest *request, uint32_t context,
                     uint32_t batch) {
    const uint64_t pages = state_pool_pages(request, context);
    const uint64_t copies = (uint64_t)request->sequences * (1 + request->snapshots);
    uint64_t total = 0;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        const OpMemory needs = state_of_op(op, request->cache, context, batch);
        total = size_add(total, size_add(size_mul(needs.pool_page_bytes, pages),
                                         size_mul(needs.fixed_bytes, copies)));
    }
    return total;
}

uint32_t state_pool_tokens(const PlanRequest *request, uint32_t context) {
    return (uint32_t)size_min(state_pool_pages(request, context) * CACHE_PAGE_TOKENS, UINT32_MAX);
}

uint64_t state_page_table_bytes(const PlanRequest *request, uint32_t context) {
    /* Each sequence has a page table, and the sliding windows' rings share one more. */
    return size_div_up(context, CACHE_PAGE_TOKENS) * (request->sequences + 1) * sizeof(uint32_t);
}

uint64_t state_sequence_bytes(uint32_t sequences, uint32_t context) {
    return sequences * (STATE_SEQUENCE_ENTRY_BYTES + ((uint64_t)context + 1) * sizeof(int32_t));
}

uint64_t state_table_bytes(const PlanRequest *request, uint32_t context) {
    return ledger_cost(state_page_table_bytes(request, context)) +
           ledger_cost((state_pool_pages(request, context) + 1) * STATE_PAGE_ENTRY_BYTES) +
           ledger_cost(state_sequence_bytes(request->sequences, context));
}

bool state_type_works(const Graph *graph, WeightType type) {
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        const AttentionOp *attention = op_attention(op);
        if (attention != NULL && attention->head_size % type_find(type)->block_values != 0) {
            return false;
        }
    }
    return true;
}

bool state_is_recurrent(const Graph *graph) {
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_recurrent_floats(op) > 0) {
            return true;
        }
    }
    return false;
}
