/* Loads a tokenizer from whichever format a checkpoint has. */
#include "base/json.h"
#include "tokenizer/load/loader.h"

typedef struct Spelling {
    Arena *arena;
    TextView text;
} Spelling;

static snug_status keep_spelling(void *user, TextView word, snug_error *error) {
    Spelling *kept = user;
    kept->text = (TextView){arena_copy_text(kept->arena, word.data, word.length), word.length};
    return kept->text.data != NULL ? SNUG_OK
                                   : FAIL_MEMORY(kept->arena->ledger, "the added tokens", error);
}

static snug_status index_added_token(Tokenizer *tokenizer, int32_t id, snug_error *error) {
    const TokenEntry *entry = token_table_entry(&tokenizer->model.table, id);
    AddedToken token = {token_table_text(&tokenizer->model.table, id), id, entry->match,
                        token_is_special(entry)};
    if (!utf8_is_valid(token.text)) {
        return SNUG_OK; /* input is always valid UTF-8, so the token can never match */
    }
    if (entry->match & MATCH_NORMALIZED) {
        Spelling normalized = {.arena = &tokenizer->pipeline.arena};
        Buffer no_ids = {.ledger = tokenizer->ledger};
        const PipelineOutput output = {.word = keep_spelling, .user = &normalized, .ids = &no_ids};
        TRY(pipeline_run(&tokenizer->pipeline, 1, tokenizer->normalizers_end, token.text, &output,
                         error));
        token.text = normalized.text;
    }
    AddedSet *set = entry->match & MATCH_RAW ? &tokenizer->raw_tokens : &tokenizer->late_tokens;
    if (token.text.length > 0 && !buffer_append(&set->tokens, &token, sizeof token)) {
        return FAIL_MEMORY(tokenizer->ledger, "the added tokens", error);
    }
    return SNUG_OK;
}

static snug_status finish(Tokenizer *tokenizer, snug_error *error) {
    TokenTable *table = &tokenizer->model.table;
    TRY(token_table_finish(table, error));
    bpe_prepare(&tokenizer->model);
    for (int32_t id = 0; id < (int32_t)table->count; id++) {
        if (token_table_entry(table, id)->match != 0) {
            TRY(index_added_token(tokenizer, id, error));
        }
    }
    added_set_sort(&tokenizer->raw_tokens);
    added_set_sort(&tokenizer->late_tokens);
    return SNUG_OK;
}

static snug_status read_folder(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error) {
    const TokenTable *table = &tokenizer->model.table;
    TRY(json_read_named(&files->arena, files->folder, "tokenizer_config.json", NULL, &files->config,
                        error));
    TRY(tokenizer_read_json(tokenizer, files, error));
    if (table->count == 0) {
        TRY(tokenizer_read_sentencepiece(tokenizer, files, error));
    }
    if (table->count == 0) {
        TRY(tokenizer_read_vocab_and_merges(tokenizer, files, error));
    }
    return table->count > 0 ? tokenizer_read_config(tokenizer, files, error) : SNUG_OK;
}

static snug_status read_any(Tokenizer *tokenizer, const Checkpoint *checkpoint, snug_error *error) {
    const TextStep first = {.kind = STEP_ADDED_TOKENS, .tokens = &tokenizer->raw_tokens};
    TRY(pipeline_add(&tokenizer->pipeline, first, error));
    TokenizerFiles files = {
        {.ledger = tokenizer->ledger}, checkpoint->folder, checkpoint->settings, NULL};
    snug_status status = SNUG_OK;
    if (checkpoint->format == FORMAT_GGUF) {
        status = tokenizer_read_gguf(tokenizer, checkpoint->settings, error);
        if (status != SNUG_OK) {
            error_prefix(error, "the tokenizer in %s", checkpoint->path);
        }
    } else if (checkpoint->folder != NULL) {
        status = read_folder(tokenizer, &files, error);
    }
    arena_release(&files.arena);
    return status == SNUG_OK && tokenizer->model.table.count > 0 ? finish(tokenizer, error)
                                                                 : status;
}

snug_status tokenizer_load(Ledger *ledger, const Checkpoint *checkpoint, Tokenizer **loaded,
                           snug_error *error) {
    *loaded = NULL;
    Tokenizer *tokenizer = ledger_alloc(ledger, sizeof *tokenizer);
    if (tokenizer == NULL) {
        return FAIL_MEMORY(ledger, "the tokenizer", error);
    }
    tokenizer->ledger = tokenizer->pipeline.arena.ledger = ledger;
    tokenizer->raw_tokens.tokens.ledger = tokenizer->late_tokens.tokens.ledger = ledger;
    tokenizer->bos = tokenizer->eos = tokenizer->padding = tokenizer->model.unknown = -1;
    tokenizer->piece_rules.exempt = &tokenizer->late_tokens;
    token_table_init(&tokenizer->model.table, ledger);
    const snug_status status = read_any(tokenizer, checkpoint, error);
    if (status == SNUG_OK && tokenizer->model.table.count > 0) {
        *loaded = tokenizer;
    } else {
        tokenizer_free(tokenizer);
    }
    return status;
}
