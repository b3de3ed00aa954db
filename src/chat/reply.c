#include "chat/reply.h"

#include "base/size.h"
#include "chat/parser/readings.h"
#include "grammar/token_trie.h"
#include "tokenizer/internal.h"

#include <math.h>

#define MAX_MARKERS 32

struct ReplyFormat {
    const Tokenizer *tokenizer;
    const SpecialTokens *special;
    ReplySyntax syntax;
    TokenTrie trie;

    int32_t markers[MAX_MARKERS]; /* the special tokens that the syntax uses */
    uint32_t marker_count;
};

struct Reply {
    const ReplyFormat *format;
    ReplyRules rules;
    ReplyPhase first_phase;
    bool has_prefix; /* the prompt began the reply, so leading white space is kept */
    ReplyReadings readings;
    char *memory; /* the memory of `readings`, then room for one token's bytes */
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
            reply_syntax_uses(&format->syntax, token_table_text(table, token))) {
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
        .tokenizer = tokenizer, .special = special, .syntax = reply_syntax_detect(template_text)};
    find_markers(format);
    const snug_status status = token_trie_build(ledger, tokenizer, &format->trie, error);
    if (status != SNUG_OK) {
        ledger_free(format);
        return status;
    }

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
    Reply *reply = ledger_alloc(kept, sizeof *reply);
    if (reply == NULL) {
        return FAIL_MEMORY(kept, "the answer", error);
    }
    const snug_status status =
        reply_rules_read(kept, scratch, &format->syntax, request, &reply->rules, error);
    if (status != SNUG_OK) {
        reply_free(reply);
        return status;
    }
    reply->memory = ledger_alloc(kept, readings_bytes(&reply->rules, format->trie.longest) +
                                           format->trie.longest);
    if (reply->memory == NULL) {
        reply_free(reply);
        return FAIL_MEMORY(kept, "the answer", error);
    }
    reply->format = format;
    reply->first_phase = reply_syntax_first_phase(
        &format->syntax, (TextView){request->prompt, request->prompt_length});
    if (format->syntax.transition_count == 0 && reply->rules.allows_text) {
        reply->first_phase = PHASE_CONTENT;
    }
    reply->has_prefix = request->prefix.length > 0;
    if (reply->has_prefix && !reply->rules.allows_text) {
        reply_free(reply);
        return FAIL(error, SNUG_BAD_USAGE,
                    "a message cannot be continued under a response_format or a forced tool call");
    }
    if (reply->has_prefix) {
        reply->first_phase = reply_syntax_phase_after(&format->syntax, request->prefix);
    }
    reply_restart(reply);
    *created = reply;
    return SNUG_OK;
}

void reply_free(Reply *reply) {
    if (reply != NULL) {
        reply_rules_release(&reply->rules);
        ledger_free(reply->memory);
        ledger_free(reply);
    }
}

void reply_restart(Reply *reply) {
    const ReplyFormat *format = reply->format;
    readings_start(&reply->readings, &reply->rules, reply->memory, format->trie.longest,
                   reply->first_phase, format->tokenizer->drops_first_space && !reply->has_prefix);
    if (!reply->has_prefix &&
        (reply->first_phase == PHASE_REASONING || reply->first_phase == PHASE_ANSWER)) {
        output_marker(&reply->readings.main->out);
    }
}

bool reply_is_constrained(const Reply *reply) {
    return reply_rules_constrain(&reply->rules);
}

static TextView spell(Reply *reply, int32_t token) {
    char *text = reply->memory + readings_bytes(&reply->rules, reply->format->trie.longest);
    return (TextView){text, tokenizer_spell(reply->format->tokenizer, token, text)};
}

static bool try_byte(void *states, size_t length, uint8_t byte) {
    ReplyParser *next = (ReplyParser *)states + length + 1;
    *next = next[-1];
    return parser_push(next, byte, NULL);
}

static FreeRun run_after(void *states, size_t length) {
    return parser_free_run((ReplyParser *)states + length);
}

static bool takes_marker(Reply *reply, int32_t token) {
    const TextView text = spell(reply, token);
    ReplyParser trial = reply->readings.main->parser;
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

void reply_mask(Reply *reply, float *logits, uint32_t count) {
    const ReplyFormat *format = reply->format;
    const SpecialTokens *special = format->special;
    if (!reply_is_constrained(reply)) {
        return;
    }
    float end_logits[MAX_END_TOKENS] = {0}, marker_logits[MAX_MARKERS] = {0};
    for (uint32_t i = 0; i < special->end_count; i++) {
        end_logits[i] = logit_of(logits, count, special->ends[i]);
    }
    for (uint32_t i = 0; i < format->marker_count; i++) {
        marker_logits[i] = logit_of(logits, count, format->markers[i]);
    }
    ReplyParser states[TRIE_MAX_BYTES + 1];
    states[0] = reply->readings.main->parser;
    const TrieReader reader = {try_byte, run_after, states};
    bool has_allowed_token = token_trie_mask(&format->trie, &reader, logits, count);
    for (uint32_t i = 0; i < format->marker_count; i++) {
        if (takes_marker(reply, format->markers[i])) {
            set_logit(logits, count, format->markers[i], marker_logits[i]);
            has_allowed_token = true;
        }
    }
    /* If the vocabulary cannot spell any allowed byte, the reply may end, since nothing else can
     * follow. */
    const bool may_end = !has_allowed_token || readings_may_end(&reply->readings);
    for (uint32_t i = 0; i < special->end_count; i++) {
        set_logit(logits, count, special->ends[i], may_end ? end_logits[i] : -INFINITY);
    }
}

ReplyParts reply_finish(Reply *reply) {
    return readings_finish(&reply->readings, true);
}

/* The bytes that the parser reads for a token. A special token that the syntax does not use has
 * none. */
static TextView text_to_parse(Reply *reply, int32_t token) {
    const ReplyFormat *format = reply->format;
    if (!is_special(format, token)) {
        return spell(reply, token);
    }
    if (!is_listed(format->markers, format->marker_count, token)) {
        return TEXT_LITERAL("");
    }
    const ReplyParser *parser = &reply->readings.main->parser;
    const TextView text = spell(reply, token);
    const bool is_stray =
        parser->phase == PHASE_CONTENT && reply->readings.ambiguity == AMBIGUITY_NONE &&
        reply_syntax_is_stray(&format->syntax, text, place_of_next(&parser->places));
    return is_stray ? TEXT_LITERAL("") : text;
}

ReplyParts reply_push(Reply *reply, int32_t token) {
    ReplyReadings *readings = &reply->readings;
    if (is_end(reply->format, token)) {
        return readings_finish(readings, false);
    }
    const TextView text = text_to_parse(reply, token);
    for (size_t i = 0; i < text.length; i++) {
        readings_push(readings, text.data[i]);
    }
    return readings->main->parser.phase == PHASE_ENDED ? readings_finish(readings, false)
                                                       : readings_take(readings);
}
