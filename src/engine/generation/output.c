#include "engine/generation/output.h"

#include "base/size.h"
#include "base/utf8.h"
#include "chat/reply.h"

#include <string.h>

/* A long part of a reply goes through the stop filter in chunks of at least this size. */
#define LEAST_CHUNK_BYTES 256

static size_t chunk_bytes(const snug_model *model) {
    return size_max(LEAST_CHUNK_BYTES,
                    model->tokenizer != NULL ? detokenizer_max_bytes(model->tokenizer) : 0);
}

static size_t held_back_bytes(size_t chunk) {
    return chunk + STOP_MAX_BYTES;
}

static size_t text_bytes(size_t chunk) {
    return 2 * held_back_bytes(chunk);
}

uint64_t output_buffers_bytes(const snug_model *model, uint32_t streams) {
    const size_t chunk = chunk_bytes(model);
    return chunk + text_bytes(chunk) + (uint64_t)streams * held_back_bytes(chunk);
}

OutputBuffers output_buffers_at(char *memory, const snug_model *model) {
    const size_t chunk = chunk_bytes(model);
    return (OutputBuffers){.chunk_bytes = chunk,
                           .chunk = memory,
                           .text = memory + chunk,
                           .held_back = memory + chunk + text_bytes(chunk)};
}

snug_status output_stream_check_options(const snug_model *model,
                                        const snug_generate_options *options, snug_error *error) {
    if (options->stop_count > 0 && model->tokenizer == NULL) {
        return FAIL(error, SNUG_BAD_MODEL, "stop strings need a tokenizer: %s",
                    model->no_tokenizer.message);
    }
    if (options->turn != NULL && turn_reply(options->turn) == NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "a turn made with prompt_only cannot generate");
    }
    StopFilter unused;
    return stop_filter_init(&unused, options->stops, options->stop_count, NULL, error);
}

void output_stream_start(OutputStream *output, const snug_model *model,
                         const snug_generate_options *options, OutputBuffers *buffers,
                         uint32_t index, const int32_t *prompt, size_t count) {
    *output = (OutputStream){.model = model,
                             .options = options,
                             .buffers = buffers,
                             .detokenizer = {.tokenizer = model->tokenizer, .at_start = true}};
    (void)stop_filter_init(&output->stops, options->stops, options->stop_count,
                           buffers->held_back + index * held_back_bytes(buffers->chunk_bytes),
                           NULL);
    if (options->turn != NULL) {
        output->reply = turn_reply(options->turn);
        reply_restart(output->reply);
        return;
    }
    /* The prompt decides whether a leading space is dropped, and may end inside a character. */
    for (size_t i = 0; model->tokenizer != NULL && i < count; i++) {
        (void)detokenizer_push(&output->detokenizer, prompt[i], buffers->chunk);
    }
}

static void end_stream(OutputStream *output, snug_finish reason) {
    if (!output->ended) {
        output->ended = true;
        output->reason = reason;
    }
}

/* After a stop string or a cancellation, no further text reaches the caller. */
static bool is_cut_off(const OutputStream *output) {
    return output->ended && output->reason != SNUG_FINISH_END_TOKEN;
}

static void deliver(OutputStream *output, int32_t id, const float *logits) {
    OutputBuffers *buffers = output->buffers;
    const bool has_parts = output->reply != NULL;
    const snug_token token = {.id = id,
                              .text = buffers->text_length > 0 ? buffers->text : "",
                              .text_length = buffers->text_length,
                              .logits = logits,
                              .parts = has_parts ? buffers->parts : NULL,
                              .part_count = has_parts ? buffers->part_count : 0};
    const bool cancelled = output->ended && output->reason == SNUG_FINISH_CANCELLED;
    if (output->options->on_token != NULL && !cancelled && (id >= 0 || buffers->part_count > 0) &&
        !output->options->on_token(output->options->user, &token)) {
        end_stream(output, SNUG_FINISH_CANCELLED);
    }
    buffers->text_length = 0;
    buffers->part_count = 0;
}

static void add_part(OutputStream *output, snug_part part) {
    OutputBuffers *buffers = output->buffers;
    const bool is_content = part.kind == SNUG_PART_CONTENT;
    if (is_content && part.text_length == 0) {
        return;
    }
    if (buffers->part_count == OUTPUT_MAX_PARTS ||
        (is_content &&
         buffers->text_length + part.text_length > text_bytes(buffers->chunk_bytes))) {
        deliver(output, -1, NULL);
    }
    if (is_content) {
        part.text = memcpy(buffers->text + buffers->text_length, part.text, part.text_length);
        buffers->text_length += part.text_length;
    }
    buffers->parts[buffers->part_count++] = part;
}

static void add_filtered(OutputStream *output, FilteredText passed) {
    add_part(output, (snug_part){SNUG_PART_CONTENT, passed.text, passed.length});
    if (passed.stopped) {
        output->ended = true;
        output->reason = SNUG_FINISH_STOP_STRING;
    }
}

static void add_content(OutputStream *output, const char *text, size_t length) {
    for (size_t done = 0, count; done < length && !is_cut_off(output); done += count) {
        count = size_min(length - done, output->buffers->chunk_bytes);
        while (done + count < length && utf8_continues(text[done + count])) {
            count--;
        }
        add_filtered(output, stop_filter_push(&output->stops, text + done, count));
    }
}

static void add_parts(OutputStream *output, ReplyParts parts) {
    for (size_t i = 0; i < parts.count && !is_cut_off(output); i++) {
        if (parts.items[i].kind == SNUG_PART_CONTENT) {
            add_content(output, parts.items[i].text, parts.items[i].text_length);
        } else {
            add_filtered(output, stop_filter_finish(&output->stops));
            add_part(output, parts.items[i]);
        }
    }
}

static bool is_end_token(const snug_model *model, int32_t id) {
    for (uint32_t i = 0; i < model->special.end_count; i++) {
        if (model->special.ends[i] == id) {
            return true;
        }
    }
    return false;
}

void output_stream_push(OutputStream *output, int32_t id, const float *logits) {
    const bool may_end = !output->options->ignore_end_tokens;
    char *chunk = output->buffers->chunk;
    if (output->reply != NULL) {
        const ReplyParts parts = reply_push(output->reply, id);
        add_parts(output, parts);
        if (parts.ended && may_end) {
            end_stream(output, SNUG_FINISH_END_TOKEN);
        }
    } else if (may_end && is_end_token(output->model, id)) {
        end_stream(output, SNUG_FINISH_END_TOKEN);
    } else if (output->model->tokenizer != NULL) {
        add_content(output, chunk, detokenizer_push(&output->detokenizer, id, chunk));
    }
    deliver(output, id, logits);
}

void output_stream_finish(OutputStream *output) {
    if (output->model->tokenizer == NULL || is_cut_off(output)) {
        return;
    }
    char *chunk = output->buffers->chunk;
    if (output->reply != NULL) {
        add_parts(output, reply_finish(output->reply));
    } else {
        add_content(output, chunk, detokenizer_finish(&output->detokenizer, chunk));
    }
    if (!is_cut_off(output)) {
        add_filtered(output, stop_filter_finish(&output->stops));
    }
    deliver(output, -1, NULL);
}
