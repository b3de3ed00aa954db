/* Loads a tokenizer from whichever format a checkpoint has. */
#include "tokenizer/tokenizer_parts.h"

#include "base/json.h"

snug_status tokenizer_blame(const folder *home, const char *name, snug_status status,
                            snug_error *error) {
    if (status != SNUG_OK) {
        error_prefix(error, "%s/%s", home->path, name);
    }
    return status;
}

snug_status tokenizer_end_normalizers(tokenizer *loading, snug_error *error) {
    loading->normalizers_end = loading->steps.count;
    const text_step step = {.kind = STEP_ADDED_TOKENS, .tokens = &loading->late_tokens};
    return pipeline_add(&loading->steps, step, error);
}

snug_status tokenizer_use_sentencepiece(tokenizer *loading, prefix_scheme scheme,
                                        snug_error *error) {
    loading->model.by_score = loading->model.byte_fallback = loading->model.fuse_unknown = true;
    loading->marks_spaces = true;
    loading->drops_first_space = scheme != PREFIX_NEVER;
    loading->piece_rules.exempt = &loading->late_tokens;
    const text_step step = {
        .kind = STEP_SENTENCEPIECE, .scheme = scheme, .rules = &loading->piece_rules};
    TRY(pipeline_add(&loading->steps, step, error));
    return tokenizer_end_normalizers(loading, error);
}

void tokenizer_set_frames(tokenizer *loading, bool add_bos, bool add_eos) {
    loading->before = (token_frame){{loading->bos}, add_bos && loading->bos >= 0};
    loading->after = (token_frame){{loading->eos}, add_eos && loading->eos >= 0};
}

typedef struct spelling {
    arena *memory;
    text_view text;
} spelling;

static snug_status keep_spelling(void *user, text_view word, snug_error *error) {
    spelling *kept = user;
    kept->text = (text_view){arena_copy_text(kept->memory, word.data, word.length), word.length};
    return kept->text.data != NULL ? SNUG_OK
                                   : FAIL_MEMORY(kept->memory->book, "the added tokens", error);
}

static snug_status index_added_token(tokenizer *loading, int32_t id, snug_error *error) {
    const token_entry *entry = token_table_entry(&loading->model.table, id);
    added_token token = {token_table_text(&loading->model.table, id), id, entry->match,
                         token_is_special(entry)};
    if (!utf8_is_valid(token.text)) {
        return SNUG_OK; /* no text can hold it */
    }
    if (entry->match & MATCH_NORMALIZED) {
        spelling normalized = {.memory = &loading->steps.memory};
        buffer no_ids = {.book = loading->book};
        const pipeline_output output = {.word = keep_spelling, .user = &normalized, .ids = &no_ids};
        TRY(pipeline_run(&loading->steps, 1, loading->normalizers_end, token.text, &output, error));
        token.text = normalized.text;
    }
    added_set *set = entry->match & MATCH_RAW ? &loading->raw_tokens : &loading->late_tokens;
    if (token.text.length > 0 && !buffer_append(&set->tokens, &token, sizeof token)) {
        return FAIL_MEMORY(loading->book, "the added tokens", error);
    }
    return SNUG_OK;
}

static snug_status finish(tokenizer *loading, snug_error *error) {
    token_table *table = &loading->model.table;
    TRY(token_table_finish(table, error));
    bpe_prepare(&loading->model);
    for (int32_t id = 0; id < (int32_t)table->count; id++) {
        if (token_table_entry(table, id)->match != 0) {
            TRY(index_added_token(loading, id, error));
        }
    }
    added_set_sort(&loading->raw_tokens);
    added_set_sort(&loading->late_tokens);
    return SNUG_OK;
}

static snug_status read_folder(tokenizer *loading, tokenizer_files *files, snug_error *error) {
    const token_table *table = &loading->model.table;
    TRY(json_read_named(&files->memory, files->home, "tokenizer_config.json", NULL, &files->config,
                        error));
    TRY(tokenizer_read_json(loading, files, error));
    if (table->count == 0) {
        TRY(tokenizer_read_sentencepiece(loading, files, error));
    }
    if (table->count == 0) {
        TRY(tokenizer_read_vocab_and_merges(loading, files, error));
    }
    return table->count > 0 ? tokenizer_read_config(loading, files, error) : SNUG_OK;
}

static snug_status read_any(tokenizer *loading, const checkpoint *source, snug_error *error) {
    const text_step first = {.kind = STEP_ADDED_TOKENS, .tokens = &loading->raw_tokens};
    TRY(pipeline_add(&loading->steps, first, error));
    tokenizer_files files = {{.book = loading->book}, source->home, source->settings, NULL};
    snug_status status = SNUG_OK;
    if (source->format == FORMAT_GGUF) {
        status = tokenizer_read_gguf(loading, source->settings, error);
        if (status != SNUG_OK) {
            error_prefix(error, "the tokenizer in %s", source->path);
        }
    } else if (source->home != NULL) {
        status = read_folder(loading, &files, error);
    }
    arena_release(&files.memory);
    return status == SNUG_OK && loading->model.table.count > 0 ? finish(loading, error) : status;
}

snug_status tokenizer_load(ledger *book, const checkpoint *source, tokenizer **loaded,
                           snug_error *error) {
    *loaded = NULL;
    tokenizer *loading = ledger_alloc(book, sizeof *loading);
    if (loading == NULL) {
        return FAIL_MEMORY(book, "the tokenizer", error);
    }
    loading->book = loading->steps.memory.book = book;
    loading->raw_tokens.tokens.book = loading->late_tokens.tokens.book = book;
    loading->bos = loading->eos = loading->padding = loading->model.unknown = -1;
    token_table_init(&loading->model.table, book);
    const snug_status status = read_any(loading, source, error);
    if (status == SNUG_OK && loading->model.table.count > 0) {
        *loaded = loading;
    } else {
        tokenizer_free(loading);
    }
    return status;
}

void tokenizer_free(tokenizer *vocabulary) {
    if (vocabulary != NULL) {
        token_table_release(&vocabulary->model.table);
        pipeline_release(&vocabulary->steps);
        buffer_release(&vocabulary->raw_tokens.tokens);
        buffer_release(&vocabulary->late_tokens.tokens);
        ledger_free(vocabulary);
    }
}

const char *tokenizer_kind(const tokenizer *vocabulary) {
    return vocabulary->byte_level     ? "byte-level BPE"
           : vocabulary->marks_spaces ? "SentencePiece BPE"
                                      : "BPE";
}

uint32_t tokenizer_size(const tokenizer *vocabulary) {
    return vocabulary->model.table.count;
}
