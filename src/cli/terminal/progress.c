#include "cli/terminal/progress.h"

#include "cli/terminal/terminal.h"
#include "os/interrupt.h"
#include "os/thread.h"

#define REDRAW_SECONDS 0.1

enum { BAR_CELLS = 24 };

static void draw(const char *step, uint64_t done, uint64_t total) {
    fputs("\r\033[?7l", stderr); /* turns wrapping off, so a narrow window shows one line */
    if (total > 0) {
        const double share = done < total ? (double)done / (double)total : 1;
        fputc('[', stderr);
        for (int cell = 0; cell < BAR_CELLS; cell++) {
            fputc(cell < (int)(share * BAR_CELLS) ? '#' : '.', stderr);
        }
        fprintf(stderr, "] %3d%% ", (int)(100 * share));
    }
    terminal_print(stderr, step);
    fputs("\033[K\033[?7h", stderr);
    fflush(stderr);
}

bool progress_update(void *user, const char *step, uint64_t done, uint64_t total) {
    ProgressBar *bar = user;
    const double now = os_seconds();
    if (now >= bar->next_draw) {
        if (bar->next_draw > 0 && terminal_is_interactive(stderr)) {
            draw(step, done, total);
            bar->visible = true;
        }
        bar->next_draw = now + REDRAW_SECONDS;
    }
    return !os_interrupt_signal();
}

static bool is_uninterrupted(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)user, (void)step, (void)done, (void)total;
    return !os_interrupt_signal();
}

const snug_progress progress_silent = {is_uninterrupted, NULL};

void progress_clear(ProgressBar *bar) {
    if (bar->visible) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
    *bar = (ProgressBar){0};
}
