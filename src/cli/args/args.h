/* The command line. Parsing, help, the man page and completions read cli_commands and cli_flags. */
#ifndef SNUG_CLI_ARGS_ARGS_H
#define SNUG_CLI_ARGS_ARGS_H

#include "cli/args/options.h"

typedef struct CliFlag CliFlag;

/* Parses a flag's value `text` into `field` and returns NULL. For a bad value, it returns the words
 * that complete the message "--flag takes ...". */
typedef const char *FlagParser(const CliFlag *flag, const char *text, void *field);

struct CliFlag {
    const char *spellings; /* the flag's names, separated by spaces */
    const char *value;     /* the value's name or choices in the help; NULL for a switch */
    unsigned commands;     /* the FOR_* bits of the commands that take the flag */
    FlagParser *parse;
    size_t offset;    /* where the flag's field lies in CliOptions */
    const char *help; /* NULL hides the flag */
    double low, high; /* the range of a numeric value */
};

/* Each parser accepts the whole text or none of it. flag_parse_integer stores an int64_t, and
 * flag_parse_count a uint32_t. flag_parse_folder fills OS_PATH_BYTES of char. */
FlagParser flag_parse_switch, flag_parse_text, flag_parse_integer, flag_parse_count,
    flag_parse_real, flag_parse_size, flag_parse_choice, flag_parse_stop, flag_parse_sizes,
    flag_parse_budgets, flag_parse_split, flag_parse_layers, flag_parse_folder,
    flag_parse_disk_size;

/* Part of a string. Its length is an int, to suit printf's "%.*s". */
typedef struct Word {
    const char *start;
    int length;
} Word;

/* Steps through a flag's spellings or its value's choices, which a space or a bar separates. Start
 * from {list, 0}. Returns false after the last. */
bool word_next(Word *word);

/* Both tables end in a row of zeros. */
extern const CliCommand cli_commands[];
extern const CliFlag cli_flags[];

CliOptions options_defaults(void);
/* Sets `options->json` even on failure, so that the failure can be reported as JSON. */
snug_status args_parse(int argc, char **argv, CliOptions *options, snug_error *error);

/* Prints the help of `command`, or the list of commands if `command` is NULL. */
void help_print(const CliCommand *command);
void help_print_man_page(void);
/* `shell` is bash, zsh or fish. */
void help_print_completion(const char *shell);

#endif
