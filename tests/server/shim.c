/* Tests preload this library into a server, and control it with environment variables:
 *
 *   CLOCK_FILE             the monotonic clock is ahead by as many seconds as this file has bytes
 *   BAD_OFFSET, BAD_READS  the first BAD_READS reads at the file offset BAD_OFFSET fail
 *   FULL_DISK_FILE         no file can take more disk space while this one exists
 *   BAD_SPILL_READS_FILE   reads of nameless files fail while this one exists
 *   BAD_SPILL_READ_FILE    the same, but the read that fails removes this file
 *   BAD_SPILL_WRITES_FILE  writes to nameless files fail while this one exists
 *   STALLED_READS_FILE     a read that finds this file gives it a size, and waits until it is gone
 *   MEMINFO_FILE           is opened in place of /proc/meminfo
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Declares `next` as the function that this one hides. That may be a sanitizer's, which has to see
 * the call to know what memory it touches. */
#define FIND_NEXT(function)                                                                        \
    __typeof__(function) *next;                                                                    \
    *(void **)&next = dlsym(RTLD_NEXT, #function)

static bool file_exists(const char *variable) {
    const char *path = getenv(variable);
    return path != NULL && access(path, F_OK) == 0;
}

static bool is_nameless(int descriptor) {
    struct stat facts;
    return fstat(descriptor, &facts) == 0 && facts.st_nlink == 0;
}

static bool spill_read_fails(int descriptor) {
    const char *once = getenv("BAD_SPILL_READ_FILE");
    return is_nameless(descriptor) &&
           (file_exists("BAD_SPILL_READS_FILE") || (once != NULL && unlink(once) == 0));
}

static void stall_if_asked(void) {
    const char *path = getenv("STALLED_READS_FILE");
    while (path != NULL && truncate(path, 1) == 0) {
        usleep(1000);
    }
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's parameter names are
 * reserved. */
int clock_gettime(clockid_t kind, struct timespec *now) {
    const int result = (int)syscall(SYS_clock_gettime, kind, now);
    const char *path = getenv("CLOCK_FILE");
    struct stat facts;
    if (kind == CLOCK_MONOTONIC && path != NULL && stat(path, &facts) == 0) {
        now->tv_sec += facts.st_size;
    }
    return result;
}

ssize_t pread64(int descriptor, void *out, size_t bytes, off_t offset) {
    static long failed;
    const char *bad = getenv("BAD_OFFSET"), *count = getenv("BAD_READS");
    if ((bad != NULL && count != NULL && offset == strtol(bad, NULL, 10) &&
         failed++ < strtol(count, NULL, 10)) ||
        spill_read_fails(descriptor)) {
        errno = EIO;
        return -1;
    }
    stall_if_asked();
    FIND_NEXT(pread64);
    return next(descriptor, out, bytes, offset);
}

ssize_t pwrite64(int descriptor, const void *data, size_t bytes, off_t offset) {
    if (file_exists("BAD_SPILL_WRITES_FILE") && is_nameless(descriptor)) {
        errno = EIO;
        return -1;
    }
    FIND_NEXT(pwrite64);
    return next(descriptor, data, bytes, offset);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
    const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    const char *meminfo = getenv("MEMINFO_FILE");
    FIND_NEXT(open64);
    return next(meminfo != NULL && strcmp(path, "/proc/meminfo") == 0 ? meminfo : path, flags,
                mode);
}

int fallocate64(int descriptor, int mode, off_t offset, off_t bytes) {
    if (file_exists("FULL_DISK_FILE")) {
        errno = ENOSPC;
        return -1;
    }
    return (int)syscall(SYS_fallocate, descriptor, mode, offset, bytes);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
