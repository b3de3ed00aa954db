/* Tests preload this library into a server, and control it with environment variables:
 *
 *   CLOCK_FILE             the monotonic clock is ahead by as many seconds as this file has bytes
 *   BAD_OFFSET, BAD_READS  the first BAD_READS reads at the file offset BAD_OFFSET fail
 *   FULL_DISK_FILE         no file can take more disk space while this one exists
 */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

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
    if (bad != NULL && count != NULL && offset == strtol(bad, NULL, 10) &&
        failed++ < strtol(count, NULL, 10)) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_pread64, descriptor, out, bytes, offset);
}

int fallocate64(int descriptor, int mode, off_t offset, off_t bytes) {
    const char *path = getenv("FULL_DISK_FILE");
    if (path != NULL && access(path, F_OK) == 0) {
        errno = ENOSPC;
        return -1;
    }
    return (int)syscall(SYS_fallocate, descriptor, mode, offset, bytes);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
