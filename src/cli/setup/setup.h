/* From a model's name to a session: the steps that several commands share. */
#ifndef SNUG_CLI_SETUP_SETUP_H
#define SNUG_CLI_SETUP_SETUP_H

#include "cli/cli.h"

/* Opens `cli->model`, and downloads and reads only as much of it as the command needs. */
snug_status setup_open_model(Cli *cli, snug_error *error);
/* Opens the draft model for speculative decoding, if -md names one. */
snug_status setup_open_draft_model(Cli *cli, snug_error *error);
/* Opens `cli->chat`, with the template of --chat-template-file if that is given. */
snug_status setup_open_chat(Cli *cli, snug_error *error);
/* The last component of a path, without trailing slashes. */
TextView setup_base_name(const char *path);

/* A flag overrides the model's sampling defaults, which override Snug's. Without --seed, each call
 * draws a new seed. */
snug_generate_options setup_generate_options(const Cli *cli);
snug_plan_options setup_plan_options(Cli *cli);

/* Fails with the planner's refusal if `cli->plan` does not fit. */
snug_status setup_require_fit(const Cli *cli, snug_error *error);
/* Announces `cli->plan` on standard error, and loads the model into `cli->session`. */
snug_status setup_start_session(Cli *cli, snug_error *error);

#endif
