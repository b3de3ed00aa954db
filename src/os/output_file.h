/* A new file that appears under its name only once it is complete. Until then it is a draft. A
 * function that returns an int gives 0 or an errno value. */
#ifndef SNUG_OS_OUTPUT_FILE_H
#define SNUG_OS_OUTPUT_FILE_H

#include "os/file.h"

typedef struct OsOutputFile {
    const char *path;
    OsFile handle;
    char folder[OS_PATH_BYTES];
    char draft[OS_PATH_BYTES]; /* the draft's path; empty if the draft is a nameless file */
} OsOutputFile;

/* Gives EEXIST if anything is at `path`. The string `path` must outlive the file. */
int os_output_create(const char *path, OsOutputFile *out);
/* Creates a draft beside `path` that will never be published, so `path` may already exist. */
int os_output_create_scratch(const char *path, OsOutputFile *out);
/* Creates a draft for os_output_replace, with at most the permissions of `mode`. */
int os_output_create_replacement(const char *path, unsigned mode, OsOutputFile *out);
/* Writes a path by which the draft can be opened until it is published or closed. */
void os_output_temporary_path(const OsOutputFile *out, char path[OS_PATH_BYTES]);
/* Flushes the draft to the disk and names it. Gives EEXIST if the name has been taken meanwhile. */
int os_output_publish(OsOutputFile *out);
/* Flushes the draft to the disk and puts it in place of whatever has its name. */
int os_output_replace(OsOutputFile *out);
/* Discards the draft unless it was published. Call this only after a successful create. */
void os_output_close(OsOutputFile *out);

/* Whether a draft's path could be that of its file followed by `suffix`. */
bool os_output_is_draft_suffix(const char *suffix);

/* Finds the name that writing to `path` would reach, which need not exist yet. A link to an open
 * descriptor, such as /dev/fd/3, is not followed, because its file may have no name. */
int os_output_follow_links(const char *path, char resolved[OS_PATH_BYTES]);
/* Opens a nameless file in `folder`, which only its owner may read. */
int os_output_open_temporary(const char *folder, OsFile *file);

#endif
