/* Turns a job's tokens into what its caller hears: text up to a stop string, and a turn's parts. */
#ifndef SNUG_ENGINE_SPEAKER_H
#define SNUG_ENGINE_SPEAKER_H

#include "chat/reply.h"
#include "engine/model.h"
#include "sampling/stop_filter.h"

#define SPEECH_MAX_PARTS 16

/* The memory of a session's speakers. Only one speaks at a time. */
typedef struct OutputBuffers {
    size_t piece_bytes; /* the most text that one token gives */
    char *piece;
    char *text; /* of the call that is being put together */
    size_t text_length;
    snug_part parts[SPEECH_MAX_PARTS];
    size_t part_count;
    char *held; /* for each speaker, what may be the start of a stop string */
} OutputBuffers;

typedef struct OutputStream {
    const snug_model *model;
    const snug_generate_options *options;
    OutputBuffers *room;
    Reply *answer; /* of the turn, or NULL */
    Detokenizer speller;
    StopFilter stops;
    bool ended;
    snug_finish reason; /* once it has ended */
} OutputStream;

uint64_t speech_bytes(const snug_model *model, uint32_t speakers);
/* `memory` has speech_bytes. */
OutputBuffers speech_place(const snug_model *model, char *memory);

snug_status speaker_check(const snug_model *model, const snug_generate_options *options,
                          snug_error *error);
/* Borrows `options`, which speaker_check has passed. */
void speaker_start(OutputStream *output, const snug_model *model,
                   const snug_generate_options *options, OutputBuffers *room, uint32_t index,
                   const int32_t *prompt, size_t count);
void speaker_say(OutputStream *output, int32_t id, const float *logits);
/* Releases what is still held back. */
void speaker_finish(OutputStream *output);

#endif
