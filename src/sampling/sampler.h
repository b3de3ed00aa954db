/* Picks the next token from logits, reproducibly for a seed. Allocates nothing. */
#ifndef SNUG_SAMPLING_SAMPLER_H
#define SNUG_SAMPLING_SAMPLER_H

#include "base/error.h"

typedef struct Sampler {
    snug_generate_options settings;
    uint32_t vocabulary;
    void *scratch;
} Sampler;

uint64_t sampler_scratch_bytes(uint32_t vocabulary);

/* Settings out of range are SNUG_BAD_USAGE. */
snug_status sampler_check(const snug_generate_options *settings, uint32_t vocabulary,
                          snug_error *error);
/* `scratch` needs sampler_scratch_bytes bytes, aligned to 8. It keeps no state between picks. */
Sampler sampler_start(const snug_generate_options *settings, uint32_t vocabulary, void *scratch);

/* Whether the settings have logit biases, or a presence or frequency penalty. */
bool sampler_adjusts(const Sampler *sampler);
/* Copies `logits` to `out`, with the biases and with the penalties for `new_tokens` applied. */
void sampler_adjust(const Sampler *sampler, const float *logits, const int32_t *new_tokens,
                    size_t count, float *out);

typedef struct Candidate {
    float logit;
    int32_t id;
} Candidate;

/* Ranks the tokens that pass the filters by their logit plus temperature times Gumbel noise, so the
 * first is a sample. The noise depends only on the seed, the token and `history_count`. A draft
 * with nearly the same logits thus picks the same token, and its runners-up are the next best bets.
 *
 * `history` is the sequence so far. Writes at most `most` tokens, with their noisy logits less the
 * best plain one. Returns their number: 0 if a logit is NaN or +infinity, or none is finite. */
uint32_t sampler_rank(const Sampler *sampler, const float *logits, const int32_t *history,
                      size_t history_count, Candidate *ranked, uint32_t most);

/* The first token of sampler_rank, or -1. */
static inline int32_t sampler_pick(const Sampler *sampler, const float *logits,
                                   const int32_t *history, size_t history_count) {
    Candidate best;
    return sampler_rank(sampler, logits, history, history_count, &best, 1) > 0 ? best.id : -1;
}

#endif
