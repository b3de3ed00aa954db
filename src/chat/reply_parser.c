#include "chat/reply_parser.h"

#include <string.h>

void parser_start(reply_parser *parser, const reply_rules *rules, const match_space *space,
                  reply_phase phase, bool drops_space) {
    *parser =
        (reply_parser){.rules = rules, .space = space, .phase = phase, .drops_space = drops_space};
}

static bool may_go_on(const reply_parser *parser) {
    return parser->call_count == 0 || parser->rules->allows_several_calls;
}

static bool may_call(const reply_parser *parser) {
    return parser->rules->allows_calls && may_go_on(parser);
}

static bool may_write(const reply_parser *parser) {
    return parser->rules->allows_text && !parser->is_draft && may_go_on(parser);
}

static bool may_write_document(const reply_parser *parser) {
    return parser->rules->document != GRAMMAR_NEVER && parser->call_count == 0;
}

static bool is_in_prose(const reply_parser *parser) {
    return parser->phase == PHASE_REASONING || parser->phase == PHASE_CONTENT;
}

static bool is_at_opening(const reply_parser *parser) {
    return parser->phase == PHASE_ANSWER ||
           (parser->phase == PHASE_START && !parser->rules->style->has_headers);
}

static bool is_in_header(const reply_parser *parser) {
    return parser->rules->style->has_headers && may_write(parser) &&
           (parser->phase == PHASE_START || parser->phase == PHASE_BETWEEN_MESSAGES);
}

static bool takes_text(const reply_parser *parser) {
    const bool is_between = is_at_opening(parser) || parser->phase == PHASE_AFTER_CALL ||
                            (parser->phase == PHASE_CLOSING_TAG && parser->leads.count == 0);
    return !parser->leads.is_committed &&
           (is_in_prose(parser) || (is_between && may_write(parser)));
}

static snug_part_kind text_kind(const reply_parser *parser) {
    return parser->phase == PHASE_REASONING ? SNUG_PART_REASONING : SNUG_PART_CONTENT;
}

/* Whether the route's pattern, at this place, cannot be meant as text. */
static bool is_sure(const reply_parser *parser, const reply_route *route, marker_place place) {
    const bool may_be_drafted = route->need == NEEDS_CALL && parser->phase == PHASE_REASONING;
    return !takes_text(parser) || parser->phase == PHASE_CLOSING_TAG ||
           ((route->sure & place) != 0 && !may_be_drafted);
}

static bool is_call_open(const reply_parser *parser, const reply_route *route) {
    /* A call that is not allowed is followed too, to keep it out of the text. */
    if (!may_call(parser)) {
        return parser->rules->tools.count > 0 && takes_text(parser);
    }
    return route->sure != 0 || !is_at_opening(parser) || !may_write_document(parser);
}

static bool is_open(const reply_parser *parser, const reply_route *route, marker_place place) {
    /* An answer that starts as text is content already. */
    const bool is_like_content = parser->phase == PHASE_ANSWER && may_write(parser);
    if ((route->from & (1U << parser->phase | is_like_content << PHASE_CONTENT)) == 0 ||
        ((route->sure | route->doubtful) & place) == 0) {
        return false;
    }
    switch (route->need) {
    case NEEDS_TEXT:
        return may_write(parser);
    case NEEDS_ANSWER:
        return may_write(parser) || may_write_document(parser);
    case NEEDS_CALL:
        return is_call_open(parser, route);
    case NEEDS_NO_REASONING_YET:
        return !parser->has_reasoned;
    default:
        return true;
    }
}

static route_leads open_routes(const reply_parser *parser, marker_place place) {
    const reply_style *style = parser->rules->style;
    route_leads leads = {.place = place};
    for (uint32_t i = 0; i < style->route_count; i++) {
        if (is_open(parser, &style->routes[i], place)) {
            leads_add_route(&leads, i, is_sure(parser, &style->routes[i], place));
        }
    }
    return leads;
}

static void enter(reply_parser *parser, reply_phase phase) {
    parser->phase = phase;
    parser->leads = (route_leads){0};
    parser->blanks = 0;
    parser->may_be_document = false;
}

static void pass_marker(reply_parser *parser, reply_phase phase, reply_output *out) {
    output_marker(out);
    enter(parser, phase);
    parser->header = (header_reader){0};
    parser->places = (place_tracker){.codes_closed = parser->places.codes_closed};
    parser->has_reasoned = parser->has_reasoned || phase == PHASE_REASONING;
}

static bool start_call(reply_parser *parser, tool_name name, reply_output *out) {
    const grammar *tables = &parser->space->rules;
    pass_marker(parser, PHASE_ARGUMENTS, out);
    parser->call_count = parser->call_count % UINT8_MAX + 1;
    output_call(out, grammar_word_text(tables, name.fitting.first));
    return arguments_start(&parser->reader, parser->rules->style->arguments, parser->space,
                           grammar_word_at(tables, name.fitting.first)->meaning, out);
}

static void become_text(reply_parser *parser, reply_output *out) {
    output_release(out, text_kind(parser));
    enter(parser, parser->phase == PHASE_REASONING ? PHASE_REASONING : PHASE_CONTENT);
}

static doubt_kind doubt_about(const reply_route *route, marker_place place) {
    if (route->need != NEEDS_CALL) {
        return DOUBT_MENTIONED_END;
    }
    return place == PLACE_IN_SENTENCE || place == PLACE_IN_CODE ? DOUBT_MENTIONED_CALL : DOUBT_CALL;
}

static bool arrive(reply_parser *parser, uint8_t index, reply_output *out) {
    const reply_route *route = &parser->rules->style->routes[index];
    const marker_place place = parser->leads.place;
    const bool is_doubtful = !leads_are_sure(&parser->leads, index);
    const bool is_barred = route->need == NEEDS_CALL && !may_call(parser);
    if (is_barred ||
        (is_doubtful && !doubt_raise(&parser->reader.doubt, doubt_about(route, place)))) {
        become_text(parser, out);
        return true;
    }
    if (route->to == PHASE_ARGUMENTS) {
        parser->needs_closing_tag = is_doubtful && route->sure == 0 && place != PLACE_OPENING;
        return start_call(parser, parser->leads.tool, out);
    }
    pass_marker(parser, route->to, out);
    /* The marker that led into a header is one of its words. */
    for (const char *at = route->pattern; route->to == PHASE_START && *at != '\0'; at++) {
        (void)header_push(&parser->header, parser->rules, *at);
    }
    return route->to != PHASE_REFUSED;
}

/* Whether the leads are more likely the start of a call than text. */
static bool is_in_call(const reply_parser *parser) {
    return parser->leads.is_committed || parser->leads.has_tag;
}

static bool take_leads(reply_parser *parser, const route_leads *next, uint8_t byte,
                       reply_output *out) {
    parser->leads = *next;
    output_hold(out, byte);
    if (is_in_call(parser) && !may_call(parser)) {
        return false;
    }
    const int route = leads_arrival(next, parser->rules->style);
    return route < 0 || arrive(parser, route, out);
}

static bool push_document(reply_parser *parser, uint8_t byte, reply_output *out) {
    output_byte(out, SNUG_PART_CONTENT, byte);
    enter(parser, parser->reader.match.phase == MATCH_DONE ? PHASE_COMPLETE : PHASE_DOCUMENT);
    return true;
}

/* A document may start like a marker, so for a while both are followed. */
static void try_as_document(reply_parser *parser, uint8_t byte, reply_output *out) {
    if (parser->leads.count == 0 && is_at_opening(parser) && may_write_document(parser)) {
        output_marker(out);
        parser->may_be_document =
            match_start(&parser->reader.match, parser->space, parser->rules->document);
    }
    parser->may_be_document = parser->may_be_document && !parser->leads.is_committed &&
                              match_push(&parser->reader.match, byte);
}

static bool push_in_frame(reply_parser *parser, uint8_t byte, marker_place place,
                          reply_output *out);

/* The byte that broke the leads may start a marker, and so may the one before it. */
static bool drop_leads(reply_parser *parser, uint8_t byte, marker_place place, reply_output *out) {
    const route_leads dropped = parser->leads;
    const bool steps_back = dropped.is_long && (dropped.last == '<' || dropped.last == '[');
    output_unhold(out, steps_back);
    become_text(parser, out);
    const marker_place place_before = dropped.place == PLACE_OPENING ? PLACE_APART : dropped.place;
    return (!steps_back || push_in_frame(parser, dropped.last, place_before, out)) &&
           push_in_frame(parser, byte, place, out);
}

static bool push_in_frame(reply_parser *parser, uint8_t byte, marker_place place,
                          reply_output *out) {
    if (parser->leads.count == 0 && !is_in_prose(parser) && is_blank(byte) &&
        parser->blanks < MAX_FRAME_BLANKS) {
        parser->blanks++;
        output_hold(out, byte);
        return true;
    }
    try_as_document(parser, byte, out);
    const route_leads now = parser->leads.count > 0 ? parser->leads : open_routes(parser, place);
    const route_leads next = leads_follow(&now, parser->rules, byte);
    if (next.count > 0) {
        return take_leads(parser, &next, byte, out);
    }
    if (parser->may_be_document) {
        output_release(out, SNUG_PART_CONTENT);
        return push_document(parser, byte, out);
    }
    /* A bracket too many is a slip in the call, not the start of prose. */
    if (!takes_text(parser) ||
        (parser->phase == PHASE_CLOSING_TAG && strchr("}],\"", byte) != NULL)) {
        return false;
    }
    if (parser->leads.count > 0) {
        return drop_leads(parser, byte, place, out);
    }
    become_text(parser, out);
    output_byte(out, text_kind(parser), byte);
    return true;
}

/* What is held of a header turns out to be its message. */
static void release_header(reply_parser *parser, reply_output *out) {
    parser->phase = header_phase(&parser->header, true);
    parser->places.has_text = true;
    become_text(parser, out);
}

static bool push_in_header(reply_parser *parser, uint8_t byte, reply_output *out) {
    const header_event event = header_push(&parser->header, parser->rules, byte);
    const header_reader *header = &parser->header;
    const reply_phase phase = header_phase(header, false);
    output_hold(out, byte);
    if (phase == PHASE_ARGUMENTS && (event == HEADER_COMPLETE || event == HEADER_OVERRUN)) {
        return start_call(parser, header->tool, out) &&
               (event == HEADER_COMPLETE || parser_push(parser, byte, out));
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

static bool push_in_arguments(reply_parser *parser, uint8_t byte, reply_output *out) {
    if (!arguments_push(&parser->reader, byte, out)) {
        return false;
    }
    if (arguments_are_complete(&parser->reader)) {
        pass_marker(parser, parser->rules->style->after_arguments, out);
    }
    return true;
}

bool parser_push(reply_parser *parser, uint8_t byte, reply_output *out) {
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
        return push_in_arguments(parser, byte, out);
    }
    if (is_in_header(parser)) {
        return push_in_header(parser, byte, out);
    }
    marker_place place = is_in_prose(parser) || parser->leads.count > 0
                             ? place_of_next(&parser->places)
                             : PLACE_OPENING;
    /* Nothing masks a rival, so where a call or a document is due, a marker gets more trust. */
    place = place == PLACE_IN_SENTENCE && !may_write(parser) ? PLACE_APART : place;
    place_push(&parser->places, byte);
    return parser->phase != PHASE_ENDED && push_in_frame(parser, byte, place, out);
}

void parser_give_up(reply_parser *parser, reply_output *out) {
    become_text(parser, out);
}

void parser_compact(reply_parser *parser) {
    if (parser->phase == PHASE_DOCUMENT || parser->phase == PHASE_ARGUMENTS ||
        parser->may_be_document) {
        match_compact(&parser->reader.match);
    } else {
        parser->reader.match.top = 0;
    }
}

void parser_finish(reply_parser *parser, bool is_cut, reply_output *out) {
    const header_reader *header = &parser->header;
    if (is_in_header(parser) && !header_starts_call(header) && header->loose > 0 &&
        (!is_cut || !header_may_be_cut(header))) {
        release_header(parser, out);
    } else if (parser->may_be_document || (takes_text(parser) && !(is_cut && is_in_call(parser)))) {
        output_release(out, text_kind(parser));
    }
    output_finish(out);
}

bool parser_may_end(const reply_parser *parser) {
    if (parser->phase == PHASE_DOCUMENT) {
        return match_may_end(&parser->reader.match);
    }
    if (parser->phase == PHASE_CLOSING_TAG) {
        return parser->leads.count == 0 && !parser->needs_closing_tag;
    }
    if (parser->phase == PHASE_AFTER_CALL || parser->phase >= PHASE_COMPLETE) {
        return parser->leads.count == 0 || takes_text(parser);
    }
    if (is_in_header(parser)) {
        return !header_starts_call(&parser->header) &&
               (parser->header.loose > 0 || parser->phase == PHASE_BETWEEN_MESSAGES);
    }
    return may_write(parser) && takes_text(parser);
}

free_run parser_free_run(const reply_parser *parser) {
    if (parser->phase == PHASE_DOCUMENT) {
        return match_free_run(&parser->reader.match);
    }
    if (parser->phase == PHASE_ARGUMENTS) {
        return arguments_free_run(&parser->reader);
    }
    if (is_in_header(parser)) {
        return header_free_run(&parser->header, parser->rules);
    }
    return is_in_prose(parser) && parser->leads.count == 0 ? (free_run){GRAMMAR_ENDLESS, EVERY_SORT}
                                                           : (free_run){0};
}
