/* Writes any checkpoint that can be run as one GGUF file. */
#ifndef SNUG_TOOLS_CONVERT_CONVERT_H
#define SNUG_TOOLS_CONVERT_CONVERT_H

#include "tools/convert/gguf_writer.h"
#include "tools/convert/mix.h"
#include "tools/convert/recoder.h"

typedef struct convert_request {
    const mix *recipe; /* NULL for the closest 16-bit type */
    uint32_t threads;
    uint64_t overhead_bytes; /* what the process holds outside of the ledger, for messages */
    snug_progress progress;
} convert_request;

/* Writes and finishes `out`, within the ledger's limit. */
snug_status convert_checkpoint(ledger *book, const checkpoint *source,
                               const convert_request *request, gguf_writer *out,
                               snug_conversion *result, snug_error *error);

/* Refuses the model unless each of its `zero_vectors` is all zeros. */
snug_status convert_check_dropped_biases(const recoder *tools, const model_export *model,
                                         snug_error *error);

#endif
