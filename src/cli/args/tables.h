/* Every command and every flag. Parsing, help, the man page and completions follow from these. */
#ifndef SNUG_CLI_ARGS_TABLES_H
#define SNUG_CLI_ARGS_TABLES_H

#include "cli/args/options.h"
#include "cli/args/values.h"

/* Both tables end in a row of zeros. */
extern const CliCommand cli_commands[];
extern const CliFlag cli_flags[];

CliOptions options_defaults(void);

#endif
