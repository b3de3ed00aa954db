/* Views of text, and tests of how a text starts or ends. */
#ifndef SNUG_BASE_TEXT_VIEW_H
#define SNUG_BASE_TEXT_VIEW_H

#include <stdbool.h>
#include <string.h>
#include <strings.h>

/* Bytes that someone else owns. They may hold NULs, and need not end in one. */
typedef struct TextView {
    const char *data;
    size_t length;
} TextView;

#define TEXT_LITERAL(literal) ((TextView){(literal), sizeof(literal) - 1})

TextView text_of(const char *string);
bool text_equals(TextView a, TextView b);
bool text_starts_with(TextView text, TextView start);

static inline TextView text_slice(TextView text, size_t start, size_t end) {
    return (TextView){text.data + start, end - start};
}

static inline bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static inline bool starts_caseless(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

static inline bool ends_caseless(const char *text, const char *end) {
    const size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcasecmp(text + length - end_length, end) == 0;
}

/* `text` may be NULL, which equals nothing. */
static inline bool same_caseless(const char *text, const char *other) {
    return text != NULL && strcasecmp(text, other) == 0;
}

/* Whether `test`, such as ends_caseless, holds for `text` and some string of a STRING_LIST. */
bool matches_any(const char *text, bool (*test)(const char *, const char *),
                 const char *const *list);
#define STRING_LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

#endif
