/* Prefix caching: knows which tokens the KV cache holds, finds the longest cached prefix of a new
 * prompt, and decides what is evicted.
 *
 * A prefix is found in two places. A sequence, in use or idle, can be matched to the token. When an
 * idle sequence is reused for another prompt, its pages stay cached by name: see page_names.h.
 * Eviction takes those pages first, then the ends of idle sequences. */
#ifndef SNUG_KV_PREFIX_CACHE_H
#define SNUG_KV_PREFIX_CACHE_H

#include "kv/kv_cache.h"

/* Whose tokens a sequence holds. A prefix is reused only for the same owner. */
typedef struct CacheOwner {
    uint64_t scope;
    uint64_t private_job; /* a number unique to a job that shares nothing; otherwise 0 */
} CacheOwner;

static inline bool cache_owner_equals(CacheOwner a, CacheOwner b) {
    return a.scope == b.scope && a.private_job == b.private_job;
}

/* One of the KV cache's sequences, with the tokens that it holds. */
typedef struct Sequence {
    KvCache *cache;
    uint32_t index;
    int32_t *tokens;        /* has room for the context and one more */
    uint32_t length;        /* how many of the tokens have been evaluated */
    uint32_t stable_length; /* the tokens that the conversation's next prompt should repeat */
    bool extended;          /* the tokens were evaluated with LongRoPE's angles for long texts */
    CacheOwner owner;
    bool in_use;        /* a job has it; otherwise it is idle and may be evicted */
    uint64_t last_used; /* orders the idle sequences for eviction */
} Sequence;

typedef struct PrefixCache {
    KvCache *cache;
    Sequence *sequences; /* as many as the KV cache has */
    uint64_t clock;
} PrefixCache;

typedef struct PrefixQuery {
    const int32_t *tokens;
    uint32_t count;
    CacheOwner owner;
    bool extended;
} PrefixQuery;

typedef struct PrefixMatch {
    Sequence *source; /* NULL if nothing matches */
    uint32_t length;  /* never includes the prompt's last token, whose logits are needed */
} PrefixMatch;

/* Free `prefixes` whether or not this succeeds. */
snug_status prefix_cache_init(PrefixCache *prefixes, Ledger *ledger, KvCache *cache,
                              uint32_t context, snug_error *error);
void prefix_cache_free(PrefixCache *prefixes);

/* Finds the sequence from which most of a prompt can be reused. */
PrefixMatch prefix_cache_match(const PrefixCache *prefixes, const PrefixQuery *query);
/* The last page boundary before a prompt branches off an earlier one, or 0. A later prompt is
 * likely to branch there too. */
uint32_t prefix_cache_branch_point(const PrefixCache *prefixes, const PrefixQuery *query);
/* Picks the idle sequence for a prompt with this match, or returns NULL if all are in use. */
Sequence *prefix_cache_choose(const PrefixCache *prefixes, PrefixMatch match);

/* Puts an idle sequence to use for a prompt: it gets the prompt's tokens, the matched prefix, and
 * whatever cached pages continue that. */
void prefix_cache_acquire(Sequence *sequence, const PrefixQuery *query, PrefixMatch match);
/* Makes a sequence idle, and its full pages findable. A private job's sequence is emptied. */
void prefix_cache_release(PrefixCache *prefixes, Sequence *sequence);

/* Evicts one page from the end of the least recently used idle sequence. Returns false if no idle
 * sequence holds any. */
bool prefix_cache_evict_page(PrefixCache *prefixes);
/* Empties the least recently used idle sequence, so that its pages need be kept neither in memory
 * nor on the disk. With `if_stale` it must pass kv_pass_is_stale. Returns false if there is none.
 */
bool prefix_cache_retire(PrefixCache *prefixes, bool if_stale);
/* Empties every sequence. None may be in use. */
void prefix_cache_clear(PrefixCache *prefixes);

/* The length of the prefix that a sequence shares with `tokens`. It is 0 if `extended` differs from
 * `sequence->extended`, since the cached keys then have other RoPE angles. */
uint32_t sequence_match(const Sequence *sequence, const int32_t *tokens, uint32_t count,
                        bool extended);
/* Whether a sequence that is evaluating a prompt of `count` tokens shares at least `least` of them
 * with the query, and has not come to the end of those yet. */
bool sequence_will_offer(const Sequence *sequence, uint32_t count, const PrefixQuery *query,
                         uint32_t least);
/* Trims a sequence to `position`, or to an earlier one where its fixed state requires that. */
void sequence_trim(Sequence *sequence, uint32_t position);
/* Replaces what a sequence has evaluated by the matched prefix. Leaves `tokens` as they are. */
void sequence_take_prefix(Sequence *sequence, PrefixMatch match);
/* Empties a sequence if it holds another owner's tokens. */
void sequence_set_owner(Sequence *sequence, CacheOwner owner);

#endif
