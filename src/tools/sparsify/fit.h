/* Fits each layer's predictor in turn, from the spool's samples and into the spool. */
#ifndef SNUG_TOOLS_SPARSIFY_FIT_H
#define SNUG_TOOLS_SPARSIFY_FIT_H

#include "tools/sparsify/census.h"

typedef struct fit_request {
    const subject *model;
    const corpus *text;
    const spool *store;
    const int32_t *counts; /* of firings: a row of neurons for each layer */
    const cpu_kernels *kernels;
    const snug_progress *progress;
    uint32_t threads, epochs;
    double recall; /* at which two fits are compared */
} fit_request;

/* What fit_layers takes from the ledger, beside the pool. */
uint64_t fit_bytes(const fit_request *request);

/* Adds every layer to `tuning`, and fills one of `held_out` for each. */
snug_status fit_layers(ledger *book, pool *workers, const fit_request *request, census *tuning,
                       census *held_out, snug_error *error);

#endif
