#include "tools/convert/gguf_writer.h"

#include "base/file.h"
#include "format/gguf/gguf.h"

#include <errno.h>

#define VERSION 3
#define COUNTS_OFFSET 8

static void check(GgufWriter *writer, int code) {
    if (code != 0) {
        writer->status =
            FAIL(writer->error, SNUG_FAILED, "cannot write %s: %s; %s", writer->target.path,
                 strerror(code),
                 code == ENOSPC || code == EDQUOT ? "free some space or choose another disk"
                                                  : "choose another place or name");
    }
}

static void write_at(GgufWriter *writer, uint64_t offset, const void *data, size_t bytes) {
    if (writer->status == SNUG_OK) {
        check(writer, os_file_write(writer->target.handle, offset, data, bytes));
    }
}

static void flush(GgufWriter *writer) {
    write_at(writer, writer->written, writer->buffer, writer->buffered);
    writer->written += writer->buffered;
    writer->buffered = 0;
}

void gguf_writer_bytes(GgufWriter *writer, const void *data, size_t bytes) {
    if (bytes > sizeof writer->buffer - writer->buffered) {
        flush(writer);
    }
    if (bytes > sizeof writer->buffer) {
        write_at(writer, writer->written, data, bytes);
        writer->written += bytes;
    } else {
        memcpy(writer->buffer + writer->buffered, data, bytes);
        writer->buffered += bytes;
    }
}

void gguf_writer_align(GgufWriter *writer) {
    static const uint8_t zeros[GGUF_DEFAULT_ALIGNMENT];
    const uint64_t position = writer->written + writer->buffered;
    gguf_writer_bytes(writer, zeros, size_round_up(position, sizeof zeros) - position);
}

static void put_integer(GgufWriter *writer, uint64_t number, size_t bytes) {
    gguf_writer_bytes(writer, &number, bytes);
}

static void put_text(GgufWriter *writer, const char *text, size_t length) {
    put_integer(writer, length, 8);
    gguf_writer_bytes(writer, text, length);
}

snug_status gguf_writer_open(Ledger *ledger, const char *path, GgufWriter **opened,
                             snug_error *error) {
    *opened = NULL;
    GgufWriter *writer = ledger_alloc(ledger, sizeof *writer);
    if (!writer) {
        return FAIL_MEMORY(ledger, "writing a file", error);
    }
    const int code = os_output_create(path, &writer->target);
    if (code != 0) {
        ledger_free(writer);
        if (code == EEXIST) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "%s already exists, and is never overwritten; remove it or choose another "
                        "name",
                        path);
        }
        return FAIL(error, SNUG_FAILED, "cannot create %s: %s; check its folder", path,
                    strerror(code));
    }
    writer->error = error;
    gguf_writer_bytes(writer, "GGUF", 4);
    put_integer(writer, VERSION, 4);
    /* The counts of tensors and of pairs are filled in by gguf_writer_end_header. */
    put_integer(writer, 0, 8);
    put_integer(writer, 0, 8);
    *opened = writer;
    return SNUG_OK;
}

void gguf_writer_close(GgufWriter *writer) {
    if (writer) {
        os_output_close(&writer->target);
        ledger_free(writer);
    }
}

static GgufType type_of(const Value *item, GgufType integer_type) {
    switch (item->kind) {
    case VALUE_BOOL:
        return GGUF_BOOL;
    case VALUE_INTEGER:
        return integer_type;
    case VALUE_REAL:
        return GGUF_F32;
    case VALUE_STRING:
        return GGUF_STRING;
    default:
        return GGUF_ARRAY;
    }
}

static void put_scalar(GgufWriter *writer, const Value *item) {
    if (item->kind == VALUE_STRING) {
        put_text(writer, item->string, item->count);
    } else if (item->kind == VALUE_REAL) {
        const float real = (float)item->real;
        gguf_writer_bytes(writer, &real, sizeof real);
    } else if (item->kind == VALUE_BOOL) {
        put_integer(writer, item->boolean, 1);
    } else {
        put_integer(writer, (uint64_t)item->integer, 4);
    }
}

void gguf_writer_pair(GgufWriter *writer, const Value *pair) {
    const bool is_negative = pair->kind == VALUE_INTEGER && pair->integer < 0;
    writer->pair_count++;
    put_text(writer, pair->key, strlen(pair->key));
    put_integer(writer, type_of(pair, is_negative ? GGUF_I32 : GGUF_U32), 4);
    if (pair->kind != VALUE_ARRAY) {
        put_scalar(writer, pair);
        return;
    }
    put_integer(writer, pair->count > 0 ? type_of(pair->items, GGUF_I32) : GGUF_STRING, 4);
    put_integer(writer, pair->count, 8);
    for (uint32_t i = 0; i < pair->count; i++) {
        put_scalar(writer, &pair->items[i]);
    }
}

void gguf_writer_copy_pair(GgufWriter *writer, File *file, uint64_t offset, uint64_t bytes) {
    writer->pair_count++;
    for (uint64_t done = 0; done < bytes; done += writer->buffered) {
        flush(writer);
        if (writer->status != SNUG_OK) {
            return;
        }
        writer->buffered = size_min(bytes - done, sizeof writer->buffer);
        writer->status =
            file_read(file, offset + done, writer->buffer, writer->buffered, writer->error);
    }
}

void gguf_writer_declare(GgufWriter *writer, const char *name, uint32_t matrices, uint32_t rows,
                         const RowFormat *format) {
    writer->tensor_count++;
    put_text(writer, name, strlen(name));
    const uint64_t sizes[] = {format->columns, rows, matrices};
    const uint32_t dimensions = matrices > 0 ? 3 : rows > 0 ? 2 : 1;
    put_integer(writer, dimensions, 4);
    gguf_writer_bytes(writer, sizes, dimensions * sizeof *sizes);
    put_integer(writer, format->type, 4);
    put_integer(writer, writer->data_bytes, 8);
    const uint64_t bytes = size_mul(size_max(matrices, 1) * size_max(rows, 1), format->bytes);
    writer->data_bytes = size_add(writer->data_bytes, size_round_up(bytes, GGUF_DEFAULT_ALIGNMENT));
}

void gguf_writer_end_header(GgufWriter *writer) {
    const uint64_t counts[] = {writer->tensor_count, writer->pair_count};
    const char *folder = writer->target.folder;
    gguf_writer_align(writer);
    gguf_writer_overwrite(writer, COUNTS_OFFSET, counts, sizeof counts);
    if (writer->status == SNUG_OK) {
        writer->status = tmpfs_check_room(folder, writer->data_bytes, writer->error);
    }
    uint64_t free_bytes;
    if (writer->status == SNUG_OK && os_path_free_bytes(folder, &free_bytes) == 0 &&
        free_bytes < writer->data_bytes) {
        writer->status = FAIL(writer->error, SNUG_FAILED,
                              "%s needs %s, but its disk has only %s of space free; make room, or "
                              "choose another disk or a smaller type",
                              writer->target.path, size_format(writer->data_bytes).text,
                              size_format(free_bytes).text);
    }
}

void gguf_writer_overwrite(GgufWriter *writer, uint64_t offset, const void *data, size_t bytes) {
    flush(writer);
    write_at(writer, offset, data, bytes);
}

snug_status gguf_writer_finish(GgufWriter *writer) {
    flush(writer);
    if (writer->status == SNUG_OK) {
        check(writer, os_output_publish(&writer->target));
    }
    return writer->status;
}
