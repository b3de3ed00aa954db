/* Loads a tokenizer from the tokenizer.ggml.* keys of a GGUF file, with llama.cpp's defaults. */
#include <string.h>

#include "format/gguf/gguf.h"
#include "tokenizer/gguf/export.h"
#include "tokenizer/gguf/metadata.h"
#include "tokenizer/load/loader.h"
#include "tokenizer/pipeline/pipeline.h"

#define BAICHUAN_2_TOKENS 125696

/* Where the items of a GGUF array go: item 0 describes the token with id `first`. */
typedef struct ArrayTarget {
    TokenTable *table;
    uint32_t first;
} ArrayTarget;

static snug_status visit_token(void *user, uint32_t index, const Value *item, snug_error *error) {
    const ArrayTarget *target = user;
    if (item->kind != VALUE_STRING) {
        return FAIL(error, SNUG_BAD_MODEL, "token %u is not a string", index);
    }
    return token_table_set(target->table, target->first + index, value_text(item), TOKEN_NORMAL,
                           error);
}

static snug_status visit_type(void *user, uint32_t index, const Value *item, snug_error *error) {
    const ArrayTarget *target = user;
    int64_t type;
    if (!value_as_integer(item, &type) || type < TOKEN_ABSENT || type > TOKEN_BYTE) {
        return FAIL(error, SNUG_BAD_MODEL, "the type of token %u is not one of 0 to 6", index);
    }
    if (target->first + index < target->table->count) {
        token_table_entry(target->table, (int32_t)(target->first + index))->type = (uint8_t)type;
    }
    return SNUG_OK;
}

static snug_status visit_score(void *user, uint32_t index, const Value *item, snug_error *error) {
    const ArrayTarget *target = user;
    double score;
    if (!value_as_real(item, &score)) {
        return FAIL(error, SNUG_BAD_MODEL, "the score of token %u is not a number", index);
    }
    return token_table_add_score(target->table, score, error);
}

/* Merges of missing tokens are skipped: llama.cpp accepts them, so published files have some. */
static snug_status visit_merge(void *user, uint32_t index, const Value *item, snug_error *error) {
    const ArrayTarget *target = user;
    if (item->kind != VALUE_STRING) {
        return FAIL(error, SNUG_BAD_MODEL, "merge %u is not a string", index);
    }
    TextView left, right;
    token_merge_parse(value_text(item), &left, &right);
    return token_table_add_merge(target->table, left, right, error);
}

static snug_status read_array(Tokenizer *tokenizer, const Value *metadata, const char *key,
                              uint32_t first, uint32_t least, GgufItemVisitor *visit,
                              snug_error *error) {
    const Value *array = value_get(metadata, key);
    if (array == NULL || (array->kind != VALUE_ARRAY && array->kind != VALUE_STORED_ARRAY)) {
        return FAIL(error, SNUG_BAD_MODEL, "the array %s is missing", key);
    }
    if (array->count < least || array->count > TOKEN_MAX_COUNT) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has %u items, not %u to %d", key, array->count,
                    least, TOKEN_MAX_COUNT);
    }
    ArrayTarget target = {&tokenizer->model.table, first};
    return gguf_visit_array(tokenizer->ledger, array, visit, &target, error);
}

static snug_status read_merges(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    return read_array(tokenizer, metadata, GGML_KEY("merges"), 0, 0, visit_merge, error);
}

static snug_status read_tokens(Tokenizer *tokenizer, const Value *metadata, const TokenKeys *keys,
                               bool with_scores, snug_error *error) {
    TokenTable *table = &tokenizer->model.table;
    const uint32_t first = table->count;
    TRY(read_array(tokenizer, metadata, keys->tokens, first, 1, visit_token, error));
    const uint32_t count = table->count - first;
    if (value_get(metadata, keys->types) != NULL) {
        TRY(read_array(tokenizer, metadata, keys->types, first, count, visit_type, error));
    }
    return with_scores
               ? read_array(tokenizer, metadata, keys->scores, first, count, visit_score, error)
               : SNUG_OK;
}

/* Reads a token id. Returns `if_absent` if the key is missing or outside the vocabulary. */
static int32_t read_id(const Tokenizer *tokenizer, const Value *metadata, const char *key,
                       int32_t if_absent) {
    const int64_t count = tokenizer->model.table.count;
    int64_t id;
    if (value_as_integer(value_get(metadata, key), &id) && id >= 0 && id < count) {
        return (int32_t)id;
    }
    return if_absent < count ? if_absent : -1;
}

static void read_ids(Tokenizer *tokenizer, const Value *metadata, int32_t usual_bos,
                     int32_t usual_eos, bool adds_bos) {
    tokenizer->bos = read_id(tokenizer, metadata, GGML_KEY("bos_token_id"), usual_bos);
    tokenizer->eos = read_id(tokenizer, metadata, GGML_KEY("eos_token_id"), usual_eos);
    tokenizer->padding = read_id(tokenizer, metadata, GGML_KEY("padding_token_id"), -1);
    tokenizer_set_affixes(tokenizer, value_flag(metadata, GGML_KEY("add_bos_token"), adds_bos),
                          value_flag(metadata, GGML_KEY("add_eos_token"), false));
}

static snug_status read_llama(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    const uint32_t count = tokenizer->model.table.count;
    const bool is_baichuan_2 =
        count == BAICHUAN_2_TOKENS &&
        value_is_string(value_get(metadata, "general.architecture"), "baichuan");
    const bool adds_space = value_flag(metadata, GGML_KEY("add_space_prefix"), !is_baichuan_2);
    TRY(tokenizer_use_sentencepiece(tokenizer, adds_space ? PREFIX_ALWAYS : PREFIX_NEVER, error));
    tokenizer->model.unknown = read_id(tokenizer, metadata, GGML_KEY("unknown_token_id"), 0);
    read_ids(tokenizer, metadata, 1, 2, true);
    return SNUG_OK;
}

static snug_status read_gpt2(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    Value inferred;
    TRY(split_infer(tokenizer->ledger, metadata, &inferred, error));
    const TextView name =
        value_text(inferred.key != NULL ? &inferred : value_get(metadata, GGML_KEY("pre")));
    const SplitPreset *preset = split_preset_find(name.length > 0 ? name.data : "default");
    if (preset == NULL) {
        return FAIL(error, SNUG_BAD_MODEL, "the pre-tokenizer \"%.80s\" (%s) is not supported",
                    name.data, GGML_KEY("pre"));
    }
    TRY(read_merges(tokenizer, metadata, error));
    TRY(tokenizer_end_normalizers(tokenizer, error));
    TRY(split_preset_apply(preset, &tokenizer->pipeline, error));
    tokenizer->byte_level = true;
    tokenizer->model.ignore_merges = preset->ignore_merges;
    const int32_t llama3_bos =
        token_table_find(&tokenizer->model.table, text_of("<|begin_of_text|>"));
    read_ids(tokenizer, metadata, llama3_bos, -1, preset->adds_bos);
    return SNUG_OK;
}

/* Gemma 4 has ranked merges but, like SentencePiece, uses U+2581 for spaces and byte fallback. */
static snug_status read_gemma4(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    const TextStep spaces = {
        .kind = STEP_REPLACE, .pattern.literal = text_of(" "), .text = text_of(SPACE_MARK)};
    TRY(read_merges(tokenizer, metadata, error));
    TRY(pipeline_add(&tokenizer->pipeline, spaces, error));
    TRY(tokenizer_end_normalizers(tokenizer, error));
    tokenizer->marks_spaces = tokenizer->model.byte_fallback = true;
    read_ids(tokenizer, metadata, -1, -1, true);
    /* Early conversions say not to add BOS, but the model needs it. */
    tokenizer_set_affixes(tokenizer, true, tokenizer->after.count > 0);
    return SNUG_OK;
}

/* GGUF cannot say that Phi-3's tokens strip spaces, so, like llama.cpp, check the model name. */
static bool strips_right(const char *model_name, TextView token) {
    return (strcasestr(model_name, "phi-3") != NULL || strcasestr(model_name, "phi3") != NULL) &&
           !names_include("<unk> <s> <|endoftext|>", token);
}

static void mark_added_tokens(TokenTable *table, const Value *metadata) {
    const char *model_name = value_text(value_get(metadata, "general.name")).data;
    end_tokens_mark(table);
    for (int32_t id = 0; id < (int32_t)table->count; id++) {
        TokenEntry *entry = token_table_entry(table, id);
        if (token_is_special(entry) || entry->type == TOKEN_USER_DEFINED) {
            const bool strips = strips_right(model_name, token_table_text(table, id));
            entry->match = MATCH_RAW | (strips ? MATCH_STRIP_RIGHT : 0);
        }
    }
}

/* Reads a tokenizer that `snug convert` described fully in tokenizer.snug.* keys. */
static snug_status read_with_rules(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    const bool by_score = value_flag(metadata, OWN_KEY("by_score"), false);
    TRY(read_tokens(tokenizer, metadata, &token_lists[0], by_score, error));
    if (value_get(metadata, token_lists[1].tokens) != NULL) {
        TRY(read_tokens(tokenizer, metadata, &token_lists[1], by_score, error));
    }
    TRY(token_table_index(&tokenizer->model.table, error));
    if (!by_score) {
        TRY(read_merges(tokenizer, metadata, error));
    }
    tokenizer->model.unknown = read_id(tokenizer, metadata, GGML_KEY("unknown_token_id"), -1);
    read_ids(tokenizer, metadata, -1, -1, false);
    if (value_get(metadata, OWN_KEY("bos_token_id")) != NULL) {
        tokenizer->bos = read_id(tokenizer, metadata, OWN_KEY("bos_token_id"), -1);
    }
    return tokenizer_rules_read(tokenizer, metadata, error);
}

snug_status tokenizer_read_gguf(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    const Value *model = value_get(metadata, GGML_KEY("model"));
    if (model == NULL || value_is_string(model, "none") || value_is_string(model, "no_vocab")) {
        return SNUG_OK;
    }
    if (tokenizer_rules_apply_to(metadata)) {
        return read_with_rules(tokenizer, metadata, error);
    }
    const bool is_llama = value_is_string(model, "llama");
    const bool is_gemma4 = value_is_string(model, "gemma4");
    if (!is_llama && !is_gemma4 && !value_is_string(model, "gpt2")) {
        return FAIL(
            error, SNUG_BAD_MODEL,
            "the kind \"%.80s\" (%s) is not supported; \"llama\", \"gpt2\" and \"gemma4\" are",
            value_text(model).data, GGML_KEY("model"));
    }
    TokenTable *table = &tokenizer->model.table;
    TRY(read_tokens(tokenizer, metadata, &token_lists[0], is_llama, error));
    TRY(token_table_index(table, error));
    mark_added_tokens(table, metadata);
    return (is_llama    ? read_llama
            : is_gemma4 ? read_gemma4
                        : read_gpt2)(tokenizer, metadata, error);
}
