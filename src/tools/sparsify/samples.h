/* The predictors' training data: a calibration text, and for each of its tokens each FFN's input
 * and the neurons that fired. */
#ifndef SNUG_TOOLS_SPARSIFY_SAMPLES_H
#define SNUG_TOOLS_SPARSIFY_SAMPLES_H

#include "os/output_file.h"

#include "tools/sparsify/algebra.h"
#include "tools/sparsify/dense_model.h"

#define CORPUS_MAX_CHUNK_TOKENS 512

typedef enum CorpusSplit {
    SPLIT_TRAINING,
    SPLIT_VALIDATION, /* chooses the threshold */
    SPLIT_TEST,       /* is held out, and only gives the reported figures */
    SPLIT_COUNT
} CorpusSplit;

/* The text, cut into chunks and divided into splits. */
typedef struct Corpus {
    const int32_t *tokens;
    int32_t start_token; /* replaces the first token of each chunk; or -1 */
    uint32_t chunk_tokens, chunks;
    uint64_t available_chunks;
    uint32_t first_chunk[SPLIT_COUNT + 1]; /* chunks are numbered split by split */
} Corpus;

/* Takes up to `max_chunks` chunks, spread evenly over the text. `bos` is the model's BOS, or -1. */
snug_status corpus_cut(const int32_t *tokens, size_t count, int32_t bos, uint32_t context,
                       uint32_t max_chunks, Corpus *corpus, snug_error *error);

void corpus_copy_chunk(const Corpus *corpus, uint32_t chunk, int32_t *out);

/* Tokens are numbered in the order of the chunks' numbers, not of the text. */
static inline uint32_t corpus_first_token(const Corpus *corpus, CorpusSplit split) {
    return corpus->first_chunk[split] * corpus->chunk_tokens;
}

static inline uint32_t corpus_token_count(const Corpus *corpus, CorpusSplit split) {
    return corpus_first_token(corpus, split + 1) - corpus_first_token(corpus, split);
}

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

/* Creates the store's file next to `beside`. Fails unless `other_bytes` more fit on that disk. */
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

/* A PassWatcher's `see`, whose `user` is a Profiler. */
snug_status profiler_see(void *user, ValueId id, const float *values, uint32_t rows,
                         snug_error *error);

/* Fails if too many neurons have fired, over all tokens so far, for predictors to pay. */
snug_status profiler_require_sparsity(const Profiler *profiler, snug_error *error);

#endif
