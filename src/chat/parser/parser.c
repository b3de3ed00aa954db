#include "chat/parser/parser.h"

#include <string.h>

static bool may_continue(const ReplyParser *parser) {
    return parser->call_count == 0 || parser->rules->allows_several_calls;
}

static bool may_call(const ReplyParser *parser) {
    return parser->rules->allows_calls && may_continue(parser);
}

static bool may_write(const ReplyParser *parser) {
    return parser->rules->allows_text && !parser->calls_only && may_continue(parser);
}

static bool may_write_document(const ReplyParser *parser) {
    return parser->rules->document != GRAMMAR_NEVER && parser->call_count == 0;
}

static bool is_in_prose(const ReplyParser *parser) {
    return parser->phase == PHASE_REASONING || parser->phase == PHASE_CONTENT;
}

static bool is_at_opening(const ReplyParser *parser) {
    return parser->phase == PHASE_ANSWER ||
           (parser->phase == PHASE_START && !parser->rules->syntax->has_headers);
}

static bool is_in_header(const ReplyParser *parser) {
    return parser->rules->syntax->has_headers && may_write(parser) &&
           (parser->phase == PHASE_START || parser->phase == PHASE_BETWEEN_MESSAGES);
}

static bool takes_text(const ReplyParser *parser) {
    const bool is_between = is_at_opening(parser) || parser->phase == PHASE_AFTER_CALL ||
                            (parser->phase == PHASE_CLOSING_TAG && parser->candidates.count == 0);
    return !parser->candidates.is_committed &&
           (is_in_prose(parser) || (is_between && may_write(parser)));
}

static snug_part_kind text_kind(const ReplyParser *parser) {
    return parser->phase == PHASE_REASONING ? SNUG_PART_REASONING : SNUG_PART_CONTENT;
}

/* Whether the transition's pattern cannot be meant as text at this place. */
static bool is_sure(const ReplyParser *parser, const Transition *transition, MarkerPlace place) {
    const bool may_be_a_plan = transition->need == NEEDS_CALL && parser->phase == PHASE_REASONING;
    return !takes_text(parser) || parser->phase == PHASE_CLOSING_TAG ||
           ((transition->sure & place) != 0 && !may_be_a_plan);
}

static bool may_take_call(const ReplyParser *parser, const Transition *transition) {
    /* A tool call that is not allowed now is still matched, so that its tokens can be masked. */
    if (!may_call(parser)) {
        return parser->rules->tools.count > 0 && takes_text(parser);
    }
    return transition->sure != 0 || !is_at_opening(parser) || !may_write_document(parser);
}

static bool may_take(const ReplyParser *parser, const Transition *transition, MarkerPlace place) {
    /* Where text is allowed, the transitions out of content also apply at an answer's start. */
    const bool is_like_content = parser->phase == PHASE_ANSWER && may_write(parser);
    if ((transition->from & (1U << parser->phase | is_like_content << PHASE_CONTENT)) == 0 ||
        ((transition->sure | transition->ambiguous) & place) == 0) {
        return false;
    }
    switch (transition->need) {
    case NEEDS_TEXT:
        return may_write(parser);
    case NEEDS_ANSWER:
        return may_write(parser) || may_write_document(parser);
    case NEEDS_CALL:
        return may_take_call(parser, transition);
    case NEEDS_NO_REASONING_YET:
        return !parser->has_reasoned;
    default:
        return true;
    }
}

static MarkerCandidates start_candidates(const ReplyParser *parser, MarkerPlace place) {
    const ReplySyntax *syntax = parser->rules->syntax;
    MarkerCandidates candidates = {.place = place};
    for (uint32_t i = 0; i < syntax->transition_count; i++) {
        if (may_take(parser, &syntax->transitions[i], place)) {
            candidates.sure |= (uint32_t)is_sure(parser, &syntax->transitions[i], place) << i;
            candidates.items[candidates.count++].transition = i;
        }
    }
    return candidates;
}

static void enter(ReplyParser *parser, ReplyPhase phase) {
    parser->phase = phase;
    parser->candidates = (MarkerCandidates){0};
    parser->blanks = 0;
    parser->may_be_document = false;
}

static void pass_marker(ReplyParser *parser, ReplyPhase phase, ReplyOutput *out) {
    output_marker(out);
    enter(parser, phase);
    parser->header = (HeaderReader){0};
    parser->places = (PlaceTracker){.codes_closed = parser->places.codes_closed};
    parser->has_reasoned = parser->has_reasoned || phase == PHASE_REASONING;
}

static bool start_call(ReplyParser *parser, ToolName name, ReplyOutput *out) {
    const Grammar *tables = &parser->rules->space.grammar;
    pass_marker(parser, PHASE_ARGUMENTS, out);
    parser->call_count = parser->call_count % UINT8_MAX + 1;
    output_call(out, grammar_word_text(tables, name.fitting.first));
    return arguments_start(&parser->reader, parser->rules->syntax->arguments,
                           grammar_word_at(tables, name.fitting.first)->value, out);
}

void reply_parser_become_text(ReplyParser *parser, ReplyOutput *out) {
    output_release(out, text_kind(parser));
    enter(parser, parser->phase == PHASE_REASONING ? PHASE_REASONING : PHASE_CONTENT);
}

static AmbiguityKind ambiguity_of(const Transition *transition, MarkerPlace place) {
    if (transition->need != NEEDS_CALL) {
        return AMBIGUITY_MENTIONED_END;
    }
    return place == PLACE_IN_SENTENCE || place == PLACE_IN_CODE ? AMBIGUITY_MENTIONED_CALL
                                                                : AMBIGUITY_CALL;
}

static bool take_transition(ReplyParser *parser, uint8_t index, ReplyOutput *out) {
    const Transition *transition = &parser->rules->syntax->transitions[index];
    const MarkerPlace place = parser->candidates.place;
    const bool is_ambiguous = !candidates_are_sure(&parser->candidates, index);
    const bool is_barred = transition->need == NEEDS_CALL && !may_call(parser);
    if (is_barred || (is_ambiguous && !ambiguity_record(&parser->reader.ambiguity,
                                                        ambiguity_of(transition, place)))) {
        reply_parser_become_text(parser, out);
        return true;
    }
    if (transition->to == PHASE_ARGUMENTS) {
        parser->needs_closing_tag = is_ambiguous && transition->sure == 0 && place != PLACE_OPENING;
        return start_call(parser, parser->candidates.tool, out);
    }
    pass_marker(parser, transition->to, out);
    /* The marker that led into a Harmony header is also the header's first word. */
    for (const char *at = transition->pattern; transition->to == PHASE_START && *at != '\0'; at++) {
        (void)header_push(&parser->header, parser->rules, *at);
    }
    return transition->to != PHASE_REFUSED;
}

bool reply_parser_is_in_call(const ReplyParser *parser) {
    return parser->candidates.is_committed || parser->candidates.has_tag;
}

static bool advance_candidates(ReplyParser *parser, const MarkerCandidates *next, uint8_t byte,
                               ReplyOutput *out) {
    parser->candidates = *next;
    output_hold(out, byte);
    if (reply_parser_is_in_call(parser) && !may_call(parser)) {
        return false;
    }
    return next->complete == 0 || take_transition(parser, next->complete - 1, out);
}

static bool push_document(ReplyParser *parser, uint8_t byte, ReplyOutput *out) {
    output_byte(out, SNUG_PART_CONTENT, byte);
    enter(parser, parser->reader.match.phase == MATCH_DONE ? PHASE_COMPLETE : PHASE_DOCUMENT);
    return true;
}

/* A response_format's JSON may start like a marker, so both are matched until one fails. */
static void try_as_document(ReplyParser *parser, uint8_t byte, ReplyOutput *out) {
    if (parser->candidates.count == 0 && is_at_opening(parser) && may_write_document(parser)) {
        output_marker(out);
        parser->may_be_document = match_start(&parser->reader.match, parser->rules->document);
    }
    parser->may_be_document = parser->may_be_document && !parser->candidates.is_committed &&
                              match_push(&parser->reader.match, byte);
}

static bool push_in_prose_or_marker(ReplyParser *parser, uint8_t byte, MarkerPlace place,
                                    ReplyOutput *out);

/* Emits a failed marker's bytes as text. The byte that broke the match may start another marker,
 * and so may a '<' or '[' just before it. */
static bool drop_candidates(ReplyParser *parser, uint8_t byte, MarkerPlace place,
                            ReplyOutput *out) {
    const MarkerCandidates dropped = parser->candidates;
    const bool steps_back = dropped.is_long && (dropped.last == '<' || dropped.last == '[');
    output_unhold(out, steps_back);
    reply_parser_become_text(parser, out);
    const MarkerPlace place_before = dropped.place == PLACE_OPENING ? PLACE_APART : dropped.place;
    return (!steps_back || push_in_prose_or_marker(parser, dropped.last, place_before, out)) &&
           push_in_prose_or_marker(parser, byte, place, out);
}

static bool push_in_prose_or_marker(ReplyParser *parser, uint8_t byte, MarkerPlace place,
                                    ReplyOutput *out) {
    if (parser->candidates.count == 0 && !is_in_prose(parser) && is_blank(byte) &&
        parser->blanks < MAX_MARKER_BLANKS) {
        parser->blanks++;
        output_hold(out, byte);
        return true;
    }
    try_as_document(parser, byte, out);
    const MarkerCandidates now =
        parser->candidates.count > 0 ? parser->candidates : start_candidates(parser, place);
    const MarkerCandidates next = candidates_advance(&now, parser->rules, byte);
    if (next.count > 0) {
        return advance_candidates(parser, &next, byte, out);
    }
    if (parser->may_be_document) {
        output_release(out, SNUG_PART_CONTENT);
        return push_document(parser, byte, out);
    }
    /* An extra bracket, comma or quote after a call is a mistake in the call, not prose. */
    if (!takes_text(parser) ||
        (parser->phase == PHASE_CLOSING_TAG && strchr("}],\"", byte) != NULL)) {
        return false;
    }
    if (parser->candidates.count > 0) {
        return drop_candidates(parser, byte, place, out);
    }
    reply_parser_become_text(parser, out);
    output_byte(out, text_kind(parser), byte);
    return true;
}

/* Emits the held bytes of a Harmony header, which turned out to be the message's body. */
static void release_header(ReplyParser *parser, ReplyOutput *out) {
    parser->phase = header_phase(&parser->header, true);
    parser->places.has_text = true;
    reply_parser_become_text(parser, out);
}

static bool push_in_header(ReplyParser *parser, uint8_t byte, ReplyOutput *out) {
    const HeaderEvent event = header_push(&parser->header, parser->rules, byte);
    const HeaderReader *header = &parser->header;
    const ReplyPhase phase = header_phase(header, false);
    output_hold(out, byte);
    if (phase == PHASE_ARGUMENTS && (event == HEADER_COMPLETE || event == HEADER_OVERRUN)) {
        return start_call(parser, header->tool, out) &&
               (event == HEADER_COMPLETE || reply_parser_push(parser, byte, out));
    }
    if (event == HEADER_WORD) {
        output_marker(out);
    } else if (event == HEADER_COMPLETE) {
        pass_marker(parser, phase, out);
    } else if (event == HEADER_OVERRUN) {
        release_header(parser, out);
    } else if (event == HEADER_ABANDONED) {
        if (phase != PHASE_ARGUMENTS && header->channel != CHANNEL_UNKNOWN &&
            header->channel != CHANNEL_COMMENTARY) {
            output_unhold(out, strlen("<|end|>"));
            release_header(parser, out);
        }
        pass_marker(parser, PHASE_BETWEEN_MESSAGES, out);
    }
    return event != HEADER_REFUSED;
}

bool reply_parser_push(ReplyParser *parser, uint8_t byte, ReplyOutput *out) {
    if (parser->drops_space) {
        parser->drops_space = false;
        if (byte == ' ') {
            return true;
        }
    }
    if (parser->phase == PHASE_DOCUMENT) {
        return match_push(&parser->reader.match, byte) && push_document(parser, byte, out);
    }
    if (parser->phase == PHASE_ARGUMENTS) {
        const bool is_allowed = arguments_push(&parser->reader, byte, out);
        if (is_allowed && arguments_are_complete(&parser->reader)) {
            pass_marker(parser, parser->rules->syntax->after_arguments, out);
        }
        return is_allowed;
    }
    if (is_in_header(parser)) {
        return push_in_header(parser, byte, out);
    }
    MarkerPlace place = is_in_prose(parser) || parser->candidates.count > 0
                            ? place_of_next(&parser->places)
                            : PLACE_OPENING;
    /* The token mask follows only the main reading of an ambiguous marker. So where the request
     * allows no free text, a marker in mid-sentence counts as syntax. */
    place = place == PLACE_IN_SENTENCE && !may_write(parser) ? PLACE_APART : place;
    place_push(&parser->places, byte);
    return parser->phase != PHASE_ENDED && push_in_prose_or_marker(parser, byte, place, out);
}

void reply_parser_compact(ReplyParser *parser) {
    if (parser->phase == PHASE_DOCUMENT || parser->phase == PHASE_ARGUMENTS ||
        parser->may_be_document) {
        match_compact(&parser->reader.match);
    } else {
        parser->reader.match.top = 0;
    }
}

void reply_parser_finish(ReplyParser *parser, bool is_cut, ReplyOutput *out) {
    const HeaderReader *header = &parser->header;
    if (is_in_header(parser) && !header_starts_call(header) && header->loose > 0 &&
        (!is_cut || !header_may_be_cut(header))) {
        release_header(parser, out);
    } else if (parser->may_be_document ||
               (takes_text(parser) && !(is_cut && reply_parser_is_in_call(parser)))) {
        output_release(out, text_kind(parser));
    }
    output_finish(out);
}

bool reply_parser_may_end(const ReplyParser *parser) {
    if (parser->phase == PHASE_DOCUMENT) {
        return match_may_end(&parser->reader.match);
    }
    if (parser->phase == PHASE_CLOSING_TAG) {
        return parser->candidates.count == 0 && !parser->needs_closing_tag;
    }
    if (parser->phase == PHASE_AFTER_CALL || parser->phase >= PHASE_COMPLETE) {
        return parser->candidates.count == 0 || takes_text(parser);
    }
    if (is_in_header(parser)) {
        return !header_starts_call(&parser->header) &&
               (parser->header.loose > 0 || parser->phase == PHASE_BETWEEN_MESSAGES);
    }
    return may_write(parser) && takes_text(parser);
}

bool reply_parser_may_only_end(const ReplyParser *parser) {
    return parser->candidates.count == 0 &&
           (parser->phase == PHASE_COMPLETE ||
            (parser->phase == PHASE_AFTER_CALL && !may_continue(parser)));
}

FreeRun reply_parser_free_run(const ReplyParser *parser) {
    if (parser->phase == PHASE_DOCUMENT) {
        return match_free_run(&parser->reader.match);
    }
    if (parser->phase == PHASE_ARGUMENTS) {
        return arguments_free_run(&parser->reader);
    }
    if (is_in_header(parser)) {
        return header_free_run(&parser->header, parser->rules);
    }
    return is_in_prose(parser) && parser->candidates.count == 0
               ? (FreeRun){GRAMMAR_ENDLESS, ALL_CLASSES}
               : (FreeRun){0};
}

static int expected_in_closing_tag(const ReplyParser *parser) {
    const MarkerCandidates now =
        parser->candidates.count > 0 ? parser->candidates : start_candidates(parser, PLACE_OPENING);
    for (uint8_t i = 0; i < now.count; i++) {
        const Transition *transition = &parser->rules->syntax->transitions[now.items[i].transition];
        if (transition->to == PHASE_AFTER_CALL) {
            return transition->pattern[now.items[i].position];
        }
    }
    return -1;
}

int reply_parser_expected_byte(const ReplyParser *parser) {
    if (parser->phase == PHASE_DOCUMENT) {
        return match_expected_byte(&parser->reader.match);
    }
    if (parser->phase == PHASE_ARGUMENTS) {
        return arguments_expected_byte(&parser->reader);
    }
    return parser->phase == PHASE_CLOSING_TAG ? expected_in_closing_tag(parser) : -1;
}
