/* The prompt cache's folder: the names of its files, their total size, and which are evicted.
 *
 * Several processes may share it. Each adds and evicts files only while it holds the lock file,
 * which also records the total, so that the folder is listed only to evict or after a crash. A
 * file's time of modification is its time of last use. Files with other names are left alone. */
#ifndef SNUG_KV_PROMPT_FOLDER_H
#define SNUG_KV_PROMPT_FOLDER_H

#include "base/error.h"
#include "os/file.h"

typedef struct EntryName {
    uint8_t bytes[16];
} EntryName;

typedef struct PromptFolder {
    char path[OS_PATH_BYTES - 128]; /* leaves room for the names of files */
    uint64_t limit_bytes;
    bool is_in_memory;
    bool is_contended; /* the last wait for the lock was in vain, so the next does not wait */
    OsFile lock;       /* open only while it is held */
    uint64_t used_bytes;
} PromptFolder;

/* Creates the folder if need be, checks that it can be written, and evicts down to the limit. */
snug_status prompt_folder_open(PromptFolder *folder, const char *path, uint64_t limit_bytes,
                               snug_error *error);

void prompt_folder_entry_path(const PromptFolder *folder, EntryName name, char path[OS_PATH_BYTES]);
/* What a file of this size counts against the limit. */
uint64_t prompt_folder_cost(uint64_t file_bytes);
/* The present, as a time of last use. */
int64_t prompt_folder_now(void);

/* Returns 0 or an errno value, which is EWOULDBLOCK if another process keeps the lock too long. */
int prompt_folder_lock(PromptFolder *folder);
void prompt_folder_unlock(PromptFolder *folder);

/* ---- With the lock held. Add the cost of each new file to `used_bytes`. ---- */

/* The most that the folder may hold now. That is below the limit if its disk is nearly full. */
uint64_t prompt_folder_capacity(const PromptFolder *folder);
/* Removes whatever has an entry's name. `cost` is what that entry counts for while it is whole. */
void prompt_folder_remove(PromptFolder *folder, EntryName name, uint64_t cost);
/* Evicts until at most `most_bytes` are used, but only files last used before `before_ns`. */
void prompt_folder_evict(PromptFolder *folder, uint64_t most_bytes, int64_t before_ns);

#endif
