/* Text as editors save it, turned into UTF-8. Bytes that could be in any other encoding are
 * SNUG_BAD_USAGE, with their place. `source` names the text in that message. */
#ifndef SNUG_CLI_ENCODING_H
#define SNUG_CLI_ENCODING_H

#include "base/text_reader.h"

typedef struct OwnedText {
    char *bytes; /* from malloc */
    size_t length;
} OwnedText;

snug_status encoding_require_utf8(TextView text, const char *source, snug_error *error);
/* Drops a byte order mark, and converts UTF-16 and UTF-32. */
snug_status encoding_to_utf8(OwnedText *text, const char *source, snug_error *error);

typedef struct Encoding {
    size_t unit; /* 1, 2 or 4 bytes */
    bool big_endian;
} Encoding;

/* For text that is used as it arrives. */
typedef struct TextStream {
    int descriptor;
    const char *source;
    Encoding from;
    bool is_terminal;
    TextPosition position;
    snug_error fault; /* the first since its status was last cleared */
    size_t taken, filled;
    char bytes[4096];
} TextStream;

enum { TEXT_STREAM_END = -1, TEXT_STREAM_BROKEN = -2 };

void text_stream_start(TextStream *stream, int descriptor, const char *source);
/* The next character. Bytes that are none give TEXT_STREAM_BROKEN and a fault. A signal ends the
 * text, and so does a failed read, which is a fault too. */
int32_t text_stream_read(TextStream *stream);

#endif
