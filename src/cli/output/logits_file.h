/* The file of --logits. A regular file appears under its name only once it is complete. */
#ifndef SNUG_CLI_OUTPUT_LOGITS_FILE_H
#define SNUG_CLI_OUTPUT_LOGITS_FILE_H

#include "cli/cli.h"
#include "os/output_file.h"

typedef struct LogitsFile {
    const char *path; /* NULL without --logits; the functions below then do nothing */
    OsFile handle;
    bool is_standard_output;
    bool is_regular; /* written through `draft`; false for a pipe, a device or a descriptor */
    char resolved[OS_PATH_BYTES];
    OsOutputFile draft;
    int write_errno;
} LogitsFile;

/* Refuses to overwrite an input of this run or a file of any checkpoint. */
snug_status logits_file_open(LogitsFile *file, const Cli *cli, snug_error *error);
/* Returns false if the write failed, which logits_file_close then reports. */
bool logits_file_write(LogitsFile *file, const float *logits, size_t count);
/* Keeps the file if the run's `status` is SNUG_OK, the run `is_complete` and every write succeeded.
 * Returns `status`, or else the failure to write. */
snug_status logits_file_close(LogitsFile *file, Cli *cli, snug_status status, bool is_complete,
                              snug_error *error);

#endif
