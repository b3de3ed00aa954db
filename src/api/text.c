/* The public calls between text and token ids. */
#include "base/size.h"
#include "base/sized_struct.h"
#include "chat/format.h"
#include "engine/model.h"
#include "tokenizer/token_table.h"

#include <string.h>

static snug_status need_tokenizer(const snug_model *model, snug_error *error) {
    return model->tokenizer != NULL
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_MODEL, "%s", model->no_tokenizer.message);
}

snug_status snug_tokenize(const snug_model *model, const char *text, size_t length, unsigned flags,
                          int32_t **tokens, size_t *count, snug_error *error) {
    *tokens = NULL;
    *count = 0;
    TRY(need_tokenizer(model, error));
    /* The caller's text is part of the process's peak, which a later plan has to cover. */
    if (!ledger_charge(model->ledger, length)) {
        return FAIL_MEMORY(model->ledger, "the text", error);
    }
    Buffer ids = {.ledger = model->ledger};
    const snug_status status = tokenizer_encode(model->tokenizer, text, length, flags, &ids, error);
    ledger_refund(model->ledger, length);
    if (status != SNUG_OK) {
        buffer_release(&ids);
        return status;
    }
    *tokens = ids.data;
    *count = ids.size / sizeof **tokens;
    return SNUG_OK;
}

snug_status snug_tokenize_within(const snug_model *model, const char *text, size_t length,
                                 unsigned flags, uint64_t working_bytes, int32_t *tokens,
                                 size_t capacity, size_t *count, snug_error *error) {
    *count = 0;
    TRY(need_tokenizer(model, error));
    Ledger ledger;
    ledger_init(&ledger, working_bytes);
    Buffer ids = {.ledger = &ledger};
    const snug_status status = tokenizer_encode(model->tokenizer, text, length, flags, &ids, error);
    if (status == SNUG_OK) {
        *count = ids.size / sizeof *tokens;
    }
    if (*count > 0 && capacity > 0) {
        memcpy(tokens, ids.data, size_min(*count, capacity) * sizeof *tokens);
    }
    /* The model's ledger records this call's peak memory, which a later plan has to cover. */
    ledger_raise_peak(model->ledger, length + atomic_load(&ledger.peak));
    buffer_release(&ids);
    return status;
}

snug_status snug_detokenize(const snug_model *model, const int32_t *tokens, size_t count,
                            char **text, size_t *length, snug_error *error) {
    *text = NULL;
    *length = 0;
    TRY(need_tokenizer(model, error));
    Detokenizer stream = {.tokenizer = model->tokenizer, .show_special = true, .at_start = true};
    const size_t room = detokenizer_max_bytes(model->tokenizer) + 1;
    Buffer out = {.ledger = model->ledger};
    for (size_t i = 0; i <= count; i++) {
        char *end = buffer_extend(&out, room);
        if (end == NULL) {
            buffer_release(&out);
            return FAIL_MEMORY(model->ledger, "the text", error);
        }
        const size_t written = i < count ? detokenizer_push(&stream, tokens[i], end)
                                         : detokenizer_finish(&stream, end);
        end[written] = '\0';
        out.size -= room - written;
    }
    *text = out.data;
    *length = out.size;
    return SNUG_OK;
}

size_t snug_token_spelling(const snug_model *model, int32_t id, char *bytes, size_t capacity) {
    char whole[TOKEN_MAX_BYTES];
    const size_t length =
        model->tokenizer != NULL ? tokenizer_spell(model->tokenizer, id, whole) : 0;
    if (length > 0 && capacity > 0) {
        memcpy(bytes, whole, size_min(length, capacity));
    }
    return length;
}

snug_status snug_chat_open(const snug_model *model, const snug_chat_options *options,
                           snug_chat **chat, snug_error *error) {
    *chat = NULL;
    TRY(need_tokenizer(model, error));
    snug_chat_options chosen = SNUG_CHAT_OPTIONS_INIT;
    sized_struct_copy(&chosen, options);
    const ChatModel parts = {model->checkpoint, model->tokenizer, &model->special};
    return chat_format_open(model->chat_ledger, &parts, chosen.template_file, chat, error);
}
