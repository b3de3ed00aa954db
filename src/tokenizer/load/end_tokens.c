/* Finds a checkpoint's BOS and end-of-text tokens. GGUF has keys for only three end tokens, so,
 * like llama.cpp, Snug also recognises them by their spelling. */
#include "base/size.h"
#include "tokenizer/gguf/metadata.h"
#include "tokenizer/load/loader.h"

static const char *const end_spellings[] = {
    "<|endoftext|>", "<|end_of_text|>",
    "<|eot_id|>",    "<|eom_id|>",
    "<|im_end|>",    "<|end|>",
    "<|return|>",    "<|call|>",
    "<|calls|>",     "<|flush|>",
    "<end_of_turn>", "<end_of_utterance>",
    "<EOT>",         "_<EOT>",
    "[EOT]",         "[EOS]",
    "<turn|>",       "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",   "<fim-pad>",
    "<fim_pad>",     "<|repo_name|>",
    "<reponame>",    "<|file_sep|>",
    "<|eot|>",       "[e~[",
    "</s>",          "<eos>",
};
/* The last two of end_spellings are ordinary text in some vocabularies, so they end a text only
 * where the GGUF file marks them as special tokens. */
#define AMBIGUOUS_SPELLINGS 2

static int32_t find_end_spelling(const TokenTable *table, const char *spelling) {
    /* In vocabularies with either of these tokens, <|end|> ends one message, not the reply. */
    const bool has_messages = token_table_find(table, text_of("<|return|>")) >= 0 ||
                              token_table_find(table, text_of("<|flush|>")) >= 0;
    if (has_messages && text_equals(text_of(spelling), text_of("<|end|>"))) {
        return -1;
    }
    return token_table_find(table, text_of(spelling));
}

void end_tokens_mark(TokenTable *table) {
    for (size_t i = 0; i < COUNT_OF(end_spellings) - AMBIGUOUS_SPELLINGS; i++) {
        const int32_t id = find_end_spelling(table, end_spellings[i]);
        if (id >= 0) {
            token_table_entry(table, id)->type = TOKEN_CONTROL;
        }
    }
}

static snug_status add_end(SpecialTokens *found, int32_t id, snug_error *error) {
    bool is_new = id >= 0;
    for (uint32_t i = 0; i < found->end_count; i++) {
        is_new = is_new && found->ends[i] != id;
    }
    if (is_new && found->end_count == MAX_END_TOKENS) {
        return FAIL(error, SNUG_BAD_MODEL, "the checkpoint has more than %d end-of-text tokens",
                    MAX_END_TOKENS);
    }
    if (is_new) {
        found->ends[found->end_count++] = id;
    }
    return SNUG_OK;
}

/* Returns a token id, or -1 for none. Checkpoints write "none" as -1 or as UINT32_MAX. */
static int32_t id_of(const Value *item) {
    int64_t id;
    return value_as_integer(item, &id) && id >= 0 && id < INT32_MAX ? (int32_t)id : -1;
}

/* Adds end-of-text ids to `found`. `ends` is an id, an array of ids, or NULL. */
static snug_status add_listed(SpecialTokens *found, const Value *ends, const char *where,
                              snug_error *error) {
    const bool is_list = ends != NULL && ends->kind == VALUE_ARRAY;
    for (uint32_t i = 0; ends != NULL && i < (is_list ? ends->count : 1); i++) {
        const Value *end = is_list ? &ends->items[i] : ends;
        int64_t number;
        if (!value_as_integer(end, &number)) {
            return FAIL(error, SNUG_BAD_MODEL, "%s in %s must be an integer or a list of integers",
                        ends->key, where);
        }
        TRY(add_end(found, id_of(end), error));
    }
    return SNUG_OK;
}

static snug_status read_gguf(const Value *metadata, const Tokenizer *tokenizer,
                             SpecialTokens *found, snug_error *error) {
    for (size_t i = 0; i < COUNT_OF(end_token_keys); i++) {
        TRY(add_end(found, id_of(value_get(metadata, end_token_keys[i])), error));
    }
    TRY(add_listed(found, value_get(metadata, END_TOKEN_LIST_KEY), "the GGUF metadata", error));
    /* `snug convert` lists all end tokens of its source, so none is guessed from its spelling. */
    if (tokenizer == NULL || tokenizer_rules_apply_to(metadata)) {
        if (found->bos < 0) {
            found->bos = id_of(value_get(metadata, GGML_KEY("bos_token_id")));
        }
        return SNUG_OK;
    }
    const TokenTable *table = &tokenizer->model.table;
    for (size_t i = 0; i < COUNT_OF(end_spellings); i++) {
        const int32_t id = find_end_spelling(table, end_spellings[i]);
        if (id >= 0 && token_is_special(token_table_entry(table, id))) {
            TRY(add_end(found, id, error));
        }
    }
    return SNUG_OK;
}

static snug_status read_config(const Value *config, const char *name, const Tokenizer *tokenizer,
                               SpecialTokens *found, snug_error *error) {
    const int32_t bos = id_of(value_get(config, "bos_token_id"));
    const Value *ends = value_get(config, "eos_token_id");
    /* The first conversions of LLaMA give BOS and EOS as 0 and 1, instead of 1 and 2. */
    if (tokenizer != NULL && bos == 0 && id_of(ends) == 1 && tokenizer->bos == 1 &&
        tokenizer->eos == 2) {
        return SNUG_OK;
    }
    if (found->bos < 0) {
        found->bos = bos;
    }
    return add_listed(found, ends, name, error);
}

snug_status special_tokens_read(const Checkpoint *checkpoint, const Tokenizer *tokenizer,
                                SpecialTokens *found, snug_error *error) {
    *found = (SpecialTokens){.bos = tokenizer != NULL ? tokenizer->bos : -1};
    TRY(add_end(found, tokenizer != NULL ? tokenizer->eos : -1, error));
    const Value *settings = checkpoint->settings;
    if (checkpoint->format == FORMAT_GGUF) {
        TRY(read_gguf(settings, tokenizer, found, error));
    } else {
        TRY(read_config(checkpoint->generation, "generation_config.json", tokenizer, found, error));
        TRY(read_config(settings, "config.json", tokenizer, found, error));
        TRY(read_config(value_get(settings, "text_config"), "config.json", tokenizer, found,
                        error));
    }
    if (tokenizer == NULL) {
        return SNUG_OK;
    }
    /* Stop at <|tool_response>: Gemma 4 writes it after tool calls, then invents the results. */
    return add_end(found, token_table_find(&tokenizer->model.table, text_of("<|tool_response>")),
                   error);
}
