/* The neutral request: what a client asked for, in no dialect's terms, and the answers so far. The
 * HTTP thread creates and frees a request, and hands its choices to the worker one by one. */
#ifndef SNUG_SERVER_REQUEST_H
#define SNUG_SERVER_REQUEST_H

#include "os/thread.h"
#include "server/answer.h"
#include "server/registry.h"
#include "server/rejection.h"

/* The most answers per request. It is low, as building each one's prompt blocks all connections. */
#define MAX_CHOICES 32
#define CHOICE_ID_LENGTH 24

/* How far a choice has been written to the client, by a script: a list of steps that write JSON. */
typedef struct ChoiceCursor {
    uint32_t step;     /* the index of the current step in the script */
    size_t offset;     /* the step's read position in the answer's log, in bytes */
    uint32_t calls;    /* the number of tool calls in the log before `offset` */
    size_t characters; /* the characters of the tokens with logprobs before `offset` */
    bool ended;
} ChoiceCursor;

/* One answer to one prompt, which the worker runs as one job. */
typedef struct Choice {
    struct Request *request;
    char id[CHOICE_ID_LENGTH + 1]; /* random; the first choice's id is also the response's */
    snug_generate_options options; /* the request's, with this choice's seed and chat prompt */
    const int32_t *prompt;         /* owned by `options.turn` if that is set, else by the choice */
    size_t prompt_tokens;
    size_t prompt_characters; /* 0 unless the prompt was given as plain text */
    uint64_t turn_bytes;      /* charged to the request's ledger for `options.turn` */
    Answer answer;

    /* Only the HTTP thread uses these fields. */
    struct Choice *next_queued;
    ChoiceCursor cursor;
    bool admitted;  /* the queue has given the choice to the worker */
    bool finished;  /* the choice has left the queue, so `result` and `failure` may be read */
    bool compacted; /* `answer` has given up the first log of its slot */

    _Atomic bool running;  /* the choice has a job in the session */
    _Atomic bool returned; /* the worker will not touch the choice again */

    /* Only the worker uses these fields until it sets `returned`. */
    struct Choice *next_active;
    struct Worker *worker;
    snug_job *job;
    uint32_t restarts; /* how often a reload of the session has interrupted the job */
    snug_result result;
    Rejection failure;
} Choice;

typedef struct Request {
    /* The parser of the request's API sets the fields of this first group from the body. */
    const ServedModel *served;
    snug_generate_options options; /* its stops, biases and prediction are from request_alloc */
    int32_t answers_per_prompt;
    int32_t top_logprobs; /* alternatives beside each token's logprob; -1 asks for no logprobs */
    bool stream, stream_usage;
    bool has_seed, cache_prompt;
    /* The API's names for the prompt and for `answers_per_prompt`, for use in error messages. */
    const char *prompt_parameter, *answers_parameter;

    Ledger *ledger;  /* is charged for the request, its choices and their prompts */
    int64_t created; /* Unix time */
    Choice *choices; /* all answers to the first prompt, then those to the second, and so on */
    uint32_t choice_count;
    OsMutex logs_lock;      /* is held to read the log of a running answer, or to enlarge it */
    _Atomic bool abandoned; /* the client has read the response or has disconnected */
} Request;

#define EACH_CHOICE(request, choice)                                                               \
    for (Choice * (choice) = (request)->choices;                                                   \
         (choice) < (request)->choices + (request)->choice_count; (choice)++)

static inline uint32_t choice_index(const Choice *choice) {
    return (uint32_t)(choice - choice->request->choices);
}

/* Returns zeroed memory from the ledger for requests, or NULL after filling in `rejection`. */
void *request_alloc(Ledger *ledger, uint64_t bytes, Rejection *rejection);
/* Frees the prompt of a choice that has finished. Once all choices have, it also frees the stop
 * strings, biases and prediction, so a request whose client reads slowly holds only its answers. */
void request_release_inputs(Choice *choice);
void request_free(Request *request);
/* Rejects a request whose choices cannot all be in memory at once, even on an idle server. */
void request_reject_choices(const Request *request, Rejection *rejection);

bool request_is_finished(const Request *request);
/* Returns why one of the finished choices failed, or NULL. */
const Rejection *request_failure(const Request *request);

typedef struct TokenUsage {
    size_t prompt_tokens, cached_tokens, new_tokens;
    size_t accepted_prediction_tokens, rejected_prediction_tokens;
} TokenUsage;

/* Sums over the finished choices. A prompt counts once, however many answers it has. */
TokenUsage request_usage(const Request *request);

typedef struct TokenSpelling {
    char bytes[1024]; /* no real vocabulary has a longer token */
} TokenSpelling;

/* Returns the bytes of one of the model's tokens, as a view into `spelling`. */
TextView request_spell_token(const Request *request, int32_t token, TokenSpelling *spelling);

#endif
