/* Converts a tool call's arguments to JSON as they stream, and checks it against the tool's schema.
 * Qwen's XML and Gemma's syntax write strings raw, unescaped, up to a closing mark. */
#ifndef SNUG_CHAT_PARSER_ARGUMENTS_H
#define SNUG_CHAT_PARSER_ARGUMENTS_H

#include "chat/parser/output.h"
#include "chat/parser/syntax.h"
#include "grammar/match.h"

#define ARGUMENTS_MAX_HELD 40

/* Copying the struct takes a snapshot, on the same terms as copying a JsonMatch. */
typedef struct ArgumentReader {
    JsonMatch match;
    const char *expected; /* the remaining bytes of a mark that has begun, or "" */
    uint8_t syntax, mode, raw_kind;
    uint8_t blanks;
    Ambiguity ambiguity;
    /* The rest describes the raw value being read. */
    bool has_own_line;
    uint8_t open_marks;   /* marks in the value's text that opened something and are not closed */
    uint8_t opening_size; /* how many bytes of an opening mark the text ends with */
    uint8_t held_count;
    uint8_t held[ARGUMENTS_MAX_HELD];
} ArgumentReader;

/* `reader->match` must be as match_start requires. */
bool arguments_start(ArgumentReader *reader, ArgumentSyntax syntax, uint32_t node,
                     ReplyOutput *out);
/* Returns false if the byte is not allowed, which leaves `reader` invalid. */
bool arguments_push(ArgumentReader *reader, uint8_t byte, ReplyOutput *out);
bool arguments_are_in_value(const ArgumentReader *reader);
bool arguments_are_complete(const ArgumentReader *reader);
FreeRun arguments_free_run(const ArgumentReader *reader);

#endif
