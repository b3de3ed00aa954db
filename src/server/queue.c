#include "server/queue.h"

snug_status queue_open(Queue *queue, const ServedModel *served, RequestMemory *memory,
                       ServerLog log, OsEvent wakeup, snug_error *error) {
    *queue = (Queue){.sizes = memory->sizes, .memory = memory};
    ledger_init(&queue->first_logs, queue->sizes->first_logs_bytes);
    TRY(worker_start(&queue->worker, served, memory, log, wakeup, error));
    queue->is_open = true;
    return SNUG_OK;
}

void queue_close(Queue *queue) {
    if (queue->is_open) {
        queue->is_open = false;
        worker_stop(&queue->worker);
        queue_advance(queue);
    }
}

/* Returns the list's pointer to `choice`. For NULL, that is the pointer at the list's end. */
static Choice **link_to(Queue *queue, const Choice *choice) {
    Choice **link = &queue->first;
    while (*link != choice) {
        link = &(*link)->next_queued;
    }
    return link;
}

static void add_to_totals(QueueTotals *totals, const Choice *choice) {
    if (atomic_load(&choice->request->abandoned)) {
        totals->abandoned++;
    } else if (choice->failure.kind != NOT_REJECTED) {
        totals->failed++;
    } else {
        totals->answered++;
        totals->prompt_tokens += choice->prompt_tokens;
        totals->cached_tokens += choice->result.reused_tokens;
        totals->drafted_tokens += choice->result.drafted_tokens;
        totals->accepted_tokens += choice->result.accepted_tokens;
        totals->prompt_seconds += choice->result.prompt_seconds;
        totals->decode_seconds += choice->result.decode_seconds;
    }
}

static bool is_alone(const Queue *queue, const Request *request) {
    const Choice *choice = queue->first;
    while (choice != NULL && choice->request == request) {
        choice = choice->next_queued;
    }
    return choice == NULL;
}

static void finish(Queue *queue, Choice *choice) {
    const Request *request = choice->request;
    if (choice->answer.has_overflowed && request->choice_count > 1 && is_alone(queue, request)) {
        request_reject_choices(request, &choice->failure);
    }
    *link_to(queue, choice) = choice->next_queued;
    queue->length--;
    queue->admitted -= choice->admitted;
    choice->finished = true;
    add_to_totals(&queue->totals, choice);
    request_release_inputs(choice);
    if (atomic_load(&choice->request->abandoned)) {
        answer_release(&choice->answer);
    } else {
        choice->compacted = answer_compact(&choice->answer, &queue->memory->ledger);
    }
}

static void free_if_unused(Request *request) {
    if (atomic_load(&request->abandoned) && request_is_finished(request)) {
        request_free(request);
    }
}

/* Whether a finished choice of `request` still holds the first log of a slot. It holds
 * that log until the whole request ends, so a sibling that needs it would wait for ever. */
static bool blocks_itself(const Request *request) {
    EACH_CHOICE(request, choice) {
        if (choice->finished && !choice->compacted) {
            return true;
        }
    }
    return false;
}

/* The worker gets the admitted choices together, so that they start in the same pass. */
static void admit_waiting(Queue *queue) {
    Choice *admitted = NULL, **tail = &admitted;
    for (Choice *choice = queue->first, *next;
         choice != NULL && queue->admitted < queue->sizes->slots; choice = next) {
        next = choice->next_queued;
        if (choice->admitted) {
            continue;
        }
        if (answer_reserve(&choice->answer, &queue->first_logs)) {
            choice->admitted = true;
            queue->admitted++;
            *tail = choice;
            tail = &choice->next_active;
        } else if (queue->admitted == 0 && blocks_itself(choice->request)) {
            request_reject_choices(choice->request, &choice->failure);
            finish(queue, choice);
        } else {
            break;
        }
    }
    if (admitted != NULL) {
        worker_submit(&queue->worker, admitted);
    }
}

void queue_submit(Queue *queue, Request *request) {
    EACH_CHOICE(request, choice) {
        *link_to(queue, NULL) = choice;
        queue->length++;
    }
    admit_waiting(queue);
}

void queue_release(Queue *queue, Request *request) {
    atomic_store(&request->abandoned, true);
    EACH_CHOICE(request, choice) {
        if (choice->finished) {
            answer_release(&choice->answer);
        } else if (!choice->admitted) {
            finish(queue, choice);
        }
    }
    free_if_unused(request);
    admit_waiting(queue);
}

void queue_advance(Queue *queue) {
    for (Choice *choice = queue->first, *next; choice != NULL && choice->admitted; choice = next) {
        next = choice->next_queued;
        if (atomic_load(&choice->returned)) {
            finish(queue, choice);
            free_if_unused(choice->request);
        }
    }
    admit_waiting(queue);
}

uint32_t queue_running(const Queue *queue) {
    uint32_t running = 0;
    for (const Choice *choice = queue->first; choice != NULL; choice = choice->next_queued) {
        running += atomic_load(&choice->running);
    }
    return running;
}
