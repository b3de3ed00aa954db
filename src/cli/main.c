#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/args/manual.h"
#include "cli/cli.h"
#include "cli/cluster.h"
#include "cli/prompt.h"
#include "cli/terminal/interrupt.h"

/* A file or socket would otherwise take the number of a closed stream, and get its messages. A
 * descriptor of O_PATH holds the number, and fails reads and writes as a closed one does. */
static void reserve_standard_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
        if (fcntl(descriptor, F_GETFD) < 0) {
            (void)open("/", O_PATH);
        }
    }
}

static snug_status dispatch(Cli *cli) {
    const CliOptions *options = &cli->options;
    if (options->version) {
        if (cli->report) {
            report_string(cli->report, "version", snug_version());
        } else {
            printf("snug %s\n", snug_version());
        }
        return SNUG_OK;
    }
    if (options->help) {
        help_print(options->command);
        return SNUG_OK;
    }
    if (options->emitted) {
        if (cli->report) {
            return CLI_FAIL(&cli->error, SNUG_BAD_USAGE, "--emit prints no JSON; leave out --json");
        }
        if (strcasecmp(options->emitted, "man") == 0) {
            manual_print();
        } else {
            completion_print(options->emitted);
        }
        return SNUG_OK;
    }
    TRY(prompt_check_arguments(options, &cli->error));
    return cluster_execute(cli);
}

static void release(Cli *cli) {
    if (cli->session) {
        snug_session_free(cli->session);
    }
    if (cli->plan) {
        snug_plan_free(cli->plan);
    }
    snug_chat_close(cli->chat);
    if (cli->draft_model) {
        snug_model_close(cli->draft_model);
    }
    if (cli->model) {
        snug_model_close(cli->model);
    }
    free(cli->tokens);
}

static void finish_report(Cli *cli, snug_status status) {
    if (status != SNUG_OK) {
        report_open_object(cli->report, "error");
        report_count(cli->report, "status", status);
        report_string(cli->report, "message", cli->error.message);
        report_close_object(cli->report);
    }
    report_finish(cli->report);
}

int main(int argc, char **argv) {
    Cli cli = {0};
    Report report;
    reserve_standard_streams();
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    interrupt_install();

    snug_status status = options_parse(argc, argv, &cli.options, &cli.error);
    if (status == SNUG_OK && cluster_leaves_it_to_rank_0(&cli.options)) {
        return SNUG_OK;
    }
    if (cli.options.json && !cli.options.help) {
        if (report_start(&report)) {
            cli.report = &report;
        } else {
            status = CLI_FAIL_MEMORY(&cli.error);
        }
    }
    if (status == SNUG_OK) {
        status = dispatch(&cli);
    }
    progress_clear(&cli.bar);
    release(&cli);

    if (status != SNUG_OK && interrupt_signal()) {
        status = CLI_FAIL(&cli.error, SNUG_FAILED, "interrupted");
    }
    if (cli.report) {
        finish_report(&cli, status);
    }
    /* A reader that closed its pipe has all that it wanted. */
    if (!cli_flush(&cli) && cli.output_errno != EPIPE && status == SNUG_OK && !interrupt_signal()) {
        status = CLI_FAIL(&cli.error, SNUG_FAILED, "cannot write to standard output: %s",
                          strerror(cli.output_errno));
    }
    if (status != SNUG_OK && cli.error.message[0] != '\0') {
        cli_note(&cli, "%s", cli.error.message);
    }
    snug_cluster_leave(cli.cluster, status);
    return interrupt_signal() ? 128 + interrupt_signal() : (int)status;
}
