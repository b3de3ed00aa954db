/* Runs a command as one rank of an MPI job. Without mpirun, the command simply runs. */
#ifndef SNUG_CLI_SETUP_CLUSTER_H
#define SNUG_CLI_SETUP_CLUSTER_H

#include "cli/cli.h"

/* Whether this rank should exit at once, because it would only repeat rank 0's output. */
bool cluster_rank_is_idle(const CliOptions *options);
/* Sets `cli->cluster` if mpirun started several ranks and the command can share a model among them.
 * A failure has an empty message where rank 0 reports the same mistake. */
snug_status cluster_join(Cli *cli, snug_error *error);
/* A follower is any rank but 0. It computes its layers for rank 0, and prints no results. */
bool cluster_is_follower(const Cli *cli);
snug_status cluster_execute(Cli *cli, snug_error *error);

#endif
