#include "cli/cli.h"

#include "cli/terminal/terminal.h"
#include "os/terminal.h"

#include <errno.h>
#include <stdarg.h>

bool cli_flush(Cli *cli) {
    if ((fflush(stdout) != 0 || ferror(stdout)) && cli->output_errno == 0) {
        cli->output_errno = errno ? errno : EIO;
    }
    return cli->output_errno == 0;
}

void cli_note(Cli *cli, const char *format, ...) {
    char line[2 * sizeof(ErrorText)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    progress_clear(&cli->bar);
    fputs("snug: ", stderr);
    terminal_print(stderr, line);
    fputc('\n', stderr);
}

const snug_plan *cli_plan(const Cli *cli) {
    return cli->session ? snug_session_plan(cli->session) : cli->plan;
}

const snug_plan_info *cli_plan_info(const Cli *cli) {
    return snug_plan_describe(cli_plan(cli));
}

void cli_unload(Cli *cli) {
    snug_session_free(cli->session);
    snug_plan_free(cli->plan);
    snug_chat_close(cli->chat);
    snug_model_close(cli->draft_model);
    snug_model_close(cli->model);
    cli->session = NULL;
    cli->plan = NULL;
    cli->chat = NULL;
    cli->model = cli->draft_model = NULL;
}

void error_set_verbatim(snug_error *error, snug_status status, const char *format, ...) {
    snug_error result = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.message, sizeof result.message, format, arguments);
    va_end(arguments);
    *error = result;
}

ErrorText error_for_user(const snug_error *error) {
    ErrorText shown;
    snprintf(shown.text, sizeof shown.text, "%s", error->message);
    return shown;
}
