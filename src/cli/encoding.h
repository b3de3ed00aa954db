/* Text as editors save it, turned into UTF-8. */
#ifndef SNUG_CLI_ENCODING_H
#define SNUG_CLI_ENCODING_H

#include "snug.h"

typedef struct owned_text {
    char *bytes; /* from malloc */
    size_t length;
} owned_text;

/* The length of the longest start of `text` that is valid UTF-8. */
size_t encoding_valid_length(const char *text, size_t length);

/* Drops a byte order mark, and converts UTF-16 and UTF-32. Anything else is left as it is. */
snug_status encoding_to_utf8(owned_text *text, const char *source, snug_error *error);

#endif
