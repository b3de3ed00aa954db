/* Reads a range of a text file piece by piece as UTF-8, whether it was saved as UTF-8, with or
 * without a BOM, or as UTF-16. UTF-32 is refused, and so are bytes that are not UTF-8. */
#ifndef SNUG_BASE_TEXT_READER_H
#define SNUG_BASE_TEXT_READER_H

#include "base/encoding.h"
#include "base/file.h"

#define TEXT_PIECE_BYTES 65536

typedef struct TextReader {
    File *file;
    uint64_t offset, end;
    TextEncoding encoding;
    TextPosition position;
    ByteExplanation bad_byte; /* empty unless that is why a read failed */
} TextReader;

snug_status text_reader_open(TextReader *reader, File *file, uint64_t offset, uint64_t bytes,
                             snug_error *error);

/* `*length` is 0 at the end. A piece holds whole characters. */
snug_status text_reader_next(TextReader *reader, uint8_t piece[TEXT_PIECE_BYTES], size_t *length,
                             snug_error *error);

#endif
