/* The part of os/file.h that needs Linux. */
#include "os/posix/handle.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* os_file_write starts writeback each time that it crosses a multiple of this. */
#define WRITEBACK_BYTES (16u << 20)

int os_file_reopen_direct(OsFile file, OsFile *direct) {
    /* The path in /proc reaches the same file even if its name has been given to another. */
    char path[40];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", file.native);
    return file_adopt(direct, open(path, O_RDONLY | O_CLOEXEC | O_DIRECT));
}

int os_file_write(OsFile file, uint64_t offset, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t written =
            pwrite(file.native, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (written > 0) {
            done += (size_t)written;
        } else if (written == 0 || errno != EINTR) {
            return written == 0 ? EIO : errno;
        }
    }
    if (offset / WRITEBACK_BYTES == (offset + bytes) / WRITEBACK_BYTES) {
        return 0;
    }
    const int code = errno_of(
        sync_file_range(file.native, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE));
    return code == EIO || code == ENOSPC ? code : 0;
}

bool os_path_find_file(const char *path, OsFileId *id) {
    struct statx raw;
    if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &raw) != 0) {
        return false;
    }
    *id = (OsFileId){makedev(raw.stx_dev_major, raw.stx_dev_minor), raw.stx_ino};
    return S_ISREG(raw.stx_mode);
}

/* The state of a search of /proc for a process that writes to a file. A lease on the file would
 * tell more, but would make the writer wait, or fail if it opens the file without blocking. */
typedef struct WriterSearch {
    bool (*matches)(void *user, OsFileId id);
    void *user;
    char folder[32]; /* /proc/PID/fd of the process being searched */
    bool found;
} WriterSearch;

/* A descriptor's link in /proc has write permission if the descriptor is open for writing. */
static bool visit_descriptor(void *user, const char *number) {
    WriterSearch *search = user;
    char path[sizeof search->folder + 16];
    (void)snprintf(path, sizeof path, "%s/%.10s", search->folder, number);
    struct stat link;
    OsFileId id;
    search->found = lstat(path, &link) == 0 && (link.st_mode & S_IWUSR) != 0 &&
                    os_path_find_file(path, &id) && search->matches(search->user, id);
    return !search->found;
}

static bool visit_process(void *user, const char *name) {
    WriterSearch *search = user;
    if (isdigit((unsigned char)name[0])) {
        (void)snprintf(search->folder, sizeof search->folder, "/proc/%.10s/fd", name);
        (void)os_folder_list(search->folder, visit_descriptor, search);
    }
    return !search->found;
}

bool os_find_written_file(bool (*matches)(void *user, OsFileId id), void *user) {
    WriterSearch search = {.matches = matches, .user = user};
    (void)os_folder_list("/proc", visit_process, &search);
    return search.found;
}
