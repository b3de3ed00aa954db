#include "server/queue.h"

#include "os/pages.h"
#include "os/socket.h"

#include <time.h>

snug_status queue_open(queue *line, const server_setup *setup, int bell, snug_error *error) {
    const served *offer = &setup->offer;
    *line = (queue){.offer = offer};
    ledger_init(&line->requests, offer->sizes.requests_bytes);
    ledger_init(&line->answers, offer->sizes.answers_bytes);
    TRY(worker_start(&line->engine, setup, bell, error));
    line->is_open = true;
    return SNUG_OK;
}

void queue_close(queue *line) {
    if (line->is_open) {
        line->is_open = false;
        worker_stop(&line->engine);
        queue_advance(line);
    }
}

static void free_exchange(exchange *task) {
    request_release(&task->asked);
    answer_release(&task->log);
    ledger_free(task);
}

static uint64_t answer_bytes(const served *offer, const request *asked) {
    if (asked->alternatives < 0) {
        return offer->sizes.text_bytes;
    }
    const uint64_t room = snug_plan_describe(offer->plan)->context + 1 - asked->prompt_tokens;
    const int64_t most = asked->options.max_tokens;
    return offer->sizes.text_bytes + (most < 0 ? room : size_min(room, (uint64_t)most)) *
                                         answer_score_bytes((uint32_t)asked->alternatives);
}

static exchange **link_to(queue *line, const exchange *task) {
    exchange **link = &line->first;
    while (*link != task) {
        link = &(*link)->next_queued;
    }
    return link;
}

static void count(queue_totals *totals, const exchange *task) {
    if (atomic_load(&task->abandoned)) {
        totals->abandoned++;
    } else if (task->failure.status != 0) {
        totals->failed++;
    } else {
        totals->answered++;
        totals->prompt_tokens += task->asked.prompt_tokens;
        totals->cached_tokens += task->result.reused_tokens;
        totals->drafted_tokens += task->result.drafted_tokens;
        totals->accepted_tokens += task->result.accepted_tokens;
        totals->prompt_seconds += task->result.prompt_seconds;
        totals->decode_seconds += task->result.decode_seconds;
    }
}

static void finish(queue *line, exchange *task) {
    *link_to(line, task) = task->next_queued;
    line->length--;
    line->lent -= task->lent;
    task->finished = true;
    count(&line->totals, task);
    if (atomic_load(&task->abandoned)) {
        free_exchange(task);
        return;
    }
    /* However slowly it is read, it now holds only its own text. */
    request_release(&task->asked);
    task->settled = answer_settle(&task->log, &line->requests);
}

static void reject_choices(rejection *why) {
    rejection_set(why, 413, "request_too_large", "n",
                  "the request's answers need more memory together than the server has planned. "
                  "Ask for fewer at once");
}

/* They are kept until the last is written, so waiting for their memory would never end. */
static bool is_held_up_by_its_own(const exchange *task) {
    EACH_CHOICE(task, other) {
        if (other->finished && !other->settled) {
            return true;
        }
    }
    return false;
}

static void lend_more(queue *line) {
    const served *offer = line->offer;
    for (exchange *task = line->first, *next; task != NULL && line->lent < offer->sizes.slots;
         task = next) {
        next = task->next_queued;
        if (task->lent) {
            continue;
        }
        if (answer_reserve(&task->log, &line->answers, answer_bytes(offer, &task->asked))) {
            task->lent = true;
            line->lent++;
            worker_lend(&line->engine, task);
        } else if (line->lent == 0 && is_held_up_by_its_own(task)) {
            reject_choices(&task->failure);
            finish(line, task);
        } else {
            return;
        }
    }
}

static bool has_places(const queue *line, const request *asked, rejection *why) {
    const uint32_t places = line->offer->sizes.slots + line->offer->sizes.queue;
    const uint32_t most = (uint32_t)size_min(places, MAX_CHOICES);
    if (asked->choices > most) {
        const char *parameter = asked->answers_per_prompt > 1 ? "n" : "prompt";
        return REJECT(why, 400, "invalid_value", parameter,
                      "'%s' makes %u answers, and a request may have %u. Send several requests",
                      parameter, asked->choices, most);
    }
    if (line->length + asked->choices > places) {
        rejection_set_busy(why, "its queue is full");
        return false;
    }
    return true;
}

static exchange *read_choice(queue *line, request asked, const char *body, size_t length,
                             rejection *why) {
    exchange *task =
        request_read(&asked, line->offer, body, length, why) && has_places(line, &asked, why)
            ? request_alloc(&asked, sizeof *task, why)
            : NULL;
    if (task == NULL) {
        request_release(&asked);
    } else {
        task->asked = asked;
        (void)os_random_name(task->id, EXCHANGE_ID_LENGTH);
        task->created = time(NULL);
    }
    /* Otherwise the heap would keep what reading took, while the next request maps its own. */
    os_trim_heap();
    return task;
}

/* All of them, or none. */
static exchange *read_choices(queue *line, request asked, const char *body, size_t length,
                              rejection *why) {
    exchange *first = NULL;
    for (exchange **link = &first; first == NULL || asked.index < first->asked.choices;
         link = &(*link)->next_choice, asked.index++) {
        *link = read_choice(line, asked, body, length, why);
        if (*link == NULL) {
            if (why->status == 429 && first != NULL && line->length == 0) {
                reject_choices(why);
            }
            for (exchange *next; first != NULL; first = next) {
                next = first->next_choice;
                free_exchange(first);
            }
            break;
        }
        (*link)->first_choice = first;
    }
    return first;
}

exchange *queue_submit(queue *line, bool is_chat, uint32_t key, const char *body, size_t length,
                       rejection *why) {
    const request blank = {.is_chat = is_chat, .key = key, .choices = 1, .book = &line->requests};
    queue_advance(line);
    exchange *first =
        has_places(line, &blank, why) ? read_choices(line, blank, body, length, why) : NULL;
    for (exchange *task = first; task != NULL; task = task->next_choice) {
        *link_to(line, NULL) = task;
        line->length++;
    }
    lend_more(line);
    return first;
}

void queue_release(queue *line, exchange *first) {
    for (exchange *task = first, *next; task != NULL; task = next) {
        next = task->next_choice;
        atomic_store(&task->abandoned, true);
        if (task->finished) {
            free_exchange(task);
        } else if (!task->lent) {
            finish(line, task);
        }
    }
    lend_more(line);
}

void queue_advance(queue *line) {
    for (exchange *task = line->first, *next; task != NULL && task->lent; task = next) {
        next = task->next_queued;
        if (atomic_load(&task->returned)) {
            finish(line, task);
        }
    }
    lend_more(line);
}

uint32_t queue_running(const queue *line) {
    uint32_t running = 0;
    for (const exchange *task = line->first; task != NULL; task = task->next_queued) {
        running += atomic_load(&task->started);
    }
    return running;
}
