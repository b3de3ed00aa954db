/* A progress bar on standard error, drawn only in a terminal and only for steps that take time. */
#ifndef SNUG_CLI_TERMINAL_PROGRESS_H
#define SNUG_CLI_TERMINAL_PROGRESS_H

#include "snug.h"

typedef struct ProgressBar {
    double next_draw; /* 0 before a step's first report */
    bool visible;
} ProgressBar;

/* Returns false once the user has interrupted. */
bool progress_update(ProgressBar *bar, const char *step, uint64_t done, uint64_t total);
snug_progress progress_hook(ProgressBar *bar);
/* Draws nothing, and only lets Ctrl-C stop the step. */
extern const snug_progress progress_unshown;
void progress_clear(ProgressBar *bar);

#endif
