/* Writes a PowerInfer file: the model's tensors, with each FFN's down projection transposed so that
 * a neuron is a row, and then the predictors. */
#ifndef SNUG_TOOLS_SPARSIFY_POWERINFER_FILE_H
#define SNUG_TOOLS_SPARSIFY_POWERINFER_FILE_H

#include "tools/convert/gguf_writer.h"
#include "tools/sparsify/samples.h"

typedef struct PowerinferFile {
    const DenseModel *model;
    GgufWriter *writer;
    uint64_t file_bytes;
    uint64_t threshold_offset; /* where the f32 of powerinfer.sparse_threshold is, to overwrite */
    const char *caveat;        /* why PowerInfer itself would run the file differently, or NULL */
} PowerinferFile;

/* Writes the header and gives the file its full length, so that it can be planned for. */
snug_status powerinfer_file_start(Ledger *ledger, PowerinferFile *file, snug_error *error);

/* The least memory that powerinfer_file_fill needs. With more, it rereads the source less. */
uint64_t powerinfer_file_min_bytes(const DenseModel *model, uint32_t threads);
snug_status powerinfer_file_fill(Ledger *ledger, Pool *pool, const PowerinferFile *file,
                                 const SampleStore *store, const snug_progress *progress,
                                 snug_error *error);

#endif
