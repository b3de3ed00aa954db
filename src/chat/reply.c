#include "chat/reply.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "chat/parser/parser.h"
#include "grammar/token_trie.h"
#include "tokenizer/internal.h"

/* One way to parse the reply. If a marker such as </think> may be either syntax or text, a main and
 * an alternative reading run side by side, and their deltas are held back until later bytes decide.
 * The alternative wins if, for instance, the reply ends where that reading is complete. */
typedef struct Reading {
    ReplyParser parser;
    ReplyOutput out;
    MatchSpace space;
} Reading;

typedef struct ReplyReadings {
    Reading both[2];
    Reading *main, *alternative; /* the token mask follows `main` */
    AmbiguityKind ambiguity;     /* AMBIGUITY_NONE while there is no alternative */
    /* The state of `main` when the ambiguity arose. */
    uint8_t phase, call_count, codes_closed;
    bool was_in_code;
} ReplyReadings;

/* How much output an unresolved ambiguity may hold back. */
static OutputSize backlog_of(const ReplyRules *rules) {
    if (rules->allows_calls) {
        return (OutputSize){.parts = 64, .text = 16 * KIB};
    }
    return rules->syntax->transition_count > 0 ? (OutputSize){.parts = 8, .text = 4 * KIB}
                                               : (OutputSize){0};
}

static void resolve(ReplyReadings *readings, bool alternative_wins) {
    if (alternative_wins) {
        Reading *loser = readings->main;
        readings->main = readings->alternative;
        readings->alternative = loser;
        readings->main->parser.calls_only = false;
        readings->main->parser.reader.ambiguity.overridden = AMBIGUITY_NONE;
    }
    readings->ambiguity = AMBIGUITY_NONE;
}

static bool push_to_alternative(ReplyReadings *readings, uint8_t byte) {
    Reading *alternative = readings->alternative;
    const bool is_alive = reply_parser_push(&alternative->parser, byte, &alternative->out);
    if (is_alive) {
        reply_parser_compact(&alternative->parser);
    }
    return is_alive;
}

static bool is_about_a_call(AmbiguityKind ambiguity) {
    return ambiguity == AMBIGUITY_CALL || ambiguity == AMBIGUITY_MENTIONED_CALL;
}

/* Forks a parser that takes the other reading of the ambiguous marker that `byte` completes. `next`
 * is the main parser after that byte. */
static void start_alternative(ReplyReadings *readings, const ReplyParser *next, uint8_t byte) {
    const Reading *main = readings->main;
    Reading *alternative = readings->alternative;
    const AmbiguityKind ambiguity = next->reader.ambiguity.kind;
    alternative->parser = main->parser;
    alternative->parser.reader.match.space = &alternative->space;
    memcpy(alternative->space.slots, main->space.slots,
           main->parser.reader.match.top * sizeof(MatchSlot));
    output_copy(&alternative->out, &main->out);
    alternative->parser.reader.ambiguity.overridden = ambiguity;
    if (push_to_alternative(readings, byte)) {
        alternative->parser.calls_only =
            is_about_a_call(ambiguity) || ambiguity == AMBIGUITY_LAST_END;
        readings->ambiguity = ambiguity;
        readings->phase = next->phase;
        readings->call_count = next->call_count;
        readings->codes_closed = next->places.codes_closed;
        readings->was_in_code = main->parser.candidates.place == PLACE_IN_CODE;
    }
}

/* Whether the main parser, now in state `next`, has read something that proves its reading. */
static bool is_confirmed(const ReplyReadings *readings, const ReplyParser *next) {
    if (next->call_count != readings->call_count || next->phase == PHASE_DOCUMENT ||
        (readings->was_in_code && next->places.codes_closed != readings->codes_closed)) {
        return true;
    }
    if (readings->ambiguity == AMBIGUITY_INNER_END) {
        return !arguments_are_in_value(&next->reader);
    }
    /* The main parser read a closing marker as the arguments' end, which is nearly always right.
     * Only one alternative can run, so this one is dropped as soon as another ambiguity arises. */
    if (readings->ambiguity == AMBIGUITY_LAST_END) {
        return next->reader.ambiguity.kind != AMBIGUITY_NONE;
    }
    return readings->ambiguity == AMBIGUITY_MENTIONED_END && next->phase != readings->phase;
}

/* Feeds the byte to the alternative parser. Returns true if that parser becomes the main one. */
static bool advance_alternative(ReplyReadings *readings, const ReplyParser *next, uint8_t byte) {
    const ReplyParser *alternative = &readings->alternative->parser;
    const uint8_t calls_before = alternative->call_count;
    const bool is_alive = push_to_alternative(readings, byte);
    /* If an ambiguous call is followed directly by an unambiguous one, both were meant as calls. */
    const bool both_call = is_about_a_call(readings->ambiguity) &&
                           alternative->call_count != calls_before &&
                           next->call_count != readings->call_count;
    const bool wins =
        is_alive && (both_call || (alternative->phase == PHASE_ENDED && calls_before > 0));
    if (wins || !is_alive || is_confirmed(readings, next)) {
        resolve(readings, wins);
    }
    return wins;
}

static void readings_push(ReplyReadings *readings, uint8_t byte) {
    Reading *main = readings->main;
    ReplyParser next = main->parser;
    next.reader.ambiguity.kind = AMBIGUITY_NONE;
    const bool is_valid = reply_parser_push(&next, byte, NULL);
    if (readings->ambiguity != AMBIGUITY_NONE && advance_alternative(readings, &next, byte)) {
        return;
    }
    if (!is_valid) { /* the byte is not allowed, but was generated anyway */
        reply_parser_become_text(&main->parser, &main->out);
    } else if (readings->ambiguity == AMBIGUITY_NONE &&
               next.reader.ambiguity.kind != AMBIGUITY_NONE) {
        start_alternative(readings, &next, byte);
    }
    (void)reply_parser_push(&main->parser, byte, &main->out);
    reply_parser_compact(&main->parser);
}

/* Picks a reading once no more output can be held back. A tool call that long is probably a real
 * one, and an end marker with that much text after it was probably syntax. */
static bool is_alternative_likelier(const ReplyReadings *readings) {
    if (readings->ambiguity == AMBIGUITY_INNER_END) {
        return readings->alternative->parser.phase == PHASE_ARGUMENTS;
    }
    return readings->ambiguity == AMBIGUITY_MENTIONED_END ||
           (readings->ambiguity == AMBIGUITY_CALL &&
            readings->main->parser.phase == readings->phase);
}

static bool alternative_may_end(const ReplyReadings *readings) {
    return readings->ambiguity != AMBIGUITY_NONE &&
           reply_parser_may_end(&readings->alternative->parser);
}

/* Returns the last deltas. `is_cut` means that the model did not end the reply itself. */
static ReplyParts readings_finish(ReplyReadings *readings, bool is_cut) {
    resolve(readings, is_cut ? readings->ambiguity == AMBIGUITY_MENTIONED_END
                             : alternative_may_end(readings));
    reply_parser_finish(&readings->main->parser, is_cut, &readings->main->out);
    ReplyParts parts = output_take(&readings->main->out);
    parts.ended = true;
    return parts;
}

#define MAX_MARKERS 32

struct ReplyFormat {
    const Tokenizer *tokenizer;
    const SpecialTokens *special;
    ReplySyntax syntax;
    TokenTrie trie;
    /* The special tokens that the syntax uses as markers, and after them the end tokens. */
    int32_t controls[MAX_MARKERS + MAX_END_TOKENS];
    uint32_t marker_count, control_count;
};

struct Reply {
    const ReplyFormat *format;
    ReplyRules rules;
    ReplyPhase first_phase;
    bool has_prefix; /* the prompt began the reply, so leading white space is kept */
    ReplyReadings readings;
    char *memory; /* `reading_bytes` for each of the parsers, then room for one token's bytes */
    size_t reading_bytes, reading_count;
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

snug_status reply_format_create(Ledger *ledger, const Tokenizer *tokenizer,
                                const SpecialTokens *special, const char *template_text,
                                ReplyFormat **created, snug_error *error) {
    ReplyFormat *format = *created = ledger_alloc(ledger, sizeof *format);
    if (format == NULL) {
        return FAIL_MEMORY(ledger, "the chat format", error);
    }
    *format = (ReplyFormat){
        .tokenizer = tokenizer, .special = special, .syntax = reply_syntax_detect(template_text)};
    const TokenTable *table = &tokenizer->model.table;
    for (int32_t token = 0; (uint32_t)token < table->count; token++) {
        if (format->marker_count < MAX_MARKERS && is_special(format, token) &&
            !is_end(format, token) &&
            reply_syntax_uses(&format->syntax, token_table_text(table, token))) {
            format->controls[format->marker_count++] = token;
        }
    }
    memcpy(format->controls + format->marker_count, special->ends, sizeof special->ends);
    format->control_count = format->marker_count + special->end_count;
    return token_trie_build(ledger, tokenizer, &format->trie, error);
}

void reply_format_free(ReplyFormat *format) {
    if (format != NULL) {
        token_trie_release(&format->trie);
        ledger_free(format);
    }
}

snug_status reply_create(Ledger *kept, Ledger *scratch, const ReplyFormat *format,
                         const ReplyRequest *request, Reply **created, snug_error *error) {
    Reply *reply = *created = ledger_alloc(kept, sizeof *reply);
    if (reply == NULL) {
        return FAIL_MEMORY(kept, "the answer", error);
    }
    reply->format = format;
    const ReplySyntax *syntax = &format->syntax;
    const size_t token_bytes = format->trie.longest;
    TRY(reply_rules_read(kept, scratch, syntax, request, &reply->rules, error));
    reply->reading_count = syntax->transition_count > 0 ? 2 : 1;
    reply->reading_bytes = reply->rules.space.slot_count * sizeof(MatchSlot) +
                           output_bytes(token_bytes, backlog_of(&reply->rules));
    reply->memory = ledger_alloc(kept, reply->reading_count * reply->reading_bytes + token_bytes);
    if (reply->memory == NULL) {
        return FAIL_MEMORY(kept, "the answer", error);
    }
    reply->has_prefix = request->prefix.length > 0;
    if (reply->has_prefix && !reply->rules.allows_text) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a message cannot be continued under a response_format or a forced tool call");
    }
    const TextView prompt = {request->prompt, request->prompt_length};
    const bool is_plain_text = syntax->transition_count == 0 && reply->rules.allows_text;
    reply->first_phase =
        is_plain_text ? PHASE_CONTENT : reply_syntax_first_phase(syntax, prompt, request->prefix);
    reply_restart(reply);
    return SNUG_OK;
}

void reply_free(Reply *reply) {
    if (reply != NULL) {
        grammar_release(&reply->rules.space.grammar);
        ledger_free(reply->memory);
        ledger_free(reply);
    }
}

void reply_restart(Reply *reply) {
    const ReplyRules *rules = &reply->rules;
    const bool drops_space = reply->format->tokenizer->drops_first_space && !reply->has_prefix;
    Reading *both = reply->readings.both;
    reply->readings = (ReplyReadings){.main = &both[0], .alternative = &both[1]};
    for (size_t i = 0; i < reply->reading_count; i++) {
        MatchSlot *slots = (void *)(reply->memory + i * reply->reading_bytes);
        both[i].space = (MatchSpace){rules->space.grammar, slots, rules->space.slot_count};
        both[i].parser =
            (ReplyParser){.rules = rules, .phase = reply->first_phase, .drops_space = drops_space};
        both[i].parser.reader.match.space = &both[i].space;
        output_start(&both[i].out, slots + rules->space.slot_count, reply->format->trie.longest,
                     backlog_of(rules), rules->allows_calls);
    }
    if (!reply->has_prefix &&
        (reply->first_phase == PHASE_REASONING || reply->first_phase == PHASE_ANSWER)) {
        output_marker(&reply->readings.main->out);
    }
}

bool reply_is_constrained(const Reply *reply) {
    return reply->rules.is_constrained;
}

static TextView spell(Reply *reply, int32_t token) {
    char *text = reply->memory + reply->reading_count * reply->reading_bytes;
    return (TextView){text, tokenizer_spell(reply->format->tokenizer, token, text)};
}

static bool try_byte(void *states, size_t length, uint8_t byte) {
    ReplyParser *next = (ReplyParser *)states + length + 1;
    *next = next[-1];
    return reply_parser_push(next, byte, NULL);
}

static FreeRun run_after(void *states, size_t length) {
    return reply_parser_free_run((ReplyParser *)states + length);
}

static bool takes_marker(Reply *reply, int32_t token) {
    const TextView text = spell(reply, token);
    ReplyParser trial = reply->readings.main->parser;
    size_t at = 0;
    while (at < text.length && reply_parser_push(&trial, text.data[at], NULL)) {
        at++;
    }
    return at == text.length;
}

void reply_mask(Reply *reply, float *logits, uint32_t count) {
    const ReplyFormat *format = reply->format;
    if (!reply_is_constrained(reply)) {
        return;
    }
    float control_logits[COUNT_OF(format->controls)] = {0};
    for (uint32_t i = 0; i < format->control_count; i++) {
        const uint32_t token = format->controls[i];
        control_logits[i] = token < count ? logits[token] : -INFINITY;
    }
    ReplyParser states[TRIE_MAX_BYTES + 1];
    states[0] = reply->readings.main->parser;
    const TrieReader reader = {try_byte, run_after, states};
    /* The reply may also end if the vocabulary has no token for any allowed byte. */
    bool is_stuck = !token_trie_mask(&format->trie, &reader, logits, count);
    const bool may_end = reply_parser_may_end(states) || alternative_may_end(&reply->readings);
    for (uint32_t i = 0; i < format->control_count; i++) {
        const int32_t token = format->controls[i];
        const bool is_marker = i < format->marker_count;
        const bool is_allowed = is_marker ? takes_marker(reply, token) : may_end || is_stuck;
        is_stuck = is_stuck && !(is_marker && is_allowed);
        if ((uint32_t)token < count) {
            logits[token] = is_allowed ? control_logits[i] : -INFINITY;
        }
    }
}

ReplyParts reply_finish(Reply *reply) {
    return readings_finish(&reply->readings, true);
}

/* The bytes that the parser reads for a token: none for a special token outside the syntax. */
static TextView text_to_parse(Reply *reply, int32_t token) {
    const ReplyFormat *format = reply->format;
    if (!is_special(format, token)) {
        return spell(reply, token);
    }
    if (!is_listed(format->controls, format->marker_count, token)) {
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
    if (readings->main->parser.phase == PHASE_ENDED) {
        return readings_finish(readings, false);
    }
    if (readings->ambiguity != AMBIGUITY_NONE &&
        (output_is_full(&readings->main->out) || output_is_full(&readings->alternative->out))) {
        resolve(readings, is_alternative_likelier(readings));
    }
    const bool is_held_back = readings->ambiguity != AMBIGUITY_NONE;
    return is_held_back ? (ReplyParts){0} : output_take(&readings->main->out);
}
