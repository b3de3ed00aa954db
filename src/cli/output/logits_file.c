#include "cli/output/logits_file.h"

#include "base/size.h"
#include "base/text_view.h"
#include "os/terminal.h"

#include <errno.h>
#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "logits are written as they lie in memory");

/* The folder levels to search. A checkpoint has statistics and templates in subfolders. */
enum { CHECKPOINT_DEPTH = 2 };
enum { SAMPLED_VALUES = 256 };

typedef union FileStart {
    float values[SAMPLED_VALUES];
    char text[SAMPLED_VALUES * sizeof(float) + 1];
} FileStart;

static bool path_names_file(const char *path, OsFileId id) {
    OsFileInfo facts;
    return path && os_path_describe(path, true, &facts) == 0 && os_file_id_equals(facts.id, id);
}

/* Whether `path` leads to the file or pipe behind `stream`. A device can be shared, so it does not
 * count. */
static bool path_names_stream(const char *path, FILE *stream) {
    OsFileInfo facts;
    return os_file_describe(os_stdio_file(stream), &facts) == 0 && !facts.is_device &&
           path_names_file(path, facts.id);
}

/* Guesses whether a file holds logits. Other data, read as floats, is far smaller or larger. */
static bool holds_logits(const FileStart *start, uint64_t file_bytes) {
    for (size_t i = 0; i < SAMPLED_VALUES; i++) {
        const float value = start->values[i], magnitude = fabsf(value);
        const bool is_suppressed = value < -1e30f;
        if (value != 0 && !is_suppressed && (magnitude < 1e-20f || magnitude > 1e9f)) {
            return false;
        }
    }
    return file_bytes % sizeof(float) == 0;
}

static bool starts_like_model_file(const char *text) {
    const char *const *magics =
        STRING_LIST("GGUF", "PWRI", "PK\3\4", "\x80\2", "\x80\3", "\x80\4", "\x80\5", "lmgg",
                    "fmgg", "tjgg", "#version", "\n\x0e\n", "{");
    const bool is_safetensors = text[7] == '\0' && text[8] == '{';
    return is_safetensors || matches_any(text + strspn(text, "\xef\xbb\xbf"), starts_with, magics);
}

static void folder_of(const char *path, char folder[OS_PATH_BYTES]) {
    const char *slash = strrchr(path, '/');
    snprintf(folder, OS_PATH_BYTES, "%.*s", slash ? (int)(slash - path) + 1 : 2,
             slash ? path : "./");
}

/* Whether `path` is beside a config.json, or in the blobs folder of Hugging Face or Ollama. */
static bool is_in_checkpoint(const char *path) {
    char folder[OS_PATH_BYTES], config[OS_PATH_BYTES + sizeof "config.json"];
    folder_of(path, folder);
    snprintf(config, sizeof config, "%sconfig.json", folder);
    return ends_caseless(folder, "/blobs/") ||
           os_path_describe(config, true, &(OsFileInfo){0}) == 0;
}

typedef struct FileSearch {
    const char *folder;
    OsFileId target;
    int depth; /* levels of folders to search, including `folder` */
    bool found;
} FileSearch;

static bool search_entry(void *user, const char *name) {
    FileSearch *search = user;
    char path[2 * OS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", search->folder, name);
    FileSearch below = {path, search->target, search->depth - 1, false};
    if (below.depth > 0) {
        (void)os_folder_list(path, search_entry, &below);
    }
    search->found = below.found || path_names_file(path, search->target);
    return !search->found;
}

/* Whether `target` is the model's GGUF file or, for another format, is in the model's folder. */
static bool model_has_file(const snug_model *model, OsFileId target) {
    if (!model) {
        return false;
    }
    const snug_model_info *info = snug_model_describe(model);
    const bool is_folder = os_path_kind_of(info->path) == OS_PATH_FOLDER;
    if (!is_folder && strcmp(info->format, "gguf") == 0) {
        return path_names_file(info->path, target);
    }
    char parent[OS_PATH_BYTES];
    folder_of(info->path, parent);
    FileSearch search = {is_folder ? info->path : parent, target, CHECKPOINT_DEPTH, false};
    (void)os_folder_list(search.folder, search_entry, &search);
    return search.found;
}

/* Whether the file seems to belong to any model. One that is empty or holds logits never does. */
static bool is_model_file(const Cli *cli, const char *path, const OsFileInfo *facts) {
    FileStart start = {0};
    size_t got = 0;
    OsFile file;
    if (os_file_open(path, &file) == 0) {
        (void)os_file_read(file, 0, start.text, sizeof start.values, sizeof start.values, &got);
        (void)os_file_close(file);
    }
    if (facts->size == 0 || (got > 0 && holds_logits(&start, facts->size))) {
        return false;
    }
    char resolved[OS_PATH_BYTES];
    return starts_like_model_file(start.text) || is_in_checkpoint(path) ||
           (os_path_resolve(path, resolved) == 0 && is_in_checkpoint(resolved)) ||
           model_has_file(cli->model, facts->id) || model_has_file(cli->draft_model, facts->id);
}

static snug_status check_overwrite(const Cli *cli, const char *path, snug_error *error) {
    OsFileInfo facts;
    if (os_path_describe(path, true, &facts) != 0 || !facts.is_regular) {
        return SNUG_OK;
    }
    if (path_names_file(cli->options.prompt_file, facts.id) || path_names_stream(path, stdin)) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                             "--logits would overwrite the input %.800s; choose another name",
                             path);
    }
    if (is_model_file(cli, path, &facts)) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                             "--logits would overwrite %.800s, which holds no logits and looks "
                             "like a file of a model; choose another name",
                             path);
    }
    return SNUG_OK;
}

/* Returns 0 or an errno value. */
static int open_path(LogitsFile *file, const char *path) {
    int code = os_output_follow_links(path, file->resolved);
    if (code != 0) {
        return code;
    }
    OsFileInfo existing;
    const bool exists = os_path_describe(file->resolved, false, &existing) == 0;
    file->is_regular = !exists || existing.is_regular;
    if (!file->is_regular) {
        return os_stream_open_output(path, &file->handle);
    }
    code = os_output_create_replacement(file->resolved, exists ? existing.permissions : 0666,
                                        &file->draft);
    file->handle = file->draft.handle;
    return code;
}

static snug_status check_write(const char *path, int code, snug_error *error) {
    return code == 0 ? SNUG_OK
                     : FAIL_VERBATIM(error, SNUG_FAILED, "cannot write the logits to %.800s: %s",
                                     path, strerror(code));
}

snug_status logits_file_open(LogitsFile *file, const Cli *cli, snug_error *error) {
    const char *path = cli->options.logits_path;
    *file = (LogitsFile){.path = path, .handle = os_stdio_file(stdout)};
    if (!path) {
        return SNUG_OK;
    }
    const char *target = strcmp(path, "-") == 0 ? "/dev/stdout" : path;
    TRY(check_overwrite(cli, target, error));
    file->is_standard_output = target != path || path_names_stream(path, stdout);
    if (file->is_standard_output && cli->json) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "--json and --logits cannot share standard output; give --logits a file");
    }
    if (path_names_stream(target, stderr)) {
        return FAIL_VERBATIM(
            error, SNUG_BAD_USAGE,
            "standard error and --logits cannot share %.800s; redirect one elsewhere", target);
    }
    return file->is_standard_output ? SNUG_OK : check_write(path, open_path(file, path), error);
}

bool logits_file_write(LogitsFile *file, const float *logits, size_t count) {
    if (file->path && file->write_errno == 0) {
        file->write_errno = os_stream_write(file->handle, logits, count * sizeof *logits);
    }
    return file->write_errno == 0;
}

snug_status logits_file_close(LogitsFile *file, Cli *cli, snug_status status, bool is_complete,
                              snug_error *error) {
    /* Ctrl-C and a reader that has seen enough both end the run, but neither is a failure. */
    const bool was_stopped =
        file->write_errno == EINTR || (file->write_errno == EPIPE && file->is_standard_output);
    int code = was_stopped ? 0 : file->write_errno;
    if (file->is_regular) {
        if (status == SNUG_OK && code == 0 && is_complete) {
            code = os_output_replace(&file->draft);
        } else if (status == SNUG_OK && code == 0 && !cli->json) {
            cli_note(cli, "the run was cut short, so its logits are not written to %.800s",
                     file->path);
        }
        os_output_close(&file->draft);
    } else if (file->path && !file->is_standard_output) {
        const int close_code = os_file_close(file->handle);
        code = code != 0 ? code : close_code;
    }
    return status != SNUG_OK ? status : check_write(file->path, code, error);
}
