/* Graceful shutdown for a program: Ctrl-C, SIGTERM and SIGHUP set a flag, and the same signal a
 * second time ends the process at once. The library itself never installs these handlers. */
#ifndef SNUG_OS_INTERRUPT_H
#define SNUG_OS_INTERRUPT_H

#include "os/file.h"

/* Installs the handlers. A signal then makes a blocking system call fail with EINTR. A closed pipe
 * and a file size limit become write errors instead of signals. */
void os_interrupt_install(void);
/* From now on, system calls resume after a signal. Output that must stay whole needs this, since
 * stdio drops its buffer when a write fails. */
void os_interrupt_resume_calls(void);
/* Like os_interrupt_resume_calls, for a command that carries on after Ctrl-C. A second Ctrl-C then
 * ends the process only if the first has gone unanswered for some seconds. */
void os_interrupt_survive_ctrl_c(void);
/* For a process that cannot poll os_interrupt_signal: a signal, even one that has already arrived,
 * ends the process unless it exits by itself within two seconds. */
void os_interrupt_enforce(void);

/* The number of the signal that has arrived, or 0. */
int os_interrupt_signal(void);
bool os_interrupt_is_ctrl_c(void);
/* Makes os_interrupt_signal return 0 again, once the command has dealt with the signal. */
void os_interrupt_forget(void);
/* Like os_interrupt_forget, but only if the signal was Ctrl-C's SIGINT. */
void os_interrupt_forget_ctrl_c(void);

/* Returns false if `seconds` pass in which neither a signal nor anything to read arrives. */
bool os_interrupt_wait(OsFile file, double seconds);
/* Reads once, and returns 0 or an errno value. `*got` is 0 at the end of the stream. A signal
 * gives EINTR, whether it arrived during the call or before. */
int os_interrupt_read(OsFile file, void *out, size_t capacity, size_t *got);

#endif
