/* Admission: exchanges wait here, in order, for a slot and for memory to answer into. Only the HTTP
 * thread calls this. */
#ifndef SNUG_SERVER_QUEUE_H
#define SNUG_SERVER_QUEUE_H

#include "server/worker.h"

typedef struct QueueTotals {
    uint64_t answered, abandoned, failed;
    uint64_t prompt_tokens, cached_tokens, drafted_tokens, accepted_tokens;
    double prompt_seconds, decode_seconds;
} QueueTotals;

typedef struct Queue {
    const ServedModel *served;
    Worker engine;
    bool is_open;
    Ledger requests, answers;
    Exchange *first; /* those that are lent come before those that are not */
    uint32_t length, lent;
    QueueTotals totals;
} Queue;

snug_status queue_open(Queue *queue, const ServerSetup *setup, int bell, snug_error *error);
/* Every exchange must have been released. Accepts a queue that is not open. */
void queue_close(Queue *queue);

/* Returns the request's first choice, or NULL with a rejection if the request is wrong or the queue
 * is full. */
Exchange *queue_submit(Queue *queue, bool is_chat, uint32_t key, const char *body, size_t length,
                       Rejection *rejection);
/* Its client has read the answers, or has gone. */
void queue_release(Queue *queue, Exchange *first);
/* Takes back what the worker is done with, and lends it more. */
void queue_advance(Queue *queue);

/* Exchanges that have a job; the rest of `length` are waiting. */
uint32_t queue_running(const Queue *queue);

#endif
