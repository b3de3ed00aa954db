#include "base/whole_file.h"

#include "base/impostor.h"
#include "base/size.h"
#include "base/text_reader.h"
#include "os/file.h"

#include <string.h>

/* Real tokenizers and templates have up to 5 MiB. */
#define MAX_FILE_BYTES (40 * MIB)
#define STREAM_PIECE_BYTES (16 * KIB)

typedef struct held_file {
    file base;
    buffer contents;
    char path[];
} held_file;

static snug_status read_held(file *self, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    (void)error;
    memcpy(out, (const char *)((held_file *)self)->contents.data + offset, bytes);
    return SNUG_OK;
}

static void close_held(file *self) {
    buffer_release(&((held_file *)self)->contents);
    ledger_free(self);
}

/* Stops one byte past the limit, since a stream may have no end. */
static snug_status fill_held(held_file *held, int descriptor, uint64_t most_bytes,
                             snug_error *error) {
    buffer *contents = &held->contents;
    for (size_t wanted = 0, got = 0; got == wanted && contents->size <= most_bytes;) {
        wanted = size_min(STREAM_PIECE_BYTES, most_bytes + 1 - contents->size);
        void *piece = buffer_extend(contents, wanted);
        if (piece == NULL) {
            return FAIL_MEMORY(contents->book, held->path, error);
        }
        const int code = os_stream_read(descriptor, piece, wanted, &got);
        if (code != 0) {
            return FAIL(error, SNUG_FAILED, "cannot read %s: %s", held->path, strerror(code));
        }
        held->base.size = contents->size -= wanted - got;
    }
    return SNUG_OK;
}

static snug_status open_stream(ledger *book, const char *path, uint64_t most_bytes, file **opened,
                               snug_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    held_file *held = ledger_alloc(book, sizeof *held + path_bytes);
    if (held == NULL) {
        return FAIL_MEMORY(book, path, error);
    }
    memcpy(held->path, path, path_bytes);
    held->base =
        (file){.path = held->path, .descriptor = -1, .read = read_held, .close = close_held};
    held->contents.book = book;
    *opened = &held->base;
    int descriptor;
    const int code = os_stream_open(path, &descriptor);
    if (code != 0) {
        return file_explain_open(path, code, error);
    }
    const snug_status status = fill_held(held, descriptor, most_bytes, error);
    os_file_close(descriptor);
    return status;
}

snug_status whole_file_open(ledger *book, const char *path, uint64_t most_bytes, file **opened,
                            snug_error *error) {
    *opened = NULL;
    TRY(os_path_kind_of(path) == OS_PATH_OTHER ? open_stream(book, path, most_bytes, opened, error)
                                               : file_open(book, path, opened, error));
    return (*opened)->size <= most_bytes
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "%s is larger than %s, the limit for such a file",
                      path, size_format(most_bytes).text);
}

snug_status whole_file_read(file *source, bool is_text, buffer *contents, snug_error *error) {
    if (source->size > MAX_FILE_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has %s, and the limit is %s", source->path,
                    size_format(source->size).text, size_format(MAX_FILE_BYTES).text);
    }
    if (!is_text) {
        return buffer_extend(contents, source->size) != NULL
                   ? file_read(source, 0, contents->data, source->size, error)
                   : FAIL_MEMORY(contents->book, source->path, error);
    }
    text_reader reader;
    TRY(text_reader_open(&reader, source, 0, source->size, error));
    for (size_t length = 1; length > 0;) {
        uint8_t *piece = buffer_extend(contents, TEXT_PIECE_BYTES);
        if (piece == NULL) {
            return FAIL_MEMORY(contents->book, source->path, error);
        }
        TRY(text_reader_next(&reader, piece, &length, error));
        contents->size -= TEXT_PIECE_BYTES - length;
    }
    return SNUG_OK;
}

snug_status whole_file_read_named(folder *home, const char *name, bool is_text, buffer *contents,
                                  snug_error *error) {
    file *source = NULL;
    TRY(home->open(home, name, &source, error));
    if (source == NULL) {
        return SNUG_OK;
    }
    snug_status status = impostor_check(source, error);
    if (status == SNUG_OK) {
        status = whole_file_read(source, is_text, contents, error);
    }
    file_close(source);
    return status;
}
