#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/cluster.h"
#include "cli/terminal/interrupt.h"
#include "cli/args/manual.h"
#include "cli/prompt.h"

/* A file or socket would otherwise take the number of a closed stream, and get its messages. A
 * descriptor of O_PATH holds the number, and fails reads and writes as a closed one does. */
static void reserve_standard_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0)
            (void)open("/", O_PATH);
}

static snug_status dispatch(cli *app) {
    const cli_options *options = &app->options;
    if (options->version) {
        if (app->json)
            report_string(app->json, "version", snug_version());
        else
            printf("snug %s\n", snug_version());
        return SNUG_OK;
    }
    if (options->help) {
        help_print(options->command);
        return SNUG_OK;
    }
    if (options->emitted) {
        if (app->json)
            return CLI_FAIL(&app->error, SNUG_BAD_USAGE, "--emit prints no JSON; leave out --json");
        if (strcasecmp(options->emitted, "man") == 0)
            manual_print();
        else
            completion_print(options->emitted);
        return SNUG_OK;
    }
    TRY(prompt_check_arguments(options, &app->error));
    return cluster_execute(app);
}

static void release(cli *app) {
    if (app->session)
        snug_session_free(app->session);
    if (app->plan)
        snug_plan_free(app->plan);
    snug_chat_close(app->chat);
    if (app->draft_model)
        snug_model_close(app->draft_model);
    if (app->model)
        snug_model_close(app->model);
    free(app->tokens);
}

static void finish_report(cli *app, snug_status status) {
    if (status != SNUG_OK) {
        report_open_object(app->json, "error");
        report_count(app->json, "status", status);
        report_string(app->json, "message", app->error.message);
        report_close_object(app->json);
    }
    report_finish(app->json);
}

int main(int argc, char **argv) {
    cli app = {0};
    report json;
    reserve_standard_streams();
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    interrupt_install();

    snug_status status = options_parse(argc, argv, &app.options, &app.error);
    if (status == SNUG_OK && cluster_leaves_it_to_rank_0(&app.options))
        return SNUG_OK;
    if (app.options.json && !app.options.help) {
        if (report_start(&json))
            app.json = &json;
        else
            status = CLI_FAIL_MEMORY(&app.error);
    }
    if (status == SNUG_OK)
        status = dispatch(&app);
    progress_clear(&app.bar);
    release(&app);

    if (status != SNUG_OK && interrupt_signal())
        status = CLI_FAIL(&app.error, SNUG_FAILED, "interrupted");
    if (app.json)
        finish_report(&app, status);
    /* A reader that closed its pipe has all that it wanted. */
    if (!cli_flush(&app) && app.output_errno != EPIPE && status == SNUG_OK && !interrupt_signal())
        status = CLI_FAIL(&app.error, SNUG_FAILED, "cannot write to standard output: %s",
                          strerror(app.output_errno));
    if (status != SNUG_OK && app.error.message[0] != '\0')
        cli_note(&app, "%s", app.error.message);
    snug_cluster_leave(app.cluster, status);
    return interrupt_signal() ? 128 + interrupt_signal() : (int)status;
}
