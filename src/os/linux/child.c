#include "os/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The descriptors at which the child finds the channel and the shared memory. */
enum { PARENT_CHANNEL = 3, PARENT_MEMORY, FIRST_UNUSED };

/* How long a child that has lost its channel has to exit before it is killed. */
#define GRACE_MS 5000
/* How long to wait for a killed child. A child that is stuck in a driver's kernel code never dies,
 * and is abandoned after this time. */
#define DYING_MS 10000

/* Moves a descriptor clear of the numbers that the child is given, so that none is overwritten. */
static int move_high(int descriptor) {
    if (descriptor < 0 || descriptor >= FIRST_UNUSED) {
        return descriptor;
    }
    const int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, FIRST_UNUSED);
    (void)close(descriptor);
    return moved;
}

static void close_if_open(int *descriptor) {
    if (*descriptor >= FIRST_UNUSED) {
        (void)close(*descriptor);
    }
    *descriptor = -1;
}

/* Parent and child both fault in every page, so all `bytes` count in each one's resident size. */
static uint8_t *map_shared(int descriptor, uint64_t bytes) {
    void *pages =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

typedef struct ChildEnds {
    int channel, output, memory;
} ChildEnds;

static int create_channels(OsChild *child, uint64_t shared_bytes, ChildEnds *ends) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0) {
        return errno;
    }
    child->channel = move_high(pair[0]);
    ends->channel = move_high(pair[1]);
    if (pipe2(pair, O_CLOEXEC) != 0) {
        return errno;
    }
    child->output = move_high(pair[0]);
    ends->output = move_high(pair[1]);
    ends->memory = move_high(memfd_create("snug", MFD_CLOEXEC));
    if (ends->memory < 0 || ftruncate(ends->memory, (off_t)shared_bytes) != 0) {
        return errno;
    }
    child->shared = shared_bytes > 0 ? map_shared(ends->memory, shared_bytes) : NULL;
    child->shared_bytes = shared_bytes;
    return shared_bytes > 0 && child->shared == NULL ? errno : 0;
}

static int spawn(OsChild *child, const char *program, const ChildEnds *ends, bool verbose) {
    posix_spawn_file_actions_t actions;
    int code = posix_spawn_file_actions_init(&actions);
    if (code != 0) {
        return code;
    }
    /* GPU drivers print to standard output too, but ours is reserved for the generated text. */
    const int output = verbose ? STDERR_FILENO : ends->output;
    const int moves[][2] = {{output, STDOUT_FILENO},
                            {output, STDERR_FILENO},
                            {ends->channel, PARENT_CHANNEL},
                            {ends->memory, PARENT_MEMORY}};
    code = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    for (size_t i = 0; code == 0 && i < sizeof moves / sizeof *moves; i++) {
        code = posix_spawn_file_actions_adddup2(&actions, moves[i][0], moves[i][1]);
    }
    char *const arguments[] = {(char *)program, verbose ? "--loud" : "--quiet", NULL};
    pid_t process = 0;
    if (code == 0) {
        code = posix_spawn(&process, program, &actions, NULL, arguments, environ);
    }
    child->process = code == 0 ? process : 0;
    (void)posix_spawn_file_actions_destroy(&actions);
    return code;
}

int os_child_start(OsChild *child, const char *program, uint64_t shared_bytes, bool verbose) {
    *child = (OsChild){.channel = -1, .output = -1};
    ChildEnds ends = {-1, -1, -1};
    int code = create_channels(child, shared_bytes, &ends);
    if (code == 0) {
        code = spawn(child, program, &ends, verbose);
    }
    close_if_open(&ends.channel);
    close_if_open(&ends.output);
    close_if_open(&ends.memory);
    return code;
}

static void capture_output(OsChild *child) {
    char chunk[sizeof child->output_tail / 2];
    const ssize_t got = read(child->output, chunk, sizeof chunk);
    if (got <= 0) {
        if (got == 0 || errno != EINTR) {
            close_if_open(&child->output);
        }
        return;
    }
    const size_t length = strlen(child->output_tail);
    const size_t room = sizeof child->output_tail - 1 - (size_t)got;
    const size_t kept = length < room ? length : room;
    memmove(child->output_tail, child->output_tail + length - kept, kept);
    memcpy(child->output_tail + kept, chunk, (size_t)got);
    child->output_tail[kept + (size_t)got] = '\0';
}

/* WNOWAIT leaves the exit status for os_child_stop to collect. */
static bool has_ended(const OsChild *child) {
    siginfo_t exit_info = {0};
    return child->process != 0 &&
           (waitid(P_PID, (id_t)child->process, &exit_info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
            exit_info.si_pid != 0);
}

static int receive(OsChild *child, void *out, size_t bytes, uint32_t timeout_seconds) {
    /* The child's exit is checked too, as a process that it forked may keep the channel open. */
    bool ended = false;
    /* The timeout counts polls, not clock time, so time spent suspended by Ctrl-Z is left out. */
    for (uint32_t silent_seconds = 0; bytes > 0;) {
        struct pollfd watched[] = {{child->channel, POLLIN, 0}, {child->output, POLLIN, 0}};
        const int ready = poll(watched, 2, 1000);
        if (ready < 0 && errno != EINTR) {
            return errno;
        }
        if (ready == 0 && ++silent_seconds == timeout_seconds) {
            return ETIMEDOUT;
        }
        if (ready == 0 && ended) {
            return EPIPE;
        }
        ended = ready == 0 && has_ended(child);
        if (watched[1].revents != 0) {
            capture_output(child);
        } else if (watched[0].revents != 0) {
            const ssize_t got = recv(child->channel, out, bytes, 0);
            if (got == 0 || (got < 0 && errno != EINTR)) {
                return EPIPE;
            }
            out = (char *)out + (got > 0 ? got : 0);
            bytes -= got > 0 ? (size_t)got : 0;
        }
    }
    return 0;
}

int os_child_receive(OsChild *child, void *out, size_t bytes, uint32_t timeout_seconds) {
    return child->process != 0 ? receive(child, out, bytes, timeout_seconds) : EPIPE;
}

static bool wait_for_exit(OsChild *child, int timeout_ms, int *status) {
    pid_t ended = 0;
    for (int waited = 0; ended == 0 && waited < timeout_ms; waited++) {
        struct pollfd watched = {child->output, POLLIN, 0};
        if (poll(&watched, 1, 1) > 0) {
            capture_output(child);
        } else {
            ended = waitpid(child->process, status, WNOHANG);
        }
    }
    return ended != 0;
}

int os_child_stop(OsChild *child) {
    if (child->process == 0) {
        return 0;
    }
    close_if_open(&child->channel);
    int status = 0;
    if (!wait_for_exit(child, GRACE_MS, &status)) {
        (void)kill(child->process, SIGKILL);
        status = W_EXITCODE(0, SIGKILL);
        (void)wait_for_exit(child, DYING_MS, &status);
    }
    child->process = 0;
    return WIFSIGNALED(status) ? WTERMSIG(status) : -WEXITSTATUS(status);
}

void os_child_describe_exit(int result, char *text, size_t capacity) {
    if (result == SIGKILL) {
        (void)snprintf(text, capacity, "was killed, perhaps for lack of host memory");
    } else if (result > 0) {
        (void)snprintf(text, capacity, "crashed (%s)", strsignal(result));
    } else {
        (void)snprintf(text, capacity, "ended with status %d", -result);
    }
}

void os_child_release(OsChild *child) {
    (void)os_child_stop(child);
    close_if_open(&child->channel);
    close_if_open(&child->output);
    if (child->shared != NULL) {
        (void)munmap(child->shared, child->shared_bytes);
        child->shared = NULL;
    }
}

int os_child_send(OsChild *child, const void *data, size_t bytes) {
    while (bytes > 0) {
        const ssize_t sent = send(child->channel, data, bytes, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) {
            return errno;
        }
        data = (const char *)data + (sent > 0 ? sent : 0);
        bytes -= sent > 0 ? (size_t)sent : 0;
    }
    return 0;
}

void os_child_init(bool verbose) {
    (void)signal(SIGINT, SIG_IGN);
    (void)signal(SIGTERM, SIG_IGN);
    if (!verbose) {
        (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    }
}

uint8_t *os_parent_memory(uint64_t *bytes) {
    struct stat status;
    const bool some = fstat(PARENT_MEMORY, &status) == 0 && status.st_size > 0;
    uint8_t *pages = some ? map_shared(PARENT_MEMORY, (uint64_t)status.st_size) : NULL;
    *bytes = pages != NULL ? (uint64_t)status.st_size : 0;
    return pages;
}

int os_parent_send(const void *data, size_t bytes) {
    return os_child_send(&(OsChild){.channel = PARENT_CHANNEL}, data, bytes);
}

int os_parent_receive(void *out, size_t bytes) {
    return receive(&(OsChild){.channel = PARENT_CHANNEL, .output = -1}, out, bytes, 0);
}
