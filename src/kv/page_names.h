/* Names pages after their contents, so that a prefix outlives the sequence that evaluated it.
 *
 * A name covers the owner, the tokens of all earlier pages, and the first tokens of its own page. A
 * prompt can go on from any position for which each kind of page has all that the next token needs.
 * None of this happens for a private job, or with devices or other ranks. */
#ifndef SNUG_KV_PAGE_NAMES_H
#define SNUG_KV_PAGE_NAMES_H

#include "kv/prefix_cache.h"

/* The key that the first page's key derives from. It separates owners and LongRoPE's angles. */
PageKey page_names_root_key(const Sequence *sequence);
/* The key of page `index` as far as `length` tokens go. `parent` is that of the page before. */
PageKey page_names_child_key(PageKey parent, const Sequence *sequence, uint32_t index,
                             uint32_t length);
/* Whether going on from `length` tokens needs page `index` of this kind. */
bool page_names_is_needed(const KvCache *cache, PageKind kind, uint32_t index, uint32_t length);

/* Names a sequence's full pages of attention over the whole context. */
void page_names_give_full(const Sequence *sequence);
/* Names all else that is needed to go on from a sequence's end, from where its conversation's next
 * prompt should branch off, and from its snapshots. Writing to those pages then takes a copy. */
void page_names_give_ends(const Sequence *sequence);

/* ---- Finding. The sequence has the query's tokens. ---- */

/* A place outside the KV cache that may have pages, such as the prompt cache; or all zeros. */
typedef struct OtherPlace {
    bool (*has)(const void *user, PageKind kind, PageKey key);
    const void *user;
} OtherPlace;

typedef struct NamedPrefix {
    uint32_t length;           /* at least the sequence's own */
    uint32_t attention_length; /* the tokens of the full pages of attention that were found */
} NamedPrefix;

/* Finds the longest prefix, of at most `limit` tokens, that the sequence could go on from. */
NamedPrefix page_names_search(const Sequence *sequence, const PrefixQuery *query, uint32_t limit,
                              OtherPlace elsewhere);
/* Lengthens a sequence to a prefix that was found. In place of each page that is elsewhere it gets
 * an empty one, which the pool must have available, and which the caller must fill. */
void page_names_take(Sequence *sequence, const PrefixQuery *query, uint32_t length);
/* Lengthens a sequence to the longest prefix that named pages hold. */
void page_names_extend(Sequence *sequence, const PrefixQuery *query);

#endif
