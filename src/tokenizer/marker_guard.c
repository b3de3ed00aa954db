#include "tokenizer/marker_guard.h"

#include "tokenizer/internal.h"

#include <string.h>

/* Replies are parsed at these tags, so they are guarded even if the chat template lacks them. */
#define REPLY_TAGS "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"

static bool is_known_marker(TextView spelling) {
    return names_include(REPLY_TAGS, spelling) || text_starts_with(spelling, text_of("<|")) ||
           text_starts_with(spelling, text_of("<｜"));
}

/* Whether a token looks like chat markup, as [INST] does: it has a word character and a symbol.
 * Added tokens that are plain words, white space or punctuation need no guarding. */
static bool may_be_marker(TextView spelling) {
    bool has_letter = false, has_symbol = false;
    for (size_t at = 0; at < spelling.length;) {
        const Utf8Char next = utf8_read(spelling.data + at, spelling.length - at);
        has_letter |= unicode_is_word(next.code);
        has_symbol |=
            !unicode_is_word(next.code) && !unicode_is_space(next.code) &&
            !text_starts_with(text_slice(spelling, at, spelling.length), TEXT_LITERAL(SPACE_MARK));
        at += next.length;
    }
    return has_letter && has_symbol;
}

static uint8_t first_barred_writer(const AddedToken *token, TextView template_text) {
    if (token->special) {
        return WRITER_TRUSTED;
    }
    const bool is_marker =
        is_known_marker(token->text) ||
        (may_be_marker(token->text) &&
         memmem(template_text.data, template_text.length, token->text.data, token->text.length));
    return is_marker ? WRITER_FOREIGN : 0;
}

snug_status marker_guard_init(MarkerGuard *guard, Ledger *ledger, const Tokenizer *tokenizer,
                              TextView template_text, snug_error *error) {
    const TokenTable *table = &tokenizer->model.table;
    *guard = (MarkerGuard){.tokenizer = tokenizer,
                           .barred_writers = ledger_alloc(ledger, table->count),
                           .late_markers.tokens.ledger = ledger,
                           .first_tokens.tokens.ledger = ledger};
    Buffer *late = &guard->late_markers.tokens, *first = &guard->first_tokens.tokens;
    bool fits = guard->barred_writers != NULL;
    for (int32_t id = 0; fits && (uint32_t)id < table->count; id++) {
        const TokenEntry *entry = token_table_entry(table, id);
        const AddedToken token = {token_table_text(table, id), id, entry->match,
                                  token_is_special(entry)};
        if (entry->match != 0 && token.text.length > 0 && utf8_is_valid(token.text)) {
            guard->barred_writers[id] = first_barred_writer(&token, template_text);
            fits = guard->barred_writers[id] == 0 || (entry->match & MATCH_RAW) ||
                   buffer_append(late, &token, sizeof token);
        }
    }
    const Buffer *raw = &tokenizer->raw_tokens.tokens;
    if (!fits || (late->size > 0 && !(buffer_append(first, raw->data, raw->size) &&
                                      buffer_append(first, late->data, late->size)))) {
        return FAIL_MEMORY(ledger, "the chat's markers", error);
    }
    added_set_sort(&guard->late_markers);
    added_set_sort(&guard->first_tokens);
    return SNUG_OK;
}

void marker_guard_release(MarkerGuard *guard) {
    ledger_free(guard->barred_writers);
    buffer_release(&guard->late_markers.tokens);
    buffer_release(&guard->first_tokens.tokens);
}

/* Whether a normaliser strips or prefixes text, so that splitting the text first would matter. */
static bool normalizes_ends(const Tokenizer *tokenizer) {
    for (size_t i = 0; i < tokenizer->normalizers_end; i++) {
        const TextStep *step = &tokenizer->pipeline.steps[i];
        if (step->kind == STEP_STRIP || step->scheme != PREFIX_NEVER) {
            return true;
        }
    }
    return false;
}

static bool forges_late_marker(const MarkerGuard *guard, TextView text, const AddedFilter *filter) {
    for (size_t at = 0; at < text.length; at++) {
        const AddedToken *token =
            guard->late_markers.is_first_byte[(uint8_t)text.data[at]]
                ? added_set_longest(&guard->late_markers, text_slice(text, at, text.length))
                : NULL;
        if (token != NULL && added_filter_bars(filter, token, at)) {
            return true;
        }
    }
    return false;
}

/* Normalising loses track of who wrote each byte, so markers that are usually matched after it
 * (`guard->late_markers`) are matched before it instead. With a normaliser that strips or prefixes
 * text, that would change the tokens, so it is done only if the prompt has a forged late marker. */
snug_status marker_guard_encode(const MarkerGuard *guard, TextView text, const uint8_t *writers,
                                Buffer *ids, snug_error *error) {
    PipelineOutput output = {.ids = ids,
                             .first_filter = {true, guard->barred_writers, writers},
                             .late_filter = {true, guard->barred_writers, NULL}};
    if (guard->late_markers.tokens.size > 0) {
        if (!normalizes_ends(guard->tokenizer) ||
            forges_late_marker(guard, text, &output.first_filter)) {
            output.first_tokens = &guard->first_tokens;
        } else {
            output.late_filter.barred_marks = NULL;
        }
    }
    return tokenizer_encode_filtered(guard->tokenizer, text, output, error);
}
