/* The thread that owns the session. It starts jobs in the order given, steps them together, and
 * reloads the session when its files change or a pass fails. */
#ifndef SNUG_SERVER_WORKER_H
#define SNUG_SERVER_WORKER_H

#include "os/thread.h"
#include "server/exchange.h"
#include "server/server.h"

typedef enum WorkerState {
    WORKER_READY,    /* or loading weights that are whole, for which requests wait */
    WORKER_SETTLING, /* the model's files are changing, which may be over in a moment */
    WORKER_WAITING,  /* it was not, so requests are refused until it is */
    WORKER_REPLACED, /* the worker is done: the model has to be opened again */
    WORKER_FAILED    /* likewise, and nothing will help */
} WorkerState;

typedef struct Worker {
    const ServerSetup *setup;
    snug_session *session;
    const snug_model_info *model;
    int bell; /* rung when an exchange has news, or the state changes */
    OsThread thread;
    _Atomic uint64_t generated_tokens;
    _Atomic WorkerState state;
    snug_error failure; /* written before the state becomes WORKER_FAILED */
    _Atomic bool closing;

    pthread_mutex_t lock; /* of the next four */
    pthread_cond_t changed;
    Exchange *arrivals;
    bool is_idle; /* whoever holds the lock may use the session */
    snug_session_use use;

    bool noted_move; /* belongs to whoever may use the session */

    Exchange *lent; /* the thread's own, like the rest */
    bool has_news;
    double use_read_at;
} Worker;

snug_status worker_start(Worker *worker, const ServerSetup *setup, int bell, snug_error *error);
/* Waits until every exchange has been returned. */
void worker_stop(Worker *worker);

void worker_lend(Worker *worker, Exchange *exchange);
/* Its state, after a look at the model's files if it is idle and would not notice a change. */
WorkerState worker_check(Worker *worker);
/* As of a recent step; it never waits for one. */
snug_session_use worker_read_use(Worker *worker);

#endif
