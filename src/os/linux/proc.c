#include "os/linux/proc.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LINE_BYTES (2 * OS_PATH_BYTES)
#define SHORT_LINE_BYTES 128

static FILE *open_in(const char *folder, const char *name) {
    char path[OS_PATH_BYTES];
    const int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Reads a line without its newline. A line that is too long, such as an overlay mount's, is cut. */
static bool next_line(FILE *stream, char *line, size_t capacity) {
    if (!fgets(line, (int)capacity, stream)) {
        return false;
    }
    const size_t length = strcspn(line, "\n");
    for (int byte = (unsigned char)line[length]; byte != '\n' && byte != EOF;) {
        byte = fgetc(stream);
    }
    line[length] = '\0';
    return true;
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
    FILE *stream = open_in(folder, name);
    if (!stream) {
        return false;
    }
    bool found = false;
    while (!found && next_line(stream, line, capacity)) {
        found = strncmp(line, key, strlen(key)) == 0;
    }
    (void)fclose(stream);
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
    FILE *stream = open_in(root, "proc/self/cgroup");
    if (!stream) {
        return 0;
    }
    int version = 0;
    char line[OS_PATH_BYTES];
    while (version != 1 && next_line(stream, line, sizeof line)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        const bool unified = rest && *controllers == '\0';
        if (unified || (rest && list_has(controllers, controller))) {
            version = unified ? 2 : 1;
            memcpy(path, rest, strlen(rest) + 1);
        }
    }
    (void)fclose(stream);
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
    FILE *stream = cgroup->version ? open_in(root, "proc/self/mountinfo") : NULL;
    if (!stream) {
        return false;
    }
    /* The last mount that holds this process's cgroup wins, since it may cover an earlier one. If
     * none holds it, as when a container's namespace and mount disagree, the top cgroup of the last
     * mount is used. */
    bool found = false, exact = false;
    char line[LINE_BYTES];
    CgroupMount mount;
    while (next_line(stream, line, sizeof line)) {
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
    (void)fclose(stream);
    return found;
}

bool cgroup_ascend(Cgroup *cgroup) {
    char *slash = strrchr(cgroup->folder + cgroup->mount_length, '/');
    if (slash) {
        *slash = '\0';
    }
    return slash != NULL;
}
