/* Turns a tensor's source weight into rows of another type, a batch at a time, in a fixed amount of
 * memory. The bytes depend neither on that amount nor on the number of threads. */
#ifndef SNUG_TOOLS_CONVERT_RECODER_H
#define SNUG_TOOLS_CONVERT_RECODER_H

#include "base/pool.h"
#include "model/export.h"

typedef struct Recoder {
    Ledger *ledger;
    const Checkpoint *checkpoint;
    Pool *pool;
    uint8_t *space;
    uint64_t space_bytes;
} Recoder;

/* The least `space_bytes` that will do for this tensor. */
uint64_t recoder_need(const ExportTensor *entry, const RowFormat *target, uint32_t threads);

/* `rows` lives only during the call. */
typedef snug_status RecoderSink(void *user, const void *rows, size_t bytes, snug_error *error);

snug_status recoder_run(const Recoder *recoder, const ExportTensor *entry, const RowFormat *target,
                        RecoderSink *sink, void *user, snug_error *error);

#endif
