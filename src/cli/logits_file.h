/* The file of --logits. A plain file appears under its name only once it is complete. */
#ifndef SNUG_CLI_LOGITS_FILE_H
#define SNUG_CLI_LOGITS_FILE_H

#include "cli/cli.h"
#include "os/output_file.h"

typedef struct logits_file {
    const char *path; /* NULL without --logits, and then every call does nothing */
    int descriptor;
    bool is_standard_output;
    bool is_plain; /* or else a pipe, a device or an open descriptor, which is written in place */
    char resolved[PATH_MAX];
    output_file draft;
    int write_errno;
} logits_file;

snug_status logits_file_open(logits_file *file, cli *app);
bool logits_file_write(logits_file *file, const float *logits, size_t count);
/* Keeps the file if `status` is SNUG_OK, the run `is_whole` and every write went through. Returns
 * the first failure. */
snug_status logits_file_close(logits_file *file, snug_status status, bool is_whole, cli *app);

#endif
