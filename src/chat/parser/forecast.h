/* Foretells the text that a reply's schema or tools force or all but force, for speculative
 * decoding. Optional white space follows the style that the reply has used so far. */
#ifndef SNUG_CHAT_PARSER_FORECAST_H
#define SNUG_CHAT_PARSER_FORECAST_H

#include "chat/parser/parser.h"

#define FORECAST_MAX_BYTES 192
#define FORECAST_MAX_FOLLOWERS 8

typedef enum Layout { LAYOUT_UNKNOWN, LAYOUT_INLINE, LAYOUT_LINES } Layout;

/* How a reply has laid out its JSON. Start one zeroed. */
typedef struct Spacing {
    uint64_t has_lines;      /* a bit for each depth whose open value has a line for each member */
    uint8_t objects, arrays; /* the Layout of the latest of each */
    uint8_t indent, indent_byte;
    bool tight_colons, tight_commas;  /* no space follows them */
    uint8_t last;                     /* the latest byte of syntax that is not white space, or 0 */
    uint8_t gap, gap_first, gap_last; /* the length and the ends of the white space since */
} Spacing;

/* Learns from a byte that `parser` is about to read. */
void spacing_push(Spacing *spacing, const ReplyParser *parser, uint8_t byte);

typedef struct Forecast {
    char text[FORECAST_MAX_BYTES + 1]; /* has room for a follower too */
    size_t length;
    bool ends; /* the reply ends after `text` */
    /* Typical bytes that may follow `text`, and so may share its last token. */
    char followers[FORECAST_MAX_FOLLOWERS];
    size_t follower_count;
} Forecast;

/* Foretells up to `most` bytes. Advances `parser` past them, which invalidates its copies. */
void forecast_reply(ReplyParser *parser, Spacing spacing, size_t most, Forecast *forecast);

#endif
