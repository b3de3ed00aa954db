#include "cli/logits_target.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/affix.h"
#include "base/size.h"

/* A checkpoint keeps its neuron statistics and further templates one folder down. */
enum { SAMPLED_VALUES = 256, CHECKPOINT_DEPTH = 2 };

typedef union FileStart {
    float values[SAMPLED_VALUES];
    char text[SAMPLED_VALUES * sizeof(float) + 1];
} FileStart;

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool names_file(const char *path, const struct stat *target) {
    struct stat named;
    return path && stat(path, &named) == 0 && is_same_file(&named, target);
}

bool logits_target_is_stream(const char *path, int descriptor) {
    struct stat stream;
    return fstat(descriptor, &stream) == 0 && !S_ISCHR(stream.st_mode) && names_file(path, &stream);
}

/* Read as floats, text and the integers of a header are tiny or huge. */
static bool holds_logits(const FileStart *start, off_t bytes) {
    for (size_t i = 0; i < SAMPLED_VALUES; i++) {
        float value = start->values[i], size = fabsf(value);
        bool is_suppressed = value < -1e30f;
        if (value != 0 && !is_suppressed && (size < 1e-20f || size > 1e9f)) {
            return false;
        }
    }
    return bytes % sizeof(float) == 0;
}

static bool starts_as_model_file(const char *text) {
    static const char *const starts[] = {"GGUF",     "PWRI",     "PK\3\4", "\x80\2", "\x80\3",
                                         "\x80\4",   "\x80\5",   "lmgg",   "fmgg",   "tjgg",
                                         "#version", "\n\x0e\n", "{"};
    bool is_safetensors = text[7] == '\0' && text[8] == '{';
    text += strspn(text, "\xef\xbb\xbf");
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        if (starts_with(text, starts[i])) {
            return true;
        }
    }
    return is_safetensors;
}

static void folder_of(const char *path, char folder[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    snprintf(folder, PATH_MAX, "%.*s", slash ? (int)(slash - path) + 1 : 2, slash ? path : "./");
}

/* Beside a config.json, or among the blobs of Hugging Face's cache or Ollama's store. */
static bool lies_in_a_checkpoint(const char *path) {
    char folder[PATH_MAX], settings[PATH_MAX + sizeof "config.json"];
    folder_of(path, folder);
    snprintf(settings, sizeof settings, "%sconfig.json", folder);
    return ends_caseless(folder, "/blobs/") || access(settings, F_OK) == 0;
}

static bool folder_holds(int parent, const char *name, const struct stat *target, int depth) {
    int descriptor = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *entries = descriptor >= 0 ? fdopendir(descriptor) : NULL;
    if (!entries) {
        if (descriptor >= 0) {
            close(descriptor);
        }
        return false;
    }
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(entries));) {
        struct stat member;
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0 ||
            fstatat(descriptor, entry->d_name, &member, 0) != 0) {
            continue;
        }
        found = S_ISDIR(member.st_mode) && depth > 1
                    ? folder_holds(descriptor, entry->d_name, target, depth - 1)
                    : is_same_file(&member, target);
    }
    closedir(entries);
    return found;
}

/* This finds a file by any of its links. A GGUF file does not own the folder that it lies in. */
static bool belongs_to(const snug_model *model, const struct stat *target) {
    if (!model) {
        return false;
    }
    const snug_model_info *info = snug_model_describe(model);
    char folder[PATH_MAX];
    folder_of(info->path, folder);
    struct stat named;
    bool is_folder = stat(info->path, &named) == 0 && S_ISDIR(named.st_mode);
    if (is_folder || strcmp(info->format, "gguf") != 0) {
        return folder_holds(AT_FDCWD, is_folder ? info->path : folder, target, CHECKPOINT_DEPTH);
    }
    return names_file(info->path, target);
}

static bool is_model_file(const Cli *cli, const char *path, const struct stat *target) {
    FileStart start = {0};
    FILE *stream = fopen(path, "re");
    bool is_read = stream && fread(start.text, 1, sizeof start.values, stream) > 0;
    if (stream) {
        fclose(stream);
    }
    if (target->st_size == 0 || (is_read && holds_logits(&start, target->st_size))) {
        return false;
    }
    char resolved[PATH_MAX];
    return starts_as_model_file(start.text) || lies_in_a_checkpoint(path) ||
           (realpath(path, resolved) && lies_in_a_checkpoint(resolved)) ||
           belongs_to(cli->model, target) || belongs_to(cli->draft_model, target);
}

snug_status logits_target_check(Cli *cli, const char *path) {
    struct stat target;
    if (stat(path, &target) != 0 || !S_ISREG(target.st_mode)) {
        return SNUG_OK;
    }
    if (names_file(cli->options.prompt_file, &target) ||
        logits_target_is_stream(path, STDIN_FILENO)) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "--logits would overwrite the input %.800s; choose another name", path);
    }
    if (is_model_file(cli, path, &target)) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "--logits would overwrite %.800s, which holds no logits and looks like a "
                        "file of a model; choose another name",
                        path);
    }
    return SNUG_OK;
}
