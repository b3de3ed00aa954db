#include "cli/encoding.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "base/utf8.h"
#include "cli/cli.h"
#include "cli/terminal/interrupt.h"

enum { HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, SURROGATE_END = 0xe000 };

static snug_status refuse_byte(const char *source, TextPosition place, char byte,
                               snug_error *error) {
    return CLI_FAIL(error, SNUG_BAD_USAGE, "%.700s is not UTF-8: %s", source,
                    text_explain_byte(place, (uint8_t)byte).text);
}

snug_status encoding_require_utf8(TextView text, const char *source, snug_error *error) {
    size_t valid = utf8_valid_length(text);
    if (valid == text.length) {
        return SNUG_OK;
    }
    TextPosition place = {0};
    text_position_advance(&place, text_slice(text, 0, valid));
    return refuse_byte(source, place, text.data[valid], error);
}

/* Returns the length of the byte order mark, and sets `from` if there is one. */
static size_t read_mark(TextView text, Encoding *from) {
    static const struct {
        TextView mark;
        Encoding from;
    } marked[] = {{{"\xef\xbb\xbf", 3}, {1, false}},
                  {{"\xff\xfe\0\0", 4}, {4, false}},
                  {{"\0\0\xfe\xff", 4}, {4, true}},
                  {{"\xff\xfe", 2}, {2, false}},
                  {{"\xfe\xff", 2}, {2, true}}};
    for (size_t i = 0; i < COUNT_OF(marked); i++) {
        if (text_starts_with(text, marked[i].mark)) {
            *from = marked[i].from;
            return marked[i].mark.length;
        }
    }
    return 0;
}

/* UTF-16 without a mark shows in mostly ASCII text, where every other byte is zero. */
static bool has_zero_high_bytes(TextView text, size_t high) {
    size_t zeros[2] = {0, 0};
    for (size_t i = 0; i < text.length; i++) {
        zeros[i % 2] += text.data[i] == '\0';
    }
    return text.length >= 4 && text.length % 2 == 0 && zeros[high] > text.length / 4 &&
           zeros[!high] <= zeros[high] / 4;
}

static uint32_t unit_at(const char *bytes, Encoding from) {
    uint32_t unit = 0;
    for (size_t i = 0; i < from.unit; i++) {
        unit = unit << 8 | (uint8_t)bytes[from.big_endian ? i : from.unit - 1 - i];
    }
    return unit;
}

/* Like utf8_read, in any of the encodings. */
static Utf8Char decode(TextView text, Encoding from) {
    if (from.unit == 1) {
        return utf8_read(text.data, text.length);
    }
    Utf8Char cut_off = {UTF8_CUT_OFF, (uint32_t)text.length};
    if (text.length < from.unit) {
        return cut_off;
    }
    uint32_t code = unit_at(text.data, from);
    if (from.unit == 2 && code >= HIGH_SURROGATE && code < LOW_SURROGATE) {
        if (text.length < 4) {
            return cut_off;
        }
        uint32_t low = unit_at(text.data + 2, from);
        if (low >= LOW_SURROGATE && low < SURROGATE_END) {
            return (Utf8Char){
                (int32_t)(0x10000 + ((code - HIGH_SURROGATE) << 10) + (low - LOW_SURROGATE)), 4};
        }
    }
    bool is_character = code <= 0x10ffff && (code < HIGH_SURROGATE || code >= SURROGATE_END);
    return (Utf8Char){is_character ? (int32_t)code : UTF8_BROKEN, (uint32_t)from.unit};
}

snug_status encoding_to_utf8(OwnedText *text, const char *source, snug_error *error) {
    TextView saved = {text->bytes, text->length};
    bool big_endian = has_zero_high_bytes(saved, 0);
    Encoding from = {big_endian || has_zero_high_bytes(saved, 1) ? 2 : 1, big_endian};
    size_t position = read_mark(saved, &from);
    if (from.unit == 1) {
        text->length -= position;
        memmove(text->bytes, text->bytes + position, text->length);
        return encoding_require_utf8((TextView){text->bytes, text->length}, source, error);
    }
    OwnedText converted = {malloc(text->length / 2 * 3 + 1), 0};
    if (!converted.bytes) {
        return CLI_FAIL(error, SNUG_NO_FIT, "out of memory while reading %s", source);
    }
    while (position < saved.length) {
        Utf8Char next = decode(text_slice(saved, position, saved.length), from);
        if (next.code < 0) {
            free(converted.bytes);
            return CLI_FAIL(error, SNUG_BAD_USAGE,
                            "%s starts as UTF-%zu but is damaged at byte %zu; save it as UTF-8",
                            source, 8 * from.unit, position);
        }
        converted.length += utf8_write(next.code, converted.bytes + converted.length);
        position += next.length;
    }
    free(text->bytes);
    *text = converted;
    return SNUG_OK;
}

void text_stream_start(TextStream *stream, int descriptor, const char *source) {
    bool is_terminal = isatty(descriptor);
    *stream = (TextStream){.descriptor = descriptor,
                           .source = source,
                           .from.unit = is_terminal ? 1 : 0,
                           .is_terminal = is_terminal};
}

static TextView unread(const TextStream *stream) {
    return (TextView){stream->bytes + stream->taken, stream->filled - stream->taken};
}

/* Keys that are typed ahead stay with the terminal, for Ctrl-C to discard or the shell to read. */
static bool read_more(TextStream *stream) {
    memmove(stream->bytes, stream->bytes + stream->taken, stream->filled - stream->taken);
    stream->filled -= stream->taken;
    stream->taken = 0;
    ssize_t got = interrupt_read(stream->descriptor, stream->bytes + stream->filled,
                                 stream->is_terminal ? 1 : sizeof stream->bytes - stream->filled);
    if (got < 0 && errno != EINTR && stream->fault.status == SNUG_OK) {
        cli_set_error(&stream->fault, SNUG_FAILED, "cannot read %.800s: %s", stream->source,
                      strerror(errno));
    }
    stream->filled += got > 0 ? (size_t)got : 0;
    return got > 0;
}

/* UTF-16 opens with its mark or mostly with a zero byte, and UTF-8 text has neither. */
static bool detect_encoding(TextStream *stream) {
    if (!read_more(stream)) {
        return false;
    }
    const char *start = stream->bytes;
    size_t wanted = start[0] == '\0' || (uint8_t)start[0] >= 0xef ? 4 : 2;
    while (stream->filled < wanted && read_more(stream)) {
    }
    bool is_utf16 = stream->filled >= 2 && (start[0] == '\0') != (start[1] == '\0');
    stream->from = (Encoding){is_utf16 ? 2 : 1, start[0] == '\0'};
    stream->taken = read_mark(unread(stream), &stream->from);
    return true;
}

static void note_broken_character(TextStream *stream) {
    if (stream->fault.status != SNUG_OK) {
        return;
    }
    if (stream->from.unit == 1) {
        refuse_byte(stream->source, stream->position, stream->bytes[stream->taken], &stream->fault);
    } else {
        cli_set_error(&stream->fault, SNUG_BAD_USAGE,
                      "%.800s starts as UTF-%zu but is damaged in line %llu; save it as UTF-8",
                      stream->source, 8 * stream->from.unit,
                      (unsigned long long)stream->position.line + 1);
    }
}

int32_t text_stream_read(TextStream *stream) {
    if (stream->from.unit == 0 && !detect_encoding(stream)) {
        return TEXT_STREAM_END;
    }
    if (stream->taken == stream->filled && !read_more(stream)) {
        return TEXT_STREAM_END;
    }
    Utf8Char next = decode(unread(stream), stream->from);
    while (next.code == UTF8_CUT_OFF && read_more(stream)) {
        next = decode(unread(stream), stream->from);
    }
    /* Text has no NUL, so the encoding is another than it seemed, such as UTF-32. */
    bool is_broken = next.code < 0 || (next.code == 0 && stream->from.unit == 2);
    if (is_broken) {
        note_broken_character(stream);
    }
    stream->taken += next.length;
    text_position_advance(&stream->position,
                          next.code == '\n' ? TEXT_LITERAL("\n") : TEXT_LITERAL(" "));
    return is_broken ? TEXT_STREAM_BROKEN : next.code;
}
