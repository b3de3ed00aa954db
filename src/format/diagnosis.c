#include "format/diagnosis.h"

#include "base/encoding.h"
#include "base/size.h"
#include "base/text_view.h"
#include "base/whole_file.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#define HEAD_BYTES 264 /* enough to include tar's signature */

#define OLD_GGML                                                                                   \
    "is in an old GGML format (GGML, GGMF or GGJT), which GGUF replaced in August 2023; download " \
    "a GGUF of the model, or use convert_llama_ggml_to_gguf.py from llama.cpp"
#define COMPRESSED "is a compressed archive; unpack it and give the model that is inside"

static const struct {
    size_t offset;
    const char *signature, *reason;
} foreign_signatures[] = {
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

    {257, "ustar",
     "is a tar archive; unpack it or, if PyTorch wrote it, save it again with a current PyTorch"},
};

static snug_status check_not_foreign(const File *file, const char head[HEAD_BYTES + 1],
                                     snug_error *error) {
    static const char zeros[HEAD_BYTES];
    if (file->size == 0) {
        return FAIL_CORRUPT(error, "%s is empty; download it again", file->path);
    }
    for (size_t i = 0; i < COUNT_OF(foreign_signatures); i++) {
        if (starts_with(head + foreign_signatures[i].offset, foreign_signatures[i].signature)) {
            return FAIL(error, SNUG_BAD_MODEL, "%s %s", file->path, foreign_signatures[i].reason);
        }
    }
    const TextEncoding encoding =
        encoding_detect((TextView){head, size_min(file->size, HEAD_BYTES)}, false);
    const char *text = head + encoding.mark_bytes;
    if (encoding.unit_bytes == 2 && encoding.mark_bytes > 0 && text[0] == 'G') {
        return FAIL_CORRUPT(
            error,
            "%s was turned into UTF-16, as by PowerShell's >; download it again with curl -o",
            file->path);
    }
    text += strspn(text, " \t\r\n");
    if (text[0] == '<' && strlen(text) >= 6) {
        return FAIL(error, SNUG_BAD_MODEL, "%s %s", file->path, PLACEHOLDER_WEB_PAGE);
    }
    if (file->size <= sizeof(uint64_t)) {
        return FAIL_CORRUPT(error, "%s is cut off within its first bytes; download it again",
                            file->path);
    }
    if (memcmp(head, zeros, HEAD_BYTES) == 0) {
        return FAIL_CORRUPT(
            error, "%s starts with zeros, as an unfinished download does; download it again",
            file->path);
    }
    return SNUG_OK;
}

/* aria2 creates a file at its full size, and keeps a .aria2 file beside it until it is complete. */
static snug_status check_finished(const File *file, snug_error *error) {
    char marker[OS_PATH_BYTES];
    snprintf(marker, sizeof marker, "%s.aria2", file->path);
    if (file_is_local(file) && strcmp(marker, file->path) != 0 &&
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
    TRY(file_check_not_placeholder(file, error));
    /* safetensors starts with an 8-byte length, which could look like another format's magic. */
    const bool opens_json = head[8] == '{';
    if (!opens_json || head[7] != 0) {
        TRY(check_not_foreign(file, head, error));
    }
    const bool is_pickle = head[0] == '\x80' && head[1] >= 2 && head[1] <= 5;
    if (opens_json || is_pickle || starts_with(head, "PK\3\4")) {
        *format = opens_json ? FORMAT_SAFETENSORS : FORMAT_PYTORCH;
        return SNUG_OK;
    }
    return FAIL_CORRUPT(
        error,
        "%s is not a GGUF, safetensors or PyTorch file, or its start is damaged; give the "
        "model's weights or their folder, or download it again",
        file->path);
}

snug_status diagnose_name(const Folder *folder, const char *name, snug_error *error) {
    if (matches_any(name, ends_caseless,
                    STRING_LIST(".onnx", ".h5", ".msgpack", ".tflite", ".keras", ".npz"))) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s/%s is for another runtime; download the model's GGUF, safetensors or "
                    "PyTorch files",
                    folder->path, name);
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
    if (matches_any(
            name, ends_caseless,
            STRING_LIST(".part", ".partial", ".crdownload", ".download", ".incomplete", ".!qb"))) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s/%s is an unfinished download; let it finish, or start it again",
                    folder->path, name);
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
    (void)FAIL_CORRUPT(error, "%s is damaged: %s; download it again", file->path, cause);
}

void diagnose_cut_off(const File *file, const char *what, uint64_t needed, snug_error *error) {
    (void)FAIL_CORRUPT(error,
                       "%s is cut off or damaged: it has %" PRIu64 " bytes, but %s needs %" PRIu64
                       "; download it again",
                       file->path, file->size, what, needed);
}
