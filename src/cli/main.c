/* The program's entry point. Only this file turns a status into a message and an exit status. */
#include "base/size.h"
#include "cli/args/help.h"
#include "cli/args/parse.h"
#include "cli/input/prompt.h"
#include "cli/setup/cluster.h"
#include "os/interrupt.h"
#include "os/terminal.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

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

static snug_status prepare(Cli *cli, snug_error *error) {
    if (cli->options.version || cli->options.help || cli->options.emit) {
        return SNUG_OK;
    }
    TRY(prompt_check_arguments(&cli->options, error));
    return cluster_join(cli, error);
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
    if (status == SNUG_OK) {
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
