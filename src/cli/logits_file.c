#include "cli/logits_file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/logits_target.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "logits are written as they lie in memory");

/* Returns an errno value. */
static int open_for_writing(LogitsFile *file, const char *path) {
    int code = file->is_standard_output ? 0 : output_file_follow_links(path, file->resolved);
    if (code != 0) {
        return code;
    }
    struct stat existing;
    bool exists = !file->is_standard_output && lstat(file->resolved, &existing) == 0;
    file->is_plain = !file->is_standard_output && (!exists || S_ISREG(existing.st_mode));
    if (!file->is_plain) {
        file->descriptor = file->is_standard_output ? dup(STDOUT_FILENO)
                                                    : open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);
        return file->descriptor < 0 ? errno : 0;
    }
    code = output_file_create_replacement(file->resolved, exists ? existing.st_mode & 0777 : 0666,
                                          &file->draft);
    file->descriptor = file->draft.descriptor;
    return code;
}

static snug_status cannot_write(const char *path, int cause, snug_error *error) {
    return CLI_FAIL(error, SNUG_FAILED, "cannot write the logits to %.800s: %s", path,
                    strerror(cause));
}

snug_status logits_file_open(LogitsFile *file, Cli *cli) {
    const char *path = cli->options.logits_path;
    *file = (LogitsFile){0};
    if (!path) {
        return SNUG_OK;
    }
    const char *named = strcmp(path, "-") == 0 ? "/dev/stdout" : path;
    TRY(logits_target_check(cli, named));
    file->is_standard_output = named != path || logits_target_is_stream(path, STDOUT_FILENO);
    if (file->is_standard_output && cli->report) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "--json and --logits cannot share standard output; give --logits a file");
    }
    if (logits_target_is_stream(named, STDERR_FILENO)) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "standard error and --logits cannot share %.800s; redirect one elsewhere",
                        named);
    }
    int code = open_for_writing(file, path);
    if (code != 0) {
        return cannot_write(path, code, &cli->error);
    }
    file->path = path;
    return SNUG_OK;
}

bool logits_file_write(LogitsFile *file, const float *logits, size_t count) {
    const char *bytes = (const char *)logits;
    struct pollfd room = {.fd = file->descriptor, .events = POLLOUT};
    for (size_t left = count * sizeof *logits; file->path && left > 0;) {
        /* A signal ends a wait in poll, also where a write would resume. */
        ssize_t written = poll(&room, 1, -1) < 0 ? -1 : write(file->descriptor, bytes, left);
        if (written < 0) {
            file->write_errno = errno;
            return false;
        }
        bytes += written;
        left -= (size_t)written;
    }
    return true;
}

snug_status logits_file_close(LogitsFile *file, snug_status status, bool is_whole, Cli *cli) {
    if (!file->path) {
        return status;
    }
    /* Ctrl-C and a reader that has seen enough both end the run, but neither is a failure. */
    const bool was_stopped =
        file->write_errno == EINTR || (file->write_errno == EPIPE && file->is_standard_output);
    int cause = was_stopped ? 0 : file->write_errno;
    if (file->is_plain) {
        if (status == SNUG_OK && !cause && is_whole) {
            cause = output_file_replace(&file->draft);
        } else if (status == SNUG_OK && !cause && !cli->report) {
            cli_note(cli, "the run was cut short, so its logits are not written to %.800s",
                     file->path);
        }
        output_file_close(&file->draft);
    } else if (close(file->descriptor) != 0 && !cause) {
        cause = errno;
    }
    return status == SNUG_OK && cause ? cannot_write(file->path, cause, &cli->error) : status;
}
