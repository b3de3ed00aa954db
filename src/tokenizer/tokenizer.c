/* Encodes text, which the pipeline splits into words for BPE, and decodes tokens. */
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "tokenizer/internal.h"

void tokenizer_free(Tokenizer *tokenizer) {
    if (tokenizer != NULL) {
        token_table_release(&tokenizer->model.table);
        pipeline_release(&tokenizer->pipeline);
        buffer_release(&tokenizer->raw_tokens.tokens);
        buffer_release(&tokenizer->late_tokens.tokens);
        ledger_free(tokenizer);
    }
}

const char *tokenizer_kind(const Tokenizer *tokenizer) {
    return tokenizer->byte_level     ? "byte-level BPE"
           : tokenizer->marks_spaces ? "SentencePiece BPE"
                                     : "BPE";
}

uint32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->model.table.count;
}

typedef struct WordEncoder {
    const BpeModel *model;
    BpeScratch scratch;
    Buffer *ids;
    const uint8_t *barred_marks;
} WordEncoder;

/* Whether the ids from byte offset `from_byte` on include a guarded chat marker, such as <think>. A
 * few vocabularies' merges can build one out of ordinary text. */
static bool made_barred_token(const WordEncoder *encoder, size_t from_byte) {
    const int32_t *ids = encoder->ids->data;
    const size_t count = encoder->barred_marks != NULL ? encoder->ids->size / sizeof *ids : 0;
    for (size_t i = from_byte / sizeof *ids; i < count; i++) {
        if (encoder->barred_marks[ids[i]] > 0 && ids[i] != encoder->model->unknown) {
            return true;
        }
    }
    return false;
}

static bool encode_characters(WordEncoder *encoder, TextView word) {
    bool fits = true;
    for (size_t at = 0, end; fits && at < word.length; at = end) {
        end = at + utf8_read(word.data + at, word.length - at).length;
        fits =
            bpe_encode(encoder->model, text_slice(word, at, end), &encoder->scratch, encoder->ids);
    }
    return fits;
}

static snug_status encode_word(void *user, TextView word, snug_error *error) {
    WordEncoder *encoder = user;
    if (word.length > INT32_MAX) {
        return FAIL(error, SNUG_BAD_USAGE, "the text has %s in one piece; the limit is 2 GiB",
                    size_format(word.length).text);
    }
    const size_t size_before = encoder->ids->size;
    bool fits = bpe_encode(encoder->model, word, &encoder->scratch, encoder->ids);
    if (fits && made_barred_token(encoder, size_before)) {
        encoder->ids->size = size_before;
        fits = encode_characters(encoder, word);
    }
    return fits ? SNUG_OK : FAIL_MEMORY(encoder->ids->ledger, "tokenizing", error);
}

snug_status tokenizer_encode_filtered(const Tokenizer *tokenizer, TextView text,
                                      PipelineOutput output, snug_error *error) {
    const Buffer empty = {.ledger = output.ids->ledger};
    WordEncoder encoder = {
        &tokenizer->model, {empty, empty}, output.ids, output.late_filter.barred_marks};
    output.word = encode_word;
    output.user = &encoder;
    const snug_status status =
        pipeline_run(&tokenizer->pipeline, 0, tokenizer->pipeline.count, text, &output, error);
    buffer_release(&encoder.scratch.symbols);
    buffer_release(&encoder.scratch.tree);
    return status;
}

static snug_status append_affix(const TokenAffix *affix, unsigned flags, Buffer *ids,
                                snug_error *error) {
    const bool fits = (flags & SNUG_TOKENIZE_NO_BOS) ||
                      buffer_append(ids, affix->ids, affix->count * sizeof *affix->ids);
    return fits ? SNUG_OK : FAIL_MEMORY(ids->ledger, "tokenizing", error);
}

snug_status tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length,
                             unsigned flags, Buffer *tokens, snug_error *error) {
    const AddedFilter filter = {.with_special = !(flags & SNUG_TOKENIZE_NO_SPECIAL)};
    const PipelineOutput output = {.ids = tokens, .first_filter = filter, .late_filter = filter};
    TRY(append_affix(&tokenizer->before, flags, tokens, error));
    TextView input = {text, length};
    Buffer repaired = {.ledger = tokens->ledger};
    bool fits = true;
    if (!utf8_is_valid(input)) {
        fits = unicode_repair(input, &repaired);
        input = buffer_text(&repaired);
    }
    const snug_status status = fits ? tokenizer_encode_filtered(tokenizer, input, output, error)
                                    : FAIL_MEMORY(tokens->ledger, "tokenizing", error);
    buffer_release(&repaired);
    return status == SNUG_OK ? append_affix(&tokenizer->after, flags, tokens, error) : status;
}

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

static bool is_in_byte_alphabet(int32_t code) {
    return byte_alphabet_decode(code) >= 0;
}

size_t tokenizer_spell(const Tokenizer *tokenizer, int32_t token, char *out) {
    const TokenTable *table = &tokenizer->model.table;
    if ((uint32_t)token >= table->count || token_table_entry(table, token)->type == TOKEN_UNUSED) {
        return 0;
    }
    const TokenEntry *entry = token_table_entry(table, token);
    const TextView text = token_table_text(table, token);
    if (entry->type == TOKEN_BYTE && text.length == strlen("<0xNN>")) {
        const char digits[] = {text.data[3], text.data[4], '\0'};
        *out = (char)strtol(digits, NULL, 16);
        return 1;
    }
    const bool in_alphabet = tokenizer->byte_level && entry->match == 0 &&
                             unicode_leading(text, is_in_byte_alphabet) == text.length;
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
