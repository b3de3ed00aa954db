/* Speculative decoding. A drafter guesses the next tokens, and one pass of the target model
 * verifies them all. A guess is accepted only if the target's own sampling picks the same token, so
 * speculation changes the speed and never the text. */
#ifndef SNUG_ENGINE_GENERATION_SPECULATION_H
#define SNUG_ENGINE_GENERATION_SPECULATION_H

#include "engine/engine.h"

typedef struct Drafter {
    Tenant *model;       /* a draft model, or NULL to guess from the text's own n-grams */
    uint32_t vocabulary; /* of the target model */
    uint32_t length; /* of the next draft; it grows while guesses hit and shrinks as they miss */
    uint32_t pause;  /* how many decode steps to go without a draft */
    uint32_t misses; /* drafts in a row of which nothing was accepted */
} Drafter;

Drafter drafter_start(Tenant *model, uint32_t vocabulary);

/* Writes up to `most` guesses after the first `length` tokens of `target`, and counts them in
 * `*drafted`. The target can afterwards be trimmed back to before them. */
snug_status drafter_draft(Drafter *drafter, const Sequence *target, uint32_t length, uint32_t most,
                          uint32_t *drafted, snug_error *error);

/* Adapts the next draft to how many tokens of the last one were accepted. */
void drafter_learn(Drafter *drafter, uint32_t drafted, uint32_t accepted);

#endif
