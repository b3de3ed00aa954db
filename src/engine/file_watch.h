/* Notices that a model's files have changed under a session. If only the weights differ, the
 * session can reload them; any other difference means another model. A file that was only touched
 * counts as new weights, since comparing would take a second copy of them. */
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
    FileStamps loaded, seen; /* the stamps at loading, and at the last change noticed */
    double seen_at;
    uint32_t moved_count;   /* open files that were moved, deleted or replaced */
    const char *moved_path; /* the path of one such file, or NULL */
} FileWatch;

/* Checks the model's files, and overwrites `health->state` only with a worse state. */
void file_watch_check(FileWatch *watch, const Checkpoint *checkpoint, snug_session_health *health);
/* Accepts changed files for a reload. Fails if their layout differs or a writer has one open. */
snug_status file_watch_accept(FileWatch *watch, const Checkpoint *checkpoint, snug_error *error);

#endif
