#include "tools/sparsify/corpus.h"

#include "base/size.h"

#include <string.h>

/* Of each round of chunks, the last is held out and the one before it tunes. */
#define ROUND 8
#define FITTING_A_ROUND (ROUND - 2)
#define LEAST_TOKENS 1024
/* A short text gets shorter chunks, so that each part still comes from all over it. */
#define USUAL_LEAST_CHUNKS 32
#define LEAST_CHUNK_TOKENS 64
/* Tokens are numbered in 32 bits. */
#define MOST_CHUNKS (1U << 20)

snug_status corpus_cut(const int32_t *tokens, size_t count, int32_t bos, uint32_t context,
                       uint32_t most_chunks, Corpus *corpus, snug_error *error) {
    if (count < LEAST_TOKENS) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the text is too short: it has %zu tokens, and fitting predictors takes at "
                    "least %d. About 300 KB of text like your prompts is best",
                    count, LEAST_TOKENS);
    }
    if (most_chunks < ROUND || most_chunks > MOST_CHUNKS) {
        return FAIL(error, SNUG_BAD_USAGE, "--chunks takes from %d to %u, not %u", ROUND,
                    MOST_CHUNKS, most_chunks);
    }
    if (context < 2) {
        return FAIL(error, SNUG_BAD_MODEL, "a model with a context of one token cannot be scored");
    }
    const uint64_t wanted = size_max(count / USUAL_LEAST_CHUNKS, LEAST_CHUNK_TOKENS);
    const uint32_t length = (uint32_t)size_min(wanted, size_min(context, CORPUS_MOST_CHUNK_TOKENS));
    const uint32_t rounds = (uint32_t)size_min(count / length, most_chunks) / ROUND;
    *corpus = (Corpus){.tokens = tokens,
                       .start_token = tokens[0] == bos ? bos : -1,
                       .chunk_tokens = length,
                       .chunks = rounds * ROUND,
                       .available_chunks = count / length,
                       .first_chunk = {0, rounds * FITTING_A_ROUND, rounds * (FITTING_A_ROUND + 1),
                                       rounds * ROUND}};
    return SNUG_OK;
}

/* Where a chunk comes among those that were taken, in the text's order. */
static uint64_t place_of(const Corpus *corpus, uint32_t chunk) {
    if (chunk < corpus->first_chunk[PART_TUNING]) {
        return chunk / FITTING_A_ROUND * ROUND + chunk % FITTING_A_ROUND;
    }
    const CorpusPart part =
        chunk < corpus->first_chunk[PART_HELD_OUT] ? PART_TUNING : PART_HELD_OUT;
    return (chunk - corpus->first_chunk[part]) * ROUND + FITTING_A_ROUND + (part - PART_TUNING);
}

void corpus_copy_chunk(const Corpus *corpus, uint32_t chunk, int32_t *out) {
    const uint64_t place = place_of(corpus, chunk) * corpus->available_chunks / corpus->chunks;
    memcpy(out, corpus->tokens + place * corpus->chunk_tokens, corpus->chunk_tokens * sizeof *out);
    if (corpus->start_token >= 0) {
        out[0] = corpus->start_token;
    }
}
