#include "tokenizer/bpe.h"

#include "base/size.h"

#include <stdio.h>
#include <string.h>

#define NO_RANK UINT32_MAX
/* The best merge is found by a min-tree whose leaves each cover this many symbols of a word. */
#define LEAF_SYMBOLS 16

typedef struct Symbol {
    int32_t id;     /* -1 for a character that is not in the vocabulary */
    uint32_t rank;  /* the rank of the merge with the next symbol, or NO_RANK */
    uint32_t start; /* byte offset in the word */
    /* Index distances to the previous and next live symbols; a token's length limit bounds them. */
    uint16_t back, forward;
} Symbol;

/* The state of merging one word. `tree` is a tournament tree, whose root is the best merge. */
typedef struct Merger {
    const BpeModel *model;
    TextView word;
    Symbol *symbols;
    size_t count;
    uint64_t *tree; /* each node is rank << 32 | symbol index; the root is node 1 */
    size_t leaves;
} Merger;

/* Returns the id of `text`, or -1. SentencePiece allows only normal and user-defined tokens. */
static int32_t find_mergeable(const BpeModel *model, TextView text) {
    const int32_t id = token_table_find(&model->table, text);
    if (id < 0 || !model->by_score) {
        return id;
    }
    const TokenType type = token_table_entry(&model->table, id)->type;
    return type == TOKEN_NORMAL || type == TOKEN_USER_DEFINED ? id : -1;
}

void bpe_prepare(BpeModel *model) {
    char name[8];
    for (int32_t code = 0; code < BYTE_ALPHABET_END; code++) {
        model->character_ids[code] =
            find_mergeable(model, (TextView){name, utf8_write(code, name)});
    }
    const TextView mark = TEXT_LITERAL(SPACE_MARK);
    const bool has_mark = find_mergeable(model, mark) >= 0;
    for (unsigned byte = 0; byte < 256; byte++) {
        (void)snprintf(name, sizeof name, "<0x%02X>", byte);
        const int32_t id = token_table_find(&model->table, text_of(name));
        model->byte_ids[byte] = model->byte_fallback ? id : -1;
        if (model->byte_ids[byte] >= 0) {
            token_table_entry(&model->table, id)->type = TOKEN_BYTE;
        }
        model->ends_word[byte] = has_mark;
    }
    for (uint32_t id = 0; has_mark && id < model->table.count; id++) {
        const TextView text = token_table_text(&model->table, (int32_t)id);
        for (size_t at = 1; at < text.length; at++) {
            if (text.data[at] == mark.data[0] &&
                text_starts_with(text_slice(text, at, text.length), mark)) {
                model->ends_word[(uint8_t)text.data[at - 1]] = false;
            }
        }
    }
}

/* If `ids[0]` is -1, replaces it with the character's byte tokens, or else with the unknown token.
 * Returns how many ids the character has now, which is 0 to 4. */
static inline size_t replace_unknown(const BpeModel *model, TextView character, bool *after_unknown,
                                     int32_t *ids) {
    if (ids[0] >= 0) {
        *after_unknown = false;
        return 1;
    }
    size_t count = 0;
    while (count < character.length &&
           (ids[count] = model->byte_ids[(uint8_t)character.data[count]]) >= 0) {
        count++;
    }
    const bool fused = *after_unknown && model->fuse_unknown;
    *after_unknown = count < character.length;
    if (!*after_unknown) {
        return count;
    }
    ids[0] = model->unknown;
    return model->unknown >= 0 && !fused;
}

/* Makes a symbol of each character. Hugging Face's `tokenizers` replaces unknown characters here,
 * before merging, while SentencePiece does so afterwards. */
static bool split_characters(const BpeModel *model, TextView word, Buffer *symbols) {
    bool after_unknown = false;
    for (size_t at = 0; at < word.length;) {
        const Utf8Char next = utf8_read(word.data + at, word.length - at);
        const TextView character = {word.data + at, next.length};
        int32_t ids[4] = {(uint32_t)next.code < BYTE_ALPHABET_END
                              ? model->character_ids[next.code]
                              : find_mergeable(model, character)};
        const size_t count =
            model->by_score ? 1 : replace_unknown(model, character, &after_unknown, ids);
        Symbol *added = buffer_extend(symbols, count * sizeof *added);
        if (added == NULL) {
            return false;
        }
        for (size_t i = 0; i < count; i++) {
            added[i] = (Symbol){ids[i], NO_RANK, (uint32_t)at, 1, 1};
        }
        at += next.length;
    }
    return true;
}

static size_t next_of(const Merger *merger, size_t at) {
    return at + merger->symbols[at].forward;
}

static TextView text_through(const Merger *merger, size_t first, size_t last) {
    const size_t after = next_of(merger, last);
    return text_slice(merger->word, merger->symbols[first].start,
                      after < merger->count ? merger->symbols[after].start : merger->word.length);
}

/* Maps a float's bits to a rank, so that a higher score gives a lower rank. */
static uint32_t rank_of_score(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : INT32_MAX - bits;
}

static uint32_t rank_at(const Merger *merger, size_t at) {
    const TokenTable *table = &merger->model->table;
    const size_t next = next_of(merger, at);
    if (next == merger->count) {
        return NO_RANK;
    }
    if (!merger->model->by_score) {
        return (uint32_t)token_table_find_merge(table, merger->symbols[at].id,
                                                merger->symbols[next].id);
    }
    const int32_t id = find_mergeable(merger->model, text_through(merger, at, next));
    return id < 0 ? NO_RANK : rank_of_score(token_table_score(table, id));
}

static uint64_t best_of_leaf(const Merger *merger, size_t leaf) {
    const size_t end = size_min((leaf + 1) * LEAF_SYMBOLS, merger->count);
    uint64_t best = UINT64_MAX;
    for (size_t at = leaf * LEAF_SYMBOLS; at < end; at++) {
        best = size_min(best, (uint64_t)merger->symbols[at].rank << 32 | at);
    }
    return best;
}

static void update_leaf(Merger *merger, size_t leaf) {
    size_t node = merger->leaves + leaf;
    merger->tree[node] = best_of_leaf(merger, leaf);
    for (node /= 2; node > 0; node /= 2) {
        merger->tree[node] = size_min(merger->tree[2 * node], merger->tree[2 * node + 1]);
    }
}

static void merge_at(Merger *merger, size_t at) {
    const size_t right = next_of(merger, at);
    Symbol *left = &merger->symbols[at];
    left->id = merger->model->by_score
                   ? find_mergeable(merger->model, text_through(merger, at, right))
                   : token_table_merge(&merger->model->table, left->rank).merged;
    left->forward += merger->symbols[right].forward;
    if (next_of(merger, at) < merger->count) {
        merger->symbols[next_of(merger, at)].back = left->forward;
    }
    merger->symbols[right].rank = NO_RANK;
    left->rank = rank_at(merger, at);
    const size_t before = at > 0 ? at - left->back : at;
    if (before != at) {
        merger->symbols[before].rank = rank_at(merger, before);
    }
    update_leaf(merger, at / LEAF_SYMBOLS);
    if (before / LEAF_SYMBOLS != at / LEAF_SYMBOLS) {
        update_leaf(merger, before / LEAF_SYMBOLS);
    }
    if (right / LEAF_SYMBOLS != at / LEAF_SYMBOLS) {
        update_leaf(merger, right / LEAF_SYMBOLS);
    }
}

static void merge_all(Merger *merger) {
    for (size_t at = 0; at < merger->count; at++) {
        merger->symbols[at].rank = rank_at(merger, at);
    }
    for (size_t node = 2 * merger->leaves - 1; node > 0; node--) {
        merger->tree[node] = node >= merger->leaves
                                 ? best_of_leaf(merger, node - merger->leaves)
                                 : size_min(merger->tree[2 * node], merger->tree[2 * node + 1]);
    }
    while (merger->tree[1] >> 32 != NO_RANK) {
        merge_at(merger, (uint32_t)merger->tree[1]);
    }
}

static bool append_ids(const Merger *merger, Buffer *out) {
    bool after_unknown = false;
    for (size_t at = 0; at < merger->count; at = next_of(merger, at)) {
        int32_t ids[4] = {merger->symbols[at].id};
        const size_t count =
            replace_unknown(merger->model, text_through(merger, at, at), &after_unknown, ids);
        if (!buffer_append(out, ids, count * sizeof *ids)) {
            return false;
        }
    }
    return true;
}

static bool encode_part(const BpeModel *model, TextView part, BpeScratch *scratch, Buffer *ids) {
    scratch->symbols.size = scratch->tree.size = 0;
    if (!split_characters(model, part, &scratch->symbols)) {
        return false;
    }
    Merger merger = {.model = model, .word = part, .symbols = scratch->symbols.data};
    merger.count = scratch->symbols.size / sizeof(Symbol);
    merger.leaves = merger.count / LEAF_SYMBOLS + 1;
    merger.tree = buffer_extend(&scratch->tree, 2 * merger.leaves * sizeof *merger.tree);
    if (merger.tree == NULL) {
        return false;
    }
    merge_all(&merger);
    return append_ids(&merger, ids);
}

bool bpe_encode(const BpeModel *model, TextView word, BpeScratch *scratch, Buffer *ids) {
    const int32_t whole = model->ignore_merges ? find_mergeable(model, word) : -1;
    if (whole >= 0 && !token_is_special(token_table_entry(&model->table, whole))) {
        return buffer_append(ids, &whole, sizeof whole);
    }
    /* SentencePiece treats a whole text as one word. Encoding it in parts, cut at the spaces that
     * no merge can cross, keeps the scratch buffers small. */
    size_t start = 0;
    for (size_t at = 1; at < word.length; at++) {
        if (word.data[at] == SPACE_MARK[0] && model->ends_word[(uint8_t)word.data[at - 1]] &&
            text_starts_with(text_slice(word, at, word.length), TEXT_LITERAL(SPACE_MARK))) {
            if (!encode_part(model, text_slice(word, start, at), scratch, ids)) {
                return false;
            }
            start = at;
        }
    }
    return encode_part(model, text_slice(word, start, word.length), scratch, ids);
}

void bpe_encode_short(const BpeModel *model, TextView word, Buffer *ids) {
    Symbol symbols[BPE_SHORT_WORD_BYTES];
    uint64_t tree[2 * (BPE_SHORT_WORD_BYTES / LEAF_SYMBOLS + 1)];
    BpeScratch scratch = {{.data = symbols, .capacity = sizeof symbols},
                          {.data = tree, .capacity = sizeof tree}};
    (void)bpe_encode(model, word, &scratch, ids);
}
