/* One choice of a request, and its answer. The HTTP thread makes and frees it, and lends it to the
 * worker. */
#ifndef SNUG_SERVER_EXCHANGE_H
#define SNUG_SERVER_EXCHANGE_H

#include "server/answer.h"
#include "server/dialects/request.h"

#define EXCHANGE_ID_LENGTH 24

/* How far a choice has been written to its client. */
typedef struct ChoiceCursor {
    uint32_t step;
    size_t offset;     /* into the log */
    uint32_t items;    /* scored tokens that this step has passed */
    uint32_t calls;    /* and tool calls */
    size_t characters; /* and characters of those tokens */
    size_t sent;       /* bytes of the next unit */
    bool ended;
} ChoiceCursor;

typedef struct Exchange Exchange;
struct Exchange {
    Request request;
    char id[EXCHANGE_ID_LENGTH + 1]; /* letters and digits */
    int64_t created;                 /* Unix time */
    Answer answer;

    /* The HTTP thread's. */
    Exchange *first_choice, *next_choice; /* of its request, until that is released */
    Exchange *next_queued;
    ChoiceCursor written;
    bool lent;
    bool finished; /* it has left the queue, so the worker's fields may be read */
    bool settled;  /* and its log has left the memory for answers under way */

    _Atomic bool abandoned; /* its client is gone */
    _Atomic bool started;   /* it has a job */
    _Atomic bool returned;  /* the worker will not touch it again */

    /* The worker's, until it is returned. */
    Exchange *next_lent;
    struct Worker *borrower;
    snug_job *job;
    uint32_t interruptions; /* by a session that had to be reloaded */
    snug_result result;
    Rejection failure;
};

#define EACH_CHOICE(task, each)                                                                    \
    for (Exchange * (each) = (task)->first_choice; (each) != NULL; (each) = (each)->next_choice)

#endif
