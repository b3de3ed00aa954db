/* Collects the streaming deltas that one token yields, in whole UTF-8 characters. White space next
 * to a marker belongs to the chat template and is dropped. The functions that add to an output
 * accept NULL, which is how the mask tries a token without effect. */
#ifndef SNUG_CHAT_PARSER_OUTPUT_H
#define SNUG_CHAT_PARSER_OUTPUT_H

#include "base/utf8.h"
#include "chat/reply.h"

#define OUTPUT_MAX_HELD 384
#define OUTPUT_MAX_BLANKS 32

typedef struct OutputSize {
    size_t parts, text;
} OutputSize;

typedef struct ReplyOutput {
    snug_part *parts;
    char *text;
    OutputSize room, backlog; /* `backlog` is the part of `room` for deltas that are held back */
    size_t part_count, text_length;

    bool trims_content;  /* hold back white space after content, since a marker may follow */
    bool after_marker;   /* only white space has come since the last marker */
    uint8_t kinds_begun; /* a bit for each snug_part_kind that has had text */
    snug_part_kind kind; /* the kind of the bytes in `unfinished` and `blanks` */
    uint32_t held_count, unfinished_count, blank_count;
    char held[OUTPUT_MAX_HELD], unfinished[4], blanks[OUTPUT_MAX_BLANKS];
} ReplyOutput;

/* How much 8-byte aligned memory output_start needs for tokens of up to `token_bytes`. */
size_t output_bytes(size_t token_bytes, OutputSize backlog);
void output_start(ReplyOutput *out, void *memory, size_t token_bytes, OutputSize backlog,
                  bool trims_content);
/* Both outputs must have been started with the same sizes. */
void output_copy(ReplyOutput *to, const ReplyOutput *from);
/* Whether the untaken deltas exceed `out->backlog`, and so must be taken before the next token. */
bool output_is_full(const ReplyOutput *out);
/* The deltas since the last call. They stay valid until more is added. */
ReplyParts output_take(ReplyOutput *out);

void output_byte(ReplyOutput *out, snug_part_kind kind, uint8_t byte);
/* Adds the start of a call of the tool `name`, which is not copied. */
void output_call(ReplyOutput *out, TextView name);
/* Holds back a byte that may be part of a marker. */
void output_hold(ReplyOutput *out, uint8_t byte);
/* Drops the last `count` held bytes. */
void output_unhold(ReplyOutput *out, size_t count);
/* Emits the held bytes, which turned out to be text. */
void output_release(ReplyOutput *out, snug_part_kind kind);
/* Drops the held bytes, which turned out to be a marker. */
void output_marker(ReplyOutput *out);
void output_finish(ReplyOutput *out);

#endif
