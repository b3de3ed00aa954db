/* Settles doubts by what follows them. While one is open, a rival parser reads the answer in the
 * other way, and the parts of both readings are held back. The rival wins if the answer ends where
 * that reading is complete. */
#ifndef SNUG_CHAT_REPLY_READINGS_H
#define SNUG_CHAT_REPLY_READINGS_H

#include "chat/reply_parser.h"

typedef struct Reading {
    ReplyParser parser;
    ReplyOutput out;
    MatchSpace space;
} Reading;

typedef struct ReplyReadings {
    Reading both[2];
    Reading *main, *rival; /* the mask follows `main` */
    DoubtKind doubt;       /* DOUBT_NONE while there is no rival */
    /* Of `main`, when the doubt arose. */
    uint8_t phase, call_count, codes_closed;
    bool was_in_code;
} ReplyReadings;

/* The memory, 8-byte aligned, for tokens of up to `token_bytes`. */
size_t readings_bytes(const ReplyRules *rules, size_t token_bytes);
void readings_start(ReplyReadings *readings, const ReplyRules *rules, void *memory,
                    size_t token_bytes, ReplyPhase phase, bool drops_space);
void readings_push(ReplyReadings *readings, uint8_t byte);
/* The parts that are settled, once for each token. They stay valid until more is pushed. */
ReplyParts readings_take(ReplyReadings *readings);
/* Settles everything. `is_cut` is for an answer that the model did not end. */
ReplyParts readings_finish(ReplyReadings *readings, bool is_cut);
bool readings_may_end(const ReplyReadings *readings);

#endif
