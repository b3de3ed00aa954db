/* Delivers a pass's pages to attention, one layer at a time. Those that are on the disk are read
 * ahead of the compute, a segment at a time, into the slots of the page store's stream buffer. */
#ifndef SNUG_KV_PAGE_STREAM_H
#define SNUG_KV_PAGE_STREAM_H

#include "kv/kv_pass.h"

/* What one attention op reads of one span. */
typedef struct LayerScan {
    const CacheLayer *layer;
    uint32_t sequence;
    AttentionSpan span; /* has no tokens if the op skips the span */
    PageRange pages;
    bool has_spilled; /* so it must be taken in parts, with page_stream_acquire */
    uint32_t first_segment, end_segment; /* the part that is acquired */
    bool holds_slot;
} LayerScan;

/* The read of the spilled pages in one segment of a scan. */
typedef struct SegmentRead {
    ReaderTask task;
    const SpillFile *file;
    PagePart part;
    uint8_t *memory;
    uint32_t blocks[CACHE_SEGMENT_PAGES]; /* NO_BLOCK for a page that is not to be read */
    int codes[CACHE_SEGMENT_PAGES];
} SegmentRead;

typedef struct PageStream {
    KvCache *cache;
    const Graph *graph;
    const Span *spans;
    uint32_t span_count, op_count;
    uint32_t next_op, next_span, next_segment; /* where reading ahead goes on */
    uint32_t slots;
    uint64_t pushed, popped;
    SegmentRead reads[STATE_STREAM_MOST_SLOTS];
    snug_error failure; /* a page could not be read, so the results of its sequences are wrong */
} PageStream;

/* Call this after kv_pass_begin. The pass must then scan each span for each attention op in
 * [first_op, op_count), in order. */
void page_stream_begin(PageStream *stream, KvCache *cache, const Graph *graph, uint32_t first_op,
                       uint32_t op_count, const Span *spans, uint32_t span_count);
/* Waits for reads that a failed pass has left. */
void page_stream_end(PageStream *stream);

/* Starts a scan, whose span has the addresses of all pages that are in memory. */
LayerScan page_stream_scan(const PageStream *stream, const Op *op, const Span *span);
/* Releases the last part of a scan and acquires the next, or returns false at its end. */
bool page_stream_acquire(PageStream *stream, LayerScan *scan);

#endif
