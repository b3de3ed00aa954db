/* The prompt, from -p, -f, standard input or --tokens. */
#ifndef SNUG_CLI_PROMPT_H
#define SNUG_CLI_PROMPT_H

#include "cli/cli.h"
#include "cli/encoding.h"

bool prompt_is_given(const CliOptions *options);
/* Refuses a text on the command line that is not UTF-8. */
snug_status prompt_check_arguments(const CliOptions *options, snug_error *error);

/* What the budget has left now for work on a text, and the refusal of one that needs more. */
uint64_t prompt_working_bytes(const Cli *cli);
snug_status prompt_refuse_size(Cli *cli, size_t text_bytes, uint64_t working_bytes);

/* Reads a file, or standard input for -, as UTF-8. The caller frees `text`, also on failure. */
snug_status prompt_read_file(Cli *cli, const char *path, OwnedText *text);
/* Fills `text`, or app->tokens where ids were given. The caller frees `text`, also on failure. */
snug_status prompt_read(Cli *cli, OwnedText *text);
/* Fills app->tokens from `text`, or checks the ids that were given against the vocabulary. */
snug_status prompt_tokenize(Cli *cli, const OwnedText *text, unsigned flags);

void prompt_drop_last_line_end(OwnedText *text);

/* Reads the prompt, so that a mistake in it shows before a download; then opens the model and
 * tokenizes. As in llama.cpp, a file's last line end is no part of the prompt. */
snug_status prompt_load(Cli *cli, ModelUse use, unsigned flags);

#endif
