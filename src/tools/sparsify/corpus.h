/* The calibration text, cut into chunks and divided into training, validation and test splits. */
#ifndef SNUG_TOOLS_SPARSIFY_CORPUS_H
#define SNUG_TOOLS_SPARSIFY_CORPUS_H

#include "base/error.h"

#define CORPUS_MAX_CHUNK_TOKENS 512

typedef enum CorpusSplit {
    SPLIT_TRAINING,
    SPLIT_VALIDATION, /* chooses the threshold */
    SPLIT_TEST,       /* is held out, and only gives the reported figures */
    SPLIT_COUNT
} CorpusSplit;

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

#endif
