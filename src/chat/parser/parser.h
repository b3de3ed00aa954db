/* Parses reasoning and tool calls one byte at a time, so token boundaries do not matter. To test a
 * token, constrained decoding runs the same code on a copy, without an output. */
#ifndef SNUG_CHAT_PARSER_PARSER_H
#define SNUG_CHAT_PARSER_PARSER_H

#include "chat/parser/arguments.h"
#include "chat/parser/harmony.h"
#include "chat/parser/markers.h"

/* Start one with `rules`, `phase`, `drops_space` and `reader.match.space`. A copy of the struct is
 * a snapshot, which is valid until the original advances. */
typedef struct ReplyParser {
    const ReplyRules *rules;
    MarkerCandidates candidates;
    HeaderReader header;
    PlaceTracker places;
    uint8_t phase;
    uint8_t blanks;     /* bytes of white space in a row */
    uint8_t call_count; /* tool calls so far; wraps around, but never back to 0 */
    bool drops_space;   /* the tokenizer puts a space before the first word */
    bool has_reasoned;
    bool calls_only;        /* refuse text from here on; set only in an alternative reading */
    bool needs_closing_tag; /* only its closing tag tells this call from other JSON */
    bool may_be_document;   /* the bytes of `candidates` may also start the JSON document */
    ArgumentReader reader;  /* reads arguments; the parser shares its `match` and `ambiguity` */
} ReplyParser;

/* Returns false if the byte is not allowed, which leaves `parser` invalid. */
bool reply_parser_push(ReplyParser *parser, uint8_t byte, ReplyOutput *out);
/* Emits the held bytes as text, and reads on in prose. */
void reply_parser_become_text(ReplyParser *parser, ReplyOutput *out);
/* Frees the JSON matcher's old states, and so invalidates copies. Call it after each real byte. */
void reply_parser_compact(ReplyParser *parser);
/* Ends the reply; `is_cut` means that the model did not end it. Held-back bytes are emitted if they
 * can be text, but not if they start a tool call or a header that was cut off. */
void reply_parser_finish(ReplyParser *parser, bool is_cut, ReplyOutput *out);
bool reply_parser_may_end(const ReplyParser *parser);
bool reply_parser_may_only_end(const ReplyParser *parser);
/* Whether the held bytes are more likely the start of a tool call than text. */
bool reply_parser_is_in_call(const ReplyParser *parser);
FreeRun reply_parser_free_run(const ReplyParser *parser);
/* The byte that a model usually writes next, white space aside, though others are allowed; or -1.
 */
int reply_parser_expected_byte(const ReplyParser *parser);

#endif
