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
    exchange *task = user;
    worker *self = task->borrower;
    const request *asked = &task->asked;
    const bool is_scored = token->id >= 0 && (asked->options.ignore_end_tokens ||
                                              !is_end_token(self->model, token->id));
    atomic_fetch_add(&self->generated_tokens, token->id >= 0);
    self->has_news |= asked->stream;
    return answer_add(&task->log, token, self->model->vocabulary,
                      is_scored ? asked->alternatives : -1);
}

static void append(exchange **list, exchange *more) {
    while (*list != NULL) {
        list = &(*list)->next_lent;
    }
    *list = more;
}

/* Sleeps while there is nothing to do. Returns false once there never will be. */
static bool take_arrivals(worker *self) {
    pthread_mutex_lock(&self->lock);
    while (self->is_idle && !atomic_load(&self->closing)) {
        pthread_cond_wait(&self->changed, &self->lock);
    }
    append(&self->lent, self->arrivals);
    self->arrivals = NULL;
    pthread_mutex_unlock(&self->lock);
    return self->lent != NULL || !atomic_load(&self->closing);
}

static void fail(exchange *task, const snug_error *cause) {
    const bool is_clients = cause->status == SNUG_BAD_USAGE;
    rejection_set(&task->failure, is_clients ? 400 : 500,
                  is_clients ? "invalid_request" : "server_error", NULL, "%s", cause->message);
}

/* Returns false if the exchange has to wait for room in the cache. */
static bool start_job(worker *self, exchange *task) {
    request *asked = &task->asked;
    asked->options.on_token = on_token;
    asked->options.user = task;
    task->borrower = self;
    snug_error error;
    if (snug_job_start(self->session, asked->prompt, asked->prompt_tokens, &asked->options,
                       &task->job, &error) != SNUG_OK) {
        fail(task, &error);
        return true;
    }
    atomic_store(&task->started, task->job != NULL);
    return task->job != NULL;
}

/* Nothing overtakes a request that waits for room, so a large one cannot starve. */
static bool start_jobs(worker *self) {
    bool any = false;
    for (exchange *task = self->lent; task != NULL; task = task->next_lent) {
        if (task->job == NULL && !atomic_load(&task->abandoned)) {
            if (!start_job(self, task)) {
                break;
            }
            any = true;
        }
    }
    return any;
}

static void read_use(worker *self) {
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(self->session, &use);
    self->use_read_at = os_seconds();
    pthread_mutex_lock(&self->lock);
    self->use = use;
    pthread_mutex_unlock(&self->lock);
}

static bool is_over(const exchange *task) {
    return task->failure.status != 0 || atomic_load(&task->abandoned) ||
           (task->job != NULL && snug_job_done(task->job));
}

static void end_job(worker *self, exchange *task) {
    snug_error error;
    task->result = (snug_result)SNUG_RESULT_INIT;
    if (task->job == NULL) {
        return;
    }
    if (snug_job_end(task->job, &task->result, &error) != SNUG_OK) {
        fail(task, &error);
    } else if (answer_has_diverged(&task->log)) {
        rejection_set(
            &task->failure, 503, "model_unavailable", NULL,
            "the model was loaded again during this answer, and now gives another. Ask again");
    }
    read_use(self);
}

/* Gives back what is over, and tells the HTTP thread: once a step, not once a token. With
 * `may_rest`, a worker that has nothing left is idle by the time that a client has its answer. */
static void report(worker *self, bool may_rest) {
    exchange *over = NULL;
    for (exchange **link = &self->lent; *link != NULL;) {
        exchange *task = *link;
        if (is_over(task)) {
            *link = task->next_lent;
            end_job(self, task);
            task->next_lent = over;
            over = task;
        } else {
            link = &task->next_lent;
        }
    }
    if (may_rest && self->lent == NULL) {
        pthread_mutex_lock(&self->lock);
        self->is_idle = self->arrivals == NULL;
        pthread_mutex_unlock(&self->lock);
    }
    for (exchange *next; over != NULL; over = next) {
        next = over->next_lent;
        atomic_store(&over->returned, true);
        self->has_news = true;
    }
    if (self->has_news) {
        self->has_news = false;
        os_bell_ring(self->bell);
    }
}

/* ---- Recovery ---- */

static void set_state(worker *self, worker_state state) {
    if (atomic_exchange(&self->state, state) != state) {
        os_bell_ring(self->bell);
    }
}

static void give_up(worker *self, const snug_error *cause) {
    self->failure = *cause;
    set_state(self, WORKER_FAILED);
}

static void note(const worker *self, const char *event, const char *detail) {
    char line[sizeof(snug_error) + 100];
    (void)snprintf(line, sizeof line, "%s%s", event, detail);
    self->setup->note(self->setup->user, line);
}

static snug_session_health check_session(worker *self) {
    snug_session_health health = SNUG_SESSION_HEALTH_INIT;
    (void)snug_session_check(self->session, &health);
    if (health.moved_path != NULL && !self->noted_move) {
        note(self,
             "the model stays as it was loaded, until a restart. This file was deleted, moved or "
             "renamed over: ",
             health.moved_path);
    }
    self->noted_move = health.moved_path != NULL;
    return health;
}

static void refuse_all(worker *self) {
    for (exchange *task = self->lent; task != NULL; task = task->next_lent) {
        if (atomic_load(&self->state) == WORKER_FAILED) {
            rejection_set(&task->failure, 500, "server_error", NULL, "%s", self->failure.message);
        } else {
            rejection_set_unavailable(&task->failure);
        }
    }
}

/* They start over after the reload, so that no answer comes of two sets of weights. */
static void interrupt_jobs(worker *self, const snug_session_health *health) {
    for (exchange *task = self->lent; task != NULL; task = task->next_lent) {
        if (task->job == NULL) {
            continue;
        }
        (void)snug_job_end(task->job, NULL, NULL);
        task->job = NULL;
        atomic_store(&task->started, false);
        answer_restart(&task->log, task->asked.stream);
        if (++task->interruptions > MOST_INTERRUPTIONS) {
            rejection_set_unavailable(&task->failure);
            if (health->state == SNUG_SESSION_FAILED) {
                give_up(self, &health->cause);
            }
        }
    }
}

static bool is_wanted(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step, (void)done, (void)total;
    const worker *self = user;
    return !atomic_load(&self->closing);
}

/* Returns false if the files changed again meanwhile. */
static bool reload(worker *self) {
    snug_error error;
    set_state(self, WORKER_READY);
    const snug_status status =
        snug_session_reload(self->session, &(snug_progress){is_wanted, self}, &error);
    const snug_session_state found = snug_session_check(self->session, NULL);
    if (found != SNUG_SESSION_USABLE && found != SNUG_SESSION_FAILED) {
        return false;
    }
    if (status == SNUG_OK) {
        note(self, "the model is loaded again", "");
        read_use(self);
    } else {
        give_up(self, &error);
    }
    return true;
}

static bool is_whole(snug_session_state found) {
    return found != SNUG_SESSION_WRITING && found != SNUG_SESSION_REPLACED;
}

/* Returns false while there is nothing to do but to wait for the files. */
static bool try_to_recover(worker *self, double waited_seconds) {
    const snug_session_health health = check_session(self);
    const snug_session_state found = health.state;
    if (found == SNUG_SESSION_REPLACED && health.quiet_seconds >= QUIET_SECONDS) {
        set_state(self, WORKER_REPLACED);
        return true;
    }
    if (is_whole(found) && health.quiet_seconds >= QUIET_SECONDS) {
        return reload(self);
    }
    if (waited_seconds > PATIENCE_SECONDS) {
        set_state(self, WORKER_WAITING);
        refuse_all(self);
    } else {
        set_state(self, is_whole(found) ? WORKER_READY : WORKER_SETTLING);
    }
    return false;
}

static bool is_done(const worker *self) {
    return atomic_load(&self->state) >= WORKER_REPLACED;
}

static void recover_if_needed(worker *self) {
    const snug_session_health health = check_session(self);
    if (health.state == SNUG_SESSION_USABLE) {
        set_state(self, WORKER_READY);
        return;
    }
    note(self, "the model has to be loaded again: ", health.cause.message);
    interrupt_jobs(self, &health);
    for (const double began = os_seconds();
         !is_done(self) && !try_to_recover(self, os_seconds() - began);) {
        report(self, false);
        os_sleep(SECONDS_BETWEEN_CHECKS);
        if (!take_arrivals(self)) {
            return;
        }
    }
}

static void *work(void *argument) {
    worker *self = argument;
    while (take_arrivals(self)) {
        if (!is_done(self)) {
            recover_if_needed(self);
        }
        if (is_done(self)) {
            refuse_all(self);
        }
        report(self, true);
        if (self->lent == NULL) {
            continue;
        }
        if (start_jobs(self) || os_seconds() - self->use_read_at > SECONDS_BETWEEN_USE_READINGS) {
            read_use(self);
        }
        (void)snug_session_step(self->session);
    }
    return NULL;
}

snug_status worker_start(worker *self, const server_setup *setup, int bell, snug_error *error) {
    *self = (worker){.setup = setup,
                     .session = setup->session,
                     .model = snug_model_describe(setup->offer.model),
                     .bell = bell,
                     .is_idle = true,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .changed = PTHREAD_COND_INITIALIZER};
    read_use(self);
    const int code = os_thread_start(&self->thread, WORKER_STACK_BYTES, work, self);
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_FAILED, "cannot start a thread: %s", strerror(code));
}

/* With the lock held. */
static void wake(worker *self) {
    self->is_idle = false;
    pthread_cond_signal(&self->changed);
}

void worker_stop(worker *self) {
    pthread_mutex_lock(&self->lock);
    atomic_store(&self->closing, true);
    wake(self);
    pthread_mutex_unlock(&self->lock);
    os_thread_join(self->thread);
}

void worker_lend(worker *self, exchange *task) {
    pthread_mutex_lock(&self->lock);
    append(&self->arrivals, task);
    wake(self);
    pthread_mutex_unlock(&self->lock);
}

worker_state worker_check(worker *self) {
    pthread_mutex_lock(&self->lock);
    const snug_session_state found =
        self->is_idle && !is_done(self) ? check_session(self).state : SNUG_SESSION_USABLE;
    if (found != SNUG_SESSION_USABLE) {
        set_state(self, is_whole(found) ? WORKER_READY : WORKER_SETTLING);
        wake(self);
    }
    pthread_mutex_unlock(&self->lock);
    return atomic_load(&self->state);
}

snug_session_use worker_read_use(worker *self) {
    pthread_mutex_lock(&self->lock);
    const snug_session_use use = self->use;
    pthread_mutex_unlock(&self->lock);
    return use;
}
