/* A stretch of text, and ways to compare and cut it. */
#ifndef SNUG_BASE_TEXT_VIEW_H
#define SNUG_BASE_TEXT_VIEW_H

#include <stdbool.h>
#include <stddef.h>

/* Bytes that someone else owns. They may hold NULs. */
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

#endif
