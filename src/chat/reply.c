#include "chat/reply.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "chat/parser/forecast.h"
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
    Spacing spacing;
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
    spacing_push(&readings->spacing, &next, byte);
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
    int32_t usual_end; /* the end token that the template writes most often, or -1 */
};

struct Reply {
    const ReplyFormat *format;
    ReplyRules rules;
    ReplyPhase first_phase;
    bool has_prefix; /* the prompt began the reply, so leading white space is kept */
    ReplyReadings readings;
    char *memory; /* `reading_bytes` for each of the parsers, then room for one token's bytes */
    size_t reading_bytes, reading_count;
    MatchSlot *spare_slots; /* for each parser of a lookahead; NULL unless constrained */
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

static int32_t find_usual_end(const ReplyFormat *format, const char *template_text) {
    const TokenTable *table = &format->tokenizer->model.table;
    const TextView whole = text_of(template_text != NULL ? template_text : "");
    int32_t usual = -1;
    size_t most_uses = 0;
    for (uint32_t i = 0; i < format->special->end_count; i++) {
        const int32_t token = format->special->ends[i];
        const TextView end =
            (uint32_t)token < table->count ? token_table_text(table, token) : TEXT_LITERAL("");
        size_t uses = 0;
        for (size_t at = 0; end.length > 0 && at < whole.length; at++) {
            uses += text_starts_with(text_slice(whole, at, whole.length), end);
        }
        if (usual < 0 || uses > most_uses) {
            usual = token;
            most_uses = uses;
        }
    }
    return usual;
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
    format->usual_end = find_usual_end(format, template_text);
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
    if (reply->rules.is_constrained) {
        reply->spare_slots = ledger_alloc(
            kept, reply->reading_count * reply->rules.space.slot_count * sizeof(MatchSlot));
    }
    if (reply->memory == NULL || (reply->rules.is_constrained && reply->spare_slots == NULL)) {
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
        ledger_free(reply->spare_slots);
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

static bool takes_text(const ReplyReadings *readings, TextView text) {
    ReplyParser trial = readings->main->parser;
    size_t at = 0;
    while (at < text.length && reply_parser_push(&trial, text.data[at], NULL)) {
        at++;
    }
    return at == text.length;
}

static bool readings_may_end(const ReplyReadings *readings) {
    return reply_parser_may_end(&readings->main->parser) || alternative_may_end(readings);
}

static void mask(Reply *reply, const ReplyReadings *readings, float *logits, uint32_t count) {
    const ReplyFormat *format = reply->format;
    float control_logits[COUNT_OF(format->controls)] = {0};
    for (uint32_t i = 0; i < format->control_count; i++) {
        const uint32_t token = format->controls[i];
        control_logits[i] = token < count ? logits[token] : -INFINITY;
    }
    ReplyParser states[TRIE_MAX_BYTES + 1];
    states[0] = readings->main->parser;
    const TrieReader reader = {try_byte, run_after, states};
    /* The reply may also end if the vocabulary has no token for any allowed byte. */
    bool is_stuck = !token_trie_mask(&format->trie, &reader, logits, count);
    const bool may_end = readings_may_end(readings);
    for (uint32_t i = 0; i < format->control_count; i++) {
        const int32_t token = format->controls[i];
        const bool is_marker = i < format->marker_count;
        const bool is_allowed =
            is_marker ? takes_text(readings, spell(reply, token)) : may_end || is_stuck;
        is_stuck = is_stuck && !(is_marker && is_allowed);
        if ((uint32_t)token < count) {
            logits[token] = is_allowed ? control_logits[i] : -INFINITY;
        }
    }
}

void reply_mask(Reply *reply, float *logits, uint32_t count) {
    if (reply_is_constrained(reply)) {
        mask(reply, &reply->readings, logits, count);
    }
}

ReplyParts reply_finish(Reply *reply) {
    return readings_finish(&reply->readings, true);
}

/* The bytes that the parser reads for a token: none for a special token outside the syntax. */
static TextView text_to_parse(Reply *reply, const ReplyReadings *readings, int32_t token) {
    const ReplyFormat *format = reply->format;
    if (!is_special(format, token)) {
        return spell(reply, token);
    }
    if (!is_listed(format->controls, format->marker_count, token)) {
        return TEXT_LITERAL("");
    }
    const ReplyParser *parser = &readings->main->parser;
    const TextView text = spell(reply, token);
    const bool is_stray =
        parser->phase == PHASE_CONTENT && readings->ambiguity == AMBIGUITY_NONE &&
        reply_syntax_is_stray(&format->syntax, text, place_of_next(&parser->places));
    return is_stray ? TEXT_LITERAL("") : text;
}

static void parse_token(Reply *reply, ReplyReadings *readings, int32_t token) {
    const TextView text = text_to_parse(reply, readings, token);
    for (size_t i = 0; i < text.length; i++) {
        readings_push(readings, text.data[i]);
    }
}

ReplyParts reply_push(Reply *reply, int32_t token) {
    ReplyReadings *readings = &reply->readings;
    if (is_end(reply->format, token)) {
        return readings_finish(readings, false);
    }
    parse_token(reply, readings, token);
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

/* ---- Lookahead ---- */

/* More bytes than a forced token usually has. */
#define FORECAST_BYTES_PER_TOKEN 12
_Static_assert(FORECAST_MAX_BYTES < SHORT_TEXT_MAX_BYTES, "a forecast and a follower are encoded");

/* A copy of a reply's readings that has read some guesses. Its outputs have no room for deltas. */
typedef struct Lookahead {
    ReplyReadings readings;
    bool has_ended;
} Lookahead;

static void lookahead_start(const Reply *reply, Lookahead *ahead) {
    const ReplyReadings *real = &reply->readings;
    ReplyReadings *copy = &ahead->readings;
    *ahead = (Lookahead){.readings = *real};
    copy->main = copy->both + (real->main - real->both);
    copy->alternative = copy->both + (real->alternative - real->both);
    for (size_t i = 0; i < reply->reading_count; i++) {
        Reading *reading = &copy->both[i];
        reading->space.slots = reply->spare_slots + i * reading->space.slot_count;
        reading->parser.reader.match.space = &reading->space;
        memcpy(reading->space.slots, real->both[i].space.slots,
               reading->parser.reader.match.top * sizeof(MatchSlot));
        reading->out = (ReplyOutput){.text = reading->out.text};
    }
}

/* Whether the mask allows the token. An end that only a poor vocabulary allows counts as refused.
 */
static bool allows(Reply *reply, const ReplyReadings *readings, int32_t token) {
    const ReplyFormat *format = reply->format;
    if (is_end(format, token)) {
        return readings_may_end(readings);
    }
    const TextView text = spell(reply, token);
    const bool may_be_text = is_special(format, token)
                                 ? is_listed(format->controls, format->marker_count, token)
                                 : text.length > 0 && text.length <= TRIE_MAX_BYTES;
    return may_be_text && takes_text(readings, text);
}

/* Starts `ahead`, reads guesses for as long as they are allowed, and returns their number. */
static uint32_t look_ahead(Reply *reply, const int32_t *guesses, uint32_t count, Lookahead *ahead) {
    lookahead_start(reply, ahead);
    uint32_t read = 0;
    for (; read < count && !ahead->has_ended && allows(reply, &ahead->readings, guesses[read]);
         read++) {
        ahead->has_ended = is_end(reply->format, guesses[read]);
        if (!ahead->has_ended) {
            parse_token(reply, &ahead->readings, guesses[read]);
            ahead->has_ended = ahead->readings.main->parser.phase == PHASE_ENDED;
        }
    }
    return read;
}

uint32_t reply_check_guesses(Reply *reply, const int32_t *guesses, uint32_t count) {
    Lookahead ahead;
    return reply_is_constrained(reply) ? look_ahead(reply, guesses, count, &ahead) : count;
}

void reply_mask_after(Reply *reply, const int32_t *guesses, uint32_t guess_count, float *logits,
                      uint32_t count) {
    if (reply_is_constrained(reply)) {
        Lookahead ahead;
        (void)look_ahead(reply, guesses, guess_count, &ahead);
        mask(reply, &ahead.readings, logits, count);
    }
}

/* Encodes the forecast, up to the first token that one of its followers would change. */
static size_t encode_forecast(const ReplyFormat *format, Forecast *forecast, int32_t *ids) {
    const Tokenizer *tokenizer = format->tokenizer;
    size_t count =
        tokenizer_encode_short(tokenizer, (TextView){forecast->text, forecast->length}, ids);
    for (size_t i = 0; i < forecast->follower_count && count > 0; i++) {
        int32_t longer[SHORT_TEXT_MAX_TOKENS];
        forecast->text[forecast->length] = forecast->followers[i];
        const size_t most = size_min(
            count, tokenizer_encode_short(
                       tokenizer, (TextView){forecast->text, forecast->length + 1}, longer));
        for (count = 0; count < most && ids[count] == longer[count];) {
            count++;
        }
    }
    if (forecast->ends && format->usual_end >= 0) {
        ids[count++] = format->usual_end;
    }
    return count;
}

uint32_t reply_guess_forced(Reply *reply, int32_t *guesses, uint32_t count, uint32_t most) {
    Lookahead ahead;
    if (!reply_is_constrained(reply) || most == 0 ||
        look_ahead(reply, guesses, count, &ahead) < count || ahead.has_ended) {
        return 0;
    }
    Forecast forecast;
    forecast_reply(&ahead.readings.main->parser, ahead.readings.spacing,
                   ((size_t)most + 1) * FORECAST_BYTES_PER_TOKEN, &forecast);
    int32_t ids[SHORT_TEXT_MAX_TOKENS];
    const uint32_t found = size_min(most, encode_forecast(reply->format, &forecast, ids));
    if (found == 0) {
        return 0;
    }
    /* The text may spell a special token that is no marker. */
    memcpy(guesses + count, ids, found * sizeof *ids);
    return look_ahead(reply, guesses, count + found, &ahead) - count;
}
