/* snug pull */
#include <limits.h>

#include "cli/cli.h"
#include "cli/terminal/terminal.h"

snug_status command_pull(Cli *cli) {
    char path[PATH_MAX];
    snug_progress progress = progress_hook(&cli->bar);
    TRY(snug_pull(cli->options.model, &progress, path, sizeof path, &cli->error));
    progress_clear(&cli->bar);
    if (cli->report) {
        report_string(cli->report, "path", path);
    } else {
        terminal_print(stdout, path);
        putchar('\n');
    }
    return SNUG_OK;
}
