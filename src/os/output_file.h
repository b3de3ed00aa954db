/* A new file that gets its name only once it is whole, and in place of another only where that is
 * asked for. Functions that can fail return an errno value. */
#ifndef SNUG_OS_OUTPUT_FILE_H
#define SNUG_OS_OUTPUT_FILE_H

#include <limits.h>

typedef struct OutputFile {
    const char *path;
    int descriptor;
    char folder[PATH_MAX];
    char draft[PATH_MAX]; /* its name until then; empty where the file system needs none */
} OutputFile;

/* EEXIST if anything is at `path`, which must outlive the file. */
int output_file_create(const char *path, OutputFile *out);
/* One that is never published, so `path` may be taken. */
int output_file_create_scratch(const char *path, OutputFile *out);
/* One for output_file_replace, with at most the permissions of `mode`. */
int output_file_create_replacement(const char *path, unsigned mode, OutputFile *out);
/* A path that opens the file until it is published or closed. */
void output_file_draft_path(const OutputFile *out, char path[PATH_MAX]);
/* Flushes the file to the disk and names it. EEXIST if the name has been taken meanwhile. */
int output_file_publish(OutputFile *out);
/* Flushes the file to the disk and puts it in place of whatever has its name. */
int output_file_replace(OutputFile *out);
/* Discards the file unless it was published. Call it only after a successful create. */
void output_file_close(OutputFile *out);

/* The name that writing to `path` would reach, which need not exist yet. A link to an open
 * descriptor, such as /dev/fd/3, is not followed: its file may have no name. */
int output_file_follow_links(const char *path, char resolved[PATH_MAX]);
/* Opens a file in `folder` that has no name, and that only its owner may read. */
int output_file_open_temporary(const char *folder, int *descriptor);

#endif
