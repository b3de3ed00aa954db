/* Converts a tensor's source weight to rows of another type, a batch of rows at a time, in a fixed
 * scratch buffer. The output depends neither on the buffer's size nor on the number of threads. */
#ifndef SNUG_TOOLS_CONVERT_ROW_CONVERTER_H
#define SNUG_TOOLS_CONVERT_ROW_CONVERTER_H

#include "base/pool.h"
#include "model/export.h"

typedef struct RowConverter {
    Ledger *ledger;
    const Checkpoint *checkpoint;
    Pool *pool;
    uint8_t *scratch;
    uint64_t scratch_bytes;
} RowConverter;

/* Returns the smallest `scratch_bytes` with which this tensor can be converted. */
uint64_t row_converter_min_scratch(const ExportTensor *entry, WeightType type, uint32_t threads);

/* Receives each batch of converted rows, in order. `rows` is valid only during the call. */
typedef snug_status RowSink(void *user, const void *rows, size_t bytes, snug_error *error);

snug_status row_converter_run(const RowConverter *converter, const ExportTensor *entry,
                              WeightType type, RowSink *sink, void *user, snug_error *error);

#endif
