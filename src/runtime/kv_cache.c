#include "runtime/kv_cache.h"

#include "plan/sizes.h"
#include "runtime/region.h"

snug_status kv_cache_init(kv_cache *cache, ledger *book, const plan *chosen, snug_error *error) {
    const graph *model = chosen->request.model;
    const uint64_t page_count = size_div_up(chosen->context, CACHE_PAGE_TOKENS);
    *cache = (kv_cache){.layers = ledger_alloc(book, model->state_count * sizeof *cache->layers),
                        .layer_count = model->state_count,
                        .pages = ledger_alloc(book, page_count * sizeof *cache->pages),
                        .written =
                            ledger_alloc(book, chosen->request.sequences * sizeof *cache->written),
                        .types = chosen->request.cache};
    if (cache->layers == NULL || cache->pages == NULL || cache->written == NULL) {
        return FAIL_MEMORY(book, "the cache's tables", error);
    }
    for (uint32_t i = 0; i < page_count; i++) {
        cache->pages[i] = i;
    }
    TRY(region_alloc(book, chosen, REGION_CACHE, &cache->memory, error));
    /* A window on a device limits rewinding like any other, though its memory is not here. */
    const graph *whole = chosen->split != NULL ? chosen->split->cut.model : model;
    for (const op *step = whole->ops; step < whole->ops + whole->op_count; step++) {
        if (step->kind == OP_ATTENTION) {
            const attention_op *shape = &step->attention;
            cache->layers[shape->state] =
                (cache_layer){.page_count = cache_page_count(shape, chosen->context, chosen->batch),
                              .window = shape->window};
        }
    }
    uint8_t *next = cache->memory;
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_ATTENTION) {
            cache_layer *layer = &cache->layers[step->attention.state];
            layer->memory = next;
            layer->sequence_bytes =
                layer->page_count * cpu_cache_page_bytes(&step->attention, cache->types);
            next += layer->sequence_bytes * chosen->request.sequences;
        }
    }
    return SNUG_OK;
}

void kv_cache_release(kv_cache *cache) {
    ledger_free(cache->memory);
    ledger_free(cache->layers);
    ledger_free(cache->pages);
    ledger_free(cache->written);
}

void kv_cache_note(kv_cache *cache, uint32_t sequence, uint32_t end) {
    cache->written[sequence] = (uint32_t)size_max(cache->written[sequence], end);
}

attention_span kv_cache_open(kv_cache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                             uint32_t count) {
    const cache_layer *layer = &cache->layers[state];
    kv_cache_note(cache, sequence, position + count);
    return (attention_span){.position = position,
                            .tokens = count,
                            .cache = layer->memory + sequence * layer->sequence_bytes,
                            .pages = cache->pages,
                            .page_count = layer->page_count,
                            .types = cache->types};
}

uint32_t kv_cache_rewind(kv_cache *cache, uint32_t sequence, uint32_t position) {
    const uint64_t pages_written = size_div_up(cache->written[sequence], CACHE_PAGE_TOKENS);
    for (const cache_layer *at = cache->layers; at < cache->layers + cache->layer_count; at++) {
        const uint64_t oldest_kept = size_sub(pages_written, at->page_count) * CACHE_PAGE_TOKENS;
        if (at->window != 0 && size_sub(position + 1, at->window) < oldest_kept) {
            position = 0;
        }
    }
    if (position == 0) {
        cache->written[sequence] = 0;
    }
    return position;
}
