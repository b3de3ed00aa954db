#include "os/child.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define PARENT_MEMORY (OS_PARENT_CHANNEL + 1)
#define FIRST_UNUSED (PARENT_MEMORY + 1)
/* How long a child that has lost its channel gets to end by itself. */
#define GRACE_MS 5000
/* One that is stuck in a driver's kernel code never dies, so it is then left behind. */
#define DYING_MS 10000

/* The start of "/bin" in PREFIX/bin, or of "/lib" in PREFIX/lib, lib64 or lib/ARCH. Or NULL. */
static char *end_of_prefix(char *folder, bool is_library) {
    char *last = NULL;
    for (char *at = folder; (at = strstr(at, is_library ? "/lib" : "/bin")) != NULL; at++) {
        last = at;
    }
    return last != NULL && (is_library || strcmp(last, "/bin") == 0) ? last : NULL;
}

bool os_path_beside_code(const char *name, char *path, size_t capacity) {
    static const char anchor = 0;
    Dl_info found;
    const bool is_library = dladdr(&anchor, &found) != 0 && found.dli_fname != NULL &&
                            strstr(found.dli_fname, "libsnug.so") != NULL;
    char own[PATH_MAX];
    if (realpath(is_library ? found.dli_fname : "/proc/self/exe", own) == NULL) {
        return false;
    }
    *strrchr(own, '/') = '\0';
    const bool fits = (size_t)snprintf(path, capacity, "%s/%s", own, name) < capacity;
    char *const installed = end_of_prefix(own, is_library);
    if (!fits || installed == NULL || access(path, F_OK) == 0) {
        return fits;
    }
    *installed = '\0';
    return (size_t)snprintf(path, capacity, "%s/lib/snug/%s", own, name) < capacity;
}

/* Moves a descriptor clear of the numbers that the child is given, so that none is overwritten. */
static int lift(int descriptor) {
    if (descriptor < 0 || descriptor >= FIRST_UNUSED) {
        return descriptor;
    }
    const int lifted = fcntl(descriptor, F_DUPFD_CLOEXEC, FIRST_UNUSED);
    (void)close(descriptor);
    return lifted;
}

static void close_open(int *descriptor) {
    if (*descriptor >= FIRST_UNUSED) {
        (void)close(*descriptor);
    }
    *descriptor = -1;
}

/* Both sides touch every page, so that each knows how much of its peak is the other's too. */
static uint8_t *map_shared(int descriptor, uint64_t bytes) {
    void *pages =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

typedef struct FarEnds {
    int channel, output, memory;
} FarEnds;

static int connect_ends(OsChild *child, uint64_t shared_bytes, FarEnds *far) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0) {
        return errno;
    }
    child->channel = lift(pair[0]);
    far->channel = lift(pair[1]);
    if (pipe2(pair, O_CLOEXEC) != 0) {
        return errno;
    }
    child->output = lift(pair[0]);
    far->output = lift(pair[1]);
    far->memory = lift(memfd_create("snug", MFD_CLOEXEC));
    if (far->memory < 0 || ftruncate(far->memory, (off_t)shared_bytes) != 0) {
        return errno;
    }
    child->shared = shared_bytes > 0 ? map_shared(far->memory, shared_bytes) : NULL;
    child->shared_bytes = shared_bytes;
    return shared_bytes > 0 && child->shared == NULL ? errno : 0;
}

static int spawn(OsChild *child, const char *program, const FarEnds *far, bool loud) {
    posix_spawn_file_actions_t actions;
    int code = posix_spawn_file_actions_init(&actions);
    if (code != 0) {
        return code;
    }
    /* Drivers print to standard output too, which belongs to the generated text. */
    const int output = loud ? STDERR_FILENO : far->output;
    const int moves[][2] = {{output, STDOUT_FILENO},
                            {output, STDERR_FILENO},
                            {far->channel, OS_PARENT_CHANNEL},
                            {far->memory, PARENT_MEMORY}};
    code = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    for (size_t i = 0; code == 0 && i < sizeof moves / sizeof *moves; i++) {
        code = posix_spawn_file_actions_adddup2(&actions, moves[i][0], moves[i][1]);
    }
    char *const arguments[] = {(char *)program, loud ? "--loud" : "--quiet", NULL};
    pid_t process = 0;
    if (code == 0) {
        code = posix_spawn(&process, program, &actions, NULL, arguments, environ);
    }
    child->process = code == 0 ? process : 0;
    (void)posix_spawn_file_actions_destroy(&actions);
    return code;
}

int os_child_start(OsChild *child, const char *program, uint64_t shared_bytes, bool loud) {
    *child = (OsChild){.channel = -1, .output = -1};
    FarEnds far = {-1, -1, -1};
    int code = connect_ends(child, shared_bytes, &far);
    if (code == 0) {
        code = spawn(child, program, &far, loud);
    }
    close_open(&far.channel);
    close_open(&far.output);
    close_open(&far.memory);
    return code;
}

static void take_output(OsChild *child) {
    char fresh[sizeof child->said / 2];
    const ssize_t got = read(child->output, fresh, sizeof fresh);
    if (got <= 0) {
        if (got == 0 || errno != EINTR) {
            close_open(&child->output);
        }
        return;
    }
    const size_t length = strlen(child->said);
    const size_t room = sizeof child->said - 1 - (size_t)got;
    const size_t kept = length < room ? length : room;
    memmove(child->said, child->said + length - kept, kept);
    memcpy(child->said + kept, fresh, (size_t)got);
    child->said[kept + (size_t)got] = '\0';
}

/* Leaves its status to be collected. */
static bool has_ended(const OsChild *child) {
    siginfo_t ending = {0};
    return child->process != 0 &&
           (waitid(P_PID, (id_t)child->process, &ending, WEXITED | WNOHANG | WNOWAIT) != 0 ||
            ending.si_pid != 0);
}

int os_child_receive(OsChild *child, void *out, size_t bytes, uint32_t patience) {
    /* A process that a driver has forked keeps the channel open after the child's death. */
    bool ended = false;
    /* Counting waits, not reading the clock, forgives the time that both spend stopped. */
    for (uint32_t silent_seconds = 0; bytes > 0;) {
        struct pollfd watched[] = {{child->channel, POLLIN, 0}, {child->output, POLLIN, 0}};
        const int ready = poll(watched, 2, 1000);
        if (ready < 0 && errno != EINTR) {
            return errno;
        }
        if (ready == 0 && ++silent_seconds == patience) {
            return ETIMEDOUT;
        }
        if (ready == 0 && ended) {
            return EPIPE;
        }
        ended = ready == 0 && has_ended(child);
        if (watched[1].revents != 0) {
            take_output(child);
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

static bool await_end(OsChild *child, int most_ms, int *status) {
    pid_t ended = 0;
    for (int waited = 0; ended == 0 && waited < most_ms; waited++) {
        struct pollfd watched = {child->output, POLLIN, 0};
        if (poll(&watched, 1, 1) > 0) {
            take_output(child);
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
    close_open(&child->channel);
    int status = 0;
    if (!await_end(child, GRACE_MS, &status)) {
        (void)kill(child->process, SIGKILL);
        status = W_EXITCODE(0, SIGKILL);
        (void)await_end(child, DYING_MS, &status);
    }
    child->process = 0;
    return WIFSIGNALED(status) ? WTERMSIG(status) : -WEXITSTATUS(status);
}

void os_child_release(OsChild *child) {
    (void)os_child_stop(child);
    close_open(&child->channel);
    close_open(&child->output);
    if (child->shared != NULL) {
        (void)munmap(child->shared, child->shared_bytes);
        child->shared = NULL;
    }
}

int os_channel_send(int channel, const void *data, size_t bytes) {
    while (bytes > 0) {
        const ssize_t sent = send(channel, data, bytes, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) {
            return errno;
        }
        data = (const char *)data + (sent > 0 ? sent : 0);
        bytes -= sent > 0 ? (size_t)sent : 0;
    }
    return 0;
}

void os_child_settle(bool loud) {
    (void)signal(SIGINT, SIG_IGN);
    (void)signal(SIGTERM, SIG_IGN);
    if (!loud) {
        (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    }
}

uint8_t *os_parent_memory(uint64_t *bytes) {
    struct stat facts;
    const bool some = fstat(PARENT_MEMORY, &facts) == 0 && facts.st_size > 0;
    uint8_t *pages = some ? map_shared(PARENT_MEMORY, (uint64_t)facts.st_size) : NULL;
    *bytes = pages != NULL ? (uint64_t)facts.st_size : 0;
    return pages;
}

int os_parent_receive(void *out, size_t bytes) {
    OsChild parent = {.channel = OS_PARENT_CHANNEL, .output = -1};
    return os_child_receive(&parent, out, bytes, 0);
}
