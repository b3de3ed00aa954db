#include "format/cursor.h"

#include "base/size.h"
#include "format/diagnosis.h"

#include <stdarg.h>
#include <stdio.h>

/* Pieces grow, because most headers are short and each read of a remote file is a request. */
#define FIRST_PIECE (32 * KIB)
#define LOCAL_PIECE (128 * KIB)
#define REMOTE_PIECE (4 * MIB)

snug_status cursor_open(ledger *book, file *source, uint64_t offset, uint64_t allowance,
                        cursor *input, snug_error *error) {
    *input = (cursor){.source = source,
                      .position = offset,
                      .limit = size_min(source->size, size_add(offset, allowance)),
                      .allowance = allowance,
                      .capacity = source->descriptor < 0 ? REMOTE_PIECE : LOCAL_PIECE,
                      .piece = FIRST_PIECE,
                      .error = error};
    input->window = ledger_alloc(book, input->capacity);
    if (!input->window) {
        input->status = FAIL_MEMORY(book, "reading a header", error);
    }
    return input->status;
}

void cursor_close(cursor *input) {
    ledger_free(input->window);
    input->window = NULL;
}

static void stop(cursor *input, snug_status status) {
    input->status = status;
    input->window_end = 0;
}

static bool has_room(cursor *input, uint64_t bytes) {
    const uint64_t end = size_add(input->position, bytes);
    if (input->status != SNUG_OK || end <= input->limit) {
        return input->status == SNUG_OK;
    }
    if (end > input->source->size) {
        stop(input, FAIL_CUT_OFF(input->source, "its header", end, input->error));
    } else {
        cursor_reject(input, "its header is longer than the limit of %s",
                      size_format(input->allowance).text);
    }
    return false;
}

static void refill(cursor *input) {
    const size_t bytes = size_min(input->piece, input->limit - input->position);
    input->piece = size_min(input->piece * 4, input->capacity);
    input->window_start = input->position;
    input->window_end = input->position + bytes;
    const snug_status status =
        file_read(input->source, input->position, input->window, bytes, input->error);
    if (status != SNUG_OK) {
        stop(input, status);
    }
}

void cursor_read(cursor *input, void *out, size_t bytes) {
    uint8_t *next = out;
    while (bytes > 0 && has_room(input, bytes)) {
        if (input->position >= input->window_end) {
            refill(input);
            continue;
        }
        const size_t taken = size_min(bytes, input->window_end - input->position);
        memcpy(next, input->window + (input->position - input->window_start), taken);
        input->position += taken;
        next += taken;
        bytes -= taken;
    }
    memset(next, 0, bytes);
}

void cursor_skip(cursor *input, uint64_t bytes) {
    if (has_room(input, bytes)) {
        input->position += bytes;
    }
}

snug_status cursor_reject(cursor *input, const char *format, ...) {
    if (input->status == SNUG_OK) {
        char cause[512];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        stop(input, FAIL_DAMAGED(input->source, input->error, "%s", cause));
    }
    return input->status;
}
