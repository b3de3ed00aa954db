/* Notices that a model's files have changed under a session, and whether its plan still suits them.
 * A touch looks like new weights, since telling them apart would take a second copy. */
#ifndef SNUG_ENGINE_FILE_WATCH_H
#define SNUG_ENGINE_FILE_WATCH_H

#include "base/hash.h"
#include "engine/model.h"

/* Each is folded over all the files. */
typedef struct FileStamps {
    uint64_t contents; /* sizes, and times of modification */
    uint64_t status;   /* times of change, which also show a write whose time was set back */
    uint64_t links;
} FileStamps;

/* Starts as zeros. */
typedef struct FileWatch {
    bool begun, knows_layout;
    HashDigest layout; /* of all that describes the model: everything but the weights */
    FileStamps loaded, seen;
    double seen_at;
    uint32_t moved_count;   /* of files that their paths no longer lead to */
    const char *moved_path; /* one of those, or NULL */
} FileWatch;

/* Makes `health` worse if the files are. */
void file_watch_check(FileWatch *watch, const snug_model *model, snug_session_health *health);
/* For weights that are about to be loaded again. Fails unless the layout is the same. */
snug_status file_watch_accept(FileWatch *watch, const snug_model *model, snug_error *error);

#endif
