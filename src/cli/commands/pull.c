/* snug pull: downloads a model, and prints its path. */
#include "cli/commands/commands.h"
#include "cli/terminal/terminal.h"
#include "os/file.h"

snug_status command_pull(Cli *cli, snug_error *error) {
    char path[OS_PATH_BYTES];
    TRY(snug_pull(cli->options.model, &cli->progress, path, sizeof path, error));
    progress_clear(&cli->bar);
    if (cli->json) {
        json_write_string(cli->json, "path", path);
    } else {
        terminal_print(stdout, path);
        putchar('\n');
    }
    return SNUG_OK;
}
