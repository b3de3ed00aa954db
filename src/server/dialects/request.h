/* A request's body, checked and turned into a prompt and the options to continue it with. */
#ifndef SNUG_SERVER_DIALECTS_REQUEST_H
#define SNUG_SERVER_DIALECTS_REQUEST_H

#include "base/ledger.h"
#include "server/rejection.h"
#include "server/served.h"

/* Each answer reads the body again, on the thread that runs every connection. */
#define MAX_CHOICES 32

/* A body may ask for several choices: `n` answers to each of its prompts. This is one of them. */
typedef struct Request {
    bool is_chat;   /* the caller's to set */
    uint32_t index; /* likewise */
    uint32_t key;   /* likewise: the number of its API key, or 0 */
    int32_t answers_per_prompt;
    uint32_t choices;
    bool stream, include_usage;
    bool has_seed, cache_prompt;
    int32_t alternatives; /* to report beside each token's log probability; -1 reports neither */
    snug_generate_options options;
    const int32_t *prompt;
    size_t prompt_tokens;
    size_t prompt_characters; /* of a completion's text */

    Ledger *ledger; /* the caller's to set; it is charged for all that the request holds */
    uint64_t turn_bytes;
    int32_t *own_prompt;
} Request;

/* Whether or not this succeeds, release the request. */
bool request_read(Request *request, const ServedModel *served, const char *body, size_t length,
                  Rejection *rejection);
void request_release(Request *request);

/* Zeroed memory on the request's ledger, or NULL and a rejection. */
void *request_alloc(Request *request, uint64_t bytes, Rejection *rejection);

#endif
