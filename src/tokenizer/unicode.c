#include "tokenizer/unicode.h"

#include "base/size.h"

#include <string.h>
#include <utf8proc.h>

typedef struct CodeRange {
    int32_t first, last, value;
} CodeRange;

#include "tokenizer/unicode_tables.h"

/* The value of the range that holds `code`, or 0. */
static int32_t look_up(const CodeRange *ranges, size_t count, int32_t code) {
    size_t low = 0, high = code < ranges[0].first ? 0 : count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (code > ranges[middle].last) {
            low = middle + 1;
        } else if (code < ranges[middle].first) {
            high = middle;
        } else {
            return ranges[middle].value;
        }
    }
    return 0;
}
#define LOOK_UP(ranges, code) look_up((ranges), COUNT_OF(ranges), (code))

int32_t unicode_stand_in(int32_t code) {
    return LOOK_UP(stand_ins, code);
}

bool unicode_is_digit(int32_t code) {
    return LOOK_UP(digits, code) != 0;
}

bool unicode_is_punctuation(int32_t code) {
    return LOOK_UP(punctuation, code) != 0;
}

bool unicode_is_space(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(int32_t code) {
    static const CodeRange joiners_and_enclosed_letters[] = {
        {0x200c, 0x200d, 1},   {0x24b6, 0x24e9, 1},   {0x1f130, 0x1f149, 1},
        {0x1f150, 0x1f169, 1}, {0x1f170, 0x1f189, 1},
    };
    const int32_t stand_in = unicode_stand_in(code);
    const utf8proc_category_t category = utf8proc_category(stand_in != 0 ? stand_in : code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || LOOK_UP(joiners_and_enclosed_letters, code) != 0;
}

size_t unicode_leading(TextView text, bool (*is_member)(int32_t code)) {
    size_t at = 0;
    while (at < text.length) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        if (!is_member(next.code)) {
            break;
        }
        at += next.length;
    }
    return at;
}

size_t unicode_trailing(TextView text, bool (*is_member)(int32_t code)) {
    size_t end = text.length;
    while (end > 0) {
        const Utf8Char last = utf8_read_last(text_slice(text, 0, end));
        if (!is_member(last.code)) {
            break;
        }
        end -= last.length;
    }
    return text.length - end;
}

/* Unprintable bytes (0 to 0x20, 0x7f to 0xa0, and 0xad) map in order to the codes from 0x100. */
static int32_t byte_alphabet_encode(uint8_t byte) {
    if (byte <= 0x20) {
        return 0x100 + byte;
    }
    if (byte >= 0x7f && byte <= 0xa0) {
        return 0x121 + byte - 0x7f;
    }
    return byte == 0xad ? 0x143 : byte;
}

int byte_alphabet_decode(int32_t code) {
    const int32_t byte = code < 0x100   ? code
                         : code < 0x121 ? code - 0x100
                         : code < 0x143 ? code - 0x121 + 0x7f
                                        : 0xad;
    return byte_alphabet_encode((uint8_t)byte) == code ? byte : -1;
}

bool byte_alphabet_spell(TextView text, Buffer *out) {
    char *next = buffer_extend(out, 2 * text.length);
    if (next == NULL) {
        return false;
    }
    for (size_t i = 0; i < text.length; i++) {
        const int32_t code = byte_alphabet_encode((uint8_t)text.data[i]);
        if (code < 0x80) {
            *next++ = (char)code;
        } else {
            next += utf8_write(code, next);
        }
    }
    out->size = (size_t)(next - (char *)out->data);
    return true;
}

static bool append_code(Buffer *out, int32_t code) {
    char bytes[4];
    return buffer_append(out, bytes, utf8_write(code, bytes));
}

bool unicode_repair(TextView text, Buffer *out) {
    for (size_t at = 0; at < text.length;) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        if (!append_code(out, next.code < 0 ? 0xfffd : next.code)) {
            return false;
        }
        at += next.length;
    }
    return true;
}

bool unicode_lowercase(TextView text, Buffer *out) {
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
    for (size_t at = 0; at < text.length;) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        const int32_t distance = LOOK_UP(lowercase, next.code);
        if (!append_code(out, distance != 0 ? next.code + distance : utf8proc_tolower(next.code)) ||
            (next.code == DOTTED_CAPITAL_I && !append_code(out, DOT_ABOVE))) {
            return false;
        }
        at += next.length;
    }
    return true;
}

static size_t combining_class(int32_t code) {
    return (uint8_t)utf8proc_get_property(code)->combining_class;
}

/* Orders combining marks by a counting sort. utf8proc's own takes quadratic time on long runs. */
static bool sort_marks(Ledger *ledger, int32_t *marks, size_t count) {
    int32_t *sorted = ledger_alloc(ledger, count * sizeof *marks);
    if (sorted == NULL) {
        return false;
    }
    size_t starts[257] = {0};
    for (size_t i = 0; i < count; i++) {
        starts[combining_class(marks[i]) + 1]++;
    }
    for (size_t i = 1; i < COUNT_OF(starts); i++) {
        starts[i] += starts[i - 1];
    }
    for (size_t i = 0; i < count; i++) {
        sorted[starts[combining_class(marks[i])]++] = marks[i];
    }
    memcpy(marks, sorted, count * sizeof *marks);
    ledger_free(sorted);
    return true;
}

/* Orders and composes the decomposed characters in `pending`, and moves them to `out`. */
static bool flush_decomposed(Buffer *pending, unsigned form, Buffer *out) {
    int32_t *codes = pending->data;
    size_t count = pending->size / sizeof *codes;
    pending->size = 0;
    for (size_t start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && combining_class(codes[end]) != 0;) {
            end++;
        }
        if (end - start > 1 && !sort_marks(out->ledger, codes + start, end - start)) {
            return false;
        }
    }
    if (count > 1 && (form & NORMAL_FORM_COMPOSED)) {
        count = (size_t)utf8proc_normalize_utf32(codes, (utf8proc_ssize_t)count,
                                                 UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    }
    for (size_t i = 0; i < count; i++) {
        if (!append_code(out, codes[i])) {
            return false;
        }
    }
    return true;
}

static bool decompose(int32_t code, unsigned form, Buffer *pending) {
    int32_t parts[32]; /* the longest decomposition, of U+FDFA, has 18 characters */
    const utf8proc_ssize_t count = utf8proc_decompose_char(
        code, parts, COUNT_OF(parts),
        UTF8PROC_DECOMPOSE | (form & NORMAL_FORM_COMPATIBLE ? UTF8PROC_COMPAT : 0), NULL);
    return buffer_append(pending, parts, (size_t)count * sizeof *parts);
}

bool unicode_normalize(TextView text, unsigned form, Buffer *out) {
    Buffer pending = {.ledger = out->ledger};
    bool fits = true;
    for (size_t at = 0; fits && at < text.length;) {
        /* An ASCII character never composes with the one before it, so a run of ASCII is copied
         * unchanged, except for its last character. */
        size_t unchanged_end = at;
        while (unchanged_end + 1 < text.length &&
               ((text.data[unchanged_end] | text.data[unchanged_end + 1]) & 0x80) == 0) {
            unchanged_end++;
        }
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        if (LOOK_UP(not_normalized, next.code) != 0) {
            unchanged_end = at + next.length;
        }
        if (unchanged_end > at) {
            fits = flush_decomposed(&pending, form, out) &&
                   buffer_append(out, text.data + at, unchanged_end - at);
            at = unchanged_end;
        } else {
            fits = (next.code >= 0x80 || flush_decomposed(&pending, form, out)) &&
                   decompose(next.code, form, &pending);
            at += next.length;
        }
    }
    fits = fits && flush_decomposed(&pending, form, out);
    buffer_release(&pending);
    return fits;
}
