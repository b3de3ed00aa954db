/* Notices that a model's files have changed under a session, and tells new weights in the same
 * layout, which the plan still suits, from another model. A file that was only touched counts as
 * new weights, since telling the two apart would take a second copy. */
#ifndef SNUG_ENGINE_FILE_WATCH_H
#define SNUG_ENGINE_FILE_WATCH_H

#include "base/hash.h"
#include "engine/model.h"

/* Hashes of the metadata of all of a checkpoint's files. */
typedef struct FileStamps {
    uint64_t contents; /* sizes, and times of modification */
    uint64_t status;   /* ctimes, which also show a write whose mtime was set back */
    uint64_t links;
} FileStamps;

/* A watch starts as all zeros, and begins with its first check. */
typedef struct FileWatch {
    bool begun, knows_layout;
    HashDigest layout;       /* hashes everything in the files but the weights */
    FileStamps loaded, seen; /* when the weights were loaded, and at the last change noticed */
    double seen_at;
    uint32_t moved_count;   /* how many open files their paths no longer lead to */
    const char *moved_path; /* one of those, or NULL */
} FileWatch;

/* Checks the files, and raises `health->state` if they are in a worse state than it says. */
void file_watch_check(FileWatch *watch, const snug_model *model, snug_session_health *health);
/* Accepts the files as they are now, before a reload. Fails if their layout has changed. */
snug_status file_watch_accept(FileWatch *watch, const snug_model *model, snug_error *error);

#endif
