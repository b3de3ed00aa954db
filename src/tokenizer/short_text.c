/* Splits a short text into tokens without allocating. The tokenizer's own steps do allocate, so two
 * rules stand in for them. The rest of a usual split is in the merges, none of which spans words.
 */
#include <string.h>

#include "base/size.h"
#include "tokenizer/internal.h"

/* A space takes three bytes as SPACE_MARK, and another byte two in GPT-2's byte alphabet. The
 * buffers here never outgrow their arrays, and so need no ledger. */
#define MAX_SPELLED_BYTES (3 * SHORT_TEXT_MAX_BYTES)
_Static_assert(MAX_SPELLED_BYTES <= BPE_SHORT_WORD_BYTES, "any word must be short");
_Static_assert(MAX_SPELLED_BYTES <= SHORT_TEXT_MAX_TOKENS, "each byte may become a token");

static bool is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t';
}

static bool is_letter(char byte) {
    return ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || (uint8_t)byte >= 0x80;
}

static bool is_symbol(char byte) {
    return !is_space(byte) && !is_letter(byte) && (byte < '0' || byte > '9');
}

/* Falcon cuts symbols off first, and so has no token for a space and a quote. */
static bool joins_spaces_to_symbols(const Tokenizer *tokenizer) {
    return token_table_find(&tokenizer->model.table, TEXT_LITERAL("Ġ\"")) >= 0;
}

/* The last of several spaces starts a word, and so does a letter after a run of symbols. */
static bool starts_word(const Tokenizer *tokenizer, TextView text, size_t at) {
    const char *here = text.data + at;
    if (*here == ' ') {
        return at + 1 < text.length && !is_space(here[1]) &&
               (!is_symbol(here[1]) || joins_spaces_to_symbols(tokenizer));
    }
    return is_letter(*here) && at >= 2 && is_symbol(here[-1]) &&
           (is_symbol(here[-2]) || here[-2] == ' ');
}

static void encode_word(const Tokenizer *tokenizer, TextView word, Buffer *ids) {
    char room[MAX_SPELLED_BYTES];
    Buffer spelled = {.data = room, .capacity = sizeof room};
    if (tokenizer->byte_level) {
        (void)byte_alphabet_spell(word, &spelled);
    }
    for (size_t at = 0; !tokenizer->byte_level && at < word.length; at++) {
        const TextView byte = tokenizer->marks_spaces && word.data[at] == ' '
                                  ? TEXT_LITERAL(SPACE_MARK)
                                  : text_slice(word, at, at + 1);
        (void)buffer_append(&spelled, byte.data, byte.length);
    }
    if (utf8_is_valid(buffer_text(&spelled))) {
        bpe_encode_short(&tokenizer->model, buffer_text(&spelled), ids);
    }
}

static const AddedToken *added_token_at(const Tokenizer *tokenizer, TextView text) {
    const AddedToken *raw = added_set_longest(&tokenizer->raw_tokens, text);
    return raw != NULL ? raw : added_set_longest(&tokenizer->late_tokens, text);
}

size_t tokenizer_encode_short(const Tokenizer *tokenizer, TextView text,
                              int32_t ids[SHORT_TEXT_MAX_TOKENS]) {
    Buffer found = {.data = ids, .capacity = SHORT_TEXT_MAX_TOKENS * sizeof *ids};
    size_t start = 0;
    for (size_t at = 0; at < text.length; at++) {
        const AddedToken *added = added_token_at(tokenizer, text_slice(text, at, text.length));
        if (at > start &&
            (added != NULL || (tokenizer->byte_level && starts_word(tokenizer, text, at)))) {
            encode_word(tokenizer, text_slice(text, start, at), &found);
            start = at;
        }
        if (added != NULL) {
            (void)buffer_append(&found, &added->id, sizeof added->id);
            start = at + added->text.length;
            at = start - 1;
        }
    }
    if (start < text.length) {
        encode_word(tokenizer, text_slice(text, start, text.length), &found);
    }
    return found.size / sizeof *ids;
}
