#include "kv/page_stream.h"

#include <string.h>

static LayerScan describe_scan(const PageStream *stream, const Op *op, const Span *span) {
    const KvCache *cache = stream->cache;
    const CacheLayer *layer = &cache->layers[op->attention.state];
    /* A layer that reuses an earlier layer's KV cache may run on only the rows that need logits. */
    const uint32_t count =
        stream->graph->values[op->out].outputs_only ? span->outputs : span->count;
    const uint32_t end = span->position + span->count;
    const uint32_t first = op->in[0] == NO_ID
                               ? span->position / CACHE_PAGE_TOKENS
                               : cpu_attention_first_page(&op->attention, end - count);
    return (LayerScan){
        .layer = layer,
        .sequence = span->sequence,
        .span = {.position = end - count,
                 .tokens = count,
                 .pages = cache->addresses + (size_t)span->sequence * cache->table_pages,
                 .page_count =
                     layer->kind == PAGES_WINDOW ? cache->layout.ring_pages : cache->table_pages,
                 .types = cache->types},
        .pages = {first, count > 0 ? cache_pages_for(end) : first},
        .end_segment = first / CACHE_SEGMENT_PAGES};
}

static void set_address(const KvCache *cache, const LayerScan *scan, uint32_t index, uint8_t *at) {
    cache->addresses[(size_t)scan->sequence * cache->table_pages + index % scan->span.page_count] =
        at;
}

/* Returns page `index` if the scan reads it and it is on the disk, or else NULL. */
static Page *spilled_page(const KvCache *cache, const LayerScan *scan, uint32_t index) {
    const bool is_read = index >= scan->pages.first && index < scan->pages.end;
    Page *page = is_read ? kv_pass_page(cache, scan->layer, scan->sequence, index) : NULL;
    return is_read && page_is_spilled(page) ? page : NULL;
}

static uint32_t segment_count(const LayerScan *scan) {
    return (uint32_t)size_div_up(scan->pages.end, CACHE_SEGMENT_PAGES);
}

/* The first segment from `segment` on that has a spilled page, or else the number of segments. */
static uint32_t next_spilled_segment(const KvCache *cache, const LayerScan *scan,
                                     uint32_t segment) {
    for (uint64_t i = size_max((uint64_t)segment * CACHE_SEGMENT_PAGES, scan->pages.first);
         i < scan->pages.end; i++) {
        if (spilled_page(cache, scan, (uint32_t)i) != NULL) {
            return (uint32_t)(i / CACHE_SEGMENT_PAGES);
        }
    }
    return segment_count(scan);
}

static void read_segment(ReaderTask *task) {
    SegmentRead *read = (SegmentRead *)task;
    for (uint32_t first = 0, end = 1; first < CACHE_SEGMENT_PAGES; first = end++) {
        if (read->blocks[first] == NO_BLOCK) {
            continue;
        }
        while (end < CACHE_SEGMENT_PAGES &&
               spill_file_are_adjacent(read->file, read->blocks[end - 1], read->blocks[end])) {
            end++;
        }
        read->codes[first] =
            spill_file_read_part(read->file, read->part, read->blocks[first], end - first,
                                 read->memory + first * read->part.bytes);
        for (uint32_t i = first + 1; i < end; i++) {
            read->codes[i] = read->codes[first];
        }
    }
}

static void push_read(PageStream *stream, const LayerScan *scan, uint32_t segment) {
    KvCache *cache = stream->cache;
    const uint64_t slot = stream->pushed++ % stream->slots;
    SegmentRead *read = &stream->reads[slot];
    *read = (SegmentRead){.task.run = read_segment,
                          .file = &cache->store.files[scan->layer->kind],
                          .part = scan->layer->part,
                          .memory =
                              cache->store.stream_buffer.data + slot * cache->layout.segment_bytes};
    for (uint32_t i = 0; i < CACHE_SEGMENT_PAGES; i++) {
        const Page *page = spilled_page(cache, scan, segment * CACHE_SEGMENT_PAGES + i);
        read->blocks[i] = page != NULL ? page->block : NO_BLOCK;
        cache->store.read_bytes += page != NULL ? read->part.bytes : 0;
    }
    reader_submit(read->file->reader, &read->task, false);
}

static void read_ahead(PageStream *stream) {
    while (stream->pushed - stream->popped < stream->slots && stream->next_op < stream->op_count) {
        const Op *op = &stream->graph->ops[stream->next_op];
        if (op_attention(op) == NULL || stream->next_span == stream->span_count) {
            stream->next_op++;
            stream->next_span = 0;
            continue;
        }
        const LayerScan scan = describe_scan(stream, op, &stream->spans[stream->next_span]);
        const uint32_t segment = next_spilled_segment(stream->cache, &scan, stream->next_segment);
        if (segment < segment_count(&scan)) {
            push_read(stream, &scan, segment);
            stream->next_segment = segment + 1;
        } else {
            stream->next_span++;
            stream->next_segment = 0;
        }
    }
}

void page_stream_begin(PageStream *stream, KvCache *cache, const Graph *graph, uint32_t first_op,
                       uint32_t op_count, const Span *spans, uint32_t span_count) {
    const uint64_t bytes = cache->store.stream_buffer.bytes;
    *stream =
        (PageStream){.cache = cache,
                     .graph = graph,
                     .spans = spans,
                     .span_count = span_count,
                     .op_count = op_count,
                     .next_op = first_op,
                     .slots = bytes > 0 ? (uint32_t)(bytes / cache->layout.segment_bytes) : 0};
    read_ahead(stream);
}

void page_stream_end(PageStream *stream) {
    for (; stream->popped < stream->pushed; stream->popped++) {
        reader_await(&stream->reads[stream->popped % stream->slots].task);
    }
}

LayerScan page_stream_scan(const PageStream *stream, const Op *op, const Span *span) {
    LayerScan scan = describe_scan(stream, op, span);
    for (uint32_t i = scan.pages.first; i < scan.pages.end; i++) {
        const Page *page = kv_pass_page(stream->cache, scan.layer, scan.sequence, i);
        scan.has_spilled |= page->memory == NULL;
        set_address(stream->cache, &scan, i,
                    page->memory != NULL ? page->memory + scan.layer->part.offset : NULL);
    }
    return scan;
}

/* Waits for the oldest read, which is that of the scan's first segment. A page that did not arrive
 * becomes zeros, so that the pass can finish for the other sequences. */
static void take_oldest_read(PageStream *stream, const LayerScan *scan) {
    SegmentRead *read = &stream->reads[stream->popped % stream->slots];
    reader_await(&read->task);
    for (uint32_t i = 0; i < CACHE_SEGMENT_PAGES; i++) {
        const uint32_t index = scan->first_segment * CACHE_SEGMENT_PAGES + i;
        uint8_t *memory = read->memory + i * read->part.bytes;
        if (read->blocks[i] != NO_BLOCK) {
            set_address(stream->cache, scan, index, memory);
        }
        if (read->codes[i] != 0) {
            memset(memory, 0, read->part.bytes);
            (void)page_store_lose(&stream->cache->store, spilled_page(stream->cache, scan, index),
                                  read->codes[i], &stream->failure);
        }
    }
}

bool page_stream_acquire(PageStream *stream, LayerScan *scan) {
    if (scan->holds_slot) {
        stream->popped++;
        read_ahead(stream);
    }
    scan->first_segment = scan->end_segment;
    if (scan->first_segment >= segment_count(scan)) {
        return false;
    }
    scan->end_segment = next_spilled_segment(stream->cache, scan, scan->first_segment);
    scan->holds_slot = scan->end_segment == scan->first_segment;
    if (scan->holds_slot) {
        take_oldest_read(stream, scan);
        scan->end_segment++;
    }
    return true;
}
