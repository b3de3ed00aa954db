#include "tokenizer/token_table.h"

#include "base/size.h"

#include <math.h>
#include <string.h>
#include <time.h>

/* A merge packs three ids into 64 bits. A hash slot holds an index plus one in its low ID_BITS, and
 * some bits of the hash above them. */
#define ID_BITS 21
#define ID_MASK ((UINT32_C(1) << ID_BITS) - 1)
#define PAIR_MASK ((UINT64_C(1) << 2 * ID_BITS) - 1)
#define MAX_TEXT_BYTES (256 * MIB)

static uint64_t fold(uint64_t a, uint64_t b) {
    const __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t hash_word(uint64_t state, uint64_t word) {
    return fold(fold(state ^ word, UINT64_C(0x9e3779b97f4a7c15)), UINT64_C(0xbf58476d1ce4e5b9));
}

static uint64_t hash_text(uint64_t seed, TextView text) {
    uint64_t state = seed * (2 * text.length + 1), word;
    size_t at = 0;
    for (; at + sizeof word <= text.length; at += sizeof word) {
        memcpy(&word, text.data + at, sizeof word);
        state = hash_word(state, word) + seed;
    }
    for (word = 0; at < text.length; at++) {
        word = word << 8 | (uint8_t)text.data[at];
    }
    return hash_word(state, word);
}

static uint32_t tag_of(uint64_t hash) {
    return (uint32_t)(hash >> 32) & ~ID_MASK;
}

static int32_t index_in(uint32_t slot) {
    return (int32_t)(slot & ID_MASK) - 1;
}

void token_table_init(TokenTable *table, Ledger *ledger) {
    const Buffer empty = {.ledger = ledger};
    *table = (TokenTable){.texts = empty, .entries = empty, .merges = empty, .scores = empty};
    /* A checkpoint's author cannot know the hash seed, and so cannot choose tokens that collide. */
    struct timespec now = {0};
    (void)timespec_get(&now, TIME_UTC);
    table->seed = hash_word((uintptr_t)table, (uint64_t)now.tv_sec << 30 ^ (uint64_t)now.tv_nsec);
}

void token_table_release(TokenTable *table) {
    buffer_release(&table->texts);
    buffer_release(&table->entries);
    buffer_release(&table->merges);
    buffer_release(&table->scores);
    ledger_free(table->by_text.slots);
    ledger_free(table->by_pair.slots);
}

static snug_status index_create(Ledger *ledger, uint32_t count, HashIndex *index,
                                snug_error *error) {
    uint32_t size = 16;
    while (size < count + count / 2) {
        size *= 2;
    }
    ledger_free(index->slots);
    *index = (HashIndex){ledger_alloc(ledger, size * sizeof *index->slots), size - 1};
    return index->slots != NULL ? SNUG_OK : FAIL_MEMORY(ledger, "the vocabulary's index", error);
}

/* The slot that holds `text`, or else the free one where it belongs. */
static uint32_t *text_slot(const TokenTable *table, TextView text, uint64_t hash) {
    for (uint32_t at = (uint32_t)hash;; at++) {
        uint32_t *slot = &table->by_text.slots[at & table->by_text.mask];
        if (*slot == 0 || ((*slot & ~ID_MASK) == tag_of(hash) &&
                           text_equals(token_table_text(table, index_in(*slot)), text))) {
            return slot;
        }
    }
}

static uint32_t *pair_slot(const TokenTable *table, uint64_t pair, uint64_t hash) {
    const uint64_t *merges = table->merges.data;
    for (uint32_t at = (uint32_t)hash;; at++) {
        uint32_t *slot = &table->by_pair.slots[at & table->by_pair.mask];
        if (*slot == 0 ||
            ((*slot & ~ID_MASK) == tag_of(hash) && (merges[index_in(*slot)] & PAIR_MASK) == pair)) {
            return slot;
        }
    }
}

static void index_token(TokenTable *table, int32_t id) {
    const TextView text = token_table_text(table, id);
    if (text.length > 0) {
        const uint64_t hash = hash_text(table->seed, text);
        *text_slot(table, text, hash) = tag_of(hash) | (uint32_t)(id + 1);
        table->indexed++;
    }
}

snug_status token_table_index(TokenTable *table, snug_error *error) {
    TRY(index_create(table->texts.ledger, table->count, &table->by_text, error));
    table->indexed = 0;
    for (uint32_t id = 0; id < table->count; id++) {
        index_token(table, (int32_t)id);
    }
    return SNUG_OK;
}

snug_status token_table_set(TokenTable *table, int64_t id, TextView text, TokenType type,
                            snug_error *error) {
    if (id < 0 || id >= TOKEN_MAX_COUNT) {
        return FAIL(error, SNUG_BAD_MODEL, "a token has id %lld, outside 0 to %d", (long long)id,
                    TOKEN_MAX_COUNT - 1);
    }
    if (text.length > TOKEN_MAX_BYTES || table->texts.size > MAX_TEXT_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "token %lld has %zu bytes; the limits are %d each and %s for all",
                    (long long)id, text.length, TOKEN_MAX_BYTES, size_format(MAX_TEXT_BYTES).text);
    }
    const size_t missing = size_sub((uint64_t)id + 1, table->count) * sizeof(TokenEntry);
    void *added = buffer_extend(&table->entries, missing);
    const size_t offset = table->texts.size;
    if (added == NULL || !buffer_append(&table->texts, text.data, text.length)) {
        return FAIL_MEMORY(table->texts.ledger, "the vocabulary", error);
    }
    memset(added, 0, missing);
    table->count = (uint32_t)(table->entries.size / sizeof(TokenEntry));
    table->longest = (uint32_t)size_max(table->longest, text.length);
    *token_table_entry(table, (int32_t)id) =
        (TokenEntry){(uint32_t)offset, (uint16_t)text.length, (uint8_t)type, 0};
    if (table->by_text.slots == NULL) {
        return SNUG_OK;
    }
    if (table->indexed >= table->by_text.mask / 4 * 3) {
        return token_table_index(table, error);
    }
    index_token(table, (int32_t)id);
    return SNUG_OK;
}

int32_t token_table_find(const TokenTable *table, TextView text) {
    if (text.length > table->longest) {
        return -1;
    }
    return index_in(*text_slot(table, text, hash_text(table->seed, text)));
}

snug_status token_table_add_score(TokenTable *table, double score, snug_error *error) {
    /* Adding 0 turns -0 into 0, so that the two rank equally. */
    const float narrow = (float)score + 0.0f;
    if (isnan(score)) {
        return FAIL(error, SNUG_BAD_MODEL, "the score of token %zu is not a number",
                    table->scores.size / sizeof narrow);
    }
    return buffer_append(&table->scores, &narrow, sizeof narrow)
               ? SNUG_OK
               : FAIL_MEMORY(table->scores.ledger, "the vocabulary's scores", error);
}

float token_table_score(const TokenTable *table, int32_t id) {
    return (size_t)id < table->scores.size / sizeof(float) ? ((float *)table->scores.data)[id] : 0;
}

void token_merge_parse(TextView line, TextView *left, TextView *right) {
    const char *space = line.length > 1 ? memchr(line.data + 1, ' ', line.length - 1) : NULL;
    *left = text_slice(line, 0, space != NULL ? (size_t)(space - line.data) : line.length);
    *right = text_slice(line, size_min(left->length + 1, line.length), line.length);
}

snug_status token_table_add_merge(TokenTable *table, TextView left, TextView right,
                                  snug_error *error) {
    char joined[TOKEN_MAX_BYTES];
    if (left.length + right.length > sizeof joined) {
        return SNUG_OK;
    }
    memcpy(joined, left.data, left.length);
    memcpy(joined + left.length, right.data, right.length);
    const int32_t merged = token_table_find(table, (TextView){joined, left.length + right.length});
    const int32_t first = token_table_find(table, left), second = token_table_find(table, right);
    if (first < 0 || second < 0 || merged < 0) {
        return SNUG_OK;
    }
    if (token_table_merge_count(table) == TOKEN_MAX_COUNT) {
        return FAIL(error, SNUG_BAD_MODEL, "there are more than %d merges", TOKEN_MAX_COUNT);
    }
    const uint64_t packed =
        (uint64_t)first | (uint64_t)second << ID_BITS | (uint64_t)merged << 2 * ID_BITS;
    return buffer_append(&table->merges, &packed, sizeof packed)
               ? SNUG_OK
               : FAIL_MEMORY(table->merges.ledger, "the vocabulary's merges", error);
}

uint32_t token_table_merge_count(const TokenTable *table) {
    return (uint32_t)(table->merges.size / sizeof(uint64_t));
}

TokenMerge token_table_merge(const TokenTable *table, uint32_t rank) {
    const uint64_t packed = ((const uint64_t *)table->merges.data)[rank];
    return (TokenMerge){(int32_t)(packed & ID_MASK), (int32_t)(packed >> ID_BITS & ID_MASK),
                        (int32_t)(packed >> 2 * ID_BITS)};
}

int32_t token_table_find_merge(const TokenTable *table, int32_t left, int32_t right) {
    const uint64_t pair = (uint64_t)left | (uint64_t)right << ID_BITS;
    return index_in(*pair_slot(table, pair, hash_word(table->seed, pair)));
}

static void trim(Buffer *array) {
    void *smaller = array->size > 0 ? ledger_resize(array->ledger, array->data, array->size) : NULL;
    if (smaller != NULL) {
        array->data = smaller;
        array->capacity = array->size;
    }
}

snug_status token_table_finish(TokenTable *table, snug_error *error) {
    trim(&table->texts);
    trim(&table->entries);
    trim(&table->merges);
    trim(&table->scores);
    const uint32_t count = token_table_merge_count(table);
    TRY(index_create(table->merges.ledger, count, &table->by_pair, error));
    for (uint32_t rank = 0; rank < count; rank++) {
        const uint64_t pair = ((const uint64_t *)table->merges.data)[rank] & PAIR_MASK;
        const uint64_t hash = hash_word(table->seed, pair);
        *pair_slot(table, pair, hash) = tag_of(hash) | (rank + 1);
    }
    return SNUG_OK;
}
