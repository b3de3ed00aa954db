#include "grammar/token_trie.h"

#include "base/size.h"
#include "tokenizer/internal.h"

#include <math.h>
#include <string.h>

#define SHORT_TAIL 16 /* token suffixes are copied at least this long, as a fixed size is fast */

typedef struct TrieEntry {
    uint32_t token;
    uint8_t length, shared; /* `shared` bytes are the same as the previous entry's */
    uint8_t plain_from; /* from this offset on, all characters are whole and have a plain_class */
    uint8_t classes;    /* the plain_class bits of the characters from `plain_from` on */
} TrieEntry;

typedef struct Spellings {
    Buffer bytes;
    uint32_t *starts; /* each token's offset in `bytes` */
} Spellings;

static TextView spelling_of(const Spellings *all, const TrieEntry *entry) {
    return (TextView){(const char *)all->bytes.data + all->starts[entry->token], entry->length};
}

static TrieEntry make_entry(uint32_t token, TextView text) {
    TrieEntry entry = {.token = token, .length = text.length};
    for (size_t at = 0; at < text.length;) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        const uint8_t class = plain_class(next.code);
        at += next.length;
        entry.plain_from = class == 0 ? at : entry.plain_from;
        entry.classes = class == 0 ? 0 : entry.classes | class;
    }
    return entry;
}

static unsigned sort_key(const Spellings *all, const TrieEntry *entry, size_t depth) {
    return depth < entry->length ? 1 + (uint8_t)spelling_of(all, entry).data[depth] : 0;
}

/* An in-place binary radix sort. qsort is much slower here, and takes memory that no ledger sees.
 * Recursing only into the smaller part bounds the stack. */
static void sort(const Spellings *all, TrieEntry *entries, size_t count, size_t depth) {
    while (count > 1) {
        unsigned some = 0, every = ~0U;
        for (size_t i = 0; i < count; i++) {
            some |= sort_key(all, &entries[i], depth);
            every &= sort_key(all, &entries[i], depth);
        }
        if (some == 0) {
            return;
        }
        if (some == every) {
            depth++;
            continue;
        }
        const unsigned bit = 1U << (31 - __builtin_clz(some ^ every));
        size_t low = 0;
        for (size_t i = 0; i < count; i++) {
            if ((sort_key(all, &entries[i], depth) & bit) == 0) {
                const TrieEntry moved = entries[i];
                entries[i] = entries[low];
                entries[low++] = moved;
            }
        }
        const bool low_is_smaller = low < count - low;
        sort(all, low_is_smaller ? entries : entries + low, size_min(low, count - low), depth);
        entries += low_is_smaller ? low : 0;
        count = size_max(low, count - low);
    }
}

static bool spell_all(const Tokenizer *tokenizer, TokenTrie *trie, Spellings *all) {
    const uint32_t size = tokenizer_size(tokenizer);
    const size_t longest = detokenizer_max_bytes(tokenizer);
    TrieEntry *entries = buffer_extend(&trie->entries, size * sizeof *entries);
    all->starts = ledger_alloc(all->bytes.ledger, size * sizeof *all->starts);
    for (uint32_t token = 0, others = size; token < size; token++) {
        char *text = buffer_extend(&all->bytes, longest);
        if (entries == NULL || all->starts == NULL || text == NULL) {
            return false;
        }
        size_t length = tokenizer_spell(tokenizer, (int32_t)token, text);
        trie->longest = size_max(trie->longest, length);
        if (length > TRIE_MAX_BYTES ||
            token_is_special(token_table_entry(&tokenizer->model.table, (int32_t)token))) {
            length = 0;
        }
        all->starts[token] = all->bytes.size - longest;
        all->bytes.size -= longest - length;
        entries[length > 0 ? trie->count++ : --others] =
            make_entry(token, (TextView){text, length});
    }
    return true;
}

static bool keep_tails(TokenTrie *trie, const Spellings *all) {
    TrieEntry *entries = trie->entries.data;
    TextView before = TEXT_LITERAL("");
    size_t bytes = SHORT_TAIL;
    for (TrieEntry *entry = entries; entry < entries + trie->count; entry++) {
        const TextView text = spelling_of(all, entry);
        while (entry->shared < size_min(before.length, text.length) &&
               before.data[entry->shared] == text.data[entry->shared]) {
            entry->shared++;
        }
        bytes += entry->length - entry->shared;
        before = text;
    }
    char *tail = buffer_extend(&trie->tails, bytes);
    for (TrieEntry *entry = entries; tail != NULL && entry < entries + trie->count; entry++) {
        memcpy(tail, spelling_of(all, entry).data + entry->shared, entry->length - entry->shared);
        tail += entry->length - entry->shared;
    }
    return tail != NULL;
}

snug_status token_trie_build(Ledger *ledger, const Tokenizer *tokenizer, TokenTrie *trie,
                             snug_error *error) {
    *trie = (TokenTrie){.entries.ledger = ledger, .tails.ledger = ledger};
    Spellings all = {.bytes.ledger = ledger};
    bool built = spell_all(tokenizer, trie, &all) && all.bytes.data != NULL;
    if (built) {
        sort(&all, trie->entries.data, trie->count, 0);
        built = keep_tails(trie, &all);
    }
    buffer_release(&all.bytes);
    ledger_free(all.starts);
    return built ? SNUG_OK : FAIL_MEMORY(ledger, "the sorted vocabulary", error);
}

void token_trie_release(TokenTrie *trie) {
    buffer_release(&trie->entries);
    buffer_release(&trie->tails);
}

typedef struct TrieWalk {
    const TrieReader *reader;
    size_t known; /* the reader's states are valid for this many bytes of `text` */
    uint8_t text[TRIE_MAX_BYTES + SHORT_TAIL];
    FreeRun runs[TRIE_MAX_BYTES + 1];
} TrieWalk;

/* Whether the reader accepts the token. If not, `walk->known` is the offset of the refused byte. */
static bool accepts(TrieWalk *walk, const TrieEntry *entry) {
    const TrieReader *reader = walk->reader;
    size_t at = size_min(walk->known, entry->shared);
    while (at < entry->length &&
           (at < entry->plain_from || entry->length - at > walk->runs[at].length ||
            (entry->classes & ~walk->runs[at].classes) != 0)) {
        if (!reader->push(reader->states, at, walk->text[at])) {
            walk->known = at;
            return false;
        }
        at++;
        walk->runs[at] = reader->run_after(reader->states, at);
    }
    walk->known = at;
    return true;
}

bool token_trie_mask(const TokenTrie *trie, const TrieReader *reader, float *logits,
                     uint32_t count) {
    const TrieEntry *entries = trie->entries.data;
    const uint32_t size = trie->entries.size / sizeof *entries;
    const uint8_t *tail = trie->tails.data;
    TrieWalk walk = {.reader = reader, .runs = {reader->run_after(reader->states, 0)}};
    bool any = false, refused = false;
    for (uint32_t i = 0; i < size; i++) {
        const TrieEntry *entry = &entries[i];
        const size_t tail_length = entry->length - entry->shared;
        refused = i >= trie->count || (refused && entry->shared > walk.known);
        if (!refused) {
            memcpy(walk.text + entry->shared, tail, SHORT_TAIL);
            if (tail_length > SHORT_TAIL) {
                memcpy(walk.text + entry->shared, tail, tail_length);
            }
            refused = !accepts(&walk, entry);
        }
        tail += tail_length;
        if (entry->token < count) {
            any = any || !refused;
            if (refused) {
                logits[entry->token] = -INFINITY;
            }
        }
    }
    for (uint32_t token = size; token < count; token++) {
        logits[token] = -INFINITY;
    }
    return any;
}
