/* The encodings that editors save text in, and their conversion to UTF-8 by iconv. */
#ifndef SNUG_BASE_ENCODING_H
#define SNUG_BASE_ENCODING_H

#include "base/error.h"
#include "base/text_view.h"

/* The length of the longest byte order mark. */
#define ENCODING_MARK_BYTES 4

typedef struct TextEncoding {
    const char *name;  /* as iconv spells it */
    size_t unit_bytes; /* 1 for UTF-8, 2 for UTF-16, 4 for UTF-32 */
    size_t mark_bytes; /* the length of the text's byte order mark, which the caller must skip */
} TextEncoding;

#define ENCODING_UTF8 ((TextEncoding){"UTF-8", 1, 0})

/* Detects the encoding by the byte order mark. Without a mark, text is UTF-8 unless its zero bytes
 * suggest UTF-16. All of `text` is examined if it `is_whole`, and else its first two bytes. */
TextEncoding encoding_detect(TextView text, bool is_whole);

typedef struct Decoded {
    size_t read, written; /* bytes of input and of output; both end with a whole character */
    /* If an invalid sequence follows what was read, its length; otherwise 0. */
    size_t invalid_bytes;
    bool is_cut_off; /* the invalid sequence ends the input, and more input could complete it */
} Decoded;

/* Converts `text` to UTF-8 until it ends, `out` is full or a sequence is invalid. The output is at
 * most 1.5 times as long. The only failure is SNUG_FAILED, if the system has no such converter. */
snug_status encoding_decode(TextEncoding encoding, TextView text, char *out, size_t capacity,
                            Decoded *decoded, snug_error *error);

/* A place in a text. Both numbers start at 0, and the column counts characters. */
typedef struct TextPosition {
    uint64_t line, column;
} TextPosition;

void text_position_advance(TextPosition *position, TextView passed);

typedef struct ByteExplanation {
    char text[256];
} ByteExplanation;

/* Describes a byte that is not UTF-8 for an error message: its place, its value and the fix. */
ByteExplanation text_explain_byte(TextPosition position, uint8_t byte);

#endif
