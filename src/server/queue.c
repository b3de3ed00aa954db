#include "server/queue.h"

#include "os/pages.h"
#include "os/socket.h"

#include <time.h>

snug_status queue_open(Queue *queue, const ServerSetup *setup, int bell, snug_error *error) {
    const ServedModel *served = &setup->served;
    *queue = (Queue){.served = served};
    ledger_init(&queue->requests, served->sizes.requests_bytes);
    ledger_init(&queue->answers, served->sizes.answers_bytes);
    TRY(worker_start(&queue->engine, setup, bell, error));
    queue->is_open = true;
    return SNUG_OK;
}

void queue_close(Queue *queue) {
    if (queue->is_open) {
        queue->is_open = false;
        worker_stop(&queue->engine);
        queue_advance(queue);
    }
}

static void free_exchange(Exchange *exchange) {
    request_release(&exchange->request);
    answer_release(&exchange->answer);
    ledger_free(exchange);
}

static uint64_t answer_bytes(const ServedModel *served, const Request *request) {
    if (request->alternatives < 0) {
        return served->sizes.text_bytes;
    }
    const uint64_t room = snug_plan_describe(served->plan)->context + 1 - request->prompt_tokens;
    const int64_t most = request->options.max_tokens;
    return served->sizes.text_bytes + (most < 0 ? room : size_min(room, (uint64_t)most)) *
                                          answer_score_bytes((uint32_t)request->alternatives);
}

static Exchange **link_to(Queue *queue, const Exchange *exchange) {
    Exchange **link = &queue->first;
    while (*link != exchange) {
        link = &(*link)->next_queued;
    }
    return link;
}

static void count(QueueTotals *totals, const Exchange *exchange) {
    if (atomic_load(&exchange->abandoned)) {
        totals->abandoned++;
    } else if (exchange->failure.status != 0) {
        totals->failed++;
    } else {
        totals->answered++;
        totals->prompt_tokens += exchange->request.prompt_tokens;
        totals->cached_tokens += exchange->result.reused_tokens;
        totals->drafted_tokens += exchange->result.drafted_tokens;
        totals->accepted_tokens += exchange->result.accepted_tokens;
        totals->prompt_seconds += exchange->result.prompt_seconds;
        totals->decode_seconds += exchange->result.decode_seconds;
    }
}

static void finish(Queue *queue, Exchange *exchange) {
    *link_to(queue, exchange) = exchange->next_queued;
    queue->length--;
    queue->lent -= exchange->lent;
    exchange->finished = true;
    count(&queue->totals, exchange);
    if (atomic_load(&exchange->abandoned)) {
        free_exchange(exchange);
        return;
    }
    /* However slowly it is read, it now holds only its own text. */
    request_release(&exchange->request);
    exchange->settled = answer_settle(&exchange->answer, &queue->requests);
}

static void reject_choices(Rejection *rejection) {
    rejection_set(rejection, 413, "request_too_large", "n",
                  "the request's answers need more memory together than the server has planned. "
                  "Ask for fewer at once");
}

/* They are kept until the last is written, so waiting for their memory would never end. */
static bool is_held_up_by_its_own(const Exchange *exchange) {
    EACH_CHOICE(exchange, other) {
        if (other->finished && !other->settled) {
            return true;
        }
    }
    return false;
}

static void lend_more(Queue *queue) {
    const ServedModel *served = queue->served;
    for (Exchange *exchange = queue->first, *next;
         exchange != NULL && queue->lent < served->sizes.slots; exchange = next) {
        next = exchange->next_queued;
        if (exchange->lent) {
            continue;
        }
        if (answer_reserve(&exchange->answer, &queue->answers,
                           answer_bytes(served, &exchange->request))) {
            exchange->lent = true;
            queue->lent++;
            worker_lend(&queue->engine, exchange);
        } else if (queue->lent == 0 && is_held_up_by_its_own(exchange)) {
            reject_choices(&exchange->failure);
            finish(queue, exchange);
        } else {
            return;
        }
    }
}

static bool has_places(const Queue *queue, const Request *request, Rejection *rejection) {
    const uint32_t places = queue->served->sizes.slots + queue->served->sizes.queue;
    const uint32_t most = (uint32_t)size_min(places, MAX_CHOICES);
    if (request->choices > most) {
        const char *parameter = request->answers_per_prompt > 1 ? "n" : "prompt";
        return REJECT(rejection, 400, "invalid_value", parameter,
                      "'%s' makes %u answers, and a request may have %u. Send several requests",
                      parameter, request->choices, most);
    }
    if (queue->length + request->choices > places) {
        rejection_set_busy(rejection, "its queue is full");
        return false;
    }
    return true;
}

static Exchange *read_choice(Queue *queue, Request request, const char *body, size_t length,
                             Rejection *rejection) {
    Exchange *exchange = request_read(&request, queue->served, body, length, rejection) &&
                                 has_places(queue, &request, rejection)
                             ? request_alloc(&request, sizeof *exchange, rejection)
                             : NULL;
    if (exchange == NULL) {
        request_release(&request);
    } else {
        exchange->request = request;
        (void)os_random_name(exchange->id, EXCHANGE_ID_LENGTH);
        exchange->created = time(NULL);
    }
    /* Otherwise the heap would keep what reading took, while the next request maps its own. */
    os_trim_heap();
    return exchange;
}

/* All of them, or none. */
static Exchange *read_choices(Queue *queue, Request request, const char *body, size_t length,
                              Rejection *rejection) {
    Exchange *first = NULL;
    for (Exchange **link = &first; first == NULL || request.index < first->request.choices;
         link = &(*link)->next_choice, request.index++) {
        *link = read_choice(queue, request, body, length, rejection);
        if (*link == NULL) {
            if (rejection->status == 429 && first != NULL && queue->length == 0) {
                reject_choices(rejection);
            }
            for (Exchange *next; first != NULL; first = next) {
                next = first->next_choice;
                free_exchange(first);
            }
            break;
        }
        (*link)->first_choice = first;
    }
    return first;
}

Exchange *queue_submit(Queue *queue, bool is_chat, uint32_t key, const char *body, size_t length,
                       Rejection *rejection) {
    const Request blank = {
        .is_chat = is_chat, .key = key, .choices = 1, .ledger = &queue->requests};
    queue_advance(queue);
    Exchange *first = has_places(queue, &blank, rejection)
                          ? read_choices(queue, blank, body, length, rejection)
                          : NULL;
    for (Exchange *exchange = first; exchange != NULL; exchange = exchange->next_choice) {
        *link_to(queue, NULL) = exchange;
        queue->length++;
    }
    lend_more(queue);
    return first;
}

void queue_release(Queue *queue, Exchange *first) {
    for (Exchange *exchange = first, *next; exchange != NULL; exchange = next) {
        next = exchange->next_choice;
        atomic_store(&exchange->abandoned, true);
        if (exchange->finished) {
            free_exchange(exchange);
        } else if (!exchange->lent) {
            finish(queue, exchange);
        }
    }
    lend_more(queue);
}

void queue_advance(Queue *queue) {
    for (Exchange *exchange = queue->first, *next; exchange != NULL && exchange->lent;
         exchange = next) {
        next = exchange->next_queued;
        if (atomic_load(&exchange->returned)) {
            finish(queue, exchange);
        }
    }
    lend_more(queue);
}

uint32_t queue_running(const Queue *queue) {
    uint32_t running = 0;
    for (const Exchange *exchange = queue->first; exchange != NULL;
         exchange = exchange->next_queued) {
        running += atomic_load(&exchange->started);
    }
    return running;
}
