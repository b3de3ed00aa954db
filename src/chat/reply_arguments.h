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
typedef struct ArgumentReader {
    JsonMatch match;
    const char *expected; /* the rest of a mark that has begun, or "" */
    uint8_t syntax, mode, raw_kind;
    uint8_t blanks;
    ReplyDoubt doubt;
    /* Of a raw value. */
    bool has_own_line;
    uint8_t open_marks;   /* those in its text that opened something and were not closed */
    uint8_t opening_size; /* the bytes of such a mark that its text ends in */
    uint8_t held_count;
    uint8_t held[ARGUMENTS_MAX_HELD];
} ArgumentReader;

/* `reader` is zeroed or was in use, as for match_start. */
bool arguments_start(ArgumentReader *reader, ArgumentSyntax syntax, const MatchSpace *space,
                     uint32_t node, ReplyOutput *out);
/* After false, `reader` is of no more use. */
bool arguments_push(ArgumentReader *reader, uint8_t byte, ReplyOutput *out);
bool arguments_are_in_value(const ArgumentReader *reader);
bool arguments_are_complete(const ArgumentReader *reader);
FreeRun arguments_free_run(const ArgumentReader *reader);

#endif
