/* SentencePiece's normaliser: a table of replacements, then its rules for spaces. */
#include "tokenizer/pipeline/pipeline.h"

#include <string.h>

#include "tokenizer/unicode.h"

/* The most bytes that a normalisation rule matches or writes. This also bounds a cyclic trie. */
#define MAX_RULE_BYTES 256

static bool are_short(TextView texts) {
    size_t length = 0;
    for (size_t at = 0; at < texts.length && length <= MAX_RULE_BYTES; at++) {
        length = texts.data[at] == '\0' ? 0 : length + 1;
    }
    return length <= MAX_RULE_BYTES;
}

/* `map` holds a 32-bit byte count, a Darts-clone trie of that size, and NUL-ended replacements. */
snug_status piece_normalizer_set_map(PieceNormalizer *rules, TextView map, snug_error *error) {
    uint32_t trie_bytes = 0;
    if (map.length > sizeof trie_bytes) {
        memcpy(&trie_bytes, map.data, sizeof trie_bytes);
        map = text_slice(map, sizeof trie_bytes, map.length);
    }
    if (trie_bytes > 0 && trie_bytes < map.length) {
        rules->trie = text_slice(map, 0, trie_bytes);
        rules->replacements = text_slice(map, trie_bytes, map.length);
        if (map.data[map.length - 1] == '\0' && are_short(rules->replacements) &&
            utf8_is_valid(rules->replacements)) {
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "its normalisation table is damaged");
}

/* Reads a node of the trie. An index out of range gives one that matches no byte. */
static uint32_t unit_at(TextView trie, size_t index) {
    uint32_t unit = UINT32_MAX;
    if (index < trie.length / sizeof unit) {
        memcpy(&unit, trie.data + index * sizeof unit, sizeof unit);
    }
    return unit;
}

static uint32_t offset_of(uint32_t unit) {
    return (unit >> 10) << ((unit & 0x200) >> 6);
}

static bool is_inside_character(TextView text, size_t at) {
    return at < text.length && utf8_continues(text.data[at]);
}

/* Returns how many bytes at the start of `text` turn into `*replacement`. */
static size_t replace_start(const PieceNormalizer *rules, TextView text, TextView *replacement) {
    const AddedToken *exempt = added_set_longest(rules->exempt, text);
    size_t length = exempt != NULL ? exempt->text.length : utf8_read(text.data, text.length).length;
    *replacement = text_slice(text, 0, length);
    size_t node = offset_of(unit_at(rules->trie, 0));
    for (size_t at = 0; exempt == NULL && at < text.length && at < MAX_RULE_BYTES; at++) {
        node ^= (uint8_t)text.data[at];
        const uint32_t unit = unit_at(rules->trie, node);
        if ((unit & 0x800000ff) != (uint8_t)text.data[at]) {
            break;
        }
        node ^= offset_of(unit);
        const uint32_t target = unit & 0x100 ? unit_at(rules->trie, node) & INT32_MAX : INT32_MAX;
        if (target < rules->replacements.length && !is_inside_character(text, at + 1) &&
            !is_inside_character(rules->replacements, target)) {
            length = at + 1;
            *replacement = text_of(rules->replacements.data + target);
        }
    }
    return length;
}

static bool append_escaped(Buffer *out, TextView text) {
    bool fits = true;
    for (size_t at = 0; fits && at < text.length; at++) {
        fits = text.data[at] == ' ' ? buffer_append(out, SPACE_MARK, strlen(SPACE_MARK))
                                    : buffer_append(out, text.data + at, 1);
    }
    return fits;
}

bool piece_normalize(const PieceNormalizer *rules, TextView text, bool add_prefix, Buffer *out) {
    bool fits = append_escaped(out, text_of(add_prefix ? " " : ""));
    bool skip_spaces = rules->squeeze_spaces;
    for (size_t at = 0; fits && at < text.length;) {
        TextView next;
        at += replace_start(rules, text_slice(text, at, text.length), &next);
        while (skip_spaces && next.length > 0 && next.data[0] == ' ') {
            next = text_slice(next, 1, next.length);
        }
        if (next.length > 0) {
            fits = append_escaped(out, next);
            skip_spaces = rules->squeeze_spaces && next.data[next.length - 1] == ' ';
        }
    }
    const size_t mark = strlen(SPACE_MARK);
    while (rules->squeeze_spaces && out->size >= mark &&
           memcmp((char *)out->data + out->size - mark, SPACE_MARK, mark) == 0) {
        out->size -= mark;
    }
    return fits;
}
