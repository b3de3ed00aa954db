/* Writes a GGUF version 3 file in order: metadata pairs, tensor declarations, the header's end, and
 * tensor data. The first failure sticks in `status`, and later calls do nothing. */
#ifndef SNUG_TOOLS_CONVERT_GGUF_WRITER_H
#define SNUG_TOOLS_CONVERT_GGUF_WRITER_H

#include "format/checkpoint.h"
#include "os/output_file.h"

typedef struct GgufWriter {
    OsOutputFile target;
    uint64_t written; /* bytes in the file; `buffered` more are in `buffer` */
    size_t buffered;
    uint64_t pair_count, tensor_count;
    uint64_t data_bytes; /* the padded size of the tensors declared so far */
    snug_status status;
    snug_error *error;
    uint8_t buffer[65536];
} GgufWriter;

/* Fails if `path` exists. Nothing appears there before gguf_writer_finish. */
snug_status gguf_writer_open(Ledger *ledger, const char *path, GgufWriter **opened,
                             snug_error *error);
/* Accepts NULL. */
void gguf_writer_close(GgufWriter *writer);

/* An integer is written as u32, or as i32 if it is negative or in an array. A real is f32. */
void gguf_writer_pair(GgufWriter *writer, const Value *pair);
/* Copies a pair of another GGUF file as it is stored. */
void gguf_writer_copy_pair(GgufWriter *writer, File *file, uint64_t offset, uint64_t bytes);

/* The tensor is a vector if `rows` is 0, and a stack of experts if `matrices` is not 0. */
void gguf_writer_declare(GgufWriter *writer, const char *name, uint32_t matrices, uint32_t rows,
                         const RowFormat *format);

/* Fails if the disk, or on tmpfs the memory, has no room for the declared tensors. */
void gguf_writer_end_header(GgufWriter *writer);

/* Appends tensor data, in the declared order. Call gguf_writer_align after each tensor. */
void gguf_writer_bytes(GgufWriter *writer, const void *data, size_t bytes);
void gguf_writer_align(GgufWriter *writer);

/* Flushes the buffer, and then writes at `offset` without moving the position for appending. */
void gguf_writer_overwrite(GgufWriter *writer, uint64_t offset, const void *data, size_t bytes);

snug_status gguf_writer_finish(GgufWriter *writer);

#endif
