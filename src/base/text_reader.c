#include "base/text_reader.h"

#include "base/size.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void text_position_advance(TextPosition *position, TextView passed) {
    for (const char *end; (end = memchr(passed.data, '\n', passed.length)) != NULL;) {
        *position = (TextPosition){position->line + 1, 0};
        passed = text_slice(passed, (size_t)(end - passed.data) + 1, passed.length);
    }
    position->column += utf8_count(passed);
}

ByteExplanation text_explain_byte(TextPosition position, uint8_t byte) {
    ByteExplanation explanation;
    (void)snprintf(explanation.text, sizeof explanation.text,
                   "line %" PRIu64 " has the byte 0x%02x at column %" PRIu64
                   ". Convert the text to UTF-8 from the encoding that it has, for example with "
                   "`iconv -f WINDOWS-1252 -t UTF-8`",
                   position.line + 1, byte, position.column + 1);
    return explanation;
}

snug_status text_reader_open(TextReader *reader, File *file, uint64_t offset, uint64_t bytes,
                             snug_error *error) {
    *reader = (TextReader){.file = file, .offset = offset, .end = size_add(offset, bytes)};
    uint8_t start[4] = {1, 1, 1, 1};
    TRY(file_read(file, offset, start, size_min(bytes, sizeof start), error));
    if (memcmp(start, "\xFF\xFE\0\0", 4) == 0 || memcmp(start, "\0\0\xFE\xFF", 4) == 0) {
        return FAIL(error, SNUG_BAD_MODEL, "%s is in UTF-32. Save it as UTF-8", file->path);
    }
    if (memcmp(start, "\xEF\xBB\xBF", 3) == 0) {
        reader->offset += 3;
    } else if (memcmp(start, "\xFF\xFE", 2) == 0 || memcmp(start, "\xFE\xFF", 2) == 0) {
        reader->encoding = start[0] == 0xFF ? TEXT_UTF16_LITTLE : TEXT_UTF16_BIG;
        reader->offset += 2;
    } else if ((start[0] == 0) != (start[1] == 0)) {
        reader->encoding = start[1] == 0 ? TEXT_UTF16_LITTLE : TEXT_UTF16_BIG;
    }
    return SNUG_OK;
}

static int32_t unit_at(const TextReader *reader, const uint8_t *units, size_t index) {
    const size_t high = reader->encoding == TEXT_UTF16_LITTLE;
    return units[2 * index + high] << 8 | units[2 * index + 1 - high];
}

static snug_status next_utf16(TextReader *reader, uint8_t *piece, size_t *length,
                              snug_error *error) {
    uint8_t units[4096];
    const size_t count = size_min(reader->end - reader->offset, sizeof units) / 2;
    TRY(file_read(reader->file, reader->offset, units, 2 * count, error));
    size_t used = 0;
    while (used < count) {
        int32_t point = unit_at(reader, units, used);
        const bool is_high = (point & 0xFC00) == 0xD800;
        if (is_high && used + 1 == count && used > 0) {
            break; /* its other half starts the next piece */
        }
        const int32_t low = is_high && used + 1 < count ? unit_at(reader, units, used + 1) : 0;
        if ((low & 0xFC00) == 0xDC00) {
            point = 0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF));
            used++;
        } else if ((point & 0xF800) == 0xD800) {
            point = 0xFFFD;
        }
        used++;
        *length += utf8_write(point, (char *)piece + *length);
    }
    reader->offset += 2 * used;
    return SNUG_OK;
}

snug_status text_reader_next(TextReader *reader, uint8_t piece[TEXT_PIECE_BYTES], size_t *length,
                             snug_error *error) {
    *length = 0;
    if (reader->encoding != TEXT_UTF8) {
        return next_utf16(reader, piece, length, error);
    }
    const size_t bytes = size_min(reader->end - reader->offset, TEXT_PIECE_BYTES);
    TRY(file_read(reader->file, reader->offset, piece, bytes, error));
    /* What is not valid starts the next piece, which either completes it or fails. */
    const TextView valid = {(char *)piece, utf8_valid_length((TextView){(char *)piece, bytes})};
    if (valid.length == 0 && bytes > 0) {
        reader->bad_byte = text_explain_byte(reader->position, piece[0]);
        return FAIL(error, SNUG_BAD_MODEL, "%s is not UTF-8: %s", reader->file->path,
                    reader->bad_byte.text);
    }
    text_position_advance(&reader->position, valid);
    reader->offset += valid.length;
    *length = valid.length;
    return SNUG_OK;
}
