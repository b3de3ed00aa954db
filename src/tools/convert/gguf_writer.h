/* Writes a GGUF version 3 file front to back. The first failure sticks in `status`, and later calls
 * do nothing. */
#ifndef SNUG_TOOLS_CONVERT_GGUF_WRITER_H
#define SNUG_TOOLS_CONVERT_GGUF_WRITER_H

#include "format/checkpoint.h"
#include "os/output_file.h"

typedef struct GgufWriter {
    OutputFile target;
    uint64_t written; /* to the file; `waiting` more are in `pending` */
    size_t waiting;
    uint64_t pair_count, tensor_count;
    uint64_t data_bytes; /* of the tensors that have been declared */
    snug_status status;
    snug_error *error;
    uint8_t pending[65536];
} GgufWriter;

/* Fails if `path` exists. Nothing appears there before gguf_writer_finish. */
snug_status gguf_writer_open(Ledger *ledger, const char *path, GgufWriter **opened,
                             snug_error *error);
/* Accepts NULL. */
void gguf_writer_close(GgufWriter *writer);

/* First come the pairs. An integer is written as u32, or as i32 if it is negative or in an array,
 * and a real as f32. */
void gguf_writer_pair(GgufWriter *writer, const Value *pair);
/* Copies a pair of another GGUF file as it is stored. */
void gguf_writer_copy_pair(GgufWriter *writer, File *file, uint64_t offset, uint64_t bytes);

/* Then each tensor is declared: a vector if `rows` is 0, and a stack of `matrices` unless that is.
 */
void gguf_writer_declare(GgufWriter *writer, const char *name, uint32_t matrices, uint32_t rows,
                         const RowFormat *format);

/* Then the header ends. This fails if the disk, or on tmpfs the memory, has no room for the data.
 */
void gguf_writer_end_header(GgufWriter *writer);

/* Then come the tensors' bytes, in the same order, each followed by gguf_writer_align. */
void gguf_writer_bytes(GgufWriter *writer, const void *data, size_t bytes);
void gguf_writer_align(GgufWriter *writer);

/* Writes out of turn, after all that came before. */
void gguf_writer_overwrite(GgufWriter *writer, uint64_t offset, const void *data, size_t bytes);

snug_status gguf_writer_finish(GgufWriter *writer);

#endif
