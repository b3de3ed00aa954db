#include "engine/speaker.h"

#include "base/size.h"
#include "base/utf8.h"
#include "chat/turn.h"

#include <string.h>

/* So that a reply's long parts go through the stop filter in few pieces. */
#define LEAST_PIECE_BYTES 256

static size_t piece_bytes(const snug_model *model) {
    return size_max(LEAST_PIECE_BYTES,
                    model->tokenizer != NULL ? detokenizer_max_bytes(model->tokenizer) : 0);
}

static size_t held_bytes(size_t piece) {
    return piece + STOP_MAX_BYTES;
}

static size_t text_bytes(size_t piece) {
    return 2 * held_bytes(piece);
}

uint64_t speech_bytes(const snug_model *model, uint32_t speakers) {
    const size_t piece = piece_bytes(model);
    return piece + text_bytes(piece) + (uint64_t)speakers * held_bytes(piece);
}

OutputBuffers speech_place(const snug_model *model, char *memory) {
    const size_t piece = piece_bytes(model);
    return (OutputBuffers){.piece_bytes = piece,
                           .piece = memory,
                           .text = memory + piece,
                           .held = memory + piece + text_bytes(piece)};
}

snug_status speaker_check(const snug_model *model, const snug_generate_options *options,
                          snug_error *error) {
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

void speaker_start(OutputStream *output, const snug_model *model,
                   const snug_generate_options *options, OutputBuffers *room, uint32_t index,
                   const int32_t *prompt, size_t count) {
    *output = (OutputStream){.model = model,
                             .options = options,
                             .room = room,
                             .speller = {.tokenizer = model->tokenizer, .at_start = true}};
    (void)stop_filter_init(&output->stops, options->stops, options->stop_count,
                           room->held + index * held_bytes(room->piece_bytes), NULL);
    if (options->turn != NULL) {
        output->answer = turn_reply(options->turn);
        reply_restart(output->answer);
        return;
    }
    /* The prompt decides whether a leading space is dropped, and may end inside a character. */
    for (size_t i = 0; model->tokenizer != NULL && i < count; i++) {
        (void)detokenizer_push(&output->speller, prompt[i], room->piece);
    }
}

static void end(OutputStream *output, snug_finish reason) {
    if (!output->ended) {
        output->ended = true;
        output->reason = reason;
    }
}

static bool is_cut_off(const OutputStream *output) {
    return output->ended && output->reason != SNUG_FINISH_END_TOKEN;
}

static void deliver(OutputStream *output, int32_t id, const float *logits) {
    OutputBuffers *room = output->room;
    const bool has_parts = output->answer != NULL;
    const snug_token token = {.id = id,
                              .text = room->text_length > 0 ? room->text : "",
                              .text_length = room->text_length,
                              .logits = logits,
                              .parts = has_parts ? room->parts : NULL,
                              .part_count = has_parts ? room->part_count : 0};
    const bool cancelled = output->ended && output->reason == SNUG_FINISH_CANCELLED;
    if (output->options->on_token != NULL && !cancelled && (id >= 0 || room->part_count > 0) &&
        !output->options->on_token(output->options->user, &token)) {
        end(output, SNUG_FINISH_CANCELLED);
    }
    room->text_length = 0;
    room->part_count = 0;
}

static void add_part(OutputStream *output, snug_part part) {
    OutputBuffers *room = output->room;
    const bool is_content = part.kind == SNUG_PART_CONTENT;
    if (is_content && part.text_length == 0) {
        return;
    }
    if (room->part_count == SPEECH_MAX_PARTS ||
        (is_content && room->text_length + part.text_length > text_bytes(room->piece_bytes))) {
        deliver(output, -1, NULL);
    }
    if (is_content) {
        part.text = memcpy(room->text + room->text_length, part.text, part.text_length);
        room->text_length += part.text_length;
    }
    room->parts[room->part_count++] = part;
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
        count = size_min(length - done, output->room->piece_bytes);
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

void speaker_say(OutputStream *output, int32_t id, const float *logits) {
    const bool may_end = !output->options->ignore_end_tokens;
    char *piece = output->room->piece;
    if (output->answer != NULL) {
        const ReplyParts parts = reply_push(output->answer, id);
        add_parts(output, parts);
        if (parts.ended && may_end) {
            end(output, SNUG_FINISH_END_TOKEN);
        }
    } else if (may_end && is_end_token(output->model, id)) {
        end(output, SNUG_FINISH_END_TOKEN);
    } else if (output->model->tokenizer != NULL) {
        add_content(output, piece, detokenizer_push(&output->speller, id, piece));
    }
    deliver(output, id, logits);
}

void speaker_finish(OutputStream *output) {
    if (output->model->tokenizer == NULL || is_cut_off(output)) {
        return;
    }
    char *piece = output->room->piece;
    if (output->answer != NULL) {
        add_parts(output, reply_finish(output->answer));
    } else {
        add_content(output, piece, detokenizer_finish(&output->speller, piece));
    }
    if (!is_cut_off(output)) {
        add_filtered(output, stop_filter_finish(&output->stops));
    }
    deliver(output, -1, NULL);
}
