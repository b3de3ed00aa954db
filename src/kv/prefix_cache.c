#include "kv/prefix_cache.h"

#include "base/hash.h"

#include <string.h>

#define EACH_SEQUENCE(prefixes, sequence)                                                          \
    for (Sequence * (sequence) = (prefixes)->sequences;                                            \
         (sequence) < (prefixes)->sequences + (prefixes)->cache->sequences; (sequence)++)

_Static_assert(sizeof(Sequence) <= STATE_SEQUENCE_ENTRY_BYTES, "the plan counts sequences");

snug_status prefix_cache_init(PrefixCache *prefixes, Ledger *ledger, KvCache *cache,
                              uint32_t context, snug_error *error) {
    *prefixes = (PrefixCache){.cache = cache};
    prefixes->sequences = ledger_alloc(ledger, state_sequence_bytes(cache->sequences, context));
    if (prefixes->sequences == NULL) {
        return FAIL_MEMORY(ledger, "the prefix cache", error);
    }
    int32_t *tokens = (int32_t *)(prefixes->sequences + cache->sequences);
    for (uint32_t i = 0; i < cache->sequences; i++, tokens += context + 1) {
        prefixes->sequences[i] = (Sequence){.cache = cache, .index = i, .tokens = tokens};
    }
    return SNUG_OK;
}

void prefix_cache_free(PrefixCache *prefixes) {
    ledger_free(prefixes->sequences);
    *prefixes = (PrefixCache){0};
}

static bool is_same_owner(CacheOwner a, CacheOwner b) {
    return a.scope == b.scope && a.private_job == b.private_job;
}

uint32_t sequence_match(const Sequence *sequence, const int32_t *tokens, uint32_t count,
                        bool extended) {
    const uint64_t most = extended == sequence->extended ? size_min(sequence->length, count) : 0;
    uint32_t shared = 0;
    while (shared < most && sequence->tokens[shared] == tokens[shared]) {
        shared++;
    }
    return shared;
}

void sequence_trim(Sequence *sequence, uint32_t position) {
    sequence->length = kv_cache_trim(sequence->cache, sequence->index, position);
    sequence->exact_length = (uint32_t)size_min(sequence->exact_length, sequence->length);
}

void sequence_take_prefix(Sequence *sequence, PrefixMatch match) {
    if (match.source == sequence || match.length == 0) {
        sequence_trim(sequence, match.length);
        return;
    }
    sequence->length =
        kv_cache_fork(sequence->cache, sequence->index, match.source->index, match.length);
    sequence->exact_length = (uint32_t)size_min(match.source->exact_length, sequence->length);
}

void sequence_set_owner(Sequence *sequence, CacheOwner owner) {
    if (!is_same_owner(sequence->owner, owner)) {
        sequence_trim(sequence, 0);
        sequence->owner = owner;
    }
}

void sequence_advance(Sequence *sequence, uint32_t count, bool is_exact) {
    if (is_exact && sequence->exact_length == sequence->length) {
        sequence->exact_length += count;
    }
    sequence->length += count;
}

/* ---- Pages by content ---- */

/* Whether a sequence's pages may stay cached by key once it holds another prompt. They may not for
 * a private job, with sliding-window or recurrent state, or with devices or other ranks. */
static bool pages_outlive(const Sequence *sequence) {
    const KvCache *cache = sequence->cache;
    return !cache->has_rings && !cache->is_recurrent && cache->on_edit == NULL &&
           sequence->owner.private_job == 0;
}

/* The key that the first page's key derives from. It separates owners and LongRoPE's angles. */
static PageKey root_key(const Sequence *sequence) {
    return (PageKey){{sequence->owner.scope, sequence->extended}};
}

/* A page's key covers its parent's, and so every earlier token. The hash is cryptographic, because
 * a collision would hand one user's context to another. */
static PageKey child_key(PageKey parent, const Sequence *sequence, uint32_t page_index) {
    Hasher hasher = hash_sha256();
    hash_add(&hasher, &parent, sizeof parent);
    hash_add(&hasher, sequence->tokens + (size_t)page_index * CACHE_PAGE_TOKENS,
             CACHE_PAGE_TOKENS * sizeof *sequence->tokens);
    const HashDigest digest = hash_finish(&hasher);
    PageKey key;
    memcpy(&key, digest.bytes, sizeof key);
    return key;
}

static void name_full_pages(const Sequence *sequence) {
    KvCache *cache = sequence->cache;
    PageKey key = root_key(sequence);
    for (uint32_t i = 0; i < sequence->length / CACHE_PAGE_TOKENS; i++) {
        key = child_key(key, sequence, i);
        page_pool_set_key(&cache->pool, kv_cache_page_table(cache, sequence->index)[i], key,
                          i < sequence->exact_length / CACHE_PAGE_TOKENS);
    }
}

/* Lengthens a sequence by the cached pages that continue its prompt. A page that some sequence
 * holds is left alone: prefix_cache_match has considered that sequence. */
static void append_cached_pages(Sequence *sequence, const PrefixQuery *query) {
    const PagePool *pool = &sequence->cache->pool;
    PageKey key = root_key(sequence);
    for (uint32_t i = 0; pool->cached > 0 && i < (query->count - 1) / CACHE_PAGE_TOKENS; i++) {
        key = child_key(key, sequence, i);
        if (i < sequence->length / CACHE_PAGE_TOKENS) {
            continue;
        }
        const uint32_t page = page_pool_find(pool, key);
        if (page == NO_PAGE || pool->pages[page].holders > 0 ||
            (query->reuse == REUSE_EXACT && !pool->pages[page].is_exact)) {
            return;
        }
        sequence_trim(sequence, i * CACHE_PAGE_TOKENS);
        kv_cache_append_page(sequence->cache, sequence->index, page);
        sequence_advance(sequence, CACHE_PAGE_TOKENS, pool->pages[page].is_exact);
    }
}

/* ---- Sequences ---- */

PrefixMatch prefix_cache_match(const PrefixCache *prefixes, const PrefixQuery *query) {
    const KvCache *cache = prefixes->cache;
    PrefixMatch best = {0};
    EACH_SEQUENCE(prefixes, sequence) {
        if (query->reuse == REUSE_NOTHING || !is_same_owner(sequence->owner, query->owner) ||
            (sequence->in_use && !cache->can_copy)) {
            continue;
        }
        const uint32_t same =
            sequence_match(sequence, query->tokens, query->count, query->extended);
        const uint32_t usable = query->reuse == REUSE_EXACT ? sequence->exact_length : same;
        const uint32_t length = kv_cache_reach(
            cache, sequence->index, (uint32_t)size_min(size_min(same, usable), query->count - 1));
        /* Of two equal matches an idle sequence is better, since it can be continued in place. */
        if (length > best.length || (length == best.length && best.source != NULL &&
                                     best.source->in_use && !sequence->in_use)) {
            best = (PrefixMatch){sequence, length, same == query->count};
        }
    }
    return best;
}

uint32_t prefix_cache_branch_point(const PrefixCache *prefixes, const PrefixQuery *query) {
    uint64_t last = 0;
    EACH_SEQUENCE(prefixes, sequence) {
        const uint32_t same =
            sequence_match(sequence, query->tokens, query->count, sequence->extended);
        if (is_same_owner(sequence->owner, query->owner) &&
            same < size_min(sequence->stable_length, sequence->length)) {
            last = size_max(last, size_round_down(same, CACHE_PAGE_TOKENS));
        }
    }
    return (uint32_t)last;
}

/* The least recently used of the idle sequences that hold tokens, or NULL. */
static Sequence *least_recently_used(const PrefixCache *prefixes) {
    Sequence *oldest = NULL;
    EACH_SEQUENCE(prefixes, sequence) {
        if (!sequence->in_use && sequence->length > 0 &&
            (oldest == NULL || sequence->last_used < oldest->last_used)) {
            oldest = sequence;
        }
    }
    return oldest;
}

Sequence *prefix_cache_choose(const PrefixCache *prefixes, PrefixMatch match) {
    /* A conversation's next turn continues in place. A prompt that shares only its opening with a
     * conversation forks from it instead, if the cache can copy. */
    Sequence *source = match.source;
    if (source != NULL && !source->in_use &&
        (match.length >= size_min(source->stable_length, source->length) ||
         (!prefixes->cache->can_copy && match.length >= source->length / 2))) {
        return source;
    }
    EACH_SEQUENCE(prefixes, sequence) {
        if (!sequence->in_use && sequence->length == 0) {
            return sequence;
        }
    }
    return least_recently_used(prefixes);
}

void prefix_cache_acquire(Sequence *sequence, const PrefixQuery *query, PrefixMatch match) {
    sequence_set_owner(sequence, query->owner);
    sequence_take_prefix(sequence, match);
    memcpy(sequence->tokens, query->tokens, query->count * sizeof *query->tokens);
    sequence->extended = query->extended;
    sequence->in_use = true;
    if (pages_outlive(sequence) && query->reuse != REUSE_NOTHING) {
        append_cached_pages(sequence, query);
    }
}

void prefix_cache_release(PrefixCache *prefixes, Sequence *sequence) {
    sequence->in_use = false;
    sequence->last_used = ++prefixes->clock;
    if (sequence->owner.private_job != 0) {
        sequence_trim(sequence, 0);
    } else if (pages_outlive(sequence)) {
        name_full_pages(sequence);
    }
}

bool prefix_cache_evict_page(PrefixCache *prefixes) {
    Sequence *victim = least_recently_used(prefixes);
    if (victim != NULL) {
        sequence_trim(victim, (cache_pages_for(victim->length) - 1) * CACHE_PAGE_TOKENS);
    }
    return victim != NULL;
}

void prefix_cache_clear(PrefixCache *prefixes) {
    EACH_SEQUENCE(prefixes, sequence) {
        sequence_trim(sequence, 0);
        sequence->owner = (CacheOwner){0};
    }
}
