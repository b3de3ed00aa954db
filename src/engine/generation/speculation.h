/* Speculative decoding. A drafter guesses the next tokens, and one pass of the target model
 * verifies them all. A guess is accepted only if the target's own sampling picks the same token, so
 * speculation changes the speed and never the text. */
#ifndef SNUG_ENGINE_GENERATION_SPECULATION_H
#define SNUG_ENGINE_GENERATION_SPECULATION_H

#include "engine/engine.h"

typedef struct Drafter {
    Tenant *model;       /* a draft model, or NULL to guess from the text's own n-grams */
    uint32_t vocabulary; /* the target model's vocabulary size */
    uint32_t length; /* tokens in the next draft; rises with accepted guesses, falls with misses */
    uint32_t pause;  /* how many decode steps to go without a draft */
    uint32_t misses; /* drafts in a row of which nothing was accepted */
} Drafter;

Drafter drafter_start(Tenant *model, uint32_t vocabulary);

/* Writes up to `most` draft tokens at `target->tokens + length`, and counts them in `*drafted`.
 * Also saves any recurrent state of `target`, so that rejected tokens can be undone. */
snug_status drafter_draft(Drafter *drafter, const Sequence *target, uint32_t length, uint32_t most,
                          uint32_t *drafted, snug_error *error);

/* Adapts the next draft to how many tokens of the last one were accepted. */
void drafter_learn(Drafter *drafter, uint32_t drafted, uint32_t accepted);

#endif
