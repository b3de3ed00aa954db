/* Converts a tool call's arguments to JSON as they stream, and checks them against the tool's
 * schema. Qwen's XML and Gemma's syntax write strings raw (unescaped) up to a closing marker. */
#ifndef SNUG_CHAT_PARSER_ARGUMENTS_H
#define SNUG_CHAT_PARSER_ARGUMENTS_H

#include "chat/parser/output.h"
#include "chat/parser/syntax.h"
#include "grammar/match.h"

#define ARGUMENTS_MAX_HELD 40

/* A copy of the struct is a snapshot, which is valid until the original advances. */
typedef struct ArgumentReader {
    JsonMatch match;
    const char *expected; /* the remaining bytes of a marker that has begun, or "" */
    uint8_t syntax, mode, raw_kind;
    uint8_t blanks;
    Ambiguity ambiguity;
    /* The remaining fields describe the key or value being read. */
    bool has_own_line;
    uint8_t open_markers; /* opening markers in the value's text that are not yet closed */
    uint8_t opening_size; /* how many bytes of an opening marker the text ends with */
    uint8_t held_count;
    uint8_t held[ARGUMENTS_MAX_HELD];
} ArgumentReader;

/* Starts on the arguments whose schema is `node`. Set `reader->match.space` first. */
bool arguments_start(ArgumentReader *reader, ArgumentSyntax syntax, uint32_t node,
                     ReplyOutput *out);
/* Returns false if the byte is not allowed, which leaves `reader` invalid. */
bool arguments_push(ArgumentReader *reader, uint8_t byte, ReplyOutput *out);
bool arguments_are_in_value(const ArgumentReader *reader);
bool arguments_are_complete(const ArgumentReader *reader);
FreeRun arguments_free_run(const ArgumentReader *reader);
/* As match_expected_byte, in the arguments' own syntax. */
int arguments_expected_byte(const ArgumentReader *reader);

#endif
