#include "chat/parser/forecast.h"

#include "base/size.h"

#define LAST_UTF8_BYTE 0xf4

static bool is_in_json(const ReplyParser *parser) {
    return parser->phase == PHASE_DOCUMENT || parser->phase == PHASE_ARGUMENTS;
}

static bool is_in_string(const ReplyParser *parser) {
    return is_in_json(parser) && parser->reader.match.phase == MATCH_STRING;
}

static unsigned depth_of(const ReplyParser *parser) {
    return is_in_json(parser) ? parser->reader.match.depth : 0;
}

static bool is_opener(int byte) {
    return byte == '{' || byte == '[';
}

static bool is_closer(int byte) {
    return byte == '}' || byte == ']';
}

/* ---- White space ---- */

static void learn_from_gap(Spacing *spacing, unsigned depth) {
    const bool is_line = spacing->gap > 0 && spacing->gap_first == '\n';
    if (spacing->last == ':') {
        spacing->tight_colons = spacing->tight_commas = spacing->gap == 0;
    } else if (spacing->last == ',' && !is_line) {
        spacing->tight_commas = spacing->gap == 0;
    } else if (is_opener(spacing->last) && depth > 0) {
        *(spacing->last == '{' ? &spacing->objects : &spacing->arrays) =
            is_line ? LAYOUT_LINES : LAYOUT_INLINE;
        spacing->has_lines &= ~(UINT64_C(1) << depth);
        spacing->has_lines |= (uint64_t)is_line << depth;
        if (is_line) {
            spacing->indent = (spacing->gap - 1) / depth;
            spacing->indent_byte = spacing->gap_last;
        }
    }
}

void spacing_push(Spacing *spacing, const ReplyParser *parser, uint8_t byte) {
    if (is_blank(byte)) {
        spacing->gap_first = spacing->gap == 0 ? byte : spacing->gap_first;
        spacing->gap_last = byte;
        spacing->gap += spacing->gap < UINT8_MAX;
        return;
    }
    const bool is_syntax =
        is_in_json(parser) ? !is_in_string(parser) : reply_parser_is_in_call(parser);
    if (is_syntax && !is_closer(byte)) {
        learn_from_gap(spacing, depth_of(parser));
    }
    spacing->last = is_in_string(parser) && byte != '>' ? 0 : byte;
    spacing->gap = 0;
}

/* The white space that is due: `first`, and then indentation up to `length` bytes in all. */
typedef struct Gap {
    uint8_t first;
    unsigned length;
    bool is_unknown;
} Gap;

static Gap new_line(const Spacing *spacing, unsigned depth) {
    return (Gap){.first = '\n', .length = 1 + spacing->indent * depth};
}

/* `next` is the byte after the gap, or -1 if that is unknown. */
static Gap json_gap(const Spacing *spacing, const ReplyParser *parser, int next) {
    const unsigned depth = depth_of(parser);
    const bool has_lines = (spacing->has_lines >> depth & 1) != 0;
    if (spacing->last == ':') {
        return (Gap){.first = ' ', .length = !spacing->tight_colons};
    }
    if (spacing->last == ',') {
        return has_lines ? new_line(spacing, depth)
                         : (Gap){.first = ' ', .length = !spacing->tight_commas};
    }
    if (!is_opener(spacing->last)) {
        return has_lines && is_closer(next) ? new_line(spacing, depth - 1) : (Gap){0};
    }
    const Layout layout = spacing->last == '[' && spacing->arrays != LAYOUT_UNKNOWN
                              ? spacing->arrays
                              : spacing->objects;
    if (next < 0 || is_closer(next) || depth == 0) {
        return (Gap){0};
    }
    /* Templates write calls in one line, but a document is as likely to have many. */
    return layout == LAYOUT_LINES
               ? new_line(spacing, depth)
               : (Gap){.is_unknown = layout == LAYOUT_UNKNOWN && parser->phase == PHASE_DOCUMENT};
}

static Gap due_gap(const Spacing *spacing, const ReplyParser *parser, int next) {
    const ReplySyntax *syntax = parser->rules->syntax;
    const bool is_document = parser->phase == PHASE_DOCUMENT;
    const bool is_at_tag = is_in_string(parser) ? next == '<' : next == '<' || spacing->last == '>';
    const bool is_in_call =
        is_in_json(parser) || parser->phase == PHASE_CLOSING_TAG || reply_parser_is_in_call(parser);
    if (!is_document && is_in_call && syntax->has_tag_lines && is_at_tag) {
        return (Gap){.first = '\n', .length = 1};
    }
    const bool is_json = is_document || (is_in_call && syntax->arguments != ARGUMENTS_GEMMA);
    return is_json && !is_in_string(parser) ? json_gap(spacing, parser, next) : (Gap){0};
}

/* ---- The next byte ---- */

/* Whether the byte is allowed, and does not turn a tool call that has begun into text. */
static bool is_plausible(const ReplyParser *parser, uint8_t byte) {
    ReplyParser next = *parser;
    return reply_parser_push(&next, byte, NULL) &&
           (!reply_parser_is_in_call(parser) || reply_parser_is_in_call(&next) ||
            next.phase == PHASE_ARGUMENTS);
}

/* Finds up to `most` plausible bytes other than optional white space. It leaves out escapes, which
 * can spell any character. */
static size_t find_plausible(const ReplyParser *parser, char *found, size_t most) {
    size_t count = 0;
    for (int byte = is_in_string(parser) ? ' ' : '!'; byte <= LAST_UTF8_BYTE && count < most;
         byte++) {
        if (byte != '\\' && is_plausible(parser, byte)) {
            found[count++] = (char)byte;
        }
    }
    return count;
}

/* The next byte after any optional white space, or -1 if there is a choice. */
static int next_byte(const ReplyParser *parser) {
    const int expected = reply_parser_expected_byte(parser);
    if (expected >= 0 && is_plausible(parser, expected)) {
        return expected;
    }
    if (reply_parser_free_run(parser).length > 0 ||
        (reply_parser_may_end(parser) && !reply_parser_is_in_call(parser))) {
        return -1;
    }
    char found[2];
    const size_t count = find_plausible(parser, found, COUNT_OF(found));
    for (const char *at = " \n\\"; count == 0 && *at != '\0'; at++) {
        if (is_plausible(parser, *at)) {
            return *at;
        }
    }
    return count == 1 ? (uint8_t)found[0] : -1;
}

static bool append(ReplyParser *parser, Spacing *spacing, uint8_t byte, Forecast *forecast) {
    ReplyParser next = *parser;
    if (forecast->length == FORECAST_MAX_BYTES || !reply_parser_push(&next, byte, NULL)) {
        return false;
    }
    spacing_push(spacing, parser, byte);
    *parser = next;
    reply_parser_compact(parser);
    forecast->text[forecast->length++] = (char)byte;
    return true;
}

/* Appends the rest of the white space before `next`. Returns false if that is unknown. */
static bool append_gap(ReplyParser *parser, Spacing *spacing, int next, Forecast *forecast) {
    const Gap gap = due_gap(spacing, parser, next);
    if (gap.is_unknown) {
        /* Tokenizers leave the last space of an indentation to the word after it. */
        const bool is_indented = spacing->gap > 1 && spacing->gap_last == ' ';
        return is_indented && append(parser, spacing, ' ', forecast);
    }
    bool fits = spacing->gap == 0 || spacing->gap_first == gap.first;
    while (fits && spacing->gap < gap.length) {
        fits =
            append(parser, spacing, spacing->gap == 0 ? gap.first : spacing->indent_byte, forecast);
    }
    return true;
}

static size_t find_followers(const ReplyParser *parser, char *found) {
    /* A number's sign and other digits would crowd out the starts of other values. */
    const bool is_free = reply_parser_free_run(parser).length > 0;
    if (is_free || (!is_in_string(parser) && is_plausible(parser, '1'))) {
        size_t count = 0;
        for (const char *at = is_free ? "a" : "1\"[{tn"; *at != '\0'; at++) {
            found[count] = *at;
            count += is_plausible(parser, *at);
        }
        return count;
    }
    return find_plausible(parser, found, FORECAST_MAX_FOLLOWERS);
}

void forecast_reply(ReplyParser *parser, Spacing spacing, size_t most, Forecast *forecast) {
    forecast->length = forecast->follower_count = 0;
    for (bool goes_on = true; goes_on && forecast->length < most;) {
        const int next = next_byte(parser);
        goes_on = ((next >= 0 && is_blank(next)) || append_gap(parser, &spacing, next, forecast)) &&
                  next >= 0 && append(parser, &spacing, next, forecast);
    }
    forecast->ends = reply_parser_may_only_end(parser);
    if (forecast->length > 0 && !forecast->ends) {
        forecast->follower_count = find_followers(parser, forecast->followers);
    }
}
