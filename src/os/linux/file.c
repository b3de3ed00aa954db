#include "os/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

OsPathKind os_path_kind_of(const char *path) {
    struct stat facts;
    if (stat(path, &facts) == 0) {
        if (S_ISREG(facts.st_mode)) {
            return OS_PATH_FILE;
        }
        return S_ISDIR(facts.st_mode) ? OS_PATH_FOLDER : OS_PATH_OTHER;
    }
    if (errno != ENOENT && errno != ENOTDIR && errno != ELOOP && errno != ENAMETOOLONG) {
        return OS_PATH_OTHER;
    }
    return lstat(path, &facts) == 0 ? OS_PATH_DANGLING_LINK : OS_PATH_ABSENT;
}

int os_file_open(const char *path, int *descriptor) {
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    return *descriptor < 0 ? errno : 0;
}

int os_stream_open(const char *path, int *descriptor) {
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    /* A socket has no name to open it by, and some programs give their children one. */
    if (*descriptor < 0 && errno == ENXIO && strcmp(path, "/dev/stdin") == 0) {
        *descriptor = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    }
    return *descriptor < 0 ? errno : 0;
}

int os_stream_read(int descriptor, void *out, size_t capacity, size_t *got) {
    *got = 0;
    for (ssize_t count = 1; count > 0 && *got < capacity; *got += (size_t)count) {
        count = read(descriptor, (char *)out + *got, capacity - *got);
        if (count < 0) {
            return errno;
        }
    }
    return 0;
}

int os_file_reopen_direct(int descriptor, int *direct) {
    /* Through /proc, so that it is the same file even if its name was replaced meanwhile. */
    char path[40];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    *direct = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    return *direct < 0 ? errno : 0;
}

void os_file_close(int descriptor) {
    (void)close(descriptor);
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec);
}

int os_file_describe(int descriptor, OsFileFacts *facts) {
    struct stat raw;
    if (fstat(descriptor, &raw) != 0) {
        return errno;
    }
    facts->id = (OsFileId){raw.st_dev, raw.st_ino};
    facts->size = (uint64_t)raw.st_size;
    facts->modified_ns = nanoseconds(raw.st_mtim);
    facts->changed_ns = nanoseconds(raw.st_ctim);
    facts->links = raw.st_nlink;
    facts->regular = S_ISREG(raw.st_mode);
    return 0;
}

bool os_path_find_file(const char *path, OsFileId *id) {
    struct statx raw;
    /* Without a question to the file's server, which may never answer. */
    if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &raw) != 0) {
        return false;
    }
    *id = (OsFileId){makedev(raw.stx_dev_major, raw.stx_dev_minor), raw.stx_ino};
    return S_ISREG(raw.stx_mode);
}

int os_file_read(int descriptor, uint64_t offset, void *out, size_t needed, size_t capacity,
                 size_t *got) {
    *got = 0;
    while (*got < needed) {
        const ssize_t count =
            pread(descriptor, (char *)out + *got, capacity - *got, (off_t)(offset + *got));
        if (count == 0) {
            break;
        }
        if (count > 0) {
            *got += (size_t)count;
        } else if (errno != EINTR) {
            return errno;
        }
    }
    return 0;
}

void os_file_advise(int descriptor, uint64_t offset, uint64_t bytes, OsFileAdvice advice) {
    static const int codes[] = {[OS_ADVICE_NO_READAHEAD] = POSIX_FADV_RANDOM,
                                [OS_ADVICE_NEEDED_SOON] = POSIX_FADV_WILLNEED,
                                [OS_ADVICE_DROP_CACHE] = POSIX_FADV_DONTNEED};
    (void)posix_fadvise(descriptor, (off_t)offset, (off_t)bytes, codes[advice]);
}

int os_folder_list(const char *path, bool (*visit)(void *user, const char *name), void *user) {
    DIR *listing = opendir(path);
    if (listing == NULL) {
        return errno;
    }
    for (const struct dirent *entry; (entry = readdir(listing)) != NULL;) {
        const bool is_dot = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
        if (!is_dot && !visit(user, entry->d_name)) {
            break;
        }
    }
    (void)closedir(listing);
    return 0;
}
