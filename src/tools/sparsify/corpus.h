/* A text cut into chunks for three uses. No chunk has two of them. */
#ifndef SNUG_TOOLS_SPARSIFY_CORPUS_H
#define SNUG_TOOLS_SPARSIFY_CORPUS_H

#include "base/error.h"

#define CORPUS_MOST_CHUNK_TOKENS 512

typedef enum CorpusPart {
    PART_FITTING,
    PART_TUNING,   /* picks the threshold */
    PART_HELD_OUT, /* only ever measured */
    PART_COUNT
} CorpusPart;

typedef struct Corpus {
    const int32_t *tokens;
    int32_t start_token; /* replaces the first of each chunk; or -1 */
    uint32_t chunk_tokens, chunks;
    uint64_t available_chunks;
    uint32_t first_chunk[PART_COUNT + 1]; /* chunks are numbered part by part */
} Corpus;

/* Takes up to `most_chunks`, spread evenly over the text. `bos` is the model's, or -1. */
snug_status corpus_cut(const int32_t *tokens, size_t count, int32_t bos, uint32_t context,
                       uint32_t most_chunks, Corpus *corpus, snug_error *error);

void corpus_copy_chunk(const Corpus *corpus, uint32_t chunk, int32_t *out);

/* Tokens are numbered as their chunks are. */
static inline uint32_t corpus_first_token(const Corpus *corpus, CorpusPart part) {
    return corpus->first_chunk[part] * corpus->chunk_tokens;
}

static inline uint32_t corpus_token_count(const Corpus *corpus, CorpusPart part) {
    return corpus_first_token(corpus, part + 1) - corpus_first_token(corpus, part);
}

#endif
