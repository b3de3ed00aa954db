#include "tokenizer/added_tokens.h"

#include "base/size.h"
#include "tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>

static int compare_tokens(const void *left, const void *right) {
    const AddedToken *a = left, *b = right;
    const int order = memcmp(a->text.data, b->text.data, size_min(a->text.length, b->text.length));
    if (order != 0) {
        return order;
    }
    return a->text.length != b->text.length ? (a->text.length < b->text.length ? -1 : 1)
                                            : a->id - b->id;
}

void added_set_sort(AddedSet *set) {
    const AddedToken *tokens = set->tokens.data;
    const size_t count = set->tokens.size / sizeof *tokens;
    if (count > 0) {
        qsort(set->tokens.data, count, sizeof *tokens, compare_tokens);
    }
    for (size_t i = 0; i < count; i++) {
        set->is_first_byte[(uint8_t)tokens[i].text.data[0]] = true;
    }
}

static int byte_at(const AddedToken *token, size_t depth) {
    return depth < token->text.length ? (uint8_t)token->text.data[depth] : -1;
}

/* The first token in the non-empty range [low, high) whose byte at `depth` is at least `byte`. */
static size_t first_from(const AddedToken *tokens, size_t low, size_t high, size_t depth,
                         int byte) {
    if (byte_at(&tokens[low], depth) >= byte) {
        return low;
    }
    if (byte_at(&tokens[high - 1], depth) < byte) {
        return high;
    }
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (byte_at(&tokens[middle], depth) < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* The sorted array serves as a trie: each byte narrows the range of tokens that still match. */
const AddedToken *added_set_longest(const AddedSet *set, TextView text) {
    const AddedToken *tokens = set->tokens.data, *longest = NULL;
    size_t low = 0, high = set->tokens.size / sizeof *tokens;
    for (size_t depth = 0; depth < text.length && low < high; depth++) {
        const int byte = (uint8_t)text.data[depth];
        const size_t end = first_from(tokens, low, high, depth, byte + 1);
        low = first_from(tokens, low, high, depth, byte);
        high = end;
        if (low < high && tokens[low].text.length == depth + 1) {
            longest = &tokens[low];
        }
    }
    return longest;
}

static bool touches_word(TextView before, TextView after) {
    return (before.length > 0 && unicode_is_word(utf8_read_last(before).code)) ||
           (after.length > 0 && unicode_is_word(utf8_read(after.data, after.length).code));
}

bool added_filter_bars(const AddedFilter *filter, const AddedToken *token, size_t at) {
    const uint8_t barred = filter->barred_marks != NULL ? filter->barred_marks[token->id] : 0;
    for (size_t i = 0; barred > 0 && i < token->text.length; i++) {
        if (filter->marks == NULL || filter->marks[at + i] >= barred) {
            return true;
        }
    }
    return false;
}

AddedMatch added_set_find(const AddedSet *set, TextView text, size_t from,
                          const AddedFilter *filter) {
    for (size_t at = from; at < text.length; at++) {
        const AddedToken *token = set->is_first_byte[(uint8_t)text.data[at]]
                                      ? added_set_longest(set, text_slice(text, at, text.length))
                                      : NULL;
        if (token == NULL || added_filter_bars(filter, token, at)) {
            continue;
        }
        AddedMatch found = {token->id, at, at + token->text.length};
        const TextView after = text_slice(text, found.end, text.length);
        if ((token->special && !filter->with_special) ||
            ((token->match & MATCH_SINGLE_WORD) && touches_word(text_slice(text, 0, at), after))) {
            at = found.end - 1;
            continue;
        }
        if (token->match & MATCH_STRIP_LEFT) {
            found.start -= unicode_trailing(text_slice(text, from, at), unicode_is_space);
        }
        if (token->match & MATCH_STRIP_RIGHT) {
            found.end += unicode_leading(after, unicode_is_space);
        }
        return found;
    }
    return (AddedMatch){-1, text.length, text.length};
}
