/* Matches the arguments against the tables, and explains what does not match. */
#ifndef SNUG_CLI_ARGS_PARSE_H
#define SNUG_CLI_ARGS_PARSE_H

#include "cli/args/options.h"

/* Sets `options->json` even on failure, so that the failure can be reported as JSON. */
snug_status args_parse(int argc, char **argv, CliOptions *options, snug_error *error);

#endif
