#include "base/whole_file.h"

#include "base/impostor.h"
#include "base/size.h"
#include "base/text_reader.h"

#include <string.h>

/* Real tokenizers and templates have up to 5 MiB. */
#define MAX_FILE_BYTES (40 * MIB)
#define STREAM_PIECE_BYTES (16 * KIB)

typedef struct HeldFile {
    File base;
    Buffer contents;
    char path[];
} HeldFile;

static snug_status read_held(File *file, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    (void)error;
    memcpy(out, (const char *)((HeldFile *)file)->contents.data + offset, bytes);
    return SNUG_OK;
}

static void close_held(File *file) {
    buffer_release(&((HeldFile *)file)->contents);
    ledger_free(file);
}

/* Stops one byte past the limit, since a stream may have no end. */
static snug_status fill_held(HeldFile *held, OsFile handle, uint64_t most_bytes,
                             snug_error *error) {
    Buffer *contents = &held->contents;
    for (size_t wanted = 0, got = 0; got == wanted && contents->size <= most_bytes;) {
        wanted = size_min(STREAM_PIECE_BYTES, most_bytes + 1 - contents->size);
        void *piece = buffer_extend(contents, wanted);
        if (piece == NULL) {
            return FAIL_MEMORY(contents->ledger, held->path, error);
        }
        const int code = os_stream_read(handle, piece, wanted, &got);
        if (code != 0) {
            return FAIL(error, SNUG_FAILED, "cannot read %s: %s", held->path, strerror(code));
        }
        held->base.size = contents->size -= wanted - got;
    }
    return SNUG_OK;
}

static snug_status open_stream(Ledger *ledger, const char *path, uint64_t most_bytes, File **opened,
                               snug_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    HeldFile *held = ledger_alloc(ledger, sizeof *held + path_bytes);
    if (held == NULL) {
        return FAIL_MEMORY(ledger, path, error);
    }
    memcpy(held->path, path, path_bytes);
    held->base =
        (File){.path = held->path, .handle = OS_NO_FILE, .read = read_held, .close = close_held};
    held->contents.ledger = ledger;
    *opened = &held->base;
    OsFile handle;
    const int code = os_stream_open(path, &handle);
    if (code != 0) {
        return file_explain_open(path, code, error);
    }
    const snug_status status = fill_held(held, handle, most_bytes, error);
    os_file_close(handle);
    return status;
}

snug_status whole_file_open(Ledger *ledger, const char *path, uint64_t most_bytes, File **opened,
                            snug_error *error) {
    *opened = NULL;
    TRY(os_path_kind_of(path) == OS_PATH_OTHER
            ? open_stream(ledger, path, most_bytes, opened, error)
            : file_open(ledger, path, opened, error));
    return (*opened)->size <= most_bytes
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "%s is larger than %s, the limit for such a file",
                      path, size_format(most_bytes).text);
}

snug_status whole_file_read(File *file, bool is_text, Buffer *contents, snug_error *error) {
    if (file->size > MAX_FILE_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has %s, and the limit is %s", file->path,
                    size_format(file->size).text, size_format(MAX_FILE_BYTES).text);
    }
    if (!is_text) {
        return buffer_extend(contents, file->size) != NULL
                   ? file_read(file, 0, contents->data, file->size, error)
                   : FAIL_MEMORY(contents->ledger, file->path, error);
    }
    TextReader reader;
    TRY(text_reader_open(&reader, file, 0, file->size, error));
    for (size_t length = 1; length > 0;) {
        uint8_t *piece = buffer_extend(contents, TEXT_PIECE_BYTES);
        if (piece == NULL) {
            return FAIL_MEMORY(contents->ledger, file->path, error);
        }
        TRY(text_reader_next(&reader, piece, &length, error));
        contents->size -= TEXT_PIECE_BYTES - length;
    }
    return SNUG_OK;
}

snug_status whole_file_read_named(Folder *folder, const char *name, bool is_text, Buffer *contents,
                                  snug_error *error) {
    File *file = NULL;
    TRY(folder->open(folder, name, &file, error));
    if (file == NULL) {
        return SNUG_OK;
    }
    snug_status status = impostor_check(file, error);
    if (status == SNUG_OK) {
        status = whole_file_read(file, is_text, contents, error);
    }
    file_close(file);
    return status;
}
