#include "tokenizer/load/loader.h"

snug_status tokenizer_read_text(const Value *settings, const char *key, TextView *text,
                                snug_error *error) {
    *text = value_text(value_get(settings, key));
    if (value_as_string(value_get(settings, key)) == NULL || text->length > TOKEN_MAX_BYTES ||
        !utf8_is_valid(*text)) {
        return FAIL(error, SNUG_BAD_MODEL, "\"%s\" must be UTF-8 text of at most %d bytes", key,
                    TOKEN_MAX_BYTES);
    }
    return SNUG_OK;
}

snug_status tokenizer_read_choice(const Value *settings, const char *key, const char *const *names,
                                  unsigned *choice, snug_error *error) {
    const Value *name = value_get(settings, key);
    for (unsigned i = 0; names[i] != NULL; i++) {
        if (value_is_string(name, names[i])) {
            *choice = i;
            return SNUG_OK;
        }
    }
    return name == NULL ? SNUG_OK
                        : FAIL(error, SNUG_BAD_MODEL, "the %s \"%.80s\" is not supported", key,
                               value_text(name).data);
}

snug_status blame_file(const TokenizerFiles *files, const char *name, snug_status status,
                       snug_error *error) {
    if (status != SNUG_OK) {
        error_prefix(error, "%s/%s", files->folder->path, name);
    }
    return status;
}

snug_status tokenizer_end_normalizers(Tokenizer *tokenizer, snug_error *error) {
    tokenizer->normalizers_end = tokenizer->pipeline.count;
    const TextStep step = {.kind = STEP_ADDED_TOKENS, .tokens = &tokenizer->late_tokens};
    return pipeline_add(&tokenizer->pipeline, step, error);
}

snug_status tokenizer_use_sentencepiece(Tokenizer *tokenizer, PrefixScheme scheme,
                                        snug_error *error) {
    tokenizer->model.by_score = tokenizer->model.byte_fallback = tokenizer->model.fuse_unknown =
        true;
    tokenizer->marks_spaces = true;
    tokenizer->drops_first_space = scheme != PREFIX_NEVER;
    const TextStep step = {
        .kind = STEP_SENTENCEPIECE, .scheme = scheme, .rules = &tokenizer->piece_rules};
    TRY(pipeline_add(&tokenizer->pipeline, step, error));
    return tokenizer_end_normalizers(tokenizer, error);
}

void tokenizer_set_affixes(Tokenizer *tokenizer, bool add_bos, bool add_eos) {
    tokenizer->before = (TokenAffix){{tokenizer->bos}, add_bos && tokenizer->bos >= 0};
    tokenizer->after = (TokenAffix){{tokenizer->eos}, add_eos && tokenizer->eos >= 0};
}
