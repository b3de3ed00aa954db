/* A marker that may be read in two ways. The parser takes the one that leaves the model free, or
 * else the usual one, and notes the doubt, so that a rival parser can take the other. */
#ifndef SNUG_CHAT_REPLY_DOUBT_H
#define SNUG_CHAT_REPLY_DOUBT_H

#include <stdbool.h>
#include <stdint.h>

typedef enum DoubtKind {
    DOUBT_NONE,
    /* These are taken as text. */
    DOUBT_CALL,           /* a call in reasoning, or one without its opening tag */
    DOUBT_MENTIONED_CALL, /* a call in code, or in the middle of a sentence */
    DOUBT_MENTIONED_END,  /* the end of reasoning or of a message, in such a place */
    DOUBT_INNER_END,      /* the end of a value, which may belong to an example in the value */
    /* This is taken as a marker. */
    DOUBT_LAST_END /* the end of the last value and of the arguments */
} DoubtKind;

typedef struct ReplyDoubt {
    uint8_t kind;      /* of the latest */
    uint8_t other_way; /* the kind at which a rival takes the other way, or DOUBT_NONE */
} ReplyDoubt;

/* Returns whether to take the other way. A model that garbles one value's marks garbles more. */
static inline bool doubt_raise(ReplyDoubt *doubt, DoubtKind kind) {
    const bool takes_other_way = doubt->other_way == kind;
    doubt->kind = kind;
    if (takes_other_way && kind != DOUBT_INNER_END) {
        doubt->other_way = DOUBT_NONE;
    }
    return takes_other_way;
}

#endif
