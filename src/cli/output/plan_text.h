/* A plan as text for people. */
#ifndef SNUG_CLI_OUTPUT_PLAN_TEXT_H
#define SNUG_CLI_OUTPUT_PLAN_TEXT_H

#include "cli/cli.h"

/* Sums up the plan in force on standard error: one line, and one more for each rank. */
void plan_announce(Cli *cli);
/* Prints the whole of `cli->plan`, as `snug plan` shows it. `speed` may be NULL. */
void plan_print(const Cli *cli, const snug_speed *speed);

#endif
