#include "base/whole_file.h"

#include "base/size.h"
#include "base/utf8.h"

/* The limit for whole_file_read. The real tokenizers and templates that it reads reach 5 MiB. */
#define MAX_FILE_BYTES (40 * MIB)
#define STREAM_CHUNK_BYTES (16 * KIB)
#define HEAD_BYTES 256

static const struct {
    const char *start;
    const char *diagnosis; /* NULL for a server's own message, which is quoted instead */
} placeholders[] = {
    {"version https://git-lfs", "is a Git LFS pointer; run `git lfs pull` in its repository, or "
                                "give the model's Hugging Face name"},
    {"/annex/objects/", "is a git-annex pointer; run `git annex get` in its repository"},
    {"../../blobs/", "is a link that was copied as text; copy the model again with `cp -rL`"},
    {"<!doctype html", PLACEHOLDER_WEB_PAGE},
    {"<html", PLACEHOLDER_WEB_PAGE},
    {"<head>", PLACEHOLDER_WEB_PAGE},
    {"<?xml", NULL},
    {"{\"error\":", NULL},
    {"404: Not Found", NULL},
    {"Not Found", NULL},
    {"Entry not found", NULL},
    {"Repository not found", NULL},
    {"Access to model", NULL},
    {"Invalid username or password", NULL},
    {"Invalid credentials", NULL},
    {"Found. Redirecting", NULL},
    {"Temporary Redirect. Redirecting", NULL},
};

snug_status file_check_not_placeholder(File *file, snug_error *error) {
    char head[HEAD_BYTES + 1] = {0};
    const size_t length = size_min(file->size, HEAD_BYTES);
    TRY(file_read(file, 0, head, length, error));
    const TextEncoding encoding = encoding_detect((TextView){head, length}, false);
    const char *text = head + encoding.mark_bytes;
    /* Without a byte order mark, zero bytes more likely mean a binary header than UTF-16. */
    char converted[2 * HEAD_BYTES] = {0};
    if (encoding.unit_bytes > 1 && encoding.mark_bytes > 0) {
        TRY(encoding_decode(encoding, (TextView){text, length - encoding.mark_bytes}, converted,
                            sizeof converted - 1, &(Decoded){0}, error));
        text = converted;
    }
    text += strspn(text, " \t\r\n");
    for (size_t i = 0; i < COUNT_OF(placeholders); i++) {
        if (!starts_caseless(text, placeholders[i].start)) {
            continue;
        }
        if (placeholders[i].diagnosis != NULL) {
            return FAIL(error, SNUG_BAD_MODEL, "%s %s", file->path, placeholders[i].diagnosis);
        }
        return FAIL_CORRUPT(
            error,
            "%s holds a web server's message (%.*s); check the address and download it "
            "again, following redirects (curl -fL), logged in if the model is gated",
            file->path, (int)strcspn(text, "\r\n"), text);
    }
    return SNUG_OK;
}

snug_status text_reader_open(TextReader *reader, File *file, uint64_t offset, uint64_t bytes,
                             snug_error *error) {
    *reader = (TextReader){.file = file, .offset = offset, .end = size_add(offset, bytes)};
    char start[ENCODING_MARK_BYTES];
    const size_t length = size_min(bytes, sizeof start);
    TRY(file_read(file, offset, start, length, error));
    reader->encoding = encoding_detect((TextView){start, length}, false);
    reader->offset += reader->encoding.mark_bytes;
    return reader->encoding.unit_bytes < 4
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_MODEL, "%s is in UTF-32. Save it as UTF-8", file->path);
}

snug_status text_reader_next(TextReader *reader, uint8_t chunk[TEXT_CHUNK_BYTES], size_t *length,
                             snug_error *error) {
    *length = 0;
    /* UTF-8 is read straight into `chunk`. A last odd byte of UTF-16 is ignored. */
    char units[4096], *out = (char *)chunk;
    const bool is_utf8 = reader->encoding.unit_bytes == 1;
    char *in = is_utf8 ? out : units;
    const uint64_t left = reader->end - reader->offset;
    const size_t bytes =
        is_utf8 ? size_min(left, TEXT_CHUNK_BYTES) : size_min(left, sizeof units) / 2 * 2;
    TRY(file_read(reader->file, reader->offset, in, bytes, error));
    Decoded decoded;
    TRY(encoding_decode(reader->encoding, (TextView){in, bytes}, out, TEXT_CHUNK_BYTES, &decoded,
                        error));
    /* A chunk's end may split a character, so a sequence is invalid only if it starts a chunk. */
    if (decoded.read == 0 && bytes > 0) {
        if (is_utf8) {
            reader->bad_byte = text_explain_byte(reader->position, chunk[0]);
            return FAIL(error, SNUG_BAD_MODEL, "%s is not UTF-8: %s", reader->file->path,
                        reader->bad_byte.text);
        }
        decoded.read = decoded.invalid_bytes;
        decoded.written = utf8_write(0xfffd, out);
    }
    text_position_advance(&reader->position, (TextView){out, decoded.written});
    reader->offset += decoded.read;
    *length = decoded.written;
    return SNUG_OK;
}

static snug_status read_memory(File *file, uint64_t offset, void *out, size_t bytes,
                               snug_error *error) {
    (void)error;
    memcpy(out, ((MemoryFile *)file)->data + offset, bytes);
    return SNUG_OK;
}

MemoryFile memory_file(const char *name, TextView contents) {
    return (MemoryFile){{name, contents.length, .handle = OS_NO_FILE, .read = read_memory},
                        contents.data};
}

/* A file that holds in memory everything that was read from a pipe. */
typedef struct StreamFile {
    MemoryFile memory;
    Buffer contents;
    char path[];
} StreamFile;

static void close_stream(File *file) {
    buffer_release(&((StreamFile *)file)->contents);
    ledger_free(file);
}

/* Stops one byte past `max_bytes`, since a stream may have no end. */
static snug_status read_stream(OsFile stream, const char *path, uint64_t max_bytes,
                               Buffer *contents, snug_error *error) {
    for (size_t asked = 0, got = 0; got == asked && contents->size <= max_bytes;) {
        asked = size_min(STREAM_CHUNK_BYTES, max_bytes + 1 - contents->size);
        void *chunk = buffer_extend(contents, asked);
        if (chunk == NULL) {
            return FAIL_MEMORY(contents->ledger, path, error);
        }
        const int code = os_stream_read(stream, chunk, asked, &got);
        if (code != 0) {
            return FAIL(error, SNUG_FAILED, "cannot read %s: %s", path, strerror(code));
        }
        contents->size -= asked - got;
    }
    return SNUG_OK;
}

static snug_status open_stream(Ledger *ledger, const char *path, uint64_t max_bytes, File **opened,
                               snug_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    StreamFile *file = ledger_alloc(ledger, sizeof *file + path_bytes);
    if (file == NULL) {
        return FAIL_MEMORY(ledger, path, error);
    }
    memcpy(file->path, path, path_bytes);
    file->contents.ledger = ledger;
    OsFile stream;
    const int code = os_stream_open(path, &stream);
    const snug_status status = code == 0
                                   ? read_stream(stream, path, max_bytes, &file->contents, error)
                                   : file_explain_open(path, code, error);
    (void)os_file_close(stream);
    file->memory = memory_file(file->path, buffer_text(&file->contents));
    file->memory.base.close = close_stream;
    *opened = &file->memory.base;
    return status;
}

snug_status whole_file_open(Ledger *ledger, const char *path, uint64_t max_bytes, File **opened,
                            snug_error *error) {
    *opened = NULL;
    TRY(os_path_kind_of(path) == OS_PATH_OTHER ? open_stream(ledger, path, max_bytes, opened, error)
                                               : file_open(ledger, path, opened, error));
    return (*opened)->size <= max_bytes
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "%s is larger than %s, the limit for such a file",
                      path, size_format(max_bytes).text);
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
        uint8_t *chunk = buffer_extend(contents, TEXT_CHUNK_BYTES);
        if (chunk == NULL) {
            return FAIL_MEMORY(contents->ledger, file->path, error);
        }
        TRY(text_reader_next(&reader, chunk, &length, error));
        contents->size -= TEXT_CHUNK_BYTES - length;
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
    snug_status status = file_check_not_placeholder(file, error);
    if (status == SNUG_OK) {
        status = whole_file_read(file, is_text, contents, error);
    }
    file_close(file);
    return status;
}
