/* Readies the KV cache's pages for a forward pass: asks the engine for room, and brings what the
 * pass writes into memory. What it only reads may stay on the disk, for page_stream.h. */
#ifndef SNUG_KV_KV_PASS_H
#define SNUG_KV_KV_PASS_H

#include "kv/kv_cache.h"

/* Consecutive tokens of one sequence. Several spans of a sequence may follow each other in a pass,
 * as the branches of a tree in depth-first order. Each overwrites the keys and values from its
 * position on, so a token meets them in the same slots as it would alone. This needs a model whose
 * attention ops all store their own, and that has no recurrent state. */
typedef struct Span {
    uint32_t sequence, position, count;
    uint32_t outputs; /* logits are wanted for this many of the last tokens */
    bool extended;    /* the sequence is longer than the graph's `extended_after` */
} Span;

/* Returns one span that covers the positions and has the outputs of `**next` and of its further
 * branches, and moves `*next` past them. */
static inline Span span_take_branches(const Span **next, const Span *end) {
    Span all = *(*next)++;
    for (; *next < end && (*next)->sequence == all.sequence; ++*next) {
        all.count =
            (uint32_t)size_max(all.count, (*next)->position + (*next)->count - all.position);
        all.outputs += (*next)->outputs;
    }
    return all;
}

/* The pool must have kv_cache_pages_wanted pages available. After a failure, which
 * `cache->store.trouble` may explain, every sequence ends where its span starts. */
snug_status kv_pass_begin(KvCache *cache, const Span *spans, uint32_t count, snug_error *error);
void kv_pass_end(KvCache *cache, const Span *spans, uint32_t count);

/* The same for a drafting head, which writes only pages of the whole context, and nothing if the
 * spans are empty. Each span starts at its sequence's end, where the sequence ends again
 * afterwards. */
snug_status kv_pass_begin_draft(KvCache *cache, const Span *spans, uint32_t count,
                                snug_error *error);
void kv_pass_end_draft(KvCache *cache, const Span *spans, uint32_t count);

/* The part of kv_pass_begin that lengthens a sequence to `end` tokens and takes pages of the pool.
 */
snug_status kv_pass_lengthen(KvCache *cache, uint32_t sequence, uint32_t end, snug_error *error);

/* Says that no pass will need a sequence soon, so that its pages give way before weights do. */
void kv_pass_rest(KvCache *cache, uint32_t sequence);
/* Whether a sequence's pages have not been used for so long that weights should have their room,
 * even if there is no disk for them. */
bool kv_pass_is_stale(const KvCache *cache, uint32_t sequence);

/* The page with number `index` that a layer's op reads or writes in this pass. */
Page *kv_pass_page(const KvCache *cache, const CacheLayer *layer, uint32_t sequence,
                   uint32_t index);
/* Returns one recurrent op's state for a span, which is zeroed if the span starts its sequence. */
float *kv_pass_recurrent_state(const KvCache *cache, uint32_t state, const Span *span);

#endif
