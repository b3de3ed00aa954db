/* Guesses the next tokens, for one pass of the model to check. The model keeps a guess only where
 * its own sampling picks the same token, so guesses change the speed and never the text. */
#ifndef SNUG_ENGINE_DRAFTER_H
#define SNUG_ENGINE_DRAFTER_H

#include "engine/sequence.h"

typedef struct Drafter {
    Sequence *model; /* a draft model, or NULL to guess from the text's own n-grams */
    uint32_t vocabulary;
    uint32_t length; /* of the next draft: it grows while guesses hit, and shrinks as they miss */
    uint32_t pause;  /* passes to sit out */
    uint32_t misses; /* drafts in a row of which nothing was kept */
} Drafter;

Drafter drafter_start(Sequence *model, uint32_t vocabulary);

/* Appends up to `most` guesses after text[0, length), and says how many. */
snug_status drafter_guess(Drafter *drafter, int32_t *text, uint32_t length, uint32_t most,
                          uint32_t *guessed, snug_error *error);

void drafter_learn(Drafter *drafter, uint32_t guessed, uint32_t accepted);

#endif
