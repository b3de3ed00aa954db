#include "chat/parser/readings.h"

#include <string.h>

#include "base/size.h"

/* How much output an unresolved ambiguity may hold back. */
static OutputSize backlog_of(const ReplyRules *rules) {
    if (rules->allows_calls) {
        return (OutputSize){.parts = 64, .text = 16 * KIB};
    }
    return rules->syntax->transition_count > 0 ? (OutputSize){.parts = 8, .text = 4 * KIB}
                                               : (OutputSize){0};
}

static size_t reading_bytes(const ReplyRules *rules, size_t token_bytes) {
    return rules->space.slot_count * sizeof(MatchSlot) +
           output_bytes(token_bytes, backlog_of(rules));
}

static size_t reading_count(const ReplyRules *rules) {
    return rules->syntax->transition_count > 0 ? 2 : 1;
}

size_t readings_bytes(const ReplyRules *rules, size_t token_bytes) {
    return reading_count(rules) * reading_bytes(rules, token_bytes);
}

void readings_start(ReplyReadings *readings, const ReplyRules *rules, void *memory,
                    size_t token_bytes, ReplyPhase phase, bool drops_space) {
    *readings = (ReplyReadings){.main = &readings->both[0], .alternative = &readings->both[1]};
    for (size_t i = 0; i < reading_count(rules); i++) {
        Reading *reading = &readings->both[i];
        reading->space = rules->space;
        reading->space.slots = (void *)((char *)memory + i * reading_bytes(rules, token_bytes));
        output_start(&reading->out, reading->space.slots + reading->space.slot_count, token_bytes,
                     backlog_of(rules), rules->allows_calls);
        parser_start(&reading->parser, rules, &reading->space, phase, drops_space);
    }
}

static void resolve(ReplyReadings *readings, bool alternative_wins) {
    if (alternative_wins) {
        Reading *loser = readings->main;
        readings->main = readings->alternative;
        readings->alternative = loser;
        readings->main->parser.is_draft = false;
        readings->main->parser.reader.ambiguity.overridden = AMBIGUITY_NONE;
    }
    readings->ambiguity = AMBIGUITY_NONE;
}

static bool push_to_alternative(ReplyReadings *readings, uint8_t byte) {
    Reading *alternative = readings->alternative;
    const bool is_alive = parser_push(&alternative->parser, byte, &alternative->out);
    if (is_alive) {
        parser_compact(&alternative->parser);
    }
    return is_alive;
}

static bool is_about_a_call(AmbiguityKind ambiguity) {
    return ambiguity == AMBIGUITY_CALL || ambiguity == AMBIGUITY_MENTIONED_CALL;
}

/* `next` is the main parser after `byte`. */
static void start_alternative(ReplyReadings *readings, const ReplyParser *next, uint8_t byte) {
    const Reading *main = readings->main;
    Reading *alternative = readings->alternative;
    const AmbiguityKind ambiguity = next->reader.ambiguity.kind;
    alternative->parser = main->parser;
    alternative->parser.space = alternative->parser.reader.match.space = &alternative->space;
    memcpy(alternative->space.slots, main->space.slots,
           main->parser.reader.match.top * sizeof(MatchSlot));
    output_copy(&alternative->out, &main->out);
    alternative->parser.reader.ambiguity.overridden = ambiguity;
    if (push_to_alternative(readings, byte)) {
        alternative->parser.is_draft =
            is_about_a_call(ambiguity) || ambiguity == AMBIGUITY_LAST_END;
        readings->ambiguity = ambiguity;
        readings->phase = next->phase;
        readings->call_count = next->call_count;
        readings->codes_closed = next->places.codes_closed;
        readings->was_in_code = main->parser.candidates.place == PLACE_IN_CODE;
    }
}

/* Whether the main parser, whose new state is `next`, has read something that proves its
 * reading. */
static bool is_confirmed(const ReplyReadings *readings, const ReplyParser *next) {
    if (next->call_count != readings->call_count || next->phase == PHASE_DOCUMENT ||
        (readings->was_in_code && next->places.codes_closed != readings->codes_closed)) {
        return true;
    }
    if (readings->ambiguity == AMBIGUITY_INNER_END) {
        return !arguments_are_in_value(&next->reader);
    }
    if (readings->ambiguity ==
        AMBIGUITY_LAST_END) { /* the weakest ambiguity gives way to any new one */
        return next->reader.ambiguity.kind != AMBIGUITY_NONE;
    }
    return readings->ambiguity == AMBIGUITY_MENTIONED_END && next->phase != readings->phase;
}

/* Feeds the byte to the alternative parser. Returns true if that parser wins and becomes the main
 * one. */
static bool advance_alternative(ReplyReadings *readings, const ReplyParser *next, uint8_t byte) {
    const ReplyParser *alternative = &readings->alternative->parser;
    const uint8_t calls_before = alternative->call_count;
    const bool is_alive = push_to_alternative(readings, byte);
    /* If an ambiguous call is followed directly by a sure one, both were meant as calls. */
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

void readings_push(ReplyReadings *readings, uint8_t byte) {
    Reading *main = readings->main;
    ReplyParser next = main->parser;
    next.reader.ambiguity.kind = AMBIGUITY_NONE;
    const bool is_valid = parser_push(&next, byte, NULL);
    if (readings->ambiguity != AMBIGUITY_NONE && advance_alternative(readings, &next, byte)) {
        return;
    }
    if (!is_valid) {
        parser_give_up(&main->parser, &main->out);
    } else if (readings->ambiguity == AMBIGUITY_NONE &&
               next.reader.ambiguity.kind != AMBIGUITY_NONE) {
        start_alternative(readings, &next, byte);
    }
    (void)parser_push(&main->parser, byte, &main->out);
    parser_compact(&main->parser);
}

/* Decides an ambiguity whose backlog is full. A call this long is unlikely to be a draft, and a
 * text this long is unlikely to be a quotation. */
static bool is_alternative_likelier(const ReplyReadings *readings) {
    if (readings->ambiguity == AMBIGUITY_INNER_END) {
        return readings->alternative->parser.phase == PHASE_ARGUMENTS;
    }
    return readings->ambiguity == AMBIGUITY_MENTIONED_END ||
           (readings->ambiguity == AMBIGUITY_CALL &&
            readings->main->parser.phase == readings->phase);
}

ReplyParts readings_take(ReplyReadings *readings) {
    if (readings->ambiguity != AMBIGUITY_NONE &&
        (output_is_full(&readings->main->out) || output_is_full(&readings->alternative->out))) {
        resolve(readings, is_alternative_likelier(readings));
    }
    return readings->ambiguity == AMBIGUITY_NONE ? output_take(&readings->main->out)
                                                 : (ReplyParts){0};
}

static bool alternative_may_end(const ReplyReadings *readings) {
    return readings->ambiguity != AMBIGUITY_NONE && parser_may_end(&readings->alternative->parser);
}

ReplyParts readings_finish(ReplyReadings *readings, bool is_cut) {
    resolve(readings, is_cut ? readings->ambiguity == AMBIGUITY_MENTIONED_END
                             : alternative_may_end(readings));
    parser_finish(&readings->main->parser, is_cut, &readings->main->out);
    ReplyParts parts = output_take(&readings->main->out);
    parts.ended = true;
    return parts;
}

bool readings_may_end(const ReplyReadings *readings) {
    return parser_may_end(&readings->main->parser) || alternative_may_end(readings);
}
