#include "os/output_file.h"

#include "os/fs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DESCRIPTORS "/proc/self/fd"
#define MAX_LINKS 40

static int require_absent(const char *path) {
    struct stat status;
    if (lstat(path, &status) == 0) {
        return EEXIST;
    }
    return errno == ENOENT ? 0 : errno;
}

static int name_draft(const OutputFile *out, char draft[PATH_MAX]) {
    const int length = snprintf(draft, PATH_MAX, "%s.%d.partial", out->path, gettid());
    return length < PATH_MAX ? 0 : ENAMETOOLONG;
}

int output_file_create_replacement(const char *path, unsigned mode, OutputFile *out) {
    *out = (OutputFile){.path = path, .descriptor = -1, .folder = "."};
    const char *slash = strrchr(path, '/');
    if (slash) {
        snprintf(out->folder, sizeof out->folder, "%.*s", (int)(slash - path + 1), path);
    }
    /* A file without a name vanishes with its process, however that ends. */
    if (access(DESCRIPTORS, X_OK) == 0) {
        out->descriptor = open(out->folder, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    }
    if (out->descriptor >= 0) {
        return 0;
    }
    const int code = name_draft(out, out->draft);
    if (code != 0) {
        return code;
    }
    out->descriptor = open(out->draft, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    return out->descriptor < 0 ? errno : 0;
}

int output_file_create_scratch(const char *path, OutputFile *out) {
    return output_file_create_replacement(path, 0666, out);
}

int output_file_create(const char *path, OutputFile *out) {
    const int code = require_absent(path);
    return code != 0 ? code : output_file_create_scratch(path, out);
}

void output_file_draft_path(const OutputFile *out, char path[PATH_MAX]) {
    if (out->draft[0]) {
        memcpy(path, out->draft, PATH_MAX);
    } else {
        snprintf(path, PATH_MAX, DESCRIPTORS "/%d", out->descriptor);
    }
}

/* Each way fails on some network or FUSE file system; only the last can lose a race. */
static int rename_draft(OutputFile *out) {
    if (link(out->draft, out->path) == 0) {
        return 0;
    }
    if (renameat2(AT_FDCWD, out->draft, AT_FDCWD, out->path, RENAME_NOREPLACE) == 0) {
        return 0;
    }
    const int code = require_absent(out->path);
    return code != 0 ? code : fs_rename(out->draft, out->path);
}

static int link_unnamed(const OutputFile *out, const char *name) {
    char self[PATH_MAX];
    output_file_draft_path(out, self);
    return linkat(AT_FDCWD, self, AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0 ? 0 : errno;
}

int output_file_publish(OutputFile *out) {
    const int code = fs_sync(out->descriptor);
    if (code != 0 || out->draft[0]) {
        return code != 0 ? code : rename_draft(out);
    }
    return link_unnamed(out, out->path);
}

/* A link cannot replace a file, so a file without a name first gets that of a draft. */
int output_file_replace(OutputFile *out) {
    int code = fs_sync(out->descriptor);
    if (code == 0 && !out->draft[0]) {
        char draft[PATH_MAX];
        code = name_draft(out, draft);
        code = code != 0 ? code : link_unnamed(out, draft);
        if (code == 0) {
            memcpy(out->draft, draft, PATH_MAX);
        }
    }
    return code != 0 ? code : fs_rename(out->draft, out->path);
}

void output_file_close(OutputFile *out) {
    os_file_close(out->descriptor);
    if (out->draft[0]) {
        (void)fs_remove(out->draft);
    }
}

static bool is_ordinary_link(const char *path) {
    struct stat entry;
    struct stat descriptors;
    return lstat(path, &entry) == 0 && S_ISLNK(entry.st_mode) &&
           (stat(DESCRIPTORS, &descriptors) != 0 || descriptors.st_dev != entry.st_dev);
}

int output_file_follow_links(const char *path, char resolved[PATH_MAX]) {
    if (snprintf(resolved, PATH_MAX, "%s", path) >= PATH_MAX) {
        return ENAMETOOLONG;
    }
    for (int links = 0; is_ordinary_link(resolved); links++) {
        char target[PATH_MAX] = "";
        if (links == MAX_LINKS || readlink(resolved, target, sizeof target - 1) < 0) {
            return links == MAX_LINKS ? ELOOP : errno;
        }
        const char *slash = strrchr(resolved, '/');
        const int kept = slash != NULL && target[0] != '/' ? (int)(slash - resolved) + 1 : 0;
        if (snprintf(resolved + kept, (size_t)(PATH_MAX - kept), "%s", target) >= PATH_MAX - kept) {
            return ENAMETOOLONG;
        }
    }
    return path[0] != '\0' ? 0 : ENOENT;
}

int output_file_open_temporary(const char *folder, int *descriptor) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/snug-XXXXXX", folder) >= (int)sizeof path) {
        return ENAMETOOLONG;
    }
    *descriptor = mkostemp(path, O_CLOEXEC);
    if (*descriptor < 0) {
        return errno;
    }
    (void)fs_remove(path);
    return 0;
}
