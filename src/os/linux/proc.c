#include "os/linux/proc.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LINE_BYTES (2 * OS_PATH_BYTES)
#define SHORT_LINE_BYTES 128

/* The machine is sampled while passes run, and stdio would allocate from the heap for each file. */
typedef struct LineReader {
    int file;
    size_t next, end;
    char buffer[4096];
} LineReader;

static bool open_in(LineReader *reader, const char *folder, const char *name) {
    char path[OS_PATH_BYTES];
    const int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    reader->file = length < (int)sizeof path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    reader->next = reader->end = 0;
    return reader->file >= 0;
}

static int next_byte(LineReader *reader) {
    if (reader->next == reader->end) {
        const ssize_t got = read(reader->file, reader->buffer, sizeof reader->buffer);
        reader->next = 0;
        reader->end = got > 0 ? (size_t)got : 0;
    }
    return reader->next < reader->end ? (unsigned char)reader->buffer[reader->next++] : EOF;
}

/* Reads a line without its newline. A line that is too long, such as an overlay mount's, is cut. */
static bool next_line(LineReader *reader, char *line, size_t capacity) {
    size_t length = 0;
    int byte;
    while ((byte = next_byte(reader)) != '\n' && byte != EOF) {
        line[length] = (char)byte;
        length += length + 1 < capacity;
    }
    line[length] = '\0';
    return byte != EOF || length > 0;
}

static uint64_t parse_number(const char *text, uint64_t fallback) {
    text += strspn(text, " \t");
    if (!isdigit((unsigned char)*text)) {
        return fallback;
    }
    char *unit;
    const uint64_t number = strtoull(text, &unit, 10);
    return strcmp(unit, " kB") == 0 ? number * 1024 : number;
}

/* Reads the first line that starts with `key`. */
static bool find_line(const char *folder, const char *name, const char *key, char *line,
                      size_t capacity) {
    LineReader reader;
    if (!open_in(&reader, folder, name)) {
        return false;
    }
    bool found = false;
    while (!found && next_line(&reader, line, capacity)) {
        found = strncmp(line, key, strlen(key)) == 0;
    }
    (void)close(reader.file);
    return found;
}

bool proc_line(const char *folder, const char *name, char *line, size_t capacity) {
    return find_line(folder, name, "", line, capacity);
}

uint64_t proc_number(const char *folder, const char *name, const char *key, uint64_t fallback) {
    char line[SHORT_LINE_BYTES];
    const bool found = find_line(folder, name, key, line, sizeof line);
    return found ? parse_number(line + strlen(key), fallback) : fallback;
}

uint64_t proc_kstat(const char *folder, const char *name, const char *key) {
    char line[SHORT_LINE_BYTES];
    const char *last_column =
        find_line(folder, name, key, line, sizeof line) ? strrchr(line, ' ') : NULL;
    return last_column ? parse_number(last_column, 0) : 0;
}

static bool list_has(char *list, const char *word) {
    while (list) {
        if (strcmp(strsep(&list, ","), word) == 0) {
            return true;
        }
    }
    return false;
}

/* Writes the path of this process's cgroup for `controller`, and returns the hierarchy's version,
 * or 0 if there is none. If both versions are listed, version 1 has the controller. */
static int read_membership(const char *root, const char *controller, char path[OS_PATH_BYTES]) {
    LineReader reader;
    if (!open_in(&reader, root, "proc/self/cgroup")) {
        return 0;
    }
    int version = 0;
    char line[OS_PATH_BYTES];
    while (version != 1 && next_line(&reader, line, sizeof line)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        const bool unified = rest && *controllers == '\0';
        if (unified || (rest && list_has(controllers, controller))) {
            version = unified ? 2 : 1;
            memcpy(path, rest, strlen(rest) + 1);
        }
    }
    (void)close(reader.file);
    return version;
}

/* mountinfo writes a space as \040. */
static char *unescape(char *text) {
    char *out = text;
    for (const char *in = text; *in; in++) {
        if (*in == '\\' && strspn(in + 1, "01234567") >= 3) {
            *out++ = (char)((in[1] - '0') * 64 + (in[2] - '0') * 8 + (in[3] - '0'));
            in += 3;
        } else {
            *out++ = *in;
        }
    }
    *out = '\0';
    return text;
}

typedef struct CgroupMount {
    const char *top; /* the cgroup that is mounted at `point` */
    const char *point;
} CgroupMount;

/* A line of mountinfo reads "id parent device top point options... - type source options". */
static bool parse_mount(char *line, int version, const char *controller, CgroupMount *mount) {
    char *tail = strstr(line, " - ");
    if (!tail) {
        return false;
    }
    tail += strlen(" - ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    if (strcmp(type, version == 2 ? "cgroup2" : "cgroup") != 0 ||
        (version == 1 && !list_has(tail, controller))) {
        return false;
    }
    for (int skipped = 0; skipped < 3; skipped++) {
        strsep(&line, " ");
    }
    char *top = strsep(&line, " "), *point = strsep(&line, " ");
    if (point) {
        *mount = (CgroupMount){unescape(top), unescape(point)};
    }
    return point != NULL;
}

/* Returns the part of the cgroup `path` that lies below `top`, or NULL if it is outside `top`. */
static const char *path_below(const char *path, const char *top) {
    const size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    if (strncmp(path, top, length) != 0) {
        return NULL;
    }
    const char *rest = strcmp(path + length, "/") == 0 ? "" : path + length;
    const bool climbs = strcmp(rest, "/..") == 0 || strncmp(rest, "/../", 4) == 0;
    return (*rest == '\0' || *rest == '/') && !climbs ? rest : NULL;
}

bool cgroup_find(const char *root, const char *controller, Cgroup *cgroup) {
    char path[OS_PATH_BYTES];
    cgroup->version = read_membership(root, controller, path);
    LineReader reader;
    if (!cgroup->version || !open_in(&reader, root, "proc/self/mountinfo")) {
        return false;
    }
    /* The last mount that holds this process's cgroup wins, since it may cover an earlier one. If
     * none holds it, as when a container's namespace and mount disagree, the top cgroup of the last
     * mount is used. */
    bool found = false, exact = false;
    char line[LINE_BYTES];
    CgroupMount mount;
    while (next_line(&reader, line, sizeof line)) {
        if (!parse_mount(line, cgroup->version, controller, &mount)) {
            continue;
        }
        const char *below = path_below(path, mount.top);
        if (below || !exact) {
            exact = below != NULL;
            cgroup->mount_length = strlen(root) + strlen(mount.point);
            found = snprintf(cgroup->folder, sizeof cgroup->folder, "%s%s%s", root, mount.point,
                             below ? below : "") < (int)sizeof cgroup->folder;
        }
    }
    (void)close(reader.file);
    return found;
}

bool cgroup_ascend(Cgroup *cgroup) {
    char *slash = strrchr(cgroup->folder + cgroup->mount_length, '/');
    if (slash) {
        *slash = '\0';
    }
    return slash != NULL;
}
