/* Walks through the spellings of a flag, or through the choices of its value. */
#ifndef SNUG_CLI_ARGS_SPELLING_H
#define SNUG_CLI_ARGS_SPELLING_H

#include <stdbool.h>
#include <string.h>

typedef struct Word {
    const char *start;
    int length;
} Word;

/* Start from {text, 0}. Words are separated by a space or a bar. */
static inline bool next_spelling(Word *spelling) {
    spelling->start += spelling->length;
    spelling->start += *spelling->start != '\0' && spelling->length > 0;
    spelling->length = (int)strcspn(spelling->start, " |");
    return spelling->length > 0;
}

#endif
