#include "tools/convert/gguf_writer.h"

#include "base/tmpfs.h"
#include "format/gguf/gguf_metadata.h"
#include "os/fs.h"

#include <errno.h>

#define VERSION 3
#define COUNTS_OFFSET 8

static void check(gguf_writer *out, int code) {
    if (code != 0 && out->status == SNUG_OK) {
        out->status = FAIL(
            out->error, SNUG_FAILED, "cannot write %s: %s; %s", out->target.path, strerror(code),
            code == ENOSPC || code == EDQUOT ? "free some space or choose another disk"
                                             : "choose another place or name");
    }
}

static void store(gguf_writer *out, const void *data, size_t bytes) {
    if (out->status == SNUG_OK) {
        check(out, fs_write(out->target.descriptor, out->written, data, bytes));
    }
    out->written += bytes;
}

static void flush(gguf_writer *out) {
    store(out, out->pending, out->waiting);
    out->waiting = 0;
}

void gguf_writer_bytes(gguf_writer *out, const void *data, size_t bytes) {
    if (bytes > sizeof out->pending - out->waiting) {
        flush(out);
    }
    if (bytes > sizeof out->pending) {
        store(out, data, bytes);
    } else {
        memcpy(out->pending + out->waiting, data, bytes);
        out->waiting += bytes;
    }
}

void gguf_writer_align(gguf_writer *out) {
    static const uint8_t zeros[GGUF_DEFAULT_ALIGNMENT];
    const uint64_t position = out->written + out->waiting;
    gguf_writer_bytes(out, zeros, size_round_up(position, sizeof zeros) - position);
}

static void put_integer(gguf_writer *out, uint64_t number, size_t bytes) {
    gguf_writer_bytes(out, &number, bytes);
}

static void put_text(gguf_writer *out, const char *text, size_t length) {
    put_integer(out, length, 8);
    gguf_writer_bytes(out, text, length);
}

snug_status gguf_writer_open(ledger *book, const char *path, gguf_writer **opened,
                             snug_error *error) {
    *opened = NULL;
    gguf_writer *out = ledger_alloc(book, sizeof *out);
    if (!out) {
        return FAIL_MEMORY(book, "writing a file", error);
    }
    const int code = output_file_create(path, &out->target);
    if (code != 0) {
        ledger_free(out);
        if (code == EEXIST) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "%s already exists, and is never overwritten; remove it or choose another "
                        "name",
                        path);
        }
        return FAIL(error, SNUG_FAILED, "cannot create %s: %s; check its folder", path,
                    strerror(code));
    }
    out->error = error;
    gguf_writer_bytes(out, "GGUF", 4);
    put_integer(out, VERSION, 4);
    /* The two counts are known only at the header's end. */
    put_integer(out, 0, 8);
    put_integer(out, 0, 8);
    *opened = out;
    return SNUG_OK;
}

void gguf_writer_close(gguf_writer *out) {
    if (out) {
        output_file_close(&out->target);
        ledger_free(out);
    }
}

static gguf_type type_of(const value *item, gguf_type of_integers) {
    switch (item->kind) {
    case VALUE_BOOL:
        return GGUF_BOOL;
    case VALUE_INTEGER:
        return of_integers;
    case VALUE_REAL:
        return GGUF_F32;
    case VALUE_STRING:
        return GGUF_STRING;
    default:
        return GGUF_ARRAY;
    }
}

static void put_scalar(gguf_writer *out, const value *item) {
    if (item->kind == VALUE_STRING) {
        put_text(out, item->string, item->count);
    } else if (item->kind == VALUE_REAL) {
        const float real = (float)item->real;
        gguf_writer_bytes(out, &real, sizeof real);
    } else if (item->kind == VALUE_BOOL) {
        put_integer(out, item->boolean, 1);
    } else {
        put_integer(out, (uint64_t)item->integer, 4);
    }
}

void gguf_writer_pair(gguf_writer *out, const value *pair) {
    const bool is_negative = pair->kind == VALUE_INTEGER && pair->integer < 0;
    out->pair_count++;
    put_text(out, pair->key, strlen(pair->key));
    put_integer(out, type_of(pair, is_negative ? GGUF_I32 : GGUF_U32), 4);
    if (pair->kind != VALUE_ARRAY) {
        put_scalar(out, pair);
        return;
    }
    put_integer(out, pair->count > 0 ? type_of(pair->items, GGUF_I32) : GGUF_STRING, 4);
    put_integer(out, pair->count, 8);
    for (uint32_t i = 0; i < pair->count; i++) {
        put_scalar(out, &pair->items[i]);
    }
}

void gguf_writer_copy_pair(gguf_writer *out, file *source, uint64_t offset, uint64_t bytes) {
    out->pair_count++;
    for (uint64_t done = 0; done < bytes; done += out->waiting) {
        flush(out);
        if (out->status != SNUG_OK) {
            return;
        }
        out->waiting = size_min(bytes - done, sizeof out->pending);
        out->status = file_read(source, offset + done, out->pending, out->waiting, out->error);
    }
}

void gguf_writer_declare(gguf_writer *out, const char *name, uint32_t matrices, uint32_t rows,
                         const row_format *format) {
    out->tensor_count++;
    put_text(out, name, strlen(name));
    put_integer(out, matrices > 0 ? 3 : rows > 0 ? 2 : 1, 4);
    put_integer(out, format->columns, 8);
    if (rows > 0) {
        put_integer(out, rows, 8);
    }
    if (matrices > 0) {
        put_integer(out, matrices, 8);
    }
    put_integer(out, format->type, 4);
    put_integer(out, out->data_bytes, 8);
    const uint64_t bytes = size_mul(size_max(matrices, 1) * size_max(rows, 1), format->bytes);
    out->data_bytes = size_add(out->data_bytes, size_round_up(bytes, GGUF_DEFAULT_ALIGNMENT));
}

void gguf_writer_end_header(gguf_writer *out) {
    gguf_writer_align(out);
    flush(out);
    if (out->status == SNUG_OK) {
        out->status = tmpfs_check_room(out->target.folder, out->data_bytes, out->error);
    }
    if (out->status != SNUG_OK) {
        return;
    }
    uint64_t room;
    if (fs_free_bytes(out->target.folder, &room) == 0 && room < out->data_bytes) {
        out->status =
            FAIL(out->error, SNUG_FAILED,
                 "%s needs %s, but its disk has only %s of space free; make room, or "
                 "choose another disk or a smaller type",
                 out->target.path, size_format(out->data_bytes).text, size_format(room).text);
        return;
    }
    const uint64_t counts[] = {out->tensor_count, out->pair_count};
    check(out, fs_write(out->target.descriptor, COUNTS_OFFSET, counts, sizeof counts));
}

void gguf_writer_overwrite(gguf_writer *out, uint64_t offset, const void *data, size_t bytes) {
    flush(out);
    if (out->status == SNUG_OK) {
        check(out, fs_write(out->target.descriptor, offset, data, bytes));
    }
}

snug_status gguf_writer_finish(gguf_writer *out) {
    flush(out);
    if (out->status == SNUG_OK) {
        check(out, output_file_publish(&out->target));
    }
    return out->status;
}
