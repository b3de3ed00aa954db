/* Turns a job's tokens into what its caller receives: text up to a stop string, and for a chat turn
 * its content, reasoning and tool calls. */
#ifndef SNUG_ENGINE_GENERATION_OUTPUT_H
#define SNUG_ENGINE_GENERATION_OUTPUT_H

#include "chat/reply.h"
#include "engine/model.h"
#include "sampling/stop_filter.h"

#define OUTPUT_MAX_PARTS 16

/* The memory that the output streams of a session share, since only one writes at a time. */
typedef struct OutputBuffers {
    size_t chunk_bytes; /* the most text that is filtered at once; any one token's text fits */
    char *chunk;
    /* The text and the parts for the next call of `on_token`. */
    char *text;
    size_t text_length;
    snug_part parts[OUTPUT_MAX_PARTS];
    size_t part_count;
    char *held_back; /* for each stream, text that may turn out to start a stop string */
} OutputBuffers;

typedef struct OutputStream {
    const snug_model *model;
    const snug_generate_options *options;
    OutputBuffers *buffers;
    Reply *reply; /* the parser of the chat turn's answer, or NULL */
    Detokenizer detokenizer;
    StopFilter stops;
    bool ended;
    snug_finish reason; /* valid once the stream has ended */
} OutputStream;

uint64_t output_buffers_bytes(const snug_model *model, uint32_t streams);
/* Lays the buffers out in `memory`, whose size output_buffers_bytes gives. */
OutputBuffers output_buffers_at(char *memory, const snug_model *model);

snug_status output_stream_check_options(const snug_model *model,
                                        const snug_generate_options *options, snug_error *error);
/* Starts stream number `index`. Borrows `options`, which output_stream_check_options has passed. */
void output_stream_start(OutputStream *output, const snug_model *model,
                         const snug_generate_options *options, OutputBuffers *buffers,
                         uint32_t index, const int32_t *prompt, size_t count);
void output_stream_push(OutputStream *output, int32_t id, const float *logits);
/* Delivers the text that is still held back. */
void output_stream_finish(OutputStream *output);

#endif
