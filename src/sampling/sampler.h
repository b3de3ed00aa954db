/* Picks the next token from logits, reproducibly for a seed. Allocates nothing. */
#ifndef SNUG_SAMPLING_SAMPLER_H
#define SNUG_SAMPLING_SAMPLER_H

#include "base/error.h"

typedef struct Sampler {
    snug_generate_options settings;
    uint32_t vocabulary;
    void *scratch;
    uint64_t random_state;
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

/* `history` is the sequence so far, for the repeat penalty. Draws at most one random number.
 * Returns -1 if a logit is NaN or +infinity, or none is finite. */
int32_t sampler_pick(Sampler *sampler, const float *logits, const int32_t *history,
                     size_t history_count);

#endif
