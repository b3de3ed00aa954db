/* The launcher, such as mpirun, that started this process as one rank of a cluster. */
#ifndef SNUG_OS_LAUNCHER_H
#define SNUG_OS_LAUNCHER_H

#include "os/file.h"

/* Returns 0 in a process that no launcher started. */
unsigned os_launcher_rank(void);

/* Whether a standard stream leads to the user's terminal. mpirun gives each rank pipes and a
 * pseudo-terminal wherever the streams lead, so under mpirun this looks at mpirun's own stream. */
bool os_stream_reaches_terminal(OsFile stream);
/* mpirun forwards standard output and standard error separately, so their lines get out of order.
 * If both lead to a terminal, this sends standard error through standard output. */
void os_join_forwarded_outputs(void);

/* Exits at once, without cleanup. The launcher then ends the other ranks. */
_Noreturn void os_end_rank(int status);

/* If this process's parent is mpirun and still runs after `seconds`, the parent is killed, even if
 * this process has ended by then. */
void os_end_launcher_within(unsigned seconds);

#endif
