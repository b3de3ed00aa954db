/* snug pull */
#include <limits.h>

#include "cli/cli.h"
#include "cli/terminal/terminal.h"

snug_status command_pull(cli *app) {
    char path[PATH_MAX];
    snug_progress progress = progress_hook(&app->bar);
    TRY(snug_pull(app->options.model, &progress, path, sizeof path, &app->error));
    progress_clear(&app->bar);
    if (app->json) {
        report_string(app->json, "path", path);
    } else {
        terminal_print(stdout, path);
        putchar('\n');
    }
    return SNUG_OK;
}
