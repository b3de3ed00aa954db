#include "os/output_file.h"

#include "os/posix/handle.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DESCRIPTORS "/proc/self/fd"
#define DRAFT_ENDING ".partial"
#define MAX_LINKS 40

static int require_absent(const char *path) {
    struct stat status;
    if (lstat(path, &status) == 0) {
        return EEXIST;
    }
    return errno == ENOENT ? 0 : errno;
}

static int name_draft(const OsOutputFile *out, char draft[OS_PATH_BYTES]) {
    const int length = snprintf(draft, OS_PATH_BYTES, "%s.%d" DRAFT_ENDING, out->path, gettid());
    return length < OS_PATH_BYTES ? 0 : ENAMETOOLONG;
}

bool os_output_is_draft_suffix(const char *suffix) {
    const size_t digits = suffix[0] == '.' ? strspn(suffix + 1, "0123456789") : 0;
    return digits > 0 && strcmp(suffix + 1 + digits, DRAFT_ENDING) == 0;
}

int os_output_create_replacement(const char *path, unsigned mode, OsOutputFile *out) {
    *out = (OsOutputFile){.path = path, .handle = OS_NO_FILE, .folder = "."};
    const char *slash = strrchr(path, '/');
    if (slash) {
        snprintf(out->folder, sizeof out->folder, "%.*s", (int)(slash - path + 1), path);
    }
    /* A file without a name vanishes with its process, however that ends. */
    if (access(DESCRIPTORS, X_OK) == 0) {
        out->handle.native = open(out->folder, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    }
    if (os_file_is_open(out->handle)) {
        return 0;
    }
    const int flags = O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC;
    const int code = name_draft(out, out->draft);
    return code != 0 ? code : file_adopt(&out->handle, open(out->draft, flags, mode));
}

int os_output_create_scratch(const char *path, OsOutputFile *out) {
    return os_output_create_replacement(path, 0666, out);
}

int os_output_create(const char *path, OsOutputFile *out) {
    const int code = require_absent(path);
    return code != 0 ? code : os_output_create_scratch(path, out);
}

void os_output_temporary_path(const OsOutputFile *out, char path[OS_PATH_BYTES]) {
    if (out->draft[0]) {
        memcpy(path, out->draft, OS_PATH_BYTES);
    } else {
        snprintf(path, OS_PATH_BYTES, DESCRIPTORS "/%d", out->handle.native);
    }
}

/* Gives the finished file its final name, without replacing a file. link and renameat2 do that
 * atomically, but fail on some file systems. The last resort, a plain rename, can lose a race. */
static int rename_draft(OsOutputFile *out) {
    if (link(out->draft, out->path) == 0 ||
        renameat2(AT_FDCWD, out->draft, AT_FDCWD, out->path, RENAME_NOREPLACE) == 0) {
        return 0;
    }
    const int code = require_absent(out->path);
    return code != 0 ? code : os_path_rename(out->draft, out->path);
}

static int link_unnamed(const OsOutputFile *out, const char *name) {
    char self[OS_PATH_BYTES];
    os_output_temporary_path(out, self);
    return errno_of(linkat(AT_FDCWD, self, AT_FDCWD, name, AT_SYMLINK_FOLLOW));
}

int os_output_publish(OsOutputFile *out) {
    const int code = os_file_sync(out->handle);
    return code != 0 ? code : out->draft[0] ? rename_draft(out) : link_unnamed(out, out->path);
}

/* linkat cannot replace a file, so an O_TMPFILE file gets a temporary name and is then renamed. */
int os_output_replace(OsOutputFile *out) {
    int code = os_file_sync(out->handle);
    if (code == 0 && !out->draft[0]) {
        char draft[OS_PATH_BYTES];
        code = name_draft(out, draft);
        code = code != 0 ? code : link_unnamed(out, draft);
        if (code == 0) {
            memcpy(out->draft, draft, OS_PATH_BYTES);
        }
    }
    return code != 0 ? code : os_path_rename(out->draft, out->path);
}

void os_output_close(OsOutputFile *out) {
    (void)os_file_close(out->handle);
    if (out->draft[0]) {
        (void)os_path_remove(out->draft);
    }
}

int os_path_write_file(const char *path, const void *data, size_t bytes) {
    OsOutputFile out;
    int code = os_path_make_parents(path);
    code = code ? code : os_output_create_replacement(path, 0666, &out);
    if (code == 0) {
        code = os_file_write(out.handle, 0, data, bytes);
        code = code ? code : os_output_replace(&out);
        os_output_close(&out);
    }
    return code;
}

/* Whether `path` is a symbolic link outside /proc, whose links lead to open descriptors. */
static bool is_ordinary_link(const char *path) {
    struct stat entry;
    struct stat descriptors;
    return lstat(path, &entry) == 0 && S_ISLNK(entry.st_mode) &&
           (stat(DESCRIPTORS, &descriptors) != 0 || descriptors.st_dev != entry.st_dev);
}

int os_output_follow_links(const char *path, char resolved[OS_PATH_BYTES]) {
    if (snprintf(resolved, OS_PATH_BYTES, "%s", path) >= OS_PATH_BYTES) {
        return ENAMETOOLONG;
    }
    for (int links = 0; is_ordinary_link(resolved); links++) {
        char target[OS_PATH_BYTES] = "";
        if (links == MAX_LINKS || readlink(resolved, target, sizeof target - 1) < 0) {
            return links == MAX_LINKS ? ELOOP : errno;
        }
        const char *slash = strrchr(resolved, '/');
        const int kept = slash != NULL && target[0] != '/' ? (int)(slash - resolved) + 1 : 0;
        if (snprintf(resolved + kept, (size_t)(OS_PATH_BYTES - kept), "%s", target) >=
            OS_PATH_BYTES - kept) {
            return ENAMETOOLONG;
        }
    }
    return path[0] != '\0' ? 0 : ENOENT;
}

int os_output_open_temporary(const char *folder, OsFile *file) {
    char path[OS_PATH_BYTES];
    if (snprintf(path, sizeof path, "%s/snug-XXXXXX", folder) >= (int)sizeof path) {
        return ENAMETOOLONG;
    }
    const int code = file_adopt(file, mkostemp(path, O_CLOEXEC));
    if (code == 0) {
        (void)os_path_remove(path);
    }
    return code;
}
