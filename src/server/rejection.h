/* Why a request gets no answer, in the shape of OpenAI's errors. */
#ifndef SNUG_SERVER_REJECTION_H
#define SNUG_SERVER_REJECTION_H

#include "server/http/window.h"

typedef struct Rejection {
    unsigned status;    /* HTTP's; 0 while nothing is wrong */
    const char *code;   /* static */
    char parameter[64]; /* or empty */
    snug_error cause;
    size_t prompt_tokens, context_tokens; /* of a prompt that is too long */
} Rejection;

/* `parameter` may be NULL. */
void rejection_set(Rejection *rejection, unsigned status, const char *code, const char *parameter,
                   const char *format, ...) PRINTF_LIKE(5);
/* For functions that return whether a request may go on. */
#define REJECT(...) (rejection_set(__VA_ARGS__), false)

/* The 429 for when something that requests share has run out. */
void rejection_set_busy(Rejection *rejection, const char *what);
/* The 503 for while the model's files are in no state to answer from. */
void rejection_set_unavailable(Rejection *rejection);
/* For a call into the library that failed over a request. */
void rejection_set_from(Rejection *rejection, const snug_error *error);

void rejection_write(const Rejection *rejection, Window *out);

#endif
