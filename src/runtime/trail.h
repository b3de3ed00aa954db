/* The trails of hidden states that the model's passes leave for a drafting head. */
#ifndef SNUG_RUNTIME_TRAIL_H
#define SNUG_RUNTIME_TRAIL_H

#include "plan/sizes.h"
#include "runtime/runtime.h"

#define HEAD_MOST_TOKENS (HEAD_TRAIL_ROWS - 1)

/* The hidden states of a sequence's last positions. Position p has row p % HEAD_TRAIL_ROWS. */
typedef struct Trail {
    uint32_t first, end; /* the positions whose states the model has computed */
    uint32_t drafted;    /* the positions from `end` on whose states the head has guessed */
    int32_t tokens[HEAD_MOST_TOKENS]; /* the tokens at those */
    float rows[];
} Trail;

_Static_assert(sizeof(Trail) <= HEAD_TRAIL_HEADER_BYTES, "the plan counts trails");

Trail *trail_of(Runtime *runtime, uint32_t sequence);

static inline float *trail_row(Trail *trail, uint32_t position, size_t width) {
    return trail->rows + position % HEAD_TRAIL_ROWS * width;
}

static inline bool trail_leads_to(const Trail *trail, uint32_t position) {
    return position > trail->first && position <= trail->end;
}

/* ---- For the runtime. These do nothing for a graph without a head. ---- */

snug_status trails_init(Runtime *runtime, Ledger *ledger, snug_error *error);
/* Carries out OP_RECALL in a pass of the model. */
void trail_recall(Runtime *runtime, const TokenBatch *batch, const float *hidden, float *out);
/* Adds the hidden states of a pass that has just ended to the trails. */
void trail_remember(Runtime *runtime, const TokenBatch *batch);

#endif
