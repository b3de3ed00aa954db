#include "server/dialects/dialect.h"

#include "base/size.h"
#include "base/utf8.h"

#include <string.h>

bool parser_check_status(const RequestParser *parser, snug_status status, const snug_error *error) {
    if (status == SNUG_NO_FIT && !parser->has_most_scratch) {
        return REJECT_NO_MEMORY(parser->rejection);
    }
    if (status == SNUG_NO_FIT) {
        return REJECT(parser->rejection, REJECTED_TOO_LARGE, NULL,
                      "the request needs more memory than the server allows for one. Shorten it, "
                      "or raise --max-body (%s)",
                      error->message);
    }
    const RejectionKind kind =
        status == SNUG_FAILED ? REJECTED_SERVER_ERROR : REJECTED_INVALID_REQUEST;
    return status == SNUG_OK || REJECT(parser->rejection, kind, NULL, "%s", error->message);
}

static void keep_overlap(void *sink, const char *bytes, size_t length) {
    Window *window = sink;
    const size_t from = size_max(window->length, window->start);
    const size_t to = size_min(window->length + length, window->start + window->capacity);
    if (from < to) {
        memcpy(window->data + (from - window->start), bytes + (from - window->length), to - from);
    }
    window->length += length;
}

JsonWriter window_writer(Window *window) {
    return (JsonWriter){.write = keep_overlap,
                        .sink = window,
                        .spells_invalid_bytes = true,
                        .escapes_line_breaks = true};
}

void write_raw(JsonWriter *out, const char *text) {
    out->write(out->sink, text, strlen(text));
    out->needs_comma = false;
}

/* Makes the next call of the dialect's script for `choice`, and advances `cursor`. Returns false if
 * that call has to wait for the model to generate more. */
static bool write_unit(const Dialect *dialect, const Choice *choice, ChoiceCursor *cursor,
                       JsonWriter *out) {
    const Request *request = choice->request;
    const Step *step =
        (request->stream ? dialect->stream_script : dialect->whole_script) + cursor->step;
    const StepContext context = {out, request, choice, cursor, step->variant};
    AnswerDelta delta;
    if (step->once != NULL) {
        step->once(&context);
    } else if (answer_read(&choice->answer, &cursor->offset, &delta)) {
        step->each(&context, &delta);
        cursor->calls += delta.kind == SNUG_PART_CALL;
        if (delta.logprob_count > 0) {
            TokenSpelling spelling;
            cursor->characters +=
                utf8_count(request_spell_token(request, delta.logprobs[0].token, &spelling));
        }
        return true;
    } else if (!choice->finished) {
        return false;
    }
    *cursor = (ChoiceCursor){.step = cursor->step + 1, .ended = !step[1].once && !step[1].each};
    return true;
}

static size_t write_choice(Response *response, Choice *choice, char *data, size_t capacity) {
    size_t written = 0;
    while (!choice->cursor.ended && written < capacity) {
        Window window = {.data = data + written,
                         .capacity = capacity - written,
                         .start = response->partial_bytes};
        JsonWriter out = window_writer(&window);
        out.needs_comma = response->needs_comma;
        ChoiceCursor next = choice->cursor;
        if (!write_unit(response->dialect, choice, &next, &out)) {
            break;
        }
        if (window.length > window.start + window.capacity) {
            response->partial_bytes += window.capacity;
            response->partial_choice = choice;
            return capacity;
        }
        written += window.length - window.start;
        choice->cursor = next;
        response->needs_comma = out.needs_comma;
        response->partial_bytes = 0;
    }
    return written;
}

size_t response_write(Response *response, char *data, size_t capacity) {
    os_mutex_lock(&response->request->logs_lock);
    /* Text that did not fit the last buffer is completed before any other choice writes. */
    size_t written = response->partial_bytes > 0
                         ? write_choice(response, response->partial_choice, data, capacity)
                         : 0;
    EACH_CHOICE(response->request, choice) {
        if (!response_has_ended(response)) {
            written += write_choice(response, choice, data + written, capacity - written);
        }
    }
    os_mutex_unlock(&response->request->logs_lock);
    return written;
}

uint64_t response_length(const Response *response) {
    Window counter = {0};
    JsonWriter out = window_writer(&counter);
    EACH_CHOICE(response->request, choice) {
        ChoiceCursor cursor = {0};
        while (!cursor.ended && write_unit(response->dialect, choice, &cursor, &out)) {
        }
    }
    return counter.length;
}

bool response_is_ready(const Response *response) {
    const Request *request = response->request;
    EACH_CHOICE(request, choice) {
        if (request->stream && atomic_load(&choice->answer.size) > 0) {
            return true;
        }
    }
    return request_is_finished(request) || request_failure(request) != NULL;
}

bool response_has_news(const Response *response) {
    EACH_CHOICE(response->request, choice) {
        if (!choice->cursor.ended &&
            (choice->finished || atomic_load(&choice->answer.size) != choice->cursor.offset)) {
            return true;
        }
    }
    return false;
}

bool response_has_ended(const Response *response) {
    bool ended = true;
    EACH_CHOICE(response->request, choice) {
        if (choice->cursor.ended && choice->failure.kind != NOT_REJECTED) {
            return true;
        }
        ended = ended && choice->cursor.ended;
    }
    return ended;
}
