/* The thread that owns the session. It starts jobs in the order in which they arrive, steps them
 * together (continuous batching), borrows memory for requests, and reloads the session when its
 * files change or a pass fails. */
#ifndef SNUG_SERVER_WORKER_H
#define SNUG_SERVER_WORKER_H

#include "os/socket.h"
#include "os/thread.h"
#include "server/log.h"
#include "server/request.h"
#include "server/request_memory.h"

typedef enum WorkerState {
    WORKER_READY,          /* the worker runs jobs, or is reloading complete files and soon will */
    WORKER_FILES_CHANGING, /* the model's files are being written; new requests are held back */
    WORKER_UNAVAILABLE,    /* the files have been changing for too long; requests are rejected */
    WORKER_REPLACED,       /* the files hold another model, which needs a new plan and worker */
    WORKER_FAILED          /* the model is lost for good */
} WorkerState;

typedef struct Worker {
    snug_session *session;
    const snug_model_info *model;
    RequestMemory *memory;
    ServerLog log;
    OsEvent wakeup; /* is set when a choice has news, a ticket is settled, or `state` changes */
    OsThread thread;
    _Atomic uint64_t generated_tokens, steps;
    _Atomic WorkerState state;
    snug_error failure; /* is written before `state` becomes WORKER_FAILED */
    _Atomic bool stopping;

    _Atomic uint32_t wakeups; /* an idle worker sleeps on this counter */

    OsMutex lock; /* guards the four fields below */
    Choice *arrivals;
    bool is_idle;         /* while the worker is idle, the holder of `lock` may use the session */
    double idle_again_by; /* a worker that woke only to tend should be idle by then; or 0 */
    snug_session_use use;

    bool logged_move; /* the log has said that a model file moved; guarded like `session` */

    /* Only the worker's thread uses these fields. */
    Choice *active;
    bool has_news;
    double use_published_at;
} Worker;

snug_status worker_start(Worker *worker, const ServedModel *served, RequestMemory *memory,
                         ServerLog log, OsEvent wakeup, snug_error *error);
/* Waits until the worker has returned every choice, and ends its thread. */
void worker_stop(Worker *worker);

/* Hands over choices, linked by `next_active`. The worker sets each `returned` when it is done. */
void worker_submit(Worker *worker, Choice *choices);
/* Makes an idle worker look at its tickets. */
void worker_wake(Worker *worker);
/* Returns the worker's state. If the worker is idle, this first checks the model's files. */
WorkerState worker_check(Worker *worker);
/* Returns the session's usage figures as of a recent step, without waiting for the current step. */
snug_session_use worker_read_use(Worker *worker);

/* Returns whether the worker will run no more jobs. */
static inline bool worker_has_ended(const Worker *worker) {
    return atomic_load(&worker->state) >= WORKER_REPLACED;
}

#endif
