/* Turns the user's text into UTF-8, from any encoding that base/encoding.h detects. Invalid bytes
 * are SNUG_BAD_USAGE, with their position. `source` names the text in such a message. */
#ifndef SNUG_CLI_INPUT_TEXT_H
#define SNUG_CLI_INPUT_TEXT_H

#include "base/buffer.h"
#include "base/encoding.h"
#include "os/file.h"

snug_status text_require_utf8(TextView text, const char *source, snug_error *error);
/* Replaces a whole text with its UTF-8, without a byte order mark. */
snug_status text_convert_to_utf8(Buffer *text, const char *source, snug_error *error);

/* Decodes text that must be used as it arrives, such as a chat's input. */
typedef struct TextStream {
    OsFile file;
    const char *source;
    TextEncoding encoding; /* `encoding.unit_bytes` is 0 until the encoding is detected */
    bool is_terminal;
    void (*on_idle)(void *user); /* if set, called twice a second while no text arrives */
    void *user;
    TextPosition position;
    snug_error error; /* the first failure since the caller last reset `error.status` */
    size_t raw_start, raw_end, utf8_start, utf8_end; /* the unread parts of `raw` and `utf8` */
    char raw[4096], utf8[4096];
} TextStream;

enum { TEXT_STREAM_END = -1, TEXT_STREAM_INVALID = -2 };

void text_stream_start(TextStream *stream, OsFile file, const char *source);
/* Returns the next code point. Invalid bytes give TEXT_STREAM_INVALID and set `stream->error`. A
 * signal gives TEXT_STREAM_END, and so does a failed read, which also sets `stream->error`. */
int32_t text_stream_read(TextStream *stream);

#endif
