#include "os/launcher.h"

#include "os/linux/proc.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RANK_VARIABLE "OMPI_COMM_WORLD_RANK"

/* MPI's daemons are left out of this list, because they may serve other jobs too. */
static const char *const LAUNCHERS[] = {"mpirun", "mpiexec", "orterun", "prterun"};

static bool is_launcher(pid_t process) {
    char folder[32];
    char name[32];
    (void)snprintf(folder, sizeof folder, "/proc/%d", (int)process);
    const bool has_name = proc_line(folder, "comm", name, sizeof name);
    for (size_t i = 0; has_name && i < sizeof LAUNCHERS / sizeof *LAUNCHERS; i++) {
        if (strncmp(name, LAUNCHERS[i], strlen(LAUNCHERS[i])) == 0) {
            return true;
        }
    }
    return false;
}

unsigned os_launcher_rank(void) {
    const char *rank = getenv(RANK_VARIABLE);
    return rank != NULL ? (unsigned)strtoul(rank, NULL, 10) : 0;
}

static bool is_child_of_launcher(void) {
    return getenv(RANK_VARIABLE) != NULL && is_launcher(getppid());
}

static bool launcher_has_terminal(int descriptor) {
    char link[48];
    char target[16] = "";
    (void)snprintf(link, sizeof link, "/proc/%d/fd/%d", (int)getppid(), descriptor);
    return readlink(link, target, sizeof target - 1) > 0 &&
           (strstr(target, "/dev/pts/") == target || strstr(target, "/dev/tty") == target);
}

static bool is_pipe(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) == 0 && S_ISFIFO(status.st_mode);
}

bool os_stream_reaches_terminal(OsFile stream) {
    const int descriptor = stream.native;
    if (!is_child_of_launcher()) {
        return isatty(descriptor);
    }
    return (descriptor == STDIN_FILENO ? is_pipe(descriptor) : isatty(descriptor)) &&
           launcher_has_terminal(descriptor);
}

void os_join_forwarded_outputs(void) {
    if (is_child_of_launcher() && os_stream_reaches_terminal((OsFile){STDOUT_FILENO}) &&
        is_pipe(STDERR_FILENO) && launcher_has_terminal(STDERR_FILENO)) {
        (void)dup2(STDOUT_FILENO, STDERR_FILENO);
    }
}

void os_end_rank(int status) {
    _exit(status);
}

/* Runs in a forked child. The child leaves the rank's process group, which the launcher kills, and
 * closes the rank's standard streams, which the launcher waits for. */
static void kill_after_timeout(int launcher, unsigned seconds) {
    (void)setsid();
    for (int descriptor = 0; descriptor <= STDERR_FILENO; descriptor++) {
        (void)close(descriptor);
    }
    struct pollfd ending = {.fd = launcher, .events = POLLIN};
    if (poll(&ending, 1, (int)seconds * 1000) == 0) {
        (void)syscall(SYS_pidfd_send_signal, launcher, SIGKILL, NULL, 0);
    }
    _exit(0);
}

void os_end_launcher_within(unsigned seconds) {
    const pid_t parent = getppid();
    /* Unlike a process id, a pidfd can never be reused for another process. */
    const int launcher = (int)syscall(SYS_pidfd_open, parent, 0);
    if (launcher < 0) {
        return;
    }
    if (is_launcher(parent) && fork() == 0) {
        kill_after_timeout(launcher, seconds);
    }
    (void)close(launcher);
}
