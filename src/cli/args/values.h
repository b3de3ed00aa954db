/* A flag, and the parsers of flags' values. Each parser accepts the whole text or none of it. */
#ifndef SNUG_CLI_ARGS_VALUES_H
#define SNUG_CLI_ARGS_VALUES_H

#include <stdbool.h>
#include <stddef.h>

typedef struct CliFlag CliFlag;

/* Stores `text` in `field` and returns NULL. For a bad text, it returns the words that complete
 * "--flag takes ...". */
typedef const char *FlagParser(const CliFlag *flag, const char *text, void *field);

struct CliFlag {
    const char *spellings; /* separated by spaces */
    const char *value;     /* the value's name or choices in the help; NULL for a switch */
    unsigned commands;     /* FOR_* bits */
    FlagParser *parse;
    size_t offset;    /* of the flag's field in CliOptions */
    const char *help; /* NULL hides the flag */
    double low, high; /* the range of a numeric value */
};

FlagParser flag_parse_switch, flag_parse_text, flag_parse_integer, flag_parse_real, flag_parse_size,
    flag_parse_choice, flag_parse_stop, flag_parse_sizes, flag_parse_budgets, flag_parse_split,
    flag_parse_layers;

/* Part of a string. Its length is an int, to suit printf's "%.*s". */
typedef struct Word {
    const char *start;
    int length;
} Word;

/* Steps through a flag's spellings or its value's choices, which a space or a bar separates. Start
 * from {list, 0}. Returns false after the last. */
bool word_next(Word *word);

#endif
