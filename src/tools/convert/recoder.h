/* Turns a tensor's source weight into rows of another type, a batch at a time, in a fixed amount of
 * memory. The bytes depend neither on that amount nor on the number of threads. */
#ifndef SNUG_TOOLS_CONVERT_RECODER_H
#define SNUG_TOOLS_CONVERT_RECODER_H

#include "base/pool.h"
#include "model/export.h"

typedef struct recoder {
    ledger *book;
    const checkpoint *source;
    pool *workers;
    uint8_t *space;
    uint64_t space_bytes;
} recoder;

/* The least `space_bytes` that will do for this tensor. */
uint64_t recoder_need(const export_tensor *entry, const row_format *target, uint32_t threads);

/* `rows` lives only during the call. */
typedef snug_status recoder_sink(void *user, const void *rows, size_t bytes, snug_error *error);

snug_status recoder_run(const recoder *tools, const export_tensor *entry, const row_format *target,
                        recoder_sink *sink, void *user, snug_error *error);

#endif
