/* Records the predictors' training data: each FFN's inputs, and which of its neurons fired. */
#ifndef SNUG_TOOLS_SPARSIFY_SAMPLES_H
#define SNUG_TOOLS_SPARSIFY_SAMPLES_H

#include "os/output_file.h"
#include "runtime/runtime.h"
#include "tools/sparsify/algebra.h"
#include "tools/sparsify/dense_model.h"

/* A nameless file beside the output, for what would not fit in memory: every layer's sample of
 * every token, and then every layer's predictor. */
typedef struct SampleStore {
    const DenseModel *model;
    uint32_t tokens;
    bool is_open;
    OsOutputFile target;
    char path[OS_PATH_BYTES];
    uint64_t tmpfs_bytes; /* the memory that this file and the output take on tmpfs */
} SampleStore;

/* A sample is one token in one layer. It holds the RMS of the FFN's input as f32, that input
 * divided by its RMS as f16, and a bit for each neuron that fired. */

uint64_t sample_bytes(const DenseModel *model);
/* Unpacks the normalised input, and returns its RMS. */
float sample_input(const DenseModel *model, const uint8_t *sample, float *input);
const uint8_t *sample_firing(const DenseModel *model, const uint8_t *sample);

static inline bool has_fired(const uint8_t *firing, uint32_t neuron) {
    return firing[neuron / 8] >> neuron % 8 & 1;
}

/* Creates the file next to `beside`. Fails unless the disk also has room for `other_bytes`. */
snug_status sample_store_open(SampleStore *store, const char *beside, const DenseModel *model,
                              uint32_t tokens, uint64_t other_bytes, snug_error *error);
/* Accepts a zeroed store. */
void sample_store_close(SampleStore *store);

snug_status sample_store_read(const SampleStore *store, uint32_t layer, uint32_t first,
                              uint32_t count, uint8_t *samples, snug_error *error);
snug_status sample_store_write_predictor(const SampleStore *store, uint32_t layer,
                                         const uint8_t *rows, snug_error *error);
snug_status sample_store_read_predictor(const SampleStore *store, uint32_t layer, uint8_t *rows,
                                        snug_error *error);

/* The most tokens that a profiled pass may have. The pass must ask for logits for all of them. */
#define PROFILER_MAX_TOKENS 256

/* Watches forward passes, and writes a sample for each token and layer. */
typedef struct Profiler {
    const SampleStore *store;
    uint8_t *samples; /* room for PROFILER_MAX_TOKENS samples */
    int32_t *counts;  /* how often each neuron fired: [layers, neurons] */
    uint32_t tokens;  /* the tokens of all finished passes */
    uint32_t layer;   /* the layer that the current pass has reached */
} Profiler;

/* A pass with this watcher stops after the last layer's ReLU, and gives no logits. */
PassWatcher profiler_watcher(Profiler *profiler);

/* Returns the share of neurons that did not fire, over all tokens so far. */
double profiler_sparsity(const Profiler *profiler);

#endif
