#include "tools/sparsify/corpus.h"

#include "base/size.h"

#include <string.h>

/* In each round of this many chunks, the last is for testing and the one before for validation. */
#define ROUND 8
#define TRAINING_PER_ROUND (ROUND - 2)
#define MIN_TOKENS 1024
/* A short text gets shorter chunks, so that each split still comes from all over the text. */
#define PREFERRED_MIN_CHUNKS 32
#define MIN_CHUNK_TOKENS 64
/* This limit keeps token numbers within 32 bits. */
#define MAX_CHUNKS (1U << 20)

snug_status corpus_cut(const int32_t *tokens, size_t count, int32_t bos, uint32_t context,
                       uint32_t max_chunks, Corpus *corpus, snug_error *error) {
    if (count < MIN_TOKENS) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the text is too short: it has %zu tokens, and fitting predictors takes at "
                    "least %d. About 300 KB of text like your prompts is best",
                    count, MIN_TOKENS);
    }
    if (max_chunks < ROUND || max_chunks > MAX_CHUNKS) {
        return FAIL(error, SNUG_BAD_USAGE, "--chunks takes from %d to %u, not %u", ROUND,
                    MAX_CHUNKS, max_chunks);
    }
    if (context < 2) {
        return FAIL(error, SNUG_BAD_MODEL, "a model with a context of one token cannot be scored");
    }
    const uint64_t preferred = size_max(count / PREFERRED_MIN_CHUNKS, MIN_CHUNK_TOKENS);
    const uint32_t length =
        (uint32_t)size_min(preferred, size_min(context, CORPUS_MAX_CHUNK_TOKENS));
    const uint32_t rounds = (uint32_t)size_min(count / length, max_chunks) / ROUND;
    *corpus = (Corpus){.tokens = tokens,
                       .start_token = tokens[0] == bos ? bos : -1,
                       .chunk_tokens = length,
                       .chunks = rounds * ROUND,
                       .available_chunks = count / length,
                       .first_chunk = {0, rounds * TRAINING_PER_ROUND,
                                       rounds * (TRAINING_PER_ROUND + 1), rounds * ROUND}};
    return SNUG_OK;
}

/* Returns a chunk's position among the chunks that were taken, in the text's order. */
static uint64_t place_of(const Corpus *corpus, uint32_t chunk) {
    if (chunk < corpus->first_chunk[SPLIT_VALIDATION]) {
        return chunk / TRAINING_PER_ROUND * ROUND + chunk % TRAINING_PER_ROUND;
    }
    const CorpusSplit split =
        chunk < corpus->first_chunk[SPLIT_TEST] ? SPLIT_VALIDATION : SPLIT_TEST;
    return (chunk - corpus->first_chunk[split]) * ROUND + TRAINING_PER_ROUND +
           (split - SPLIT_VALIDATION);
}

void corpus_copy_chunk(const Corpus *corpus, uint32_t chunk, int32_t *out) {
    const uint64_t place = place_of(corpus, chunk) * corpus->available_chunks / corpus->chunks;
    memcpy(out, corpus->tokens + place * corpus->chunk_tokens, corpus->chunk_tokens * sizeof *out);
    if (corpus->start_token >= 0) {
        out[0] = corpus->start_token;
    }
}
