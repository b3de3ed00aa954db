/* Writes any checkpoint that can be run as one GGUF file. */
#ifndef SNUG_TOOLS_CONVERT_CONVERT_H
#define SNUG_TOOLS_CONVERT_CONVERT_H

#include "tools/convert/gguf_writer.h"
#include "tools/convert/mix.h"
#include "tools/convert/recoder.h"

typedef struct ConvertRequest {
    const Mix *mix; /* NULL for the closest 16-bit type */
    uint32_t threads;
    uint64_t overhead_bytes; /* what the process holds outside of the ledger, for messages */
    snug_progress progress;
} ConvertRequest;

/* Writes and finishes `writer`, within the ledger's limit. */
snug_status convert_checkpoint(Ledger *ledger, const Checkpoint *checkpoint,
                               const ConvertRequest *request, GgufWriter *writer,
                               snug_conversion *result, snug_error *error);

/* Refuses the model unless each of its `zero_vectors` is all zeros. */
snug_status convert_check_dropped_biases(const Recoder *recoder, const ModelExport *model,
                                         snug_error *error);

#endif
