#include "cli/cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "cli/terminal/terminal.h"

void cli_set_error(snug_error *error, snug_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

bool cli_flush(Cli *cli) {
    if ((fflush(stdout) != 0 || ferror(stdout)) && cli->output_errno == 0) {
        cli->output_errno = errno ? errno : EIO;
    }
    return cli->output_errno == 0;
}

void cli_note(Cli *cli, const char *format, ...) {
    char line[2 * sizeof cli->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    progress_clear(&cli->bar);
    fputs("snug: ", stderr);
    terminal_print(stderr, line);
    fputc('\n', stderr);
}
