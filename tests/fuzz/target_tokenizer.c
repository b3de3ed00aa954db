/* Loads a bundle's tokenizer and chat template, and uses them in every way. */
#include "harness.h"

#include "engine/model.h"
#include "tokenizer/gguf/export.h"

#define SPELLED_TOKENS 24

static const char sample[] = " Hello, it's 1234 caf\xc3\xa9 e\xcc\x81\xef\xac\x81 <s>ab  \n\r\n"
                             "\xe4\xbd\xa0\xf0\x9f\x98\x80</s> \xff\0x ";
static const char conversation[] = "{\"messages\":[{\"role\":\"user\",\"content\":\"a <s> b\"}]}";

/* The text is the caller's to free. */
static TextView decode(const snug_model *model, const int32_t *tokens, size_t count) {
    char *text;
    size_t length;
    snug_error error;
    EXPECT(succeeded(snug_detokenize(model, tokens, count, &text, &length, &error), 0, &error));
    EXPECT(is_valid_text(text, length));
    return (TextView){text, length};
}

static void encode_and_decode(const snug_model *model, TextView text, unsigned flags) {
    int32_t *tokens;
    size_t count;
    snug_error error;
    if (succeeded(snug_tokenize(model, text.data, text.length, flags, &tokens, &count, &error),
                  ALLOW(SNUG_BAD_MODEL) | ALLOW(SNUG_BAD_USAGE), &error)) {
        for (size_t i = 0; i < count; i++) {
            EXPECT((uint32_t)tokens[i] < tokenizer_size(model->tokenizer));
        }
        ledger_free((void *)decode(model, tokens, count).data);
        ledger_free(tokens);
    }
}

/* Its own tokens are the text most likely to meet its merges and added tokens. */
static void encode_own_tokens(const snug_model *model) {
    const uint32_t size = tokenizer_size(model->tokenizer);
    int32_t tokens[SPELLED_TOKENS];
    for (int32_t i = 0; i < SPELLED_TOKENS; i++) {
        tokens[i] = i % 2 == 0 ? i / 2 : (int32_t)size - i / 2;
    }
    const TextView text = decode(model, tokens, SPELLED_TOKENS);
    encode_and_decode(model, text, SNUG_TOKENIZE_NO_SPECIAL);
    ledger_free((void *)text.data);
}

static void export_vocabulary(const snug_model *model) {
    Arena arena = {.ledger = model->ledger};
    const Value *metadata;
    const char *caveat;
    snug_error error;
    const uint32_t rows = (uint32_t)size_min(tokenizer_size(model->tokenizer) + 1, 1000);
    (void)succeeded(tokenizer_export(&arena, model->checkpoint, model->tokenizer, rows, &metadata,
                                     &caveat, &error),
                    ALLOW(SNUG_BAD_MODEL), &error);
    arena_release(&arena);
}

static void converse(const snug_model *model) {
    const unsigned refusals = ALLOW(SNUG_BAD_MODEL) | ALLOW(SNUG_BAD_USAGE) | ALLOW(SNUG_NO_FIT);
    snug_chat *chat;
    snug_error error;
    if (succeeded(snug_chat_open(model, NULL, &chat, &error), refusals, &error)) {
        snug_turn *turn;
        (void)succeeded(
            snug_turn_create(chat, conversation, sizeof conversation - 1, NULL, &turn, &error),
            refusals, &error);
        snug_turn_free(turn);
        snug_chat_close(chat);
    }
}

void fuzz_tokenizer(TextView input) {
    snug_model *model;
    snug_error error;
    if (succeeded(open_bundled_model(input, &model, &error), ALLOW(SNUG_BAD_MODEL), &error) &&
        model->tokenizer != NULL) {
        encode_and_decode(model, TEXT_LITERAL(sample), 0);
        encode_own_tokens(model);
        if (model->checkpoint->format != FORMAT_GGUF) {
            export_vocabulary(model);
        }
        converse(model);
        EXPECT(model->ledger->used == model->opened_bytes && model->chat_ledger->used == 0);
    }
    snug_model_close(model);
}
