/* Ctrl-C and its kin ask the command to wind up. A second one ends the process at once. */
#ifndef SNUG_CLI_TERMINAL_INTERRUPT_H
#define SNUG_CLI_TERMINAL_INTERRUPT_H

#include <sys/types.h>

/* A signal makes a system call that waits fail with EINTR. This also turns a closed pipe and a file
 * size limit from signals into write errors. */
void interrupt_install(void);
/* From now on a system call resumes after a signal. This is for output that must stay whole, since
 * stdio drops its buffer when a write fails. */
void interrupt_resume_calls(void);
/* The same, for a command that goes on after Ctrl-C. Another Ctrl-C then ends the process only if
 * the first has gone unanswered for some seconds. */
void interrupt_survive_ctrl_c(void);
/* For a process that cannot wind up by itself: a signal, also one that has come already, ends it
 * unless it is done within a moment. */
void interrupt_enforce(void);

/* The signal that has arrived, or 0. */
int interrupt_signal(void);
/* For a command that has dealt with the signal. */
void interrupt_forget(void);
/* The same for Ctrl-C alone: any other signal stays. */
void interrupt_forget_ctrl_c(void);

/* Like read, but fails with EINTR after a signal, whether that came during the call or before. */
ssize_t interrupt_read(int descriptor, void *bytes, size_t count);

#endif
