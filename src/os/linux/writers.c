#include "os/writers.h"

#include <ctype.h>
#include <stdio.h>
#include <sys/stat.h>

typedef struct search {
    bool (*is_wanted)(void *user, os_file_id id);
    void *user;
    char descriptors[32]; /* the folder of one process's */
    bool found;
} search;

/* The link for a descriptor has the permissions that it was opened with. */
static bool visit_descriptor(void *user, const char *number) {
    search *state = user;
    char path[sizeof state->descriptors + 16];
    (void)snprintf(path, sizeof path, "%s/%.10s", state->descriptors, number);
    struct stat link;
    os_file_id id;
    state->found = lstat(path, &link) == 0 && (link.st_mode & S_IWUSR) != 0 &&
                   os_path_find_file(path, &id) && state->is_wanted(state->user, id);
    return !state->found;
}

static bool visit_process(void *user, const char *name) {
    search *state = user;
    if (isdigit((unsigned char)name[0])) {
        (void)snprintf(state->descriptors, sizeof state->descriptors, "/proc/%.10s/fd", name);
        (void)os_folder_list(state->descriptors, visit_descriptor, state);
    }
    return !state->found;
}

bool os_find_written_file(bool (*is_wanted)(void *user, os_file_id id), void *user) {
    search state = {.is_wanted = is_wanted, .user = user};
    (void)os_folder_list("/proc", visit_process, &state);
    return state.found;
}
