/* Settles doubts by what follows them. While one is open, a rival parser reads the answer in the
 * other way, and the parts of both readings are held back. The rival wins if the answer ends where
 * that reading is complete. */
#ifndef SNUG_CHAT_REPLY_READINGS_H
#define SNUG_CHAT_REPLY_READINGS_H

#include "chat/reply_parser.h"

typedef struct reading {
    reply_parser parser;
    reply_output out;
    match_space space;
} reading;

typedef struct reply_readings {
    reading both[2];
    reading *main, *rival; /* the mask follows `main` */
    doubt_kind doubt;      /* DOUBT_NONE while there is no rival */
    /* Of `main`, when the doubt arose. */
    uint8_t phase, call_count, codes_closed;
    bool was_in_code;
} reply_readings;

/* The memory, 8-byte aligned, for tokens of up to `token_bytes`. */
size_t readings_bytes(const reply_rules *rules, size_t token_bytes);
void readings_start(reply_readings *readings, const reply_rules *rules, void *memory,
                    size_t token_bytes, reply_phase phase, bool drops_space);
void readings_push(reply_readings *readings, uint8_t byte);
/* The parts that are settled, once for each token. They stay valid until more is pushed. */
reply_parts readings_take(reply_readings *readings);
/* Settles everything. `is_cut` is for an answer that the model did not end. */
reply_parts readings_finish(reply_readings *readings, bool is_cut);
bool readings_may_end(const reply_readings *readings);

#endif
