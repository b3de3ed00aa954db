/* The file of --logits. A plain file appears under its name only once it is complete. */
#ifndef SNUG_CLI_LOGITS_FILE_H
#define SNUG_CLI_LOGITS_FILE_H

#include "cli/cli.h"
#include "os/output_file.h"

typedef struct LogitsFile {
    const char *path; /* NULL without --logits, and then every call does nothing */
    int descriptor;
    bool is_standard_output;
    bool is_plain; /* or else a pipe, a device or an open descriptor, which is written in place */
    char resolved[PATH_MAX];
    OutputFile draft;
    int write_errno;
} LogitsFile;

snug_status logits_file_open(LogitsFile *file, Cli *cli);
bool logits_file_write(LogitsFile *file, const float *logits, size_t count);
/* Keeps the file if `status` is SNUG_OK, the run `is_whole` and every write went through. Returns
 * the first failure. */
snug_status logits_file_close(LogitsFile *file, snug_status status, bool is_whole, Cli *cli);

#endif
