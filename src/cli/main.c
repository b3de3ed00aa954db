/* The program's entry point. It runs one command, reports a failure, and sets the exit status. */
#include "base/size.h"
#include "base/text_view.h"
#include "cli/args/args.h"
#include "cli/input/prompt.h"
#include "cli/setup/setup.h"
#include "os/interrupt.h"
#include "os/launcher.h"
#include "os/terminal.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

/* ---- Ranks of an MPI job. Without mpirun, the command simply runs. ---- */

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

/* Whether this rank should exit at once, because it would only repeat rank 0's output. */
static bool cluster_rank_is_idle(const CliOptions *options) {
    if (os_launcher_rank() == 0 || options->version) {
        return false;
    }
    return options->help || options->emit || !(options->command->bit & COMMANDS_ON_EVERY_RANK);
}

/* A follower is any rank but 0. It computes its layers for rank 0, and prints no results. */
static bool cluster_is_follower(const Cli *cli) {
    return cli->cluster && snug_cluster_describe(cli->cluster)->rank != 0;
}

/* Checks that text arguments are UTF-8, and sets `cli->cluster` if mpirun started several ranks for
 * a command that can split a model. A usage error in joining has a message only on rank 0. */
static snug_status prepare(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    TRY(prompt_check_arguments(flags, error));
    if (os_launcher_rank() == 0) {
        os_join_forwarded_outputs();
    }
    if (!(flags->command->bit & DISTRIBUTED_COMMANDS)) {
        return SNUG_OK;
    }
    snug_cluster_options options = SNUG_CLUSTER_OPTIONS_INIT;
    options.memory_bytes = flags->memory_bytes;
    options.patience_seconds = flags->rank_timeout;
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

static snug_status cluster_execute(Cli *cli, snug_error *error) {
    const CliCommand *command = cli->options.command;
    if (!cluster_is_follower(cli)) {
        return name_rank(cli, command->execute(cli, error), error);
    }
    /* A rank that cannot open the model still calls snug_cluster_follow, to tell rank 0 why. */
    (void)setup_open_model(cli, error);
    os_interrupt_enforce();
    const snug_plan_options options = setup_plan_options(cli);
    return name_rank(cli, snug_cluster_follow(cli->cluster, cli->model, &options, error), error);
}

/* ---- The program ---- */

static void write_to_stream(void *stream, const char *bytes, size_t length) {
    fwrite(bytes, 1, length, stream);
}

static snug_status dispatch(Cli *cli, snug_error *error) {
    const CliOptions *options = &cli->options;
    if (options->version && cli->json) {
        json_write_string(cli->json, "version", snug_version());
    } else if (options->version) {
        printf("snug %s\n", snug_version());
    } else if (options->help) {
        help_print(options->command);
    } else if (!options->emit) {
        return cluster_execute(cli, error);
    } else if (cli->json) {
        return FAIL(error, SNUG_BAD_USAGE, "--emit prints no JSON; leave out --json");
    } else if (strcasecmp(options->emit, "man") == 0) {
        help_print_man_page();
    } else {
        help_print_completion(options->emit);
    }
    return SNUG_OK;
}

/* Completes the output, reports a failure, and returns the exit status. */
static int finish(Cli *cli, snug_status status, snug_error *error) {
    if (status != SNUG_OK && os_interrupt_signal()) {
        status = FAIL(error, SNUG_FAILED, "interrupted");
    }
    if (cli->json) {
        if (status != SNUG_OK) {
            json_open_object(cli->json, "error");
            json_write_count(cli->json, "status", status);
            json_write_string(cli->json, "message", error_for_user(error).text);
            json_close_object(cli->json);
        }
        json_close_object(cli->json);
        putchar('\n');
    }
    /* EPIPE is no failure: a reader that closed its pipe has all the output that it wants. */
    if (!cli_flush(cli) && cli->output_errno != EPIPE && status == SNUG_OK &&
        !os_interrupt_signal()) {
        status = FAIL(error, SNUG_FAILED, "cannot write to standard output: %s",
                      strerror(cli->output_errno));
    }
    if (status != SNUG_OK && error->message[0] != '\0') {
        cli_note(cli, "%s", error_for_user(error).text);
    }
    snug_cluster_leave(cli->cluster, status);
    return os_interrupt_signal() ? 128 + os_interrupt_signal() : (int)status;
}

int main(int argc, char **argv) {
    os_stdio_reserve();
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    os_interrupt_install();
    Cli cli = {.progress = {progress_update, &cli.bar}};
    ledger_init(&cli.ledger, SIZE_HUGE);
    snug_error error = {0};

    snug_status status = args_parse(argc, argv, &cli.options, &error);
    if (status == SNUG_OK && cluster_rank_is_idle(&cli.options)) {
        return SNUG_OK;
    }
    if (status == SNUG_OK && !cli.options.version && !cli.options.help && !cli.options.emit) {
        status = prepare(&cli, &error);
    }
    JsonWriter json = {.write = write_to_stream, .sink = stdout};
    if (cli.options.json && !cli.options.help && !cluster_is_follower(&cli)) {
        cli.json = &json;
        json_open_object(&json, NULL);
    }
    if (status == SNUG_OK) {
        status = dispatch(&cli, &error);
    }
    progress_clear(&cli.bar);
    cli_unload(&cli);
    ledger_free(cli.tokens);
    return finish(&cli, status, &error);
}
