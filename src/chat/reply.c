#include "chat/reply.h"

#include "base/size.h"
#include "chat/reply_readings.h"
#include "grammar/token_trie.h"
#include "tokenizer/tokenizer_parts.h"

#include <math.h>

#define MAX_MARKERS 32

struct ReplyFormat {
    const Tokenizer *tokenizer;
    const SpecialTokens *special;
    ReplyStyle style;
    TokenTrie trie;
    size_t token_bytes;
    int32_t markers[MAX_MARKERS]; /* the special tokens that the style uses */
    uint32_t marker_count;
};

struct Reply {
    const ReplyFormat *format;
    ReplyRules rules;
    ReplyPhase first_phase;
    bool has_begun; /* in the prompt, so its first blanks are the model's own */
    ReplyReadings readings;
    char *memory; /* the readings', then a token's bytes */
};

static bool is_listed(const int32_t *tokens, uint32_t count, int32_t token) {
    for (uint32_t i = 0; i < count; i++) {
        if (tokens[i] == token) {
            return true;
        }
    }
    return false;
}

static bool is_special(const ReplyFormat *format, int32_t token) {
    const TokenTable *table = &format->tokenizer->model.table;
    return token >= 0 && (uint32_t)token < table->count &&
           token_is_special(token_table_entry(table, token));
}

static bool is_end(const ReplyFormat *format, int32_t token) {
    return is_listed(format->special->ends, format->special->end_count, token);
}

static void find_markers(ReplyFormat *format) {
    const TokenTable *table = &format->tokenizer->model.table;
    for (int32_t token = 0; (uint32_t)token < table->count; token++) {
        if (format->marker_count < MAX_MARKERS && is_special(format, token) &&
            !is_end(format, token) &&
            reply_style_uses(&format->style, token_table_text(table, token))) {
            format->markers[format->marker_count++] = token;
        }
    }
}

snug_status reply_format_create(Ledger *ledger, const Tokenizer *tokenizer,
                                const SpecialTokens *special, const char *template_text,
                                ReplyFormat **created, snug_error *error) {
    *created = NULL;
    ReplyFormat *format = ledger_alloc(ledger, sizeof *format);
    if (format == NULL) {
        return FAIL_MEMORY(ledger, "the chat format", error);
    }
    *format = (ReplyFormat){
        .tokenizer = tokenizer, .special = special, .style = reply_style_detect(template_text)};
    find_markers(format);
    const snug_status status = token_trie_build(ledger, tokenizer, &format->trie, error);
    if (status != SNUG_OK) {
        ledger_free(format);
        return status;
    }
    format->token_bytes = format->trie.longest;
    *created = format;
    return SNUG_OK;
}

void reply_format_free(ReplyFormat *format) {
    if (format != NULL) {
        token_trie_release(&format->trie);
        ledger_free(format);
    }
}

snug_status reply_create(Ledger *kept, Ledger *scratch, const ReplyFormat *format,
                         const ReplyRequest *request, Reply **created, snug_error *error) {
    *created = NULL;
    Reply *answer = ledger_alloc(kept, sizeof *answer);
    if (answer == NULL) {
        return FAIL_MEMORY(kept, "the answer", error);
    }
    const snug_status status =
        reply_rules_read(kept, scratch, &format->style, request, &answer->rules, error);
    if (status != SNUG_OK) {
        reply_free(answer);
        return status;
    }
    answer->memory = ledger_alloc(kept, readings_bytes(&answer->rules, format->token_bytes) +
                                            format->token_bytes);
    if (answer->memory == NULL) {
        reply_free(answer);
        return FAIL_MEMORY(kept, "the answer", error);
    }
    answer->format = format;
    answer->first_phase = reply_style_first_phase(
        &format->style, (TextView){request->prompt, request->prompt_length});
    if (format->style.route_count == 0 && answer->rules.allows_text) {
        answer->first_phase = PHASE_CONTENT;
    }
    answer->has_begun = request->begun.length > 0;
    if (answer->has_begun && !answer->rules.allows_text) {
        reply_free(answer);
        return FAIL(error, SNUG_BAD_USAGE,
                    "a message cannot be continued under a response_format or a forced tool call");
    }
    if (answer->has_begun) {
        answer->first_phase = reply_style_phase_after(&format->style, request->begun);
    }
    reply_restart(answer);
    *created = answer;
    return SNUG_OK;
}

void reply_free(Reply *answer) {
    if (answer != NULL) {
        reply_rules_release(&answer->rules);
        ledger_free(answer->memory);
        ledger_free(answer);
    }
}

void reply_restart(Reply *answer) {
    const ReplyFormat *format = answer->format;
    readings_start(&answer->readings, &answer->rules, answer->memory, format->token_bytes,
                   answer->first_phase, format->tokenizer->drops_first_space && !answer->has_begun);
    if (!answer->has_begun &&
        (answer->first_phase == PHASE_REASONING || answer->first_phase == PHASE_ANSWER)) {
        output_marker(&answer->readings.main->out);
    }
}

bool reply_is_constrained(const Reply *answer) {
    return reply_rules_constrain(&answer->rules);
}

static TextView spell(Reply *answer, int32_t token) {
    char *text = answer->memory + readings_bytes(&answer->rules, answer->format->token_bytes);
    return (TextView){text, tokenizer_spell(answer->format->tokenizer, token, text)};
}

static bool try_byte(void *states, size_t length, uint8_t byte) {
    ReplyParser *next = (ReplyParser *)states + length + 1;
    *next = next[-1];
    return parser_push(next, byte, NULL);
}

static FreeRun run_after(void *states, size_t length) {
    return parser_free_run((ReplyParser *)states + length);
}

static bool takes_marker(Reply *answer, int32_t token) {
    const TextView text = spell(answer, token);
    ReplyParser trial = answer->readings.main->parser;
    size_t at = 0;
    while (at < text.length && parser_push(&trial, text.data[at], NULL)) {
        at++;
    }
    return at == text.length;
}

static float logit_of(const float *logits, uint32_t count, int32_t token) {
    return (uint32_t)token < count ? logits[token] : -INFINITY;
}

static void set_logit(float *logits, uint32_t count, int32_t token, float logit) {
    if ((uint32_t)token < count) {
        logits[token] = logit;
    }
}

void reply_mask(Reply *answer, float *logits, uint32_t count) {
    const ReplyFormat *format = answer->format;
    const SpecialTokens *special = format->special;
    if (!reply_is_constrained(answer)) {
        return;
    }
    float of_ends[MAX_END_TOKENS] = {0}, of_markers[MAX_MARKERS] = {0};
    for (uint32_t i = 0; i < special->end_count; i++) {
        of_ends[i] = logit_of(logits, count, special->ends[i]);
    }
    for (uint32_t i = 0; i < format->marker_count; i++) {
        of_markers[i] = logit_of(logits, count, format->markers[i]);
    }
    ReplyParser states[TRIE_MAX_BYTES + 1];
    states[0] = answer->readings.main->parser;
    const TrieReader reader = {try_byte, run_after, states};
    bool goes_on = token_trie_mask(&format->trie, &reader, logits, count);
    for (uint32_t i = 0; i < format->marker_count; i++) {
        if (takes_marker(answer, format->markers[i])) {
            set_logit(logits, count, format->markers[i], of_markers[i]);
            goes_on = true;
        }
    }
    /* Only a vocabulary that cannot spell some byte leaves nothing to go on with. */
    const bool may_end = !goes_on || readings_may_end(&answer->readings);
    for (uint32_t i = 0; i < special->end_count; i++) {
        set_logit(logits, count, special->ends[i], may_end ? of_ends[i] : -INFINITY);
    }
}

ReplyParts reply_finish(Reply *answer) {
    return readings_finish(&answer->readings, true);
}

/* A marker counts as its spelling. Other special tokens say nothing. */
static TextView text_said(Reply *answer, int32_t token) {
    const ReplyFormat *format = answer->format;
    if (!is_special(format, token)) {
        return spell(answer, token);
    }
    if (!is_listed(format->markers, format->marker_count, token)) {
        return TEXT_LITERAL("");
    }
    const ReplyParser *parser = &answer->readings.main->parser;
    const TextView text = spell(answer, token);
    const bool is_stray =
        parser->phase == PHASE_CONTENT && answer->readings.doubt == DOUBT_NONE &&
        reply_style_is_stray(&format->style, text, place_of_next(&parser->places));
    return is_stray ? TEXT_LITERAL("") : text;
}

ReplyParts reply_push(Reply *answer, int32_t token) {
    ReplyReadings *readings = &answer->readings;
    if (is_end(answer->format, token)) {
        return readings_finish(readings, false);
    }
    const TextView text = text_said(answer, token);
    for (size_t i = 0; i < text.length; i++) {
        readings_push(readings, text.data[i]);
    }
    return readings->main->parser.phase == PHASE_ENDED ? readings_finish(readings, false)
                                                       : readings_take(readings);
}
