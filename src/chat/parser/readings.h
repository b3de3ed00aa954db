/* Resolves an ambiguous marker by what follows it. Meanwhile an alternative parser reads the reply
 * the other way, and the deltas of both readings are held back. The alternative wins if the reply
 * ends where that reading is complete. */
#ifndef SNUG_CHAT_PARSER_READINGS_H
#define SNUG_CHAT_PARSER_READINGS_H

#include "chat/parser/parser.h"

typedef struct Reading {
    ReplyParser parser;
    ReplyOutput out;
    MatchSpace space;
} Reading;

typedef struct ReplyReadings {
    Reading both[2];
    Reading *main, *alternative; /* the mask follows `main` */
    AmbiguityKind ambiguity;     /* AMBIGUITY_NONE while there is no alternative */
    /* The state of `main` when the ambiguity arose. */
    uint8_t phase, call_count, codes_closed;
    bool was_in_code;
} ReplyReadings;

/* The size of the 8-byte aligned memory that readings_start needs, for tokens of up to
 * `token_bytes`. */
size_t readings_bytes(const ReplyRules *rules, size_t token_bytes);
void readings_start(ReplyReadings *readings, const ReplyRules *rules, void *memory,
                    size_t token_bytes, ReplyPhase phase, bool drops_space);
void readings_push(ReplyReadings *readings, uint8_t byte);
/* Returns the deltas that are no longer ambiguous. Call this once a token. They stay valid until
 * the next push. */
ReplyParts readings_take(ReplyReadings *readings);
/* Resolves any ambiguity and returns the last deltas. `is_cut` means that the model did not end the
 * reply itself. */
ReplyParts readings_finish(ReplyReadings *readings, bool is_cut);
bool readings_may_end(const ReplyReadings *readings);

#endif
