/* Gathers the parts that one token gives, in whole characters. White space next to a marker is the
 * template's, not the model's, and is dropped. Every function accepts NULL for the output, which is
 * how a token is tried out. */
#ifndef SNUG_CHAT_REPLY_OUTPUT_H
#define SNUG_CHAT_REPLY_OUTPUT_H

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
    OutputSize backlog; /* the room beyond what one token needs */
    size_t part_room, text_room, part_count, text_length;

    bool trims_content;  /* a marker may follow content */
    bool after_marker;   /* and nothing but white space since */
    uint8_t kinds_begun; /* a bit for each snug_part_kind */
    snug_part_kind kind; /* of `unfinished` and `blanks` */
    uint32_t held_count, unfinished_count, blank_count;
    char held[OUTPUT_MAX_HELD], unfinished[4], blanks[OUTPUT_MAX_BLANKS];
} ReplyOutput;

/* The memory, 8-byte aligned, for an output whose tokens have up to `token_bytes`. */
size_t output_bytes(size_t token_bytes, OutputSize backlog);
void output_start(ReplyOutput *out, void *memory, size_t token_bytes, OutputSize backlog,
                  bool trims_content);
/* Between two outputs of one size. */
void output_copy(ReplyOutput *to, const ReplyOutput *from);
/* Whether its parts must be taken before the next token. */
bool output_is_full(const ReplyOutput *out);
/* The parts since the last call. They stay valid until more is added. */
ReplyParts output_take(ReplyOutput *out);

void output_byte(ReplyOutput *out, snug_part_kind kind, uint8_t byte);
/* Borrows `name`. */
void output_call(ReplyOutput *out, TextView name);
/* Keeps a byte that may be part of a marker. */
void output_hold(ReplyOutput *out, uint8_t byte);
/* Forgets the last bytes that were held. */
void output_unhold(ReplyOutput *out, size_t count);
/* What was held is text after all. */
void output_release(ReplyOutput *out, snug_part_kind kind);
/* What was held is a marker. */
void output_marker(ReplyOutput *out);
void output_finish(ReplyOutput *out);

#endif
