#include "kv/prefix_cache.h"

#include "kv/kv_pass.h"
#include "kv/page_names.h"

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

uint32_t sequence_match(const Sequence *sequence, const int32_t *tokens, uint32_t count,
                        bool extended) {
    const uint64_t most = extended == sequence->extended ? size_min(sequence->length, count) : 0;
    uint32_t shared = 0;
    while (shared < most && sequence->tokens[shared] == tokens[shared]) {
        shared++;
    }
    return shared;
}

bool sequence_will_offer(const Sequence *sequence, uint32_t count, const PrefixQuery *query,
                         uint32_t least) {
    const uint64_t end = size_max(least, sequence->length + 1);
    /* The last token is compared first, since prompts are most alike at their start. */
    return sequence->cache->can_copy && cache_owner_equals(sequence->owner, query->owner) &&
           sequence->extended == query->extended && end <= size_min(count, query->count - 1) &&
           sequence->tokens[end - 1] == query->tokens[end - 1] &&
           memcmp(sequence->tokens, query->tokens, end * sizeof *query->tokens) == 0;
}

void sequence_trim(Sequence *sequence, uint32_t position) {
    sequence->length = kv_cache_trim(sequence->cache, sequence->index, position);
}

void sequence_take_prefix(Sequence *sequence, PrefixMatch match) {
    if (match.source == sequence || match.length == 0) {
        sequence_trim(sequence, match.length);
        return;
    }
    sequence->length =
        kv_cache_fork(sequence->cache, sequence->index, match.source->index, match.length);
}

void sequence_set_owner(Sequence *sequence, CacheOwner owner) {
    if (!cache_owner_equals(sequence->owner, owner)) {
        sequence_trim(sequence, 0);
        sequence->owner = owner;
    }
}

/* ---- Choosing a sequence ---- */

PrefixMatch prefix_cache_match(const PrefixCache *prefixes, const PrefixQuery *query) {
    const KvCache *cache = prefixes->cache;
    PrefixMatch best = {0};
    EACH_SEQUENCE(prefixes, sequence) {
        if (!cache_owner_equals(sequence->owner, query->owner) ||
            (sequence->in_use && !cache->can_copy)) {
            continue;
        }
        const uint32_t same =
            sequence_match(sequence, query->tokens, query->count, query->extended);
        const uint32_t length =
            kv_cache_reach(cache, sequence->index, (uint32_t)size_min(same, query->count - 1));
        /* Of two equal matches an idle sequence is better, since it can be continued in place. */
        if (length > best.length || (length == best.length && best.source != NULL &&
                                     best.source->in_use && !sequence->in_use)) {
            best = (PrefixMatch){sequence, length};
        }
    }
    return best;
}

uint32_t prefix_cache_branch_point(const PrefixCache *prefixes, const PrefixQuery *query) {
    uint64_t last = 0;
    EACH_SEQUENCE(prefixes, sequence) {
        const uint32_t same =
            sequence_match(sequence, query->tokens, query->count, sequence->extended);
        if (cache_owner_equals(sequence->owner, query->owner) &&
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

/* Whether a prompt is the next turn of the conversation that it matches. */
static bool continues_source(PrefixMatch match) {
    return match.length >= size_min(match.source->stable_length, match.source->length);
}

Sequence *prefix_cache_choose(const PrefixCache *prefixes, PrefixMatch match) {
    /* A conversation's next turn continues in place. A prompt that shares only its opening with a
     * conversation forks from it instead, if the cache can copy. */
    Sequence *source = match.source;
    if (source != NULL && !source->in_use &&
        (continues_source(match) ||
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
    if (match.source != sequence || !continues_source(match)) {
        page_names_give_ends(sequence);
    }
    sequence_set_owner(sequence, query->owner);
    sequence_take_prefix(sequence, match);
    memcpy(sequence->tokens, query->tokens, query->count * sizeof *query->tokens);
    sequence->extended = query->extended;
    sequence->in_use = true;
    page_names_extend(sequence, query);
}

void prefix_cache_release(PrefixCache *prefixes, Sequence *sequence) {
    sequence->in_use = false;
    sequence->last_used = ++prefixes->clock;
    if (sequence->owner.private_job != 0) {
        sequence_trim(sequence, 0);
    }
    page_names_give_full(sequence);
    kv_pass_rest(sequence->cache, sequence->index);
}

bool prefix_cache_evict_page(PrefixCache *prefixes) {
    Sequence *victim = least_recently_used(prefixes);
    if (victim != NULL) {
        sequence_trim(victim, (cache_pages_for(victim->length) - 1) * CACHE_PAGE_TOKENS);
    }
    return victim != NULL;
}

bool prefix_cache_retire(PrefixCache *prefixes, bool if_stale) {
    Sequence *victim = least_recently_used(prefixes);
    if (victim == NULL || (if_stale && !kv_pass_is_stale(victim->cache, victim->index))) {
        return false;
    }
    page_names_give_ends(victim);
    sequence_trim(victim, 0);
    return true;
}

void prefix_cache_clear(PrefixCache *prefixes) {
    EACH_SEQUENCE(prefixes, sequence) {
        sequence_trim(sequence, 0);
        sequence->owner = (CacheOwner){0};
    }
}
