#include "server/worker.h"

#include <string.h>

#define SECONDS_BETWEEN_USE_UPDATES 0.1
#define SECONDS_BETWEEN_CHECKS 0.1
#define SECONDS_BETWEEN_TENDING 0.5
/* Tending takes far less than this, unless it moves weights. */
#define BRIEF_TENDING_SECONDS 0.05
#define SECONDS_BETWEEN_IDLE_POLLS 0.0002
/* The model's files count as complete once they have not changed for this long. */
#define QUIET_SECONDS 1.0
/* Requests wait this long for changing files, and are then rejected. */
#define MAX_WAIT_FOR_FILES_SECONDS 5.0
/* A job restarts at most this many times, and is then rejected. If a failure of a disk or a device
 * caused the last interruption, the server also exits. */
#define MAX_RESTARTS 2

static bool is_end_token(const snug_model_info *model, int32_t id) {
    for (uint32_t i = 0; i < model->end_token_count; i++) {
        if (model->end_tokens[i] == id) {
            return true;
        }
    }
    return false;
}

static bool on_token(void *user, const snug_token *token) {
    Choice *choice = user;
    Worker *worker = choice->worker;
    const bool has_logprobs = token->id >= 0 && (choice->options.ignore_end_tokens ||
                                                 !is_end_token(worker->model, token->id));
    atomic_fetch_add(&worker->generated_tokens, token->id >= 0);
    worker->has_news |= choice->request->stream;
    return answer_add(&choice->answer, token, worker->model->vocabulary,
                      has_logprobs ? choice->request->top_logprobs : -1);
}

static void append(Choice **list, Choice *tail) {
    while (*list != NULL) {
        list = &(*list)->next_active;
    }
    *list = tail;
}

/* Sleeps while the worker is idle, until it is time to tend the session. The lock is held. */
static void sleep_while_idle(Worker *worker) {
    const double until = os_seconds() + SECONDS_BETWEEN_TENDING;
    while (worker->is_idle) {
        const double now = os_seconds();
        if (now >= until) {
            worker->is_idle = false;
            worker->idle_again_by = now + BRIEF_TENDING_SECONDS;
            return;
        }
        const uint32_t seen = atomic_load(&worker->wakeups);
        os_mutex_unlock(&worker->lock);
        os_futex_wait_for(&worker->wakeups, seen, until - now);
        os_mutex_lock(&worker->lock);
    }
}

/* The caller holds the lock. */
static void end_idleness(Worker *worker) {
    worker->is_idle = false;
    worker->idle_again_by = 0;
    atomic_fetch_add(&worker->wakeups, 1);
    os_futex_wake(&worker->wakeups, 1);
}

/* Moves new choices to the active list, sleeping while the worker is idle. Returns false once the
 * worker has been told to stop and has no choice left. */
static bool take_arrivals(Worker *worker) {
    os_mutex_lock(&worker->lock);
    sleep_while_idle(worker);
    append(&worker->active, worker->arrivals);
    worker->arrivals = NULL;
    os_mutex_unlock(&worker->lock);
    return worker->active != NULL || !atomic_load(&worker->stopping);
}

static void fail_choice(Choice *choice, const snug_error *cause) {
    const RejectionKind kind = cause->status == SNUG_BAD_USAGE ? REJECTED_INVALID_REQUEST
                               : cause->status == SNUG_NO_FIT  ? REJECTED_NO_MEMORY
                                                               : REJECTED_SERVER_ERROR;
    rejection_set(&choice->failure, kind, NULL, "%s", cause->message);
}

/* Starts jobs in order, and returns whether any started. No choice overtakes one that waits for
 * room in the KV cache, so a large one cannot starve. */
static bool start_jobs(Worker *worker) {
    bool any = false;
    for (Choice *choice = worker->active; choice != NULL; choice = choice->next_active) {
        if (choice->job != NULL || atomic_load(&choice->request->abandoned)) {
            continue;
        }
        choice->options.on_token = on_token;
        choice->options.user = choice;
        choice->worker = worker;
        snug_error error;
        if (snug_job_start(worker->session, choice->prompt, choice->prompt_tokens, &choice->options,
                           &choice->job, &error) != SNUG_OK) {
            fail_choice(choice, &error);
        } else if (choice->job == NULL) {
            break;
        }
        atomic_store(&choice->running, choice->job != NULL);
        any = true;
    }
    return any;
}

/* Enlarges the logs that are nearly full. An answer fails only if its log then really overflows.
 * Without a loan, a plain answer may take the room of short requests, but one with logprobs not. */
static void grow_logs(Worker *worker) {
    for (Choice *choice = worker->active; choice != NULL; choice = choice->next_active) {
        Request *request = choice->request;
        const uint64_t bytes = answer_growth_bytes(&choice->answer);
        if (bytes > 0 &&
            (request_memory_borrow(worker->memory, worker->session, bytes + SHORT_REQUESTS_BYTES) ||
             request->top_logprobs < 0)) {
            os_mutex_lock(&request->logs_lock);
            answer_grow(&choice->answer, &worker->memory->ledger);
            os_mutex_unlock(&request->logs_lock);
        }
    }
}

static void publish_use(Worker *worker) {
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(worker->session, &use);
    worker->use_published_at = os_seconds();
    os_mutex_lock(&worker->lock);
    worker->use = use;
    os_mutex_unlock(&worker->lock);
}

static bool is_finished(const Choice *choice) {
    return choice->failure.kind != NOT_REJECTED || atomic_load(&choice->request->abandoned) ||
           (choice->job != NULL && snug_job_done(choice->job));
}

static void end_job(Worker *worker, Choice *choice) {
    snug_error error;
    choice->result = (snug_result)SNUG_RESULT_INIT;
    if (choice->job == NULL) {
        return;
    }
    const snug_status status = snug_job_end(choice->job, &choice->result, &error);
    if (status != SNUG_OK && choice->result.spill_failed) {
        /* The message names a folder, which clients never see. */
        server_log(worker->log, "%s", error.message);
        rejection_set(&choice->failure, REJECTED_DISK_FULL, NULL,
                      "the request has outgrown the server's memory, and its disk is full or "
                      "failing. Shorten the request, or see the server's log");
    } else if (status != SNUG_OK) {
        fail_choice(choice, &error);
    } else if (choice->answer.has_overflowed) {
        rejection_set(&choice->failure, REJECTED_NO_MEMORY, NULL,
                      "the server has no memory to hold this answer beyond %u tokens. Ask for "
                      "fewer tokens%s, or raise --mem",
                      choice->result.new_tokens,
                      choice->request->top_logprobs >= 0 ? " or fewer logprobs" : "");
    } else if (answer_is_replaying(&choice->answer)) {
        rejection_set(
            &choice->failure, REJECTED_MODEL_UNAVAILABLE, NULL,
            "the model was loaded again during this answer, and now gives another. Ask again");
    }
    publish_use(worker);
}

/* Hands finished choices back to the HTTP thread, and wakes that thread if there is any news. With
 * `may_idle`, a worker with no choice left first marks itself idle, so that worker_check can
 * inspect the model's files for the client's very next request. */
static void return_finished(Worker *worker, bool may_idle) {
    Choice *finished = NULL;
    for (Choice **link = &worker->active; *link != NULL;) {
        Choice *choice = *link;
        if (is_finished(choice)) {
            *link = choice->next_active;
            end_job(worker, choice);
            choice->next_active = finished;
            finished = choice;
        } else {
            link = &choice->next_active;
        }
    }
    if (may_idle && worker->active == NULL) {
        os_mutex_lock(&worker->lock);
        worker->is_idle = worker->arrivals == NULL && !atomic_load(&worker->stopping) &&
                          (worker_has_ended(worker) || !request_memory_is_asked(worker->memory));
        os_mutex_unlock(&worker->lock);
    }
    for (Choice *next; finished != NULL; finished = next) {
        next = finished->next_active;
        atomic_store(&finished->returned, true);
        worker->has_news = true;
    }
    if (worker->has_news) {
        worker->has_news = false;
        os_event_set(worker->wakeup);
    }
}

/* ---- Recovery ---- */

static void set_state(Worker *worker, WorkerState state) {
    if (atomic_exchange(&worker->state, state) != state) {
        os_event_set(worker->wakeup);
    }
}

static void give_up(Worker *worker, const snug_error *cause) {
    worker->failure = *cause;
    set_state(worker, WORKER_FAILED);
}

static snug_session_health check_session(Worker *worker) {
    snug_session_health health = SNUG_SESSION_HEALTH_INIT;
    (void)snug_session_check(worker->session, &health);
    if (health.moved_path != NULL && !worker->logged_move) {
        server_log(worker->log,
                   "the model stays as it was loaded, until a restart. This file was deleted, "
                   "moved or renamed over: %s",
                   health.moved_path);
    }
    worker->logged_move = health.moved_path != NULL;
    return health;
}

static void reject_active(Worker *worker) {
    for (Choice *choice = worker->active; choice != NULL; choice = choice->next_active) {
        if (atomic_load(&worker->state) == WORKER_FAILED) {
            rejection_set(&choice->failure, REJECTED_SERVER_ERROR, NULL, "%s",
                          worker->failure.message);
        } else {
            rejection_set_unavailable(&choice->failure);
        }
    }
}

/* Ends all jobs before a reload. They then start over, so no answer mixes two sets of weights. */
static void interrupt_jobs(Worker *worker, const snug_session_health *health) {
    for (Choice *choice = worker->active; choice != NULL; choice = choice->next_active) {
        if (choice->job == NULL) {
            continue;
        }
        (void)snug_job_end(choice->job, NULL, NULL);
        choice->job = NULL;
        atomic_store(&choice->running, false);
        answer_restart(&choice->answer, choice->request->stream);
        if (++choice->restarts > MAX_RESTARTS) {
            rejection_set_unavailable(&choice->failure);
            if (health->state == SNUG_SESSION_FAILED) {
                give_up(worker, &health->cause);
            }
        }
    }
}

static bool should_keep_loading(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step, (void)done, (void)total;
    const Worker *worker = user;
    return !atomic_load(&worker->stopping);
}

/* Reloads the weights, or marks the worker failed. Returns false if the files changed again. */
static bool reload(Worker *worker) {
    snug_error error;
    set_state(worker, WORKER_READY);
    const snug_status status =
        snug_session_reload(worker->session, &(snug_progress){should_keep_loading, worker}, &error);
    const snug_session_state state = snug_session_check(worker->session, NULL);
    if (state != SNUG_SESSION_USABLE && state != SNUG_SESSION_FAILED) {
        return false;
    }
    if (status == SNUG_OK) {
        server_log(worker->log, "the model is loaded again");
        publish_use(worker);
    } else {
        give_up(worker, &error);
    }
    return true;
}

static bool files_are_complete(snug_session_state state) {
    return state != SNUG_SESSION_WRITING && state != SNUG_SESSION_REPLACED;
}

/* Returns false if the files are still changing, so that the caller has to try again. */
static bool try_to_recover(Worker *worker, double waited_seconds) {
    const snug_session_health health = check_session(worker);
    const snug_session_state state = health.state;
    if (state == SNUG_SESSION_REPLACED && health.quiet_seconds >= QUIET_SECONDS) {
        set_state(worker, WORKER_REPLACED);
        return true;
    }
    if (files_are_complete(state) && health.quiet_seconds >= QUIET_SECONDS) {
        return reload(worker);
    }
    if (waited_seconds > MAX_WAIT_FOR_FILES_SECONDS) {
        set_state(worker, WORKER_UNAVAILABLE);
        reject_active(worker);
    } else {
        set_state(worker, files_are_complete(state) ? WORKER_READY : WORKER_FILES_CHANGING);
    }
    return false;
}

/* Returns whether the session was usable as it was. */
static bool recover_if_needed(Worker *worker) {
    const snug_session_health health = check_session(worker);
    if (health.state == SNUG_SESSION_USABLE) {
        set_state(worker, WORKER_READY);
        return true;
    }
    server_log(worker->log, "the model has to be loaded again: %s", health.cause.message);
    interrupt_jobs(worker, &health);
    for (const double began = os_seconds();
         !worker_has_ended(worker) && !try_to_recover(worker, os_seconds() - began);) {
        return_finished(worker, false);
        os_sleep(SECONDS_BETWEEN_CHECKS);
        if (!take_arrivals(worker)) {
            break;
        }
    }
    return false;
}

/* Lets the session's memory follow the requests and the machine. */
static void adjust_memory(Worker *worker) {
    const bool had_tickets = request_memory_settle(worker->memory, worker->session);
    worker->has_news |= had_tickets;
    if (worker->active == NULL && !had_tickets) {
        snug_session_tend(worker->session);
    }
    if (worker->active == NULL || had_tickets) {
        publish_use(worker);
    }
}

static void *worker_main(void *argument) {
    Worker *worker = argument;
    while (take_arrivals(worker)) {
        if (!worker_has_ended(worker) && recover_if_needed(worker)) {
            adjust_memory(worker);
        }
        if (worker_has_ended(worker)) {
            reject_active(worker);
        }
        return_finished(worker, true);
        if (worker->active == NULL) {
            continue;
        }
        grow_logs(worker);
        if (start_jobs(worker) ||
            os_seconds() - worker->use_published_at > SECONDS_BETWEEN_USE_UPDATES) {
            publish_use(worker);
        }
        atomic_fetch_add(&worker->steps, snug_session_step(worker->session));
    }
    return NULL;
}

snug_status worker_start(Worker *worker, const ServedModel *served, RequestMemory *memory,
                         ServerLog log, OsEvent wakeup, snug_error *error) {
    *worker = (Worker){.session = served->session,
                       .model = snug_model_describe(served->model),
                       .memory = memory,
                       .log = log,
                       .wakeup = wakeup,
                       .is_idle = true};
    os_mutex_init(&worker->lock);
    request_memory_attach(memory, served->session);
    publish_use(worker);
    const int code = os_thread_start(&worker->thread, WORKER_STACK_BYTES, worker_main, worker);
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_FAILED, "cannot start a thread: %s", strerror(code));
}

void worker_submit(Worker *worker, Choice *choices) {
    os_mutex_lock(&worker->lock);
    append(&worker->arrivals, choices);
    end_idleness(worker);
    os_mutex_unlock(&worker->lock);
}

void worker_wake(Worker *worker) {
    worker_submit(worker, NULL);
}

void worker_stop(Worker *worker) {
    atomic_store(&worker->stopping, true);
    worker_wake(worker);
    os_thread_join(worker->thread);
}

WorkerState worker_check(Worker *worker) {
    os_mutex_lock(&worker->lock);
    /* A worker that is tending checked the files before it began, and they may have changed since.
     */
    while (!worker->is_idle && os_seconds() < worker->idle_again_by) {
        os_mutex_unlock(&worker->lock);
        os_sleep(SECONDS_BETWEEN_IDLE_POLLS);
        os_mutex_lock(&worker->lock);
    }
    const snug_session_state state = worker->is_idle && !worker_has_ended(worker)
                                         ? check_session(worker).state
                                         : SNUG_SESSION_USABLE;
    if (state != SNUG_SESSION_USABLE) {
        set_state(worker, files_are_complete(state) ? WORKER_READY : WORKER_FILES_CHANGING);
        end_idleness(worker);
    }
    os_mutex_unlock(&worker->lock);
    return atomic_load(&worker->state);
}

snug_session_use worker_read_use(Worker *worker) {
    os_mutex_lock(&worker->lock);
    const snug_session_use use = worker->use;
    os_mutex_unlock(&worker->lock);
    return use;
}
