#include "cli/setup/cluster.h"

#include "base/text_view.h"
#include "cli/setup/setup.h"
#include "os/interrupt.h"
#include "os/launcher.h"

#include <stdio.h>

enum {
    DISTRIBUTED_COMMANDS = FOR_RUN | FOR_PLAN | FOR_PERPLEXITY | FOR_BENCH | FOR_CHAT | FOR_SERVE,
    COMMANDS_ON_EVERY_RANK = DISTRIBUTED_COMMANDS | FOR_PULL | FOR_DEVICES | FOR_INSPECT
};

/* Makes a failure's message say which rank failed, unless it already does. Returns `status`. */
static snug_status name_rank(const Cli *cli, snug_status status, snug_error *error) {
    if (status == SNUG_OK || !cli->cluster || starts_with(error->message, "rank ") ||
        error->message[0] == '\0') {
        return status;
    }
    const snug_cluster_info *self = snug_cluster_describe(cli->cluster);
    return FAIL_VERBATIM(error, status, "rank %u on %s: %s", self->rank, self->host,
                         error->message);
}

/* Runs on the cluster's own thread, and ends the job: the main thread may be waiting for input. */
static void on_rank_lost(void *user, const char *message) {
    const Cli *cli = user;
    snug_error error;
    name_rank(cli, FAIL(&error, SNUG_FAILED, "%s", message), &error);
    fprintf(stderr, "snug: %s\n", error_for_user(&error).text);
    snug_cluster_leave(cli->cluster, SNUG_FAILED);
}

bool cluster_rank_is_idle(const CliOptions *options) {
    if (os_launcher_rank() == 0 || options->version) {
        return false;
    }
    return options->help || options->emit || !(options->command->bit & COMMANDS_ON_EVERY_RANK);
}

bool cluster_is_follower(const Cli *cli) {
    return cli->cluster && snug_cluster_describe(cli->cluster)->rank != 0;
}

snug_status cluster_join(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    if (os_launcher_rank() == 0) {
        os_join_forwarded_outputs();
    }
    if (!(flags->command->bit & DISTRIBUTED_COMMANDS)) {
        return SNUG_OK;
    }
    snug_cluster_options options = SNUG_CLUSTER_OPTIONS_INIT;
    options.memory_bytes = flags->memory_bytes;
    options.patience_seconds = (uint32_t)flags->rank_timeout;
    options.compare_all_weights =
        flags->rank_verify || (flags->command->bit != FOR_PLAN && !flags->no_rank_verify);
    options.on_lost = on_rank_lost;
    options.user = cli;
    const snug_status status = snug_cluster_join(&options, &cli->cluster, error);
    if (status == SNUG_BAD_USAGE && cluster_is_follower(cli)) {
        error->message[0] = '\0';
    }
    return name_rank(cli, status, error);
}

snug_status cluster_execute(Cli *cli, snug_error *error) {
    const CliCommand *command = cli->options.command;
    if (!cluster_is_follower(cli)) {
        return name_rank(cli, command->execute(cli, error), error);
    }
    /* A rank that cannot open the model follows all the same, to pass `error` on to rank 0. */
    (void)setup_open_model(cli, command->bit == FOR_PLAN ? USE_HEADERS : USE_WEIGHTS, error);
    os_interrupt_enforce();
    const snug_plan_options options = setup_plan_options(cli);
    return name_rank(cli, snug_cluster_follow(cli->cluster, cli->model, &options, error), error);
}
