#include "os/writers.h"

#include <ctype.h>
#include <stdio.h>
#include <sys/stat.h>

typedef struct Search {
    bool (*is_wanted)(void *user, OsFileId id);
    void *user;
    char descriptors[32]; /* the folder of one process's */
    bool found;
} Search;

/* The link for a descriptor has the permissions that it was opened with. */
static bool visit_descriptor(void *user, const char *number) {
    Search *search = user;
    char path[sizeof search->descriptors + 16];
    (void)snprintf(path, sizeof path, "%s/%.10s", search->descriptors, number);
    struct stat link;
    OsFileId id;
    search->found = lstat(path, &link) == 0 && (link.st_mode & S_IWUSR) != 0 &&
                    os_path_find_file(path, &id) && search->is_wanted(search->user, id);
    return !search->found;
}

static bool visit_process(void *user, const char *name) {
    Search *search = user;
    if (isdigit((unsigned char)name[0])) {
        (void)snprintf(search->descriptors, sizeof search->descriptors, "/proc/%.10s/fd", name);
        (void)os_folder_list(search->descriptors, visit_descriptor, search);
    }
    return !search->found;
}

bool os_find_written_file(bool (*is_wanted)(void *user, OsFileId id), void *user) {
    Search search = {.is_wanted = is_wanted, .user = user};
    (void)os_folder_list("/proc", visit_process, &search);
    return search.found;
}
