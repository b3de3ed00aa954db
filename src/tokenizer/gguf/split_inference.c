/* Infers a GGUF file's pre-tokenizer from its vocabulary, as each well-known vocabulary has just
 * one. Old converters, and Ollama's, omit tokenizer.ggml.pre or write "default". */
#include "tokenizer/gguf/export.h"

#include <string.h>

#include "base/size.h"
#include "format/gguf/gguf.h"
#include "tokenizer/gguf/metadata.h"

#define ANY_ID UINT32_MAX

/* Tokens that identify a vocabulary even after fine-tuning. The earliest matching row wins. */
static const struct {
    const char *pre, *spelling;
    uint32_t id;
} landmarks[] = {
    {"llama-bpe", "<|begin_of_text|>", 128000},
    {"llama-bpe", "<|eot_id|>", 128009},
    {"qwen2", "<|endoftext|>", 151643},
    {"qwen35", "<|endoftext|>", 248044},
    {"gpt-4o", "<|endoftext|>", 199999},
    {"dbrx", "<|endoftext|>", 100257}, /* Phi-4 has this vocabulary */
    {"gpt-2", "<|endoftext|>", 50256},
    {"tekken", "[INST]", 3},
    {"smollm", "<repo_name>", 3},
    {"smollm", "<fim_prefix>", 1},       /* StarCoder and Granite 3 have this vocabulary */
    {"llama-bpe", "<|eot_id|>", ANY_ID}, /* Llama 3's vocabulary, pruned so that its ids moved */
};

/* The pre-tokenizer to assume for each architecture if no token identifies the vocabulary. */
static const struct {
    const char *pre, *architecture;
} usual[] = {
    {"qwen2", "qwen2"},      {"qwen2", "qwen3"},    {"qwen2", "qwen3moe"}, {"qwen35", "qwen35"},
    {"qwen35", "qwen35moe"}, {"gpt-4o", "gpt-oss"}, {"gpt-2", "gpt2"},     {"gpt-2", "opt"},
    {"falcon", "falcon"},    {"bloom", "bloom"},
};

static snug_status visit_token(void *user, uint32_t id, const Value *item, snug_error *error) {
    (void)error;
    size_t *best = user;
    for (size_t i = 0; i < *best; i++) {
        if ((landmarks[i].id == id || landmarks[i].id == ANY_ID) &&
            value_is_string(item, landmarks[i].spelling)) {
            *best = i;
        }
    }
    return SNUG_OK;
}

snug_status split_infer(Ledger *ledger, const Value *metadata, Value *pre, snug_error *error) {
    *pre = (Value){0};
    const Value *stated = value_get(metadata, GGML_KEY("pre"));
    const Value *tokens = value_get(metadata, GGML_KEY("tokens"));
    if (!value_is_string(value_get(metadata, GGML_KEY("model")), "gpt2") || tokens == NULL ||
        (value_text(stated).length > 0 && !value_is_string(stated, "default")) ||
        tokenizer_rules_apply_to(metadata)) {
        return SNUG_OK;
    }
    size_t best = COUNT_OF(landmarks);
    TRY(gguf_visit_array(ledger, tokens, visit_token, &best, error));
    const char *name = best < COUNT_OF(landmarks) ? landmarks[best].pre : NULL;
    for (size_t i = 0; name == NULL && i < COUNT_OF(usual); i++) {
        if (value_is_string(value_get(metadata, "general.architecture"), usual[i].architecture)) {
            name = usual[i].pre;
        }
    }
    if (name != NULL) {
        *pre = (Value){.key = GGML_KEY("pre"),
                       .kind = VALUE_STRING,
                       .count = (uint32_t)strlen(name),
                       .string = name};
    }
    return SNUG_OK;
}
