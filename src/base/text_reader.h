/* Reads a range of a text file piece by piece as UTF-8, whether it was saved as UTF-8, with or
 * without a BOM, or as UTF-16. UTF-32 is refused, and so are bytes that are not UTF-8. */
#ifndef SNUG_BASE_TEXT_READER_H
#define SNUG_BASE_TEXT_READER_H

#include "base/file.h"

#define TEXT_PIECE_BYTES 65536

typedef enum text_encoding { TEXT_UTF8, TEXT_UTF16_LITTLE, TEXT_UTF16_BIG } text_encoding;

/* Both count from 0, and the column counts characters. */
typedef struct text_position {
    uint64_t line, column;
} text_position;

void text_position_advance(text_position *position, text_view passed);

typedef struct byte_explanation {
    char text[256];
} byte_explanation;

/* For a message about a byte that is not UTF-8: its place, its value and the fix. */
byte_explanation text_explain_byte(text_position position, uint8_t byte);

typedef struct text_reader {
    file *source;
    uint64_t offset, end;
    text_encoding encoding;
    text_position position;
    byte_explanation bad_byte; /* empty unless that is why a read failed */
} text_reader;

snug_status text_reader_open(text_reader *reader, file *source, uint64_t offset, uint64_t bytes,
                             snug_error *error);

/* `*length` is 0 at the end. A piece holds whole characters. */
snug_status text_reader_next(text_reader *reader, uint8_t piece[TEXT_PIECE_BYTES], size_t *length,
                             snug_error *error);

#endif
