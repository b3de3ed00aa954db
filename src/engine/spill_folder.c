#include "engine/spill_folder.h"

#include "hub/environment.h"
#include "os/limits.h"
#include "os/swap_file.h"

#include <errno.h>
#include <string.h>

/* Unlike /tmp, this is meant to be on a disk. It serves users who have no home that they can write.
 */
#define SHARED_FOLDER "/var/tmp"

LongText spill_folder_nearest(LongText path) {
    while (os_path_kind_of(path.text) == OS_PATH_ABSENT) {
        char *slash = strrchr(path.text, '/');
        if (slash == NULL) {
            return (LongText){"."};
        }
        slash[slash == path.text] = '\0';
    }
    return path;
}

/* Returns why a default folder will not do, or NULL. */
static const char *check_default(LongText folder) {
    if (folder.text[0] == '\0') {
        return "there is no home folder";
    }
    const LongText existing = spill_folder_nearest(folder);
    const int code = os_swap_check_folder(existing.text);
    return code != 0                               ? strerror(code)
           : os_folder_is_in_memory(existing.text) ? "it is in memory"
                                                   : NULL;
}

static void choose_default(SpillChoice *choice) {
    const char *caches = hub_env_get("XDG_CACHE_HOME");
    const LongText own = hub_env_expand(caches != NULL ? caches : "~/.cache", "/snug");
    const char *problem = check_default(own);
    if (problem == NULL || check_default((LongText){SHARED_FOLDER}) == NULL) {
        choice->folder = problem == NULL ? own : (LongText){SHARED_FOLDER};
        return;
    }
    error_set(&choice->note, SNUG_OK,
              "the KV cache stays in memory, since neither " SHARED_FOLDER " nor the cache folder "
              "%.700s can take it (%s). Name a folder on a disk with --spill",
              own.text, problem);
}

snug_status spill_folder_choose(const char *option, SpillChoice *choice, snug_error *error) {
    *choice = (SpillChoice){0};
    if (option == NULL) {
        choose_default(choice);
    }
    if (option == NULL || strcmp(option, "none") == 0) {
        return SNUG_OK;
    }
    choice->folder = text_format("%s", option);
    const int code = option[0] == '\0' ? ENOENT
                     : strlen(option) + 1 >= sizeof choice->folder
                         ? ENAMETOOLONG
                         : os_swap_check_folder(spill_folder_nearest(choice->folder).text);
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_BAD_USAGE,
                            "the KV cache cannot spill to '%.700s': %s. Name a folder that you may "
                            "write to, or use --spill none",
                            option, strerror(code));
}
