/* The portable part of os/file.h. */
#include "os/posix/handle.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define ACCOUNT_BYTES 16384

_Static_assert(OS_PATH_BYTES >= PATH_MAX, "realpath writes up to PATH_MAX bytes");

int os_file_open(const char *path, OsFile *file) {
    return file_adopt(file, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
}

static int open_or_create(const char *path, mode_t mode, OsFile *file) {
    return file_adopt(file, open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, mode));
}

int os_file_open_writable(const char *path, OsFile *file) {
    return open_or_create(path, 0666, file);
}

int os_file_open_private(const char *path, OsFile *file) {
    return open_or_create(path, 0600, file);
}

int os_file_close(OsFile file) {
    return os_file_is_open(file) ? errno_of(close(file.native)) : 0;
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec);
}

/* `result` is that of the stat call which filled `raw`. */
static int convert_stat(int result, const struct stat *raw, OsFileInfo *facts) {
    if (result != 0) {
        return errno;
    }
    *facts = (OsFileInfo){.id = {raw->st_dev, raw->st_ino},
                          .size = (uint64_t)raw->st_size,
                          .modified_ns = nanoseconds(raw->st_mtim),
                          .changed_ns = nanoseconds(raw->st_ctim),
                          .links = raw->st_nlink,
                          .permissions = raw->st_mode & 0777,
                          .is_regular = S_ISREG(raw->st_mode),
                          .is_folder = S_ISDIR(raw->st_mode),
                          .is_device = S_ISCHR(raw->st_mode)};
    return 0;
}

int os_file_describe(OsFile file, OsFileInfo *facts) {
    struct stat raw;
    return convert_stat(fstat(file.native, &raw), &raw, facts);
}

int os_file_read(OsFile file, uint64_t offset, void *out, size_t needed, size_t capacity,
                 size_t *got) {
    *got = 0;
    while (*got < needed) {
        const ssize_t count =
            pread(file.native, (char *)out + *got, capacity - *got, (off_t)(offset + *got));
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

int os_file_sync(OsFile file) {
    const int code = errno_of(fdatasync(file.native));
    return code == EINVAL ? 0 : code; /* EINVAL: this kind of file cannot be synced */
}

void os_file_advise(OsFile file, uint64_t offset, uint64_t bytes, OsFileAdvice advice) {
    static const int codes[] = {[OS_ADVICE_NO_READAHEAD] = POSIX_FADV_RANDOM,
                                [OS_ADVICE_NEEDED_SOON] = POSIX_FADV_WILLNEED,
                                [OS_ADVICE_DROP_CACHE] = POSIX_FADV_DONTNEED};
    (void)posix_fadvise(file.native, (off_t)offset, (off_t)bytes, codes[advice]);
}

bool os_file_next_hole(OsFile file, uint64_t from, uint64_t *start, uint64_t *end) {
    const off_t hole = lseek(file.native, (off_t)from, SEEK_HOLE);
    const off_t data = hole < 0 ? hole : lseek(file.native, hole, SEEK_DATA);
    *start = (uint64_t)hole;
    *end = (uint64_t)(data < 0 ? lseek(file.native, 0, SEEK_END) : data);
    return hole >= 0 && (off_t)*end > hole;
}

int os_file_open_lock(const char *path, OsFile *file) {
    const int code = os_file_open_writable(path, file);
    if (code == 0) {
        (void)fchmod(file->native, 0664); /* fails unless this user owns the file */
    } else if (code == EACCES) {
        /* Another user's file can be locked without the right to write to it. */
        file->native = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    }
    return os_file_is_open(*file) ? 0 : code;
}

int os_file_try_lock(OsFile file) {
    return errno_of(flock(file.native, LOCK_EX | LOCK_NB));
}

int os_stream_open(const char *path, OsFile *file) {
    const int code = file_adopt(file, open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY));
    /* Some programs give their children a socket as standard input, and open fails on a socket. */
    return code == ENXIO && strcmp(path, "/dev/stdin") == 0
               ? file_adopt(file, fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0))
               : code;
}

int os_stream_open_output(const char *path, OsFile *file) {
    return file_adopt(file, open(path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOCTTY));
}

int os_stream_read(OsFile file, void *out, size_t capacity, size_t *got) {
    *got = 0;
    for (ssize_t count = 1; count > 0 && *got < capacity; *got += (size_t)count) {
        count = read(file.native, (char *)out + *got, capacity - *got);
        if (count < 0) {
            return errno;
        }
    }
    return 0;
}

int os_stream_write(OsFile file, const void *data, size_t bytes) {
    struct pollfd room = {.fd = file.native, .events = POLLOUT};
    for (size_t done = 0; done < bytes;) {
        /* A signal always ends a wait in poll, whereas SA_RESTART resumes a wait in write. */
        const ssize_t count = poll(&room, 1, -1) < 0
                                  ? -1
                                  : write(file.native, (const char *)data + done, bytes - done);
        if (count < 0) {
            return errno;
        }
        done += (size_t)count;
    }
    return 0;
}

int os_path_describe(const char *path, bool follow_links, OsFileInfo *facts) {
    struct stat raw;
    return convert_stat(follow_links ? stat(path, &raw) : lstat(path, &raw), &raw, facts);
}

OsPathKind os_path_kind_of(const char *path) {
    OsFileInfo facts = {0};
    const int code = os_path_describe(path, true, &facts);
    if (code == ENOENT || code == ENOTDIR || code == ELOOP || code == ENAMETOOLONG) {
        return os_path_describe(path, false, &facts) == 0 ? OS_PATH_DANGLING_LINK : OS_PATH_ABSENT;
    }
    return facts.is_regular ? OS_PATH_FILE : facts.is_folder ? OS_PATH_FOLDER : OS_PATH_OTHER;
}

uint64_t os_path_file_bytes(const char *path) {
    OsFileInfo facts = {0};
    return os_path_describe(path, true, &facts) == 0 && facts.is_regular ? facts.size : 0;
}

int os_path_resolve(const char *path, char resolved[OS_PATH_BYTES]) {
    return realpath(path, resolved) != NULL ? 0 : errno;
}

bool os_path_read_link(const char *path, char *target, size_t capacity) {
    const ssize_t length = readlink(path, target, capacity);
    const bool fits = length > 0 && (size_t)length < capacity;
    target[fits ? length : 0] = '\0';
    return fits;
}

bool os_path_expand_home(const char *path, char expanded[OS_PATH_BYTES]) {
    const bool is_at_home = path[0] == '~' && (path[1] == '/' || path[1] == '\0');
    const char *home = is_at_home ? getenv("HOME") : "";
    char strings[ACCOUNT_BYTES];
    struct passwd account, *found;
    /* A service or a cron job may have no HOME. */
    if (is_at_home && (home == NULL || home[0] == '\0')) {
        if (getpwuid_r(getuid(), &account, strings, sizeof strings, &found) != 0 || found == NULL ||
            account.pw_dir[0] == '\0') {
            return false;
        }
        home = account.pw_dir;
    }
    return snprintf(expanded, OS_PATH_BYTES, "%s%s", home, path + is_at_home) < OS_PATH_BYTES;
}

int os_path_free_bytes(const char *path, uint64_t *bytes) {
    struct statvfs disk;
    if (statvfs(path, &disk) != 0) {
        return errno;
    }
    *bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    /* Some FUSE file systems report no size at all. */
    return disk.f_blocks ? 0 : ENOTSUP;
}

static int make_folder(const char *path, mode_t mode) {
    const int code = errno_of(mkdir(path, mode));
    return code == 0 || os_path_kind_of(path) == OS_PATH_FOLDER ? 0
           : code == EEXIST                                     ? ENOTDIR
                                                                : code;
}

int os_path_make_parents(const char *path) {
    char parent[OS_PATH_BYTES];
    if (snprintf(parent, sizeof parent, "%s", path) >= (int)sizeof parent) {
        return ENAMETOOLONG;
    }
    for (char *slash = parent; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        const int code = make_folder(parent, 0777);
        if (code != 0) {
            return code;
        }
        *slash = '/';
    }
    return 0;
}

int os_path_make_private_folder(const char *path) {
    const int code = make_folder(path, 0700);
    if (code != ENOENT) {
        return code;
    }
    const int above = os_path_make_parents(path);
    return above != 0 ? above : make_folder(path, 0700);
}

int os_path_set_modified(const char *path, int64_t modified_ns) {
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT},
                                     {modified_ns / 1000000000, modified_ns % 1000000000}};
    return errno_of(utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW));
}

int os_path_link(const char *target, const char *path) {
    (void)unlink(path);
    return errno_of(symlink(target, path));
}

int os_path_rename(const char *from, const char *to) {
    return errno_of(rename(from, to));
}

int os_path_remove(const char *path) {
    return errno_of(remove(path));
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
