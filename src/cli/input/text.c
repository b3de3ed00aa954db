#include "cli/input/text.h"

#include "base/utf8.h"
#include "cli/cli.h"
#include "os/interrupt.h"
#include "os/terminal.h"

#include <errno.h>
#include <string.h>

#define IDLE_SECONDS 0.5

static snug_status refuse_byte(const char *source, TextPosition position, char byte,
                               snug_error *error) {
    return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "%.700s is not UTF-8: %s", source,
                         text_explain_byte(position, (uint8_t)byte).text);
}

snug_status text_require_utf8(TextView text, const char *source, snug_error *error) {
    const size_t valid = utf8_valid_length(text);
    if (valid == text.length) {
        return SNUG_OK;
    }
    TextPosition position = {0};
    text_position_advance(&position, text_slice(text, 0, valid));
    return refuse_byte(source, position, text.data[valid], error);
}

snug_status text_convert_to_utf8(Buffer *text, const char *source, snug_error *error) {
    const TextEncoding encoding = encoding_detect(buffer_text(text), true);
    const TextView body = text_slice(buffer_text(text), encoding.mark_bytes, text->size);
    if (encoding.unit_bytes == 1) {
        text->size = body.length;
        memmove(text->data, body.data, body.length);
        return text_require_utf8(buffer_text(text), source, error);
    }
    Buffer utf8 = {.ledger = text->ledger};
    if (!buffer_extend(&utf8, body.length / 2 * 3 + 4)) {
        return FAIL_VERBATIM(error, SNUG_NO_FIT, "out of memory while reading %s", source);
    }
    Decoded decoded = {0};
    const snug_status status =
        encoding_decode(encoding, body, utf8.data, utf8.size, &decoded, error);
    utf8.size = decoded.written;
    buffer_release(text);
    *text = utf8;
    if (status == SNUG_OK && decoded.invalid_bytes > 0) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                             "%s starts as UTF-%zu but is damaged at byte %zu; save it as UTF-8",
                             source, 8 * encoding.unit_bytes, encoding.mark_bytes + decoded.read);
    }
    return status;
}

void text_stream_start(TextStream *stream, OsFile file, const char *source) {
    const bool is_terminal = os_file_is_terminal(file);
    *stream = (TextStream){.file = file,
                           .source = source,
                           .encoding = is_terminal ? ENCODING_UTF8 : (TextEncoding){0},
                           .is_terminal = is_terminal};
}

static TextView undecoded(const TextStream *stream) {
    return (TextView){stream->raw + stream->raw_start, stream->raw_end - stream->raw_start};
}

/* A terminal is read one byte at a time. Keys that are typed ahead then stay with the terminal,
 * for Ctrl-C to discard or the shell to read. */
static bool read_more(TextStream *stream) {
    const TextView kept = undecoded(stream);
    memmove(stream->raw, kept.data, kept.length);
    while (stream->on_idle && !os_interrupt_wait(stream->file, IDLE_SECONDS)) {
        stream->on_idle(stream->user);
    }
    size_t got = 0;
    const int code =
        os_interrupt_read(stream->file, stream->raw + kept.length,
                          stream->is_terminal ? 1 : sizeof stream->raw - kept.length, &got);
    if (code != 0 && code != EINTR && stream->error.status == SNUG_OK) {
        error_set_verbatim(&stream->error, SNUG_FAILED, "cannot read %.800s: %s", stream->source,
                           strerror(code));
    }
    stream->raw_start = 0;
    stream->raw_end = kept.length + got;
    return got > 0;
}

/* Waits for a whole byte order mark only if the first byte could start one, since a pipe's writer
 * may send a short line and then wait for the answer. */
static bool detect_encoding(TextStream *stream) {
    if (!read_more(stream)) {
        return false;
    }
    const uint8_t first = (uint8_t)stream->raw[0];
    const size_t needed = first == 0 || first >= 0xef ? ENCODING_MARK_BYTES : 2;
    while (stream->raw_end < needed && read_more(stream)) {
    }
    stream->encoding = encoding_detect(undecoded(stream), false);
    stream->raw_start = stream->encoding.mark_bytes;
    return true;
}

static int32_t refuse_character(TextStream *stream) {
    if (stream->error.status == SNUG_OK && stream->encoding.unit_bytes == 1) {
        refuse_byte(stream->source, stream->position, stream->raw[stream->raw_start],
                    &stream->error);
    } else if (stream->error.status == SNUG_OK) {
        error_set_verbatim(&stream->error, SNUG_BAD_USAGE,
                           "%.800s starts as UTF-%zu but is damaged in line %llu; save it as UTF-8",
                           stream->source, 8 * stream->encoding.unit_bytes,
                           (unsigned long long)stream->position.line + 1);
    }
    stream->position.column++;
    return TEXT_STREAM_INVALID;
}

int32_t text_stream_read(TextStream *stream) {
    if (stream->encoding.unit_bytes == 0 && !detect_encoding(stream)) {
        return TEXT_STREAM_END;
    }
    while (stream->utf8_start == stream->utf8_end) {
        Decoded decoded;
        if ((stream->raw_start == stream->raw_end && !read_more(stream)) ||
            encoding_decode(stream->encoding, undecoded(stream), stream->utf8, sizeof stream->utf8,
                            &decoded, &stream->error) != SNUG_OK) {
            return TEXT_STREAM_END;
        }
        stream->raw_start += decoded.read;
        stream->utf8_start = 0;
        stream->utf8_end = decoded.written;
        if (decoded.written == 0 && !(decoded.is_cut_off && read_more(stream))) {
            const int32_t code = refuse_character(stream);
            stream->raw_start += decoded.invalid_bytes;
            return code;
        }
    }
    const char *bytes = stream->utf8 + stream->utf8_start;
    const Utf8Char next = utf8_read(bytes, stream->utf8_end - stream->utf8_start);
    stream->utf8_start += next.length;
    /* A NUL shows that what looked like UTF-16 is in another encoding, such as UTF-32. */
    if (next.code == 0 && stream->encoding.unit_bytes == 2) {
        return refuse_character(stream);
    }
    text_position_advance(&stream->position, (TextView){bytes, next.length});
    return next.code;
}
