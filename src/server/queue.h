/* Admission: exchanges wait here, in order, for a slot and for memory to answer into. Only the HTTP
 * thread calls this. */
#ifndef SNUG_SERVER_QUEUE_H
#define SNUG_SERVER_QUEUE_H

#include "server/worker.h"

typedef struct queue_totals {
    uint64_t answered, abandoned, failed;
    uint64_t prompt_tokens, cached_tokens, drafted_tokens, accepted_tokens;
    double prompt_seconds, decode_seconds;
} queue_totals;

typedef struct queue {
    const served *offer;
    worker engine;
    bool is_open;
    ledger requests, answers;
    exchange *first; /* those that are lent come before those that are not */
    uint32_t length, lent;
    queue_totals totals;
} queue;

snug_status queue_open(queue *line, const server_setup *setup, int bell, snug_error *error);
/* Every exchange must have been released. Accepts a queue that is not open. */
void queue_close(queue *line);

/* Returns the request's first choice, or NULL with a rejection if the request is wrong or the queue
 * is full. */
exchange *queue_submit(queue *line, bool is_chat, uint32_t key, const char *body, size_t length,
                       rejection *why);
/* Its client has read the answers, or has gone. */
void queue_release(queue *line, exchange *first);
/* Takes back what the worker is done with, and lends it more. */
void queue_advance(queue *line);

/* Exchanges that have a job; the rest of `length` are waiting. */
uint32_t queue_running(const queue *line);

#endif
