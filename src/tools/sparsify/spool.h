/* A nameless file beside the output, for what would not fit in memory: each layer's sample of each
 * token, and then its predictor. */
#ifndef SNUG_TOOLS_SPARSIFY_SPOOL_H
#define SNUG_TOOLS_SPARSIFY_SPOOL_H

#include "os/output_file.h"
#include "tools/sparsify/algebra.h"
#include "tools/sparsify/subject.h"

typedef struct Spool {
    const DenseModel *model;
    uint32_t tokens;
    bool is_open;
    OutputFile target;
    char path[PATH_MAX];
    uint64_t tmpfs_bytes; /* the memory that it and the output will take as files */
} Spool;

/* ---- A sample: the size of the FFN's input, that input at size 1, and who fired ---- */

uint64_t sample_bytes(const DenseModel *model);
/* False if a value is not finite. */
bool sample_set_input(const DenseModel *model, const float *input, uint8_t *sample);
/* Adds 1 to the count of each neuron that fired. */
void sample_set_firing(const DenseModel *model, const float *activations, uint8_t *sample,
                       int32_t *counts);
/* Returns the size. */
float sample_input(const DenseModel *model, const uint8_t *sample, float *input);
const uint8_t *sample_firing(const DenseModel *model, const uint8_t *sample);

static inline bool has_fired(const uint8_t *firing, uint32_t neuron) {
    return firing[neuron / 8] >> neuron % 8 & 1;
}

/* ---- The file ---- */

/* Fails unless the disk has room for it and `other_bytes` more. */
snug_status spool_open(Spool *spool, const char *beside, const DenseModel *model, uint32_t tokens,
                       uint64_t other_bytes, snug_error *error);
/* Accepts one that is all zeros. */
void spool_close(Spool *spool);

snug_status spool_put_samples(const Spool *spool, uint32_t layer, uint32_t first, uint32_t count,
                              const uint8_t *samples, snug_error *error);
snug_status spool_get_samples(const Spool *spool, uint32_t layer, uint32_t first, uint32_t count,
                              uint8_t *samples, snug_error *error);
snug_status spool_put_predictor(const Spool *spool, uint32_t layer, const uint8_t *rows,
                                snug_error *error);
snug_status spool_get_predictor(const Spool *spool, uint32_t layer, uint8_t *rows,
                                snug_error *error);

#endif
