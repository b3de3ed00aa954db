/* The prompt, from -p, -f, standard input or --tokens, read and tokenized within the budget. */
#ifndef SNUG_CLI_INPUT_PROMPT_H
#define SNUG_CLI_INPUT_PROMPT_H

#include "base/buffer.h"
#include "cli/setup/setup.h"

/* Refuses a text on the command line that is not UTF-8. */
snug_status prompt_check_arguments(const CliOptions *options, snug_error *error);

/* The bytes of the budget that are free now for work on a text. */
uint64_t prompt_working_bytes(const Cli *cli);
snug_status prompt_refuse_size(size_t text_bytes, uint64_t working_bytes, snug_error *error);

/* Reads a file, or standard input for "-", into an empty buffer as UTF-8. */
snug_status prompt_read_file(const Cli *cli, const char *path, Buffer *text, snug_error *error);
/* Reads the prompt into an empty buffer, or into `cli->tokens` if --tokens gives it. */
snug_status prompt_read(Cli *cli, Buffer *text, snug_error *error);
/* Fills `cli->tokens` from `text`, or checks the ids of --tokens against the vocabulary. */
snug_status prompt_tokenize(Cli *cli, TextView text, snug_error *error);

/* As in llama.cpp, a file's last line end is not part of a prompt. */
void prompt_drop_last_line_end(Buffer *text);

/* Reads the prompt, opens the model and tokenizes, in that order, so that a bad prompt is reported
 * before a download. */
snug_status prompt_load(Cli *cli, snug_error *error);

#endif
