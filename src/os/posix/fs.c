#include "os/fs.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define WRITE_BACK_BYTES (16u << 20)
#define ACCOUNT_BYTES 16384

static int outcome(int result) {
    return result < 0 ? errno : 0;
}

uint64_t fs_file_bytes(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? (uint64_t)status.st_size : 0;
}

bool fs_has_size(const char *path, uint64_t bytes) {
    return os_path_kind_of(path) == OS_PATH_FILE && fs_file_bytes(path) == bytes;
}

bool fs_read_link(const char *path, char *target, size_t capacity) {
    const ssize_t length = readlink(path, target, capacity);
    const bool fits = length > 0 && (size_t)length < capacity;
    target[fits ? length : 0] = '\0';
    return fits;
}

bool fs_account_home(char *path, size_t capacity) {
    char strings[ACCOUNT_BYTES];
    struct passwd account, *found;
    return getpwuid_r(getuid(), &account, strings, sizeof strings, &found) == 0 && found &&
           account.pw_dir[0] && (size_t)snprintf(path, capacity, "%s", account.pw_dir) < capacity;
}

int fs_free_bytes(const char *path, uint64_t *bytes) {
    struct statvfs disk;
    if (statvfs(path, &disk) != 0) {
        return errno;
    }
    *bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    /* Some FUSE file systems report no size at all. */
    return disk.f_blocks ? 0 : ENOTSUP;
}

bool fs_next_hole(int descriptor, uint64_t from, uint64_t *start, uint64_t *end) {
    const off_t hole = lseek(descriptor, (off_t)from, SEEK_HOLE);
    const off_t data = hole < 0 ? hole : lseek(descriptor, hole, SEEK_DATA);
    *start = (uint64_t)hole;
    *end = (uint64_t)(data < 0 ? lseek(descriptor, 0, SEEK_END) : data);
    return hole >= 0 && (off_t)*end > hole;
}

int fs_make_parents(const char *path) {
    char parent[PATH_MAX];
    if (snprintf(parent, sizeof parent, "%s", path) >= (int)sizeof parent) {
        return ENAMETOOLONG;
    }
    for (char *slash = parent; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        const int code = outcome(mkdir(parent, 0777));
        if (code != 0 && os_path_kind_of(parent) != OS_PATH_FOLDER) {
            return code == EEXIST ? ENOTDIR : code;
        }
        *slash = '/';
    }
    return 0;
}

int fs_open(const char *path, int *descriptor) {
    *descriptor = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    return outcome(*descriptor);
}

int fs_write(int descriptor, uint64_t offset, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t written =
            pwrite(descriptor, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (written > 0) {
            done += (size_t)written;
        } else if (written == 0 || errno != EINTR) {
            return written == 0 ? EIO : errno;
        }
    }
    if (offset / WRITE_BACK_BYTES == (offset + bytes) / WRITE_BACK_BYTES) {
        return 0;
    }
    const int code = outcome(
        sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE));
    return code == EIO || code == ENOSPC ? code : 0;
}

int fs_sync(int descriptor) {
    const int code = outcome(fdatasync(descriptor));
    return code == EINVAL ? 0 : code;
}

int fs_open_lock(const char *path, int *descriptor) {
    const int code = fs_open(path, descriptor);
    if (code == 0) {
        (void)fchmod(*descriptor, 0664); /* only its owner can */
    } else if (code == EACCES) {
        /* Another user's file can be locked without the right to write to it. */
        *descriptor = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    }
    return *descriptor >= 0 ? 0 : code;
}

int fs_try_lock(int descriptor) {
    return outcome(flock(descriptor, LOCK_EX | LOCK_NB));
}

void fs_sleep_ms(uint32_t milliseconds) {
    (void)poll(NULL, 0, (int)milliseconds);
}

int fs_replace(const char *path, const void *data, size_t bytes) {
    char draft[PATH_MAX];
    if (snprintf(draft, sizeof draft, "%s.%d.tmp", path, (int)gettid()) >= (int)sizeof draft) {
        return ENAMETOOLONG;
    }
    (void)fs_remove(draft);
    int descriptor = -1;
    int code = fs_make_parents(path);
    code = code ? code : fs_open(draft, &descriptor);
    if (code != 0) {
        return code;
    }
    code = fs_write(descriptor, 0, data, bytes);
    code = code ? code : fs_sync(descriptor);
    os_file_close(descriptor);
    code = code ? code : fs_rename(draft, path);
    if (code != 0) {
        (void)fs_remove(draft);
    }
    return code;
}

int fs_link(const char *target, const char *path) {
    (void)fs_remove(path);
    return outcome(symlink(target, path));
}

int fs_rename(const char *from, const char *to) {
    return outcome(rename(from, to));
}

int fs_remove(const char *path) {
    return outcome(unlink(path));
}
