/* Names pages after their contents, so that a prefix outlives the sequence that evaluated it.
 *
 * A name covers the owner, the tokens of all earlier pages, and the first tokens of its own page. A
 * prompt can go on from any position for which each kind of page has all that the next token needs.
 * None of this happens for a private job, or with devices or other ranks. */
#ifndef SNUG_KV_PAGE_NAMES_H
#define SNUG_KV_PAGE_NAMES_H

#include "kv/prefix_cache.h"

/* Names a sequence's full pages of attention over the whole context. */
void page_names_give_full(const Sequence *sequence);
/* Names all else that is needed to go on from a sequence's end, from where its conversation's next
 * prompt should branch off, and from its snapshots. Writing to those pages then takes a copy. */
void page_names_give_ends(const Sequence *sequence);
/* Lengthens a sequence, which has the query's tokens, to the longest prefix that named pages hold.
 */
void page_names_extend(Sequence *sequence, const PrefixQuery *query);

#endif
