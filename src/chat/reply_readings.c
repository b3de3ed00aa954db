#include "chat/reply_readings.h"

#include "base/size.h"

#include <string.h>

/* What a doubt may hold back. */
static OutputSize backlog_of(const ReplyRules *rules) {
    if (rules->allows_calls) {
        return (OutputSize){.parts = 64, .text = 16 * KIB};
    }
    return rules->style->route_count > 0 ? (OutputSize){.parts = 8, .text = 4 * KIB}
                                         : (OutputSize){0};
}

static size_t reading_bytes(const ReplyRules *rules, size_t token_bytes) {
    return rules->space.slot_count * sizeof(MatchSlot) +
           output_bytes(token_bytes, backlog_of(rules));
}

static size_t reading_count(const ReplyRules *rules) {
    return rules->style->route_count > 0 ? 2 : 1;
}

size_t readings_bytes(const ReplyRules *rules, size_t token_bytes) {
    return reading_count(rules) * reading_bytes(rules, token_bytes);
}

void readings_start(ReplyReadings *readings, const ReplyRules *rules, void *memory,
                    size_t token_bytes, ReplyPhase phase, bool drops_space) {
    *readings = (ReplyReadings){.main = &readings->both[0], .rival = &readings->both[1]};
    for (size_t i = 0; i < reading_count(rules); i++) {
        Reading *each = &readings->both[i];
        each->space = rules->space;
        each->space.slots = (void *)((char *)memory + i * reading_bytes(rules, token_bytes));
        output_start(&each->out, each->space.slots + each->space.slot_count, token_bytes,
                     backlog_of(rules), rules->allows_calls);
        parser_start(&each->parser, rules, &each->space, phase, drops_space);
    }
}

static void settle(ReplyReadings *readings, bool rival_wins) {
    if (rival_wins) {
        Reading *loser = readings->main;
        readings->main = readings->rival;
        readings->rival = loser;
        readings->main->parser.is_draft = false;
        readings->main->parser.reader.doubt.other_way = DOUBT_NONE;
    }
    readings->doubt = DOUBT_NONE;
}

static bool push_to_rival(ReplyReadings *readings, uint8_t byte) {
    Reading *rival = readings->rival;
    const bool lives = parser_push(&rival->parser, byte, &rival->out);
    if (lives) {
        parser_compact(&rival->parser);
    }
    return lives;
}

static bool is_about_a_call(DoubtKind doubt) {
    return doubt == DOUBT_CALL || doubt == DOUBT_MENTIONED_CALL;
}

/* `next` is the main parser after `byte`. */
static void start_rival(ReplyReadings *readings, const ReplyParser *next, uint8_t byte) {
    const Reading *main = readings->main;
    Reading *rival = readings->rival;
    const DoubtKind doubt = next->reader.doubt.kind;
    rival->parser = main->parser;
    rival->parser.space = rival->parser.reader.match.space = &rival->space;
    memcpy(rival->space.slots, main->space.slots,
           main->parser.reader.match.top * sizeof(MatchSlot));
    output_copy(&rival->out, &main->out);
    rival->parser.reader.doubt.other_way = doubt;
    if (push_to_rival(readings, byte)) {
        rival->parser.is_draft = is_about_a_call(doubt) || doubt == DOUBT_LAST_END;
        readings->doubt = doubt;
        readings->phase = next->phase;
        readings->call_count = next->call_count;
        readings->codes_closed = next->places.codes_closed;
        readings->was_in_code = main->parser.leads.place == PLACE_IN_CODE;
    }
}

/* Whether the main parser, now `next`, has read something that shows it to be right. */
static bool is_confirmed(const ReplyReadings *readings, const ReplyParser *next) {
    if (next->call_count != readings->call_count || next->phase == PHASE_DOCUMENT ||
        (readings->was_in_code && next->places.codes_closed != readings->codes_closed)) {
        return true;
    }
    if (readings->doubt == DOUBT_INNER_END) {
        return !arguments_are_in_value(&next->reader);
    }
    if (readings->doubt == DOUBT_LAST_END) { /* the least of doubts gives way to another */
        return next->reader.doubt.kind != DOUBT_NONE;
    }
    return readings->doubt == DOUBT_MENTIONED_END && next->phase != readings->phase;
}

/* Returns whether the rival has won, and so has taken the byte. */
static bool weigh_rival(ReplyReadings *readings, const ReplyParser *next, uint8_t byte) {
    const ReplyParser *rival = &readings->rival->parser;
    const uint8_t rivals_calls = rival->call_count;
    const bool lives = push_to_rival(readings, byte);
    /* A draft that leads straight into a sure call was meant too. */
    const bool both_call = is_about_a_call(readings->doubt) && rival->call_count != rivals_calls &&
                           next->call_count != readings->call_count;
    const bool wins = lives && (both_call || (rival->phase == PHASE_ENDED && rivals_calls > 0));
    if (wins || !lives || is_confirmed(readings, next)) {
        settle(readings, wins);
    }
    return wins;
}

void readings_push(ReplyReadings *readings, uint8_t byte) {
    Reading *main = readings->main;
    ReplyParser next = main->parser;
    next.reader.doubt.kind = DOUBT_NONE;
    const bool is_valid = parser_push(&next, byte, NULL);
    if (readings->doubt != DOUBT_NONE && weigh_rival(readings, &next, byte)) {
        return;
    }
    if (!is_valid) {
        parser_give_up(&main->parser, &main->out);
    } else if (readings->doubt == DOUBT_NONE && next.reader.doubt.kind != DOUBT_NONE) {
        start_rival(readings, &next, byte);
    }
    (void)parser_push(&main->parser, byte, &main->out);
    parser_compact(&main->parser);
}

/* For a doubt that can wait no longer. Nobody drafts so long a call, or quotes so long a text. */
static bool is_rival_likelier(const ReplyReadings *readings) {
    if (readings->doubt == DOUBT_INNER_END) {
        return readings->rival->parser.phase == PHASE_ARGUMENTS;
    }
    return readings->doubt == DOUBT_MENTIONED_END ||
           (readings->doubt == DOUBT_CALL && readings->main->parser.phase == readings->phase);
}

ReplyParts readings_take(ReplyReadings *readings) {
    if (readings->doubt != DOUBT_NONE &&
        (output_is_full(&readings->main->out) || output_is_full(&readings->rival->out))) {
        settle(readings, is_rival_likelier(readings));
    }
    return readings->doubt == DOUBT_NONE ? output_take(&readings->main->out) : (ReplyParts){0};
}

static bool rival_may_end(const ReplyReadings *readings) {
    return readings->doubt != DOUBT_NONE && parser_may_end(&readings->rival->parser);
}

ReplyParts readings_finish(ReplyReadings *readings, bool is_cut) {
    settle(readings, is_cut ? readings->doubt == DOUBT_MENTIONED_END : rival_may_end(readings));
    parser_finish(&readings->main->parser, is_cut, &readings->main->out);
    ReplyParts parts = output_take(&readings->main->out);
    parts.ended = true;
    return parts;
}

bool readings_may_end(const ReplyReadings *readings) {
    return parser_may_end(&readings->main->parser) || rival_may_end(readings);
}
