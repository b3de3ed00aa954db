#include "plan/host/state.h"

#include "plan/sizes.h"

/* Beyond what the sequences hold, the disk may keep this many pages of attention for conversations
 * that come back, and this many recurrent states. Each costs a record in memory. */
#define CACHED_PAGES 8192
#define CACHED_STATES 1024
/* Spilled pages are read through two slots, and more while that takes 1/4 of the spare room. */
#define STREAM_LEAST_SLOTS 2
#define STREAM_SHARE_DIVISOR 4
#define AMPLE_STREAM_BYTES (32 * MIB)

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

PageKind state_kind(OpMemory sizes) {
    return sizes.ring_pages > 0    ? PAGES_WINDOW
           : sizes.fixed_bytes > 0 ? PAGES_RECURRENT
                                   : PAGES_CONTEXT;
}

uint64_t state_part_bytes(OpMemory sizes) {
    const uint64_t bytes =
        sizes.pool_page_bytes + sizes.fixed_bytes / size_max(sizes.ring_pages, 1);
    return size_round_up(bytes, OS_DIRECT_ALIGNMENT);
}

/* Whether the disk holds what the sequences share no memory for. A cluster's ranks must agree on
 * the number of pages, whatever disks they have. */
static bool pool_spills(const PlanRequest *request) {
    return request->spill_folder != NULL && request->whole == NULL;
}

static uint64_t pages_in_memory(const PlanRequest *request, uint32_t context) {
    const uint64_t each = size_div_up(context, CACHE_PAGE_TOKENS);
    const uint64_t all = each * request->sequences;
    const uint64_t shared = size_max(each, size_div_up(request->shared_tokens, CACHE_PAGE_TOKENS));
    const bool is_open = request->shared_tokens == 1 && request->spill_folder != NULL;
    return request->shared_tokens != 0 && !is_open ? size_min(shared, all) : all;
}

static uint64_t pool_pages(const PlanRequest *request, uint32_t context) {
    return pool_spills(request) ? size_div_up(context, CACHE_PAGE_TOKENS) * request->sequences
                                : pages_in_memory(request, context);
}

static void measure_pages(const PlanRequest *request, uint32_t context, uint32_t batch,
                          StateLayout *layout) {
    const Graph *graph = request->graph;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (!op_stores_state(op)) {
            continue;
        }
        const OpMemory sizes = state_of_op(op, request->cache, context, batch);
        const uint64_t bytes = state_part_bytes(sizes);
        layout->page_bytes[state_kind(sizes)] =
            size_add(layout->page_bytes[state_kind(sizes)], bytes);
        if (op_stores_pages(op)) {
            layout->segment_bytes =
                size_max(layout->segment_bytes, size_mul(bytes, CACHE_SEGMENT_PAGES));
        }
        if (sizes.ring_pages > 0) {
            layout->window = (uint32_t)size_max(layout->window, op->attention.window);
            layout->ring_pages = (uint32_t)size_max(layout->ring_pages, sizes.ring_pages);
        }
    }
}

StateLayout state_layout(const PlanRequest *request, uint32_t context, uint32_t batch) {
    StateLayout layout = {.live_states = request->rewind_rows > 0 ? 2 : 1};
    measure_pages(request, context, batch, &layout);
    const uint64_t slots = (uint64_t)request->sequences * (1 + request->snapshots);
    const uint64_t most[PAGE_KINDS] = {pages_in_memory(request, context), slots * layout.ring_pages,
                                       layout.page_bytes[PAGES_RECURRENT] > 0 ? slots : 0};
    /* Jobs that share their pages can be paused, so only one need fit. */
    const uint64_t spans =
        pool_spills(request) && request->shared_tokens != 0 ? 1 : request->sequences;
    const uint64_t written = batch / CACHE_PAGE_TOKENS + 2 * spans;
    const bool keeps_prefixes =
        pool_spills(request) && (request->shared_tokens != 0 || request->snapshots > 0);
    layout.least_bytes = size_mul(STREAM_LEAST_SLOTS, layout.segment_bytes);
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        const uint64_t bytes = size_round_up(layout.page_bytes[kind], os_page_bytes());
        const bool is_state = kind == PAGES_RECURRENT;
        const uint64_t held = kind == PAGES_CONTEXT ? pool_pages(request, context) : most[kind];
        const uint64_t cached = !keeps_prefixes || held == 0 ? 0
                                : is_state                   ? CACHED_STATES
                                                             : CACHED_PAGES;
        layout.page_bytes[kind] = bytes;
        layout.page_counts[kind] = (uint32_t)(held + cached);
        layout.most_bytes = size_add(layout.most_bytes, size_mul(bytes, most[kind]));
        layout.least_bytes = size_add(
            layout.least_bytes,
            size_mul(bytes, size_min(is_state ? spans * layout.live_states : written, held)));
    }
    if (request->spill_folder == NULL || layout.least_bytes > layout.most_bytes) {
        layout.least_bytes = layout.most_bytes;
    }
    return layout;
}

uint64_t state_sequence_cache_bytes(const StateLayout *layout, uint32_t tokens) {
    const uint64_t pages = size_div_up(tokens, CACHE_PAGE_TOKENS);
    const uint64_t *bytes = layout->page_bytes;
    return size_add(size_mul(bytes[PAGES_CONTEXT], pages),
                    size_add(size_mul(bytes[PAGES_WINDOW], size_min(pages, layout->ring_pages)),
                             size_mul(bytes[PAGES_RECURRENT], layout->live_states)));
}

uint64_t state_opening_bytes(const StateLayout *layout, uint32_t context) {
    const uint32_t tokens = (uint32_t)size_min(STATE_STEP_TOKENS, context);
    return size_min(state_sequence_cache_bytes(layout, tokens), layout->least_bytes);
}

uint64_t state_stream_bytes(const StateLayout *layout, uint64_t room_bytes) {
    const uint64_t spare = size_min(
        size_sub(room_bytes, layout->least_bytes) / STREAM_SHARE_DIVISOR, AMPLE_STREAM_BYTES);
    const uint64_t slots = STREAM_LEAST_SLOTS + spare / size_max(layout->segment_bytes, 1);
    return size_min(slots, STATE_STREAM_MOST_SLOTS) * layout->segment_bytes;
}

uint32_t state_pool_tokens(const PlanRequest *request, uint32_t context) {
    return (uint32_t)size_min(pool_pages(request, context) * CACHE_PAGE_TOKENS, UINT32_MAX);
}

uint64_t state_sequence_bytes(uint32_t sequences, uint32_t context) {
    return sequences * (STATE_SEQUENCE_ENTRY_BYTES + ((uint64_t)context + 1) * sizeof(int32_t));
}

uint64_t state_table_bytes(const PlanRequest *request, const StateLayout *layout,
                           uint32_t context) {
    const uint64_t entries = size_div_up(context, CACHE_PAGE_TOKENS) * request->sequences;
    const uint64_t slots = (uint64_t)request->sequences * (1 + request->snapshots);
    uint64_t bytes = ledger_cost(entries * sizeof(uint32_t)) +
                     ledger_cost(entries * sizeof(void *)) +
                     ledger_cost(slots * (layout->ring_pages + 1) * sizeof(uint32_t)) +
                     ledger_cost(slots * STATE_SLOT_ENTRY_BYTES) +
                     ledger_cost(state_sequence_bytes(request->sequences, context));
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        bytes += ledger_cost(((uint64_t)layout->page_counts[kind] + 1) * STATE_PAGE_ENTRY_BYTES);
    }
    return bytes;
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

RewindRow state_rewind_row(const Graph *graph) {
    RewindRow row = {0};
    const Op *previous = NULL;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_recurrent_floats(op) == 0) {
            continue;
        }
        for (uint32_t i = 0; i < OP_MAX_INPUTS; i++) {
            row.input_floats +=
                state_rewind_keeps(op, i, previous) ? graph->values[op->in[i]].width : 0;
        }
        row.result_floats = size_max(row.result_floats, graph->values[op->out].width);
        previous = op;
    }
    return row;
}

uint32_t state_rewind_rows(const PlanRequest *request, uint32_t batch) {
    return request->whole == NULL ? (uint32_t)size_min(request->rewind_rows, batch - 1) : 0;
}

uint64_t state_rewind_bytes(const PlanRequest *request, uint32_t batch) {
    const uint64_t rows = state_rewind_rows(request, batch);
    const RewindRow row = rows > 0 ? state_rewind_row(request->graph) : (RewindRow){0};
    return size_mul(row.input_floats + 2 * row.result_floats, rows * sizeof(float));
}
