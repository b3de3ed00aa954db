/* A progress bar on standard error, drawn only in a terminal and only for steps that take time. */
#ifndef SNUG_CLI_TERMINAL_PROGRESS_H
#define SNUG_CLI_TERMINAL_PROGRESS_H

#include "snug.h"

typedef struct ProgressBar {
    double next_draw; /* a time by os_seconds; 0 before a step's first report */
    bool visible;
} ProgressBar;

/* The callback of an snug_progress whose `user` is a ProgressBar. Returns false after a signal. */
bool progress_update(void *user, const char *step, uint64_t done, uint64_t total);
void progress_clear(ProgressBar *bar);

/* Draws nothing, and only lets a signal cancel the step. */
extern const snug_progress progress_silent;

#endif
