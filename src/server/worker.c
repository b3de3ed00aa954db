#include "server/worker.h"

#include "os/socket.h"

#include <stdio.h>
#include <string.h>

#define SECONDS_BETWEEN_USE_READINGS 0.1
#define SECONDS_BETWEEN_CHECKS 0.1
/* Files are taken as they are once nothing has changed them for so long. */
#define QUIET_SECONDS 1.0
/* How long requests wait for files to settle. */
#define PATIENCE_SECONDS 5.0
/* How often a request starts over. A disk or a device that fails it once more ends the server. */
#define MOST_INTERRUPTIONS 2

static bool is_end_token(const snug_model_info *model, int32_t id) {
    for (uint32_t i = 0; i < model->end_token_count; i++) {
        if (model->end_tokens[i] == id) {
            return true;
        }
    }
    return false;
}

static bool on_token(void *user, const snug_token *token) {
    Exchange *exchange = user;
    Worker *worker = exchange->borrower;
    const Request *request = &exchange->request;
    const bool is_scored = token->id >= 0 && (request->options.ignore_end_tokens ||
                                              !is_end_token(worker->model, token->id));
    atomic_fetch_add(&worker->generated_tokens, token->id >= 0);
    worker->has_news |= request->stream;
    return answer_add(&exchange->answer, token, worker->model->vocabulary,
                      is_scored ? request->alternatives : -1);
}

static void append(Exchange **list, Exchange *more) {
    while (*list != NULL) {
        list = &(*list)->next_lent;
    }
    *list = more;
}

/* Sleeps while there is nothing to do. Returns false once there never will be. */
static bool take_arrivals(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    while (worker->is_idle && !atomic_load(&worker->closing)) {
        pthread_cond_wait(&worker->changed, &worker->lock);
    }
    append(&worker->lent, worker->arrivals);
    worker->arrivals = NULL;
    pthread_mutex_unlock(&worker->lock);
    return worker->lent != NULL || !atomic_load(&worker->closing);
}

static void fail(Exchange *exchange, const snug_error *cause) {
    const bool is_clients = cause->status == SNUG_BAD_USAGE;
    rejection_set(&exchange->failure, is_clients ? 400 : 500,
                  is_clients ? "invalid_request" : "server_error", NULL, "%s", cause->message);
}

/* Returns false if the exchange has to wait for room in the cache. */
static bool start_job(Worker *worker, Exchange *exchange) {
    Request *request = &exchange->request;
    request->options.on_token = on_token;
    request->options.user = exchange;
    exchange->borrower = worker;
    snug_error error;
    if (snug_job_start(worker->session, request->prompt, request->prompt_tokens, &request->options,
                       &exchange->job, &error) != SNUG_OK) {
        fail(exchange, &error);
        return true;
    }
    atomic_store(&exchange->started, exchange->job != NULL);
    return exchange->job != NULL;
}

/* Nothing overtakes a request that waits for room, so a large one cannot starve. */
static bool start_jobs(Worker *worker) {
    bool any = false;
    for (Exchange *exchange = worker->lent; exchange != NULL; exchange = exchange->next_lent) {
        if (exchange->job == NULL && !atomic_load(&exchange->abandoned)) {
            if (!start_job(worker, exchange)) {
                break;
            }
            any = true;
        }
    }
    return any;
}

static void read_use(Worker *worker) {
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(worker->session, &use);
    worker->use_read_at = os_seconds();
    pthread_mutex_lock(&worker->lock);
    worker->use = use;
    pthread_mutex_unlock(&worker->lock);
}

static bool is_over(const Exchange *exchange) {
    return exchange->failure.status != 0 || atomic_load(&exchange->abandoned) ||
           (exchange->job != NULL && snug_job_done(exchange->job));
}

static void end_job(Worker *worker, Exchange *exchange) {
    snug_error error;
    exchange->result = (snug_result)SNUG_RESULT_INIT;
    if (exchange->job == NULL) {
        return;
    }
    if (snug_job_end(exchange->job, &exchange->result, &error) != SNUG_OK) {
        fail(exchange, &error);
    } else if (answer_has_diverged(&exchange->answer)) {
        rejection_set(
            &exchange->failure, 503, "model_unavailable", NULL,
            "the model was loaded again during this answer, and now gives another. Ask again");
    }
    read_use(worker);
}

/* Gives back what is over, and tells the HTTP thread: once a step, not once a token. With
 * `may_rest`, a worker that has nothing left is idle by the time that a client has its answer. */
static void report(Worker *worker, bool may_rest) {
    Exchange *over = NULL;
    for (Exchange **link = &worker->lent; *link != NULL;) {
        Exchange *exchange = *link;
        if (is_over(exchange)) {
            *link = exchange->next_lent;
            end_job(worker, exchange);
            exchange->next_lent = over;
            over = exchange;
        } else {
            link = &exchange->next_lent;
        }
    }
    if (may_rest && worker->lent == NULL) {
        pthread_mutex_lock(&worker->lock);
        worker->is_idle = worker->arrivals == NULL;
        pthread_mutex_unlock(&worker->lock);
    }
    for (Exchange *next; over != NULL; over = next) {
        next = over->next_lent;
        atomic_store(&over->returned, true);
        worker->has_news = true;
    }
    if (worker->has_news) {
        worker->has_news = false;
        os_bell_ring(worker->bell);
    }
}

/* ---- Recovery ---- */

static void set_state(Worker *worker, WorkerState state) {
    if (atomic_exchange(&worker->state, state) != state) {
        os_bell_ring(worker->bell);
    }
}

static void give_up(Worker *worker, const snug_error *cause) {
    worker->failure = *cause;
    set_state(worker, WORKER_FAILED);
}

static void note(const Worker *worker, const char *event, const char *detail) {
    char line[sizeof(snug_error) + 100];
    (void)snprintf(line, sizeof line, "%s%s", event, detail);
    worker->setup->note(worker->setup->user, line);
}

static snug_session_health check_session(Worker *worker) {
    snug_session_health health = SNUG_SESSION_HEALTH_INIT;
    (void)snug_session_check(worker->session, &health);
    if (health.moved_path != NULL && !worker->noted_move) {
        note(worker,
             "the model stays as it was loaded, until a restart. This file was deleted, moved or "
             "renamed over: ",
             health.moved_path);
    }
    worker->noted_move = health.moved_path != NULL;
    return health;
}

static void refuse_all(Worker *worker) {
    for (Exchange *exchange = worker->lent; exchange != NULL; exchange = exchange->next_lent) {
        if (atomic_load(&worker->state) == WORKER_FAILED) {
            rejection_set(&exchange->failure, 500, "server_error", NULL, "%s",
                          worker->failure.message);
        } else {
            rejection_set_unavailable(&exchange->failure);
        }
    }
}

/* They start over after the reload, so that no answer comes of two sets of weights. */
static void interrupt_jobs(Worker *worker, const snug_session_health *health) {
    for (Exchange *exchange = worker->lent; exchange != NULL; exchange = exchange->next_lent) {
        if (exchange->job == NULL) {
            continue;
        }
        (void)snug_job_end(exchange->job, NULL, NULL);
        exchange->job = NULL;
        atomic_store(&exchange->started, false);
        answer_restart(&exchange->answer, exchange->request.stream);
        if (++exchange->interruptions > MOST_INTERRUPTIONS) {
            rejection_set_unavailable(&exchange->failure);
            if (health->state == SNUG_SESSION_FAILED) {
                give_up(worker, &health->cause);
            }
        }
    }
}

static bool is_wanted(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step, (void)done, (void)total;
    const Worker *worker = user;
    return !atomic_load(&worker->closing);
}

/* Returns false if the files changed again meanwhile. */
static bool reload(Worker *worker) {
    snug_error error;
    set_state(worker, WORKER_READY);
    const snug_status status =
        snug_session_reload(worker->session, &(snug_progress){is_wanted, worker}, &error);
    const snug_session_state found = snug_session_check(worker->session, NULL);
    if (found != SNUG_SESSION_USABLE && found != SNUG_SESSION_FAILED) {
        return false;
    }
    if (status == SNUG_OK) {
        note(worker, "the model is loaded again", "");
        read_use(worker);
    } else {
        give_up(worker, &error);
    }
    return true;
}

static bool is_whole(snug_session_state found) {
    return found != SNUG_SESSION_WRITING && found != SNUG_SESSION_REPLACED;
}

/* Returns false while there is nothing to do but to wait for the files. */
static bool try_to_recover(Worker *worker, double waited_seconds) {
    const snug_session_health health = check_session(worker);
    const snug_session_state found = health.state;
    if (found == SNUG_SESSION_REPLACED && health.quiet_seconds >= QUIET_SECONDS) {
        set_state(worker, WORKER_REPLACED);
        return true;
    }
    if (is_whole(found) && health.quiet_seconds >= QUIET_SECONDS) {
        return reload(worker);
    }
    if (waited_seconds > PATIENCE_SECONDS) {
        set_state(worker, WORKER_WAITING);
        refuse_all(worker);
    } else {
        set_state(worker, is_whole(found) ? WORKER_READY : WORKER_SETTLING);
    }
    return false;
}

static bool is_done(const Worker *worker) {
    return atomic_load(&worker->state) >= WORKER_REPLACED;
}

static void recover_if_needed(Worker *worker) {
    const snug_session_health health = check_session(worker);
    if (health.state == SNUG_SESSION_USABLE) {
        set_state(worker, WORKER_READY);
        return;
    }
    note(worker, "the model has to be loaded again: ", health.cause.message);
    interrupt_jobs(worker, &health);
    for (const double began = os_seconds();
         !is_done(worker) && !try_to_recover(worker, os_seconds() - began);) {
        report(worker, false);
        os_sleep(SECONDS_BETWEEN_CHECKS);
        if (!take_arrivals(worker)) {
            return;
        }
    }
}

static void *work(void *argument) {
    Worker *worker = argument;
    while (take_arrivals(worker)) {
        if (!is_done(worker)) {
            recover_if_needed(worker);
        }
        if (is_done(worker)) {
            refuse_all(worker);
        }
        report(worker, true);
        if (worker->lent == NULL) {
            continue;
        }
        if (start_jobs(worker) ||
            os_seconds() - worker->use_read_at > SECONDS_BETWEEN_USE_READINGS) {
            read_use(worker);
        }
        (void)snug_session_step(worker->session);
    }
    return NULL;
}

snug_status worker_start(Worker *worker, const ServerSetup *setup, int bell, snug_error *error) {
    *worker = (Worker){.setup = setup,
                       .session = setup->session,
                       .model = snug_model_describe(setup->served.model),
                       .bell = bell,
                       .is_idle = true,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .changed = PTHREAD_COND_INITIALIZER};
    read_use(worker);
    const int code = os_thread_start(&worker->thread, WORKER_STACK_BYTES, work, worker);
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_FAILED, "cannot start a thread: %s", strerror(code));
}

/* With the lock held. */
static void wake(Worker *worker) {
    worker->is_idle = false;
    pthread_cond_signal(&worker->changed);
}

void worker_stop(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    atomic_store(&worker->closing, true);
    wake(worker);
    pthread_mutex_unlock(&worker->lock);
    os_thread_join(worker->thread);
}

void worker_lend(Worker *worker, Exchange *exchange) {
    pthread_mutex_lock(&worker->lock);
    append(&worker->arrivals, exchange);
    wake(worker);
    pthread_mutex_unlock(&worker->lock);
}

WorkerState worker_check(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    const snug_session_state found =
        worker->is_idle && !is_done(worker) ? check_session(worker).state : SNUG_SESSION_USABLE;
    if (found != SNUG_SESSION_USABLE) {
        set_state(worker, is_whole(found) ? WORKER_READY : WORKER_SETTLING);
        wake(worker);
    }
    pthread_mutex_unlock(&worker->lock);
    return atomic_load(&worker->state);
}

snug_session_use worker_read_use(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    const snug_session_use use = worker->use;
    pthread_mutex_unlock(&worker->lock);
    return use;
}
