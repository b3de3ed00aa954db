/* The program as one rank of an MPI job, and what it shows of a cluster. */
#ifndef SNUG_CLI_CLUSTER_H
#define SNUG_CLI_CLUSTER_H

#include "cli/cli.h"

/* Whether this is another rank, and would only repeat what rank 0 prints or writes. */
bool cluster_leaves_it_to_rank_0(const CliOptions *options);
/* Runs the command, or follows rank 0 in it. The message is left empty for another rank to give. */
snug_status cluster_execute(Cli *cli);

/* These do nothing for a plan without ranks. */
void cluster_announce(Cli *cli);
void cluster_print(const snug_plan *plan);
void cluster_report(const Cli *cli);

#endif
