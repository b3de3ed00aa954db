/* Fits each layer's predictor in turn, from the spool's samples and into the spool. */
#ifndef SNUG_TOOLS_SPARSIFY_FIT_H
#define SNUG_TOOLS_SPARSIFY_FIT_H

#include "tools/sparsify/census.h"

typedef struct FitRequest {
    const DenseModel *model;
    const Corpus *corpus;
    const Spool *spool;
    const int32_t *counts; /* of firings: a row of neurons for each layer */
    const CpuKernels *kernels;
    const snug_progress *progress;
    uint32_t threads, epochs;
    double recall; /* at which two fits are compared */
} FitRequest;

/* What fit_layers takes from the ledger, beside the pool. */
uint64_t fit_bytes(const FitRequest *request);

/* Adds every layer to `tuning`, and fills one of `held_out` for each. */
snug_status fit_layers(Ledger *ledger, Pool *pool, const FitRequest *request, Census *tuning,
                       Census *held_out, snug_error *error);

#endif
