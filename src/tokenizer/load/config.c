/* Reads the files beside a Hugging Face tokenizer that add tokens and name the special ones. */
#include <stdlib.h>

#include "base/json.h"
#include "base/size.h"
#include "tokenizer/load/loader.h"

/* Returns a token's spelling from its JSON, which is a string or an object with a "content". */
static TextView content_of(const Value *description) {
    const Value *content = value_get(description, "content");
    return value_text(content != NULL ? content : description);
}

static void mark_added(Tokenizer *tokenizer, int32_t id, const Value *description, bool special) {
    TokenEntry *entry = token_table_entry(&tokenizer->model.table, id);
    /* With SentencePiece, transformers cuts out all added tokens before anything is normalised. */
    const bool normalized =
        !tokenizer->model.by_score && value_flag(description, "normalized", !special);
    entry->match = (normalized ? MATCH_NORMALIZED : MATCH_RAW) |
                   (value_flag(description, "lstrip", false) ? MATCH_STRIP_LEFT : 0) |
                   (value_flag(description, "rstrip", false) ? MATCH_STRIP_RIGHT : 0) |
                   (value_flag(description, "single_word", false) ? MATCH_SINGLE_WORD : 0);
    if (!token_is_special(entry)) {
        entry->type = special ? TOKEN_CONTROL : TOKEN_USER_DEFINED;
    }
}

/* If the vocabulary already has the spelling, the token keeps that id and `id` is ignored. */
static snug_status add_token(Tokenizer *tokenizer, int64_t id, TextView content,
                             const Value *description, snug_error *error) {
    TokenTable *table = &tokenizer->model.table;
    if (content.length == 0) {
        return SNUG_OK;
    }
    if (token_table_find(table, content) < 0) {
        TRY(token_table_set(table, id, content, TOKEN_USER_DEFINED, error));
    }
    mark_added(tokenizer, token_table_find(table, content), description,
               value_flag(description, "special", false));
    return SNUG_OK;
}

snug_status tokenizer_add_described(Tokenizer *tokenizer, int64_t id, const Value *description,
                                    snug_error *error) {
    if (value_as_string(value_get(description, "content")) == NULL) {
        return FAIL(error, SNUG_BAD_MODEL, "the added token %lld has no content", (long long)id);
    }
    return add_token(tokenizer, id, content_of(description), description, error);
}

static snug_status add_by_id(Tokenizer *tokenizer, const Value *tokens, snug_error *error) {
    for (uint32_t i = 0; tokens != NULL && tokens->kind == VALUE_OBJECT && i < tokens->count; i++) {
        const char *key = tokens->items[i].key;
        char *end;
        const long long id = strtoll(key, &end, 10);
        if (end == key || *end != '\0') {
            return FAIL(error, SNUG_BAD_MODEL, "an added token has the id \"%.80s\"", key);
        }
        TRY(tokenizer_add_described(tokenizer, id, &tokens->items[i], error));
    }
    return SNUG_OK;
}

static bool is_added(const TokenTable *table, int32_t id) {
    return id >= 0 && (token_table_entry(table, id)->match & (MATCH_RAW | MATCH_NORMALIZED)) != 0;
}

static snug_status add_by_spelling(Tokenizer *tokenizer, const Value *tokens, snug_error *error) {
    const TokenTable *table = &tokenizer->model.table;
    for (uint32_t i = 0; tokens != NULL && i < tokens->count; i++) {
        const TextView content = text_of(tokens->items[i].key);
        int64_t id = -1;
        (void)value_as_integer(&tokens->items[i], &id);
        if (!is_added(table, token_table_find(table, content))) {
            TRY(add_token(tokenizer, id, content, NULL, error));
        }
    }
    return SNUG_OK;
}

/* Makes the described token special. Returns its id, or -1 if it is not in the vocabulary. */
static int32_t mark_special(Tokenizer *tokenizer, const Value *description) {
    const TokenTable *table = &tokenizer->model.table;
    const int32_t id = token_table_find(table, content_of(description));
    if (is_added(table, id)) {
        TokenEntry *entry = token_table_entry(table, id);
        entry->type = token_is_special(entry) ? entry->type : TOKEN_CONTROL;
    } else if (id >= 0) {
        mark_added(tokenizer, id, description, true);
    }
    return id;
}

static void name_special_tokens(Tokenizer *tokenizer, const Value *names) {
    static const char *const roles[] = {"bos_token", "eos_token", "pad_token", "unk_token",
                                        "sep_token", "cls_token", "mask_token"};
    int32_t *const kept[COUNT_OF(roles)] = {&tokenizer->bos, &tokenizer->eos, &tokenizer->padding};
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        const int32_t id = mark_special(tokenizer, value_get(names, roles[i]));
        if (id >= 0 && kept[i] != NULL) {
            *kept[i] = id;
        }
    }
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const Value *list = value_get(names, lists[i]);
        for (uint32_t j = 0; j < value_array_length(list); j++) {
            mark_special(tokenizer, &list->items[j]);
        }
    }
}

static void choose_affixes(Tokenizer *tokenizer, const TokenizerFiles *files) {
    if (tokenizer->has_post_processor) {
        if (tokenizer->bos < 0 && tokenizer->before.count > 0) {
            tokenizer->bos = tokenizer->before.ids[0];
        }
        return;
    }
    const bool is_baichuan =
        value_is_string(value_get(files->model_config, "model_type"), "baichuan");
    tokenizer_set_affixes(
        tokenizer,
        value_flag(files->config, "add_bos_token", tokenizer->model.by_score && !is_baichuan),
        value_flag(files->config, "add_eos_token", false));
}

/* If tokenizer_config.json has added_tokens_decoder, the other two JSON files are not read. */
snug_status tokenizer_read_config(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error) {
    const Value *by_id = value_get(files->config, "added_tokens_decoder");
    const Value *by_spelling = NULL, *names = NULL;
    if (by_id == NULL) {
        TRY(json_read_named(&files->arena, files->folder, "added_tokens.json", NULL, &by_spelling,
                            error));
        TRY(json_read_named(&files->arena, files->folder, "special_tokens_map.json", NULL, &names,
                            error));
    }
    TRY(blame_file(files, "tokenizer_config.json", add_by_id(tokenizer, by_id, error), error));
    TRY(blame_file(files, "added_tokens.json", add_by_spelling(tokenizer, by_spelling, error),
                   error));
    name_special_tokens(tokenizer, files->config);
    name_special_tokens(tokenizer, names);
    choose_affixes(tokenizer, files);
    return SNUG_OK;
}
