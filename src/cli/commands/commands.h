/* The program's commands, each in the file of its name. */
#ifndef SNUG_CLI_COMMANDS_COMMANDS_H
#define SNUG_CLI_COMMANDS_COMMANDS_H

#include "cli/setup/setup.h"

typedef snug_status Command(Cli *cli, snug_error *error);

Command command_run, command_chat, command_serve, command_plan, command_inspect, command_devices,
    command_tokenize, command_perplexity, command_pull, command_convert, command_sparsify,
    command_bench;

#endif
