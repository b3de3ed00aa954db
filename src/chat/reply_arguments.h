/* Turns a call's arguments into JSON as they come, and holds that to the tool's schema. Qwen's XML
 * and Gemma's syntax write strings raw, up to a closing mark. */
#ifndef SNUG_CHAT_REPLY_ARGUMENTS_H
#define SNUG_CHAT_REPLY_ARGUMENTS_H

#include "chat/reply_doubt.h"
#include "chat/reply_output.h"
#include "chat/reply_style.h"
#include "grammar/match.h"

#define ARGUMENTS_MAX_HELD 40

/* A copy is a snapshot, as of a json_match. */
typedef struct argument_reader {
    json_match match;
    const char *expected; /* the rest of a mark that has begun, or "" */
    uint8_t syntax, mode, raw_kind;
    uint8_t blanks;
    reply_doubt doubt;
    /* Of a raw value. */
    bool has_own_line;
    uint8_t open_marks;   /* those in its text that opened something and were not closed */
    uint8_t opening_size; /* the bytes of such a mark that its text ends in */
    uint8_t held_count;
    uint8_t held[ARGUMENTS_MAX_HELD];
} argument_reader;

/* `reader` is zeroed or was in use, as for match_start. */
bool arguments_start(argument_reader *reader, argument_syntax syntax, const match_space *space,
                     uint32_t node, reply_output *out);
/* After false, `reader` is of no more use. */
bool arguments_push(argument_reader *reader, uint8_t byte, reply_output *out);
bool arguments_are_in_value(const argument_reader *reader);
bool arguments_are_complete(const argument_reader *reader);
free_run arguments_free_run(const argument_reader *reader);

#endif
