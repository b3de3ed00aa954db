#include "cli/terminal/notice.h"

#include "cli/cli.h"
#include "os/terminal.h"

void cli_say_notice(void *user, const char *message) {
    Cli *cli = user;
    os_stdio_lock(stderr);
    if (cli->line_input) {
        line_input_hide(cli->line_input);
    } else if (cli->open_line == stderr ||
               (cli->open_line && terminal_is_attached(stdout) && terminal_is_attached(stderr))) {
        fputc('\n', stderr);
        cli->open_line = NULL;
    }
    const snug_cluster_info *self = cli->cluster ? snug_cluster_describe(cli->cluster) : NULL;
    if (self) {
        cli_note(cli, "rank %u on %s: %s", self->rank, self->host, message);
    } else {
        cli_note(cli, "%s", message);
    }
    if (cli->line_input) {
        line_input_show(cli->line_input);
    }
    os_stdio_unlock(stderr);
}
