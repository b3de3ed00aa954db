/* Random bytes mostly break JSON's syntax, which only tests YAJL. These mutations keep it valid. */
#include "harness.h"

#include <stdio.h>
#include <string.h>

#define MAX_PIECE 2048

static const char *const odd_values[] = {"0",
                                         "1",
                                         "-1",
                                         "2",
                                         "3",
                                         "7",
                                         "32",
                                         "255",
                                         "1024",
                                         "65536",
                                         "16777216",
                                         "2147483647",
                                         "2147483648",
                                         "4294967295",
                                         "4294967296",
                                         "0.5",
                                         "-0.0",
                                         "1e-320",
                                         "1e19",
                                         "1e308",
                                         "NaN",
                                         "-Infinity",
                                         "true",
                                         "false",
                                         "null",
                                         "[]",
                                         "{}",
                                         "[0]",
                                         "\"\"",
                                         "\"\\u0000\"",
                                         "\"\\ud800\"",
                                         "9223372036854775807",
                                         "-9223372036854775808",
                                         "18446744073709551616"};

/* The length of the value that starts `text`. */
static size_t value_length(TextView text) {
    size_t depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < text.length; i++) {
        const char byte = text.data[i];
        if (quoted) {
            i += byte == '\\';
            quoted = byte != '"';
        } else if (byte == '"') {
            quoted = true;
        } else if (byte == '{' || byte == '[') {
            depth++;
        } else if (byte == '}' || byte == ']' || byte == ',' || byte == '\n') {
            if (depth == 0) {
                return i;
            }
            depth -= byte == '}' || byte == ']';
        }
    }
    return text.length;
}

/* The offset of what follows one of `marks`, at or after a random place. 0 if there is none. */
static size_t place_after(TextView text, const char *marks, uint64_t *random) {
    const size_t start = draw(random, text.length);
    for (size_t i = 0; i < text.length; i++) {
        const size_t at = (start + i) % text.length;
        if (text.data[at] != '\0' && strchr(marks, text.data[at]) != NULL) {
            return at + 1;
        }
    }
    return 0;
}

static TextView piece_after(TextView text, const char *marks, uint64_t *random) {
    const TextView rest = text_slice(text, place_after(text, marks, random), text.length);
    return text_slice(rest, 0, value_length(rest));
}

/* Each line of a libFuzzer dictionary is also a valid JSON string. */
static TextView any_word(TextView dictionary, uint64_t *random) {
    return piece_after(dictionary, "\n", random);
}

static TextView any_value(TextView text, TextView dictionary, uint64_t *random) {
    switch (draw(random, 4)) {
    case 0:
        return any_word(dictionary, random);
    case 1:
        return piece_after(text, ":[", random);
    default:
        return text_of(odd_values[draw(random, COUNT_OF(odd_values))]);
    }
}

#define SPELL(view) (int)(view).length, (view).data

/* Writes new text to `piece`, and returns what of `text` it replaces. */
static TextView choose_change(TextView text, TextView dictionary, uint64_t *random,
                              char piece[MAX_PIECE]) {
    const TextView key = any_word(dictionary, random), item = any_value(text, dictionary, random);
    const TextView old = piece_after(text, ":[", random);
    TextView member = piece_after(text, "{,", random);
    switch (draw(random, 8)) {
    case 0:
    case 1:
        (void)snprintf(piece, MAX_PIECE, "%.*s:%.*s,", SPELL(key), SPELL(item));
        return text_slice(piece_after(text, "{", random), 0, 0);
    case 2:
        (void)snprintf(piece, MAX_PIECE, "%.*s,", SPELL(member));
        return text_slice(draw(random, 2) ? member : piece_after(text, "{[", random), 0, 0);
    case 3:
        member.length += member.data + member.length < text.data + text.length &&
                         member.data[member.length] == ',';
        return member;
    case 4:
        (void)(draw(random, 2)
                   ? snprintf(piece, MAX_PIECE, "{%.*s:%.*s}", SPELL(key), SPELL(old))
                   : snprintf(piece, MAX_PIECE, "[%.*s,%.*s]", SPELL(old), SPELL(item)));
        return old;
    default:
        (void)snprintf(piece, MAX_PIECE, "%.*s", SPELL(item));
        return old;
    }
}

size_t mutate_json(uint8_t *data, size_t size, size_t capacity, TextView dictionary,
                   uint64_t seed) {
    if (size == 0) {
        return 0;
    }
    /* Half of the changes go to the first file of a bundle, which is the one that matters most. */
    TextView text = {(const char *)data, size}, rest = text_slice(text, 1, size);
    if (draw(&seed, 2)) {
        text.length = 1 + cut_at(&rest, TEXT_LITERAL("\n@@ ")).length;
    }
    char piece[MAX_PIECE] = "";
    const TextView old = choose_change(text, dictionary, &seed, piece);
    const size_t at = (size_t)(old.data - text.data), length = strlen(piece);
    if (size - old.length + length > capacity) {
        return 0;
    }
    memmove(data + at + length, data + at + old.length, size - at - old.length);
    memcpy(data + at, piece, length);
    return size - old.length + length;
}
