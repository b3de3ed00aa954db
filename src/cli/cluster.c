#include "cli/cluster.h"

#include <stdio.h>
#include <string.h>

#include "base/affix.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"
#include "os/launcher.h"

enum {
    SPREAD_COMMANDS = FOR_RUN | FOR_PLAN | FOR_PERPLEXITY | FOR_BENCH | FOR_CHAT | FOR_SERVE,
    EVERY_RANKS_COMMANDS = SPREAD_COMMANDS | FOR_PULL | FOR_DEVICES | FOR_INSPECT
};

static void name_host(const snug_cluster *cluster, snug_error *error) {
    const snug_error cause = *error;
    if (!cluster || cause.message[0] == '\0' || starts_with(cause.message, "rank ")) {
        return;
    }
    const snug_cluster_info *own = snug_cluster_describe(cluster);
    cli_set_error(error, cause.status, "rank %u on %s: %s", own->rank, own->host, cause.message);
}

/* The main thread may be waiting for a user, so the job ends from here. */
static void end_job(void *user, const char *message) {
    const Cli *cli = user;
    snug_error cause;
    cli_set_error(&cause, SNUG_FAILED, "%s", message);
    name_host(cli->cluster, &cause);
    fprintf(stderr, "snug: %s\n", cause.message);
    snug_cluster_leave(cli->cluster, SNUG_FAILED);
}

static snug_status follow(Cli *cli) {
    (void)cli_open_model(cli, cli->options.command->bit == FOR_PLAN ? USE_HEADERS : USE_WEIGHTS);
    interrupt_enforce();
    snug_plan_options options = cli_plan_options(cli);
    return snug_cluster_follow(cli->cluster, cli->model, &options, &cli->error);
}

bool cluster_leaves_it_to_rank_0(const CliOptions *options) {
    if (os_launcher_rank() == 0 || options->version) {
        return false;
    }
    return options->help || options->emitted || !(options->command->bit & EVERY_RANKS_COMMANDS);
}

snug_status cluster_execute(Cli *cli) {
    const CliCommand *command = cli->options.command;
    snug_cluster_options options = SNUG_CLUSTER_OPTIONS_INIT;
    options.memory_bytes = cli->options.memory_bytes;
    options.patience_seconds = (uint32_t)cli->options.rank_timeout;
    options.compare_all_weights =
        cli->options.rank_verify || (command->bit != FOR_PLAN && !cli->options.no_rank_verify);
    options.on_lost = end_job;
    options.user = cli;
    if (os_launcher_rank() == 0) {
        os_join_forwarded_outputs();
    }
    snug_status status = SNUG_OK;
    if (command->bit & SPREAD_COMMANDS) {
        status = snug_cluster_join(&options, &cli->cluster, &cli->error);
    }
    if (!cli->cluster) {
        return status == SNUG_OK ? command->execute(cli) : status;
    }

    const bool leads = snug_cluster_describe(cli->cluster)->rank == 0;
    if (!leads && cli->report) {
        report_discard(cli->report);
        cli->report = NULL;
    }
    if (status == SNUG_OK) {
        status = leads ? command->execute(cli) : follow(cli);
    } else if (!leads && status == SNUG_BAD_USAGE) {
        cli->error.message[0] = '\0';
    }
    if (status != SNUG_OK) {
        name_host(cli->cluster, &cli->error);
    }
    return status;
}

static void describe_rank(const snug_rank_plan *rank, char *text, size_t capacity) {
    char devices[48] = "", streaming[80] = "";
    if (rank->device_layers > 0) {
        snprintf(devices, sizeof devices, " (%u on devices)", rank->device_layers);
    }
    if (rank->streamed_bytes_per_token > 0) {
        snprintf(streaming, sizeof streaming, "; reads %s a token from disk",
                 figure_bytes(rank->streamed_bytes_per_token).text);
    }
    snprintf(text, capacity, "%s%slayers %u to %u%s in %s of %s (%s), %u thread%s, %s%s%s",
             rank->host ? rank->host : "", rank->host ? ": " : "", rank->first_layer,
             rank->first_layer + rank->layers - 1, devices, figure_bytes(rank->peak_bytes).text,
             figure_bytes(rank->budget_bytes).text, rank->budget_bound_by, rank->threads,
             rank->threads == 1 ? "" : "s", rank->kernels, streaming,
             rank->fits ? "" : "; does not fit");
}

/* In the order of their layers. */
static uint32_t rank_at(const snug_plan *plan, uint32_t stage) {
    return (stage + 1) % snug_plan_describe(plan)->rank_count;
}

void cluster_announce(Cli *cli) {
    const snug_plan *plan = cli_plan(cli);
    for (uint32_t stage = 0; stage < snug_plan_describe(plan)->rank_count; stage++) {
        char text[400];
        describe_rank(snug_plan_rank(plan, rank_at(plan, stage)), text, sizeof text);
        cli_note(cli, "rank %u, %s", rank_at(plan, stage), text);
    }
}

void cluster_print(const snug_plan *plan) {
    for (uint32_t stage = 0; stage < snug_plan_describe(plan)->rank_count; stage++) {
        char name[24], text[400];
        snprintf(name, sizeof name, "Rank %u", rank_at(plan, stage));
        describe_rank(snug_plan_rank(plan, rank_at(plan, stage)), text, sizeof text);
        terminal_row(name, "%s", text);
    }
}

void cluster_report(const Cli *cli) {
    Report *report = cli->report;
    if (!snug_plan_rank(cli_plan(cli), 0)) {
        return;
    }
    report_open_array(report, "ranks");
    const snug_rank_plan *rank;
    for (uint32_t i = 0; (rank = snug_plan_rank(cli_plan(cli), i)); i++) {
        report_open_object(report, NULL);
        report_string(report, "host", rank->host);
        report_bool(report, "fits", rank->fits);
        report_count(report, "first_layer", rank->first_layer);
        report_count(report, "layers", rank->layers);
        report_count(report, "device_layers", rank->device_layers);
        report_count(report, "threads", rank->threads);
        report_string(report, "kernels", rank->kernels);
        report_count(report, "budget_bytes", rank->budget_bytes);
        report_string(report, "budget_bound_by", rank->budget_bound_by);
        report_count(report, "peak_bytes", rank->peak_bytes);
        report_count(report, "minimum_bytes", rank->minimum_bytes);
        report_count(report, "resident_bytes", rank->resident_bytes);
        report_count(report, "weight_bytes", rank->weight_bytes);
        report_count(report, "cache_bytes", rank->cache_bytes);
        report_count(report, "streamed_bytes_per_token", rank->streamed_bytes_per_token);
        if (cli->session) {
            report_count(report, "measured_peak_bytes",
                         snug_session_rank_peak_bytes(cli->session, i));
        }
        report_close_object(report);
    }
    report_close_array(report);
}
