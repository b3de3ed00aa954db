/* Text to ids: the pipeline cuts it into words, and BPE encodes each. */
#include "base/size.h"
#include "tokenizer/tokenizer_parts.h"

typedef struct WordEncoder {
    const BpeModel *model;
    BpeScratch scratch;
    Buffer *ids;
    const uint8_t *barred_marks;
} WordEncoder;

/* A few vocabularies can merge their way to an added token. */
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

static snug_status encode_text(const Tokenizer *tokenizer, TextView text, bool with_special,
                               Buffer *ids, snug_error *error) {
    Buffer repaired = {.ledger = ids->ledger};
    const AddedFilter filter = {.with_special = with_special};
    const PipelineOutput output = {.ids = ids, .first_filter = filter, .late_filter = filter};
    snug_status status = SNUG_OK;
    if (!utf8_is_valid(text)) {
        if (!unicode_repair(text, &repaired)) {
            status = FAIL_MEMORY(ids->ledger, "tokenizing", error);
        }
        text = buffer_text(&repaired);
    }
    if (status == SNUG_OK) {
        status = tokenizer_encode_filtered(tokenizer, text, output, error);
    }
    buffer_release(&repaired);
    return status;
}

static snug_status append_frame(const TokenFrame *frame, unsigned flags, Buffer *ids,
                                snug_error *error) {
    if ((flags & SNUG_TOKENIZE_NO_BOS) ||
        buffer_append(ids, frame->ids, frame->count * sizeof *frame->ids)) {
        return SNUG_OK;
    }
    return FAIL_MEMORY(ids->ledger, "tokenizing", error);
}

snug_status tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length,
                             unsigned flags, Buffer *tokens, snug_error *error) {
    TRY(append_frame(&tokenizer->before, flags, tokens, error));
    TRY(encode_text(tokenizer, (TextView){text, length}, !(flags & SNUG_TOKENIZE_NO_SPECIAL),
                    tokens, error));
    return append_frame(&tokenizer->after, flags, tokens, error);
}
