#include "format/diagnosis.h"

#include "base/affix.h"
#include "base/impostor.h"
#include "base/size.h"
#include "os/file.h"

#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define HEAD_BYTES 264 /* reaches tar's signature */

#define OLD_GGML                                                                                   \
    "is in an old GGML format (GGML, GGMF or GGJT), which GGUF replaced in August 2023; download " \
    "a GGUF of the model, or use convert_llama_ggml_to_gguf.py from llama.cpp"
#define COMPRESSED "is a compressed archive; unpack it and give the model that is inside"

static const struct {
    size_t offset;
    const char *signature, *verdict;
} strangers[] = {
    {0, "lmgg", OLD_GGML},
    {0, "fmgg", OLD_GGML},
    {0, "tjgg", OLD_GGML},
    {0, "algg", ADAPTER_REFUSAL},
    {0, "\x1f\x8b\x08", COMPRESSED},
    {0, "\x28\xb5\x2f\xfd", COMPRESSED},
    {0, "\xfd\x37zXZ", COMPRESSED},
    {0, "7z\xbc\xaf", COMPRESSED},
    {0, "BZh9", COMPRESSED},
    {0, "Rar!\x1a", COMPRESSED},
    {0, "MZqFpD=", "is a llamafile; unzip it and give the GGUF that is inside"},
    {0, "\xff\xfeG",
     "was turned into UTF-16, as by PowerShell's >; download it again with curl -o"},
    {257, "ustar",
     "is a tar archive; unpack it or, if PyTorch wrote it, save it again with a current PyTorch"},
};

static const char *describe_stranger(const char head[HEAD_BYTES + 1], uint64_t size) {
    static const char zeros[HEAD_BYTES];
    if (size == 0) {
        return "is empty; download it again";
    }
    for (size_t i = 0; i < COUNT_OF(strangers); i++) {
        if (starts_with(head + strangers[i].offset, strangers[i].signature)) {
            return strangers[i].verdict;
        }
    }
    const char *text = head + strspn(head, "\xef\xbb\xbf \t\r\n");
    if (text[0] == '<' && strlen(text) >= 6) {
        return IMPOSTOR_WEB_PAGE;
    }
    if (size <= sizeof(uint64_t)) {
        return "is cut off within its first bytes; download it again";
    }
    if (memcmp(head, zeros, HEAD_BYTES) == 0) {
        return "starts with zeros, as an unfinished download does; download it again";
    }
    return NULL;
}

/* aria2 gives the file its name and its full size at once, and keeps a second until it is done. */
static snug_status check_finished(const File *file, snug_error *error) {
    char marker[PATH_MAX];
    snprintf(marker, sizeof marker, "%s.aria2", file->path);
    if (file->descriptor >= 0 && strcmp(marker, file->path) != 0 &&
        os_path_kind_of(marker) == OS_PATH_FILE) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is an unfinished download; resume it with aria2c -c, or remove the .aria2 "
                    "file beside it if it is complete",
                    file->path);
    }
    return SNUG_OK;
}

snug_status diagnose_format(File *file, CheckpointFormat *format, snug_error *error) {
    TRY(check_finished(file, error));
    char head[HEAD_BYTES + 1] = {0};
    TRY(file_read(file, 0, head, size_min(file->size, HEAD_BYTES), error));
    if (starts_with(head, "GGUF") || starts_with(head, POWERINFER_MAGIC)) {
        *format = FORMAT_GGUF;
        return SNUG_OK;
    }
    TRY(impostor_check(file, error));
    /* A safetensors file starts with a length, which could spell any short signature. */
    const bool opens_json = head[8] == '{';
    const char *verdict = opens_json && head[7] == 0 ? NULL : describe_stranger(head, file->size);
    if (verdict) {
        return FAIL(error, SNUG_BAD_MODEL, "%s %s", file->path, verdict);
    }
    if (opens_json) {
        *format = FORMAT_SAFETENSORS;
        return SNUG_OK;
    }
    const bool is_pickle = head[0] == '\x80' && head[1] >= 2 && head[1] <= 5;
    if (is_pickle || starts_with(head, "PK\3\4")) {
        *format = FORMAT_PYTORCH;
        return SNUG_OK;
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "%s is not a GGUF, safetensors or PyTorch file, or its start is damaged; give the "
                "model's weights or their folder, or download it again",
                file->path);
}

snug_status diagnose_name(const Folder *folder, const char *name, snug_error *error) {
    static const char *const foreign[] = {".onnx", ".h5", ".msgpack", ".tflite", ".keras", ".npz"};
    for (size_t i = 0; i < COUNT_OF(foreign); i++) {
        if (ends_caseless(name, foreign[i])) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s/%s is for another runtime; download the model's GGUF, safetensors or "
                        "PyTorch files",
                        folder->path, name);
        }
    }
    if (starts_caseless(name, "adapter_model.")) {
        return FAIL(error, SNUG_BAD_MODEL, "%s/%s " ADAPTER_REFUSAL, folder->path, name);
    }
    if (starts_caseless(name, "consolidated.") && !ends_caseless(name, ".gguf")) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s/%s is in Meta's original layout (consolidated weights with params.json), "
                    "which is not supported; use the model's Hugging Face version, which has a "
                    "config.json, or a GGUF of it",
                    folder->path, name);
    }
    return SNUG_OK;
}

snug_status diagnose_leftover(const Folder *folder, const char *name, snug_error *error) {
    static const char *const unfinished[] = {".part",     ".partial",    ".crdownload",
                                             ".download", ".incomplete", ".!qb"};
    for (size_t i = 0; i < COUNT_OF(unfinished); i++) {
        if (ends_caseless(name, unfinished[i])) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s/%s is an unfinished download; let it finish, or start it again",
                        folder->path, name);
        }
    }
    if (strstr(name, "?download=")) {
        return FAIL(
            error, SNUG_BAD_MODEL,
            "%s/%s has the end of its address in its name; rename such files to end before the ?",
            folder->path, name);
    }
    return SNUG_OK;
}

void diagnose_damage(const File *file, snug_error *error, const char *format, ...) {
    char cause[600];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(error, SNUG_BAD_MODEL, "%s is damaged: %s; download it again", file->path, cause);
}

void diagnose_cut_off(const File *file, const char *what, uint64_t needed, snug_error *error) {
    error_set(error, SNUG_BAD_MODEL,
              "%s is cut off or damaged: it has %" PRIu64 " bytes, but %s needs %" PRIu64
              "; download it again",
              file->path, file->size, what, needed);
}

bool diagnose_blames_download(const snug_error *refusal) {
    return refusal->status == SNUG_BAD_MODEL && strcasestr(refusal->message, "download it again");
}
