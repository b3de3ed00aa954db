/* Admission: choices wait here, in order, for a slot. Only the HTTP thread calls these functions.
 */
#ifndef SNUG_SERVER_QUEUE_H
#define SNUG_SERVER_QUEUE_H

#include "server/sizing.h"
#include "server/worker.h"

/* Counts of finished choices. The tokens and the seconds cover only the answered ones. */
typedef struct QueueTotals {
    uint64_t answered, abandoned, failed;
    uint64_t prompt_tokens, cached_tokens, drafted_tokens, accepted_tokens;
    double prompt_seconds, decode_seconds;
} QueueTotals;

typedef struct Queue {
    const ServerSizes *sizes;
    Worker worker;
    bool is_open;
    RequestMemory *memory;
    Ledger first_logs; /* holds a log for each slot's answer to start in */
    Choice *first;     /* the list has the admitted choices first, then the waiting ones */
    uint32_t length, admitted;
    QueueTotals totals;
} Queue;

/* Starts the thread that runs `served`. It sets `wakeup` whenever a choice has output or ends. */
snug_status queue_open(Queue *queue, const ServedModel *served, RequestMemory *memory,
                       ServerLog log, OsEvent wakeup, snug_error *error);
/* Stops the worker, if the queue is open. Every request must have been released. */
void queue_close(Queue *queue);

/* Appends the request's choices, and takes ownership of the request. */
void queue_submit(Queue *queue, Request *request);
/* Ends the caller's use of a request. Unfinished choices are cancelled, and the request is freed as
 * soon as the worker has returned them. */
void queue_release(Queue *queue, Request *request);
/* Takes back the choices that the worker has finished, and admits waiting ones. */
void queue_advance(Queue *queue);

/* Counts the choices that the model is generating now. The queue's other choices are waiting. */
uint32_t queue_running(const Queue *queue);

#endif
