#include "base/text_reader.h"

#include "base/size.h"
#include "base/utf8.h"

#include <string.h>

snug_status text_reader_open(TextReader *reader, File *file, uint64_t offset, uint64_t bytes,
                             snug_error *error) {
    *reader = (TextReader){.file = file, .offset = offset, .end = size_add(offset, bytes)};
    char start[ENCODING_MARK_BYTES];
    const size_t length = size_min(bytes, sizeof start);
    TRY(file_read(file, offset, start, length, error));
    reader->encoding = encoding_detect((TextView){start, length}, false);
    reader->offset += reader->encoding.mark_bytes;
    return reader->encoding.unit_bytes < 4
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_MODEL, "%s is in UTF-32. Save it as UTF-8", file->path);
}

snug_status text_reader_next(TextReader *reader, uint8_t chunk[TEXT_PIECE_BYTES], size_t *length,
                             snug_error *error) {
    *length = 0;
    /* UTF-8 is read straight into `chunk`. A last odd byte of UTF-16 is ignored. */
    char units[4096], *out = (char *)chunk;
    const bool is_utf8 = reader->encoding.unit_bytes == 1;
    char *in = is_utf8 ? out : units;
    const size_t bytes =
        size_min(size_round_down(reader->end - reader->offset, reader->encoding.unit_bytes),
                 is_utf8 ? TEXT_PIECE_BYTES : sizeof units);
    TRY(file_read(reader->file, reader->offset, in, bytes, error));
    Decoded decoded;
    TRY(encoding_decode(reader->encoding, (TextView){in, bytes}, out, TEXT_PIECE_BYTES, &decoded,
                        error));
    /* An invalid sequence counts only at the start of a chunk, where it cannot be a cut-off one. */
    if (decoded.read == 0 && bytes > 0) {
        if (is_utf8) {
            reader->bad_byte = text_explain_byte(reader->position, chunk[0]);
            return FAIL(error, SNUG_BAD_MODEL, "%s is not UTF-8: %s", reader->file->path,
                        reader->bad_byte.text);
        }
        decoded.read = decoded.invalid_bytes;
        decoded.written = utf8_write(0xfffd, out);
    }
    text_position_advance(&reader->position, (TextView){out, decoded.written});
    reader->offset += decoded.read;
    *length = decoded.written;
    return SNUG_OK;
}
