/* Writes a PowerInfer file: the model's tensors, each FFN's last matrix turned so that a neuron is
 * a row, and the predictors. */
#ifndef SNUG_TOOLS_SPARSIFY_POWERINFER_FILE_H
#define SNUG_TOOLS_SPARSIFY_POWERINFER_FILE_H

#include "tools/convert/gguf_writer.h"
#include "tools/sparsify/spool.h"

typedef struct PowerinferFile {
    const DenseModel *model;
    GgufWriter *writer;
    uint64_t threshold_offset, file_bytes;
    const char *caveat; /* why PowerInfer itself would not run it as we do, or NULL */
} PowerinferFile;

/* Writes the header and gives the file its full length, so that it can be planned for. */
snug_status powerinfer_file_start(Ledger *ledger, PowerinferFile *target, snug_error *error);

/* The least that powerinfer_file_fill takes from the ledger. With more it reads the source less. */
uint64_t powerinfer_file_least_bytes(const DenseModel *model, uint32_t threads);
snug_status powerinfer_file_fill(Ledger *ledger, Pool *pool, const PowerinferFile *target,
                                 const Spool *spool, const snug_progress *progress,
                                 snug_error *error);

snug_status powerinfer_file_set_threshold(const PowerinferFile *target, float threshold);

#endif
