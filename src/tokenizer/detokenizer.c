#include "tokenizer/tokenizer_parts.h"

#include <stdlib.h>
#include <string.h>

/* Each byte of a token, and the unfinished character before it, may become a U+FFFD. */
size_t detokenizer_max_bytes(const Tokenizer *tokenizer) {
    return ((size_t)tokenizer->model.table.longest + 1) * strlen(UTF8_REPLACEMENT);
}

size_t detokenizer_finish(Detokenizer *stream, char *out) {
    const size_t length = stream->pending_count > 0 ? utf8_write(0xfffd, out) : 0;
    stream->pending_count = 0;
    return length;
}

static size_t push_byte(Detokenizer *stream, uint8_t byte, char *out) {
    const bool is_added_space = stream->at_start && stream->tokenizer->drops_first_space;
    stream->at_start = false;
    if (is_added_space && byte == ' ') {
        return 0;
    }
    stream->pending[stream->pending_count++] = byte;
    const Utf8Char next = utf8_read((const char *)stream->pending, stream->pending_count);
    if (next.code == UTF8_CUT_OFF) {
        return 0;
    }
    const bool byte_is_left = next.length < stream->pending_count;
    const size_t written = utf8_write(next.code < 0 ? 0xfffd : next.code, out);
    stream->pending_count = 0;
    return byte_is_left ? written + push_byte(stream, byte, out + written) : written;
}

static bool is_in_byte_alphabet(TextView text) {
    for (size_t at = 0; at < text.length;) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        if (byte_alphabet_decode(next.code) < 0) {
            return false;
        }
        at += next.length;
    }
    return true;
}

/* The byte that a token spelled <0xNN> stands for, or -1. */
static int fallback_byte(const TokenEntry *entry, TextView text) {
    if (entry->type != TOKEN_BYTE || text.length != strlen("<0xNN>")) {
        return -1;
    }
    const char digits[] = {text.data[3], text.data[4], '\0'};
    return (int)strtol(digits, NULL, 16);
}

size_t tokenizer_spell(const Tokenizer *tokenizer, int32_t token, char *out) {
    const TokenTable *table = &tokenizer->model.table;
    if (token < 0 || (uint32_t)token >= table->count) {
        return 0;
    }
    const TokenEntry *entry = token_table_entry(table, token);
    if (entry->type == TOKEN_UNUSED) {
        return 0;
    }
    const TextView text = token_table_text(table, token);
    const int fallback = fallback_byte(entry, text);
    if (fallback >= 0) {
        *out = (char)fallback;
        return 1;
    }
    const bool in_alphabet =
        tokenizer->byte_level && entry->match == 0 && is_in_byte_alphabet(text);
    const bool has_marks = tokenizer->marks_spaces && !token_is_special(entry);
    size_t written = 0;
    for (size_t at = 0; at < text.length;) {
        const TextView rest = text_slice(text, at, text.length);
        Utf8Char next = {(uint8_t)rest.data[0], 1};
        if (in_alphabet) {
            next = utf8_read(rest.data, rest.length);
            next.code = byte_alphabet_decode(next.code);
        } else if (has_marks && text_starts_with(rest, TEXT_LITERAL(SPACE_MARK))) {
            next = (Utf8Char){' ', sizeof SPACE_MARK - 1};
        }
        out[written++] = (char)next.code;
        at += next.length;
    }
    return written;
}

size_t detokenizer_push(Detokenizer *stream, int32_t token, char *out) {
    char bytes[TOKEN_MAX_BYTES];
    const size_t length = tokenizer_spell(stream->tokenizer, token, bytes);
    if (length > 0 && !stream->show_special &&
        token_is_special(token_table_entry(&stream->tokenizer->model.table, token))) {
        return 0;
    }
    size_t written = 0;
    for (size_t i = 0; i < length; i++) {
        written += push_byte(stream, (uint8_t)bytes[i], out + written);
    }
    return written;
}
