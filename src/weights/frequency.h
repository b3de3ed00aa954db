/* The frequency policy: a layer's slots go to the row groups (experts or neurons) that are used
 * most, with recent uses counting more. It does no I/O. docs/internals/engine.md says why. */
#ifndef SNUG_WEIGHTS_FREQUENCY_H
#define SNUG_WEIGHTS_FREQUENCY_H

#include "plan/host/neurons.h"

#define NO_SLOT UINT32_MAX

typedef struct EvictionRule {
    uint32_t candidates; /* how many slots are searched for the lowest score */
    float margin;        /* a group must score more than this many times the one that it evicts */
} EvictionRule;

typedef struct FrequencyPolicy {
    uint32_t count;            /* the number of row groups */
    uint32_t capacity, filled; /* slots; the first `filled` of them have an occupant */
    uint32_t next_candidate;   /* the slot where the next search for a victim starts */
    float *scores;             /* for each group, its decayed number of uses */
    uint32_t *slot_of;         /* for each group, its slot or NO_SLOT */
    uint32_t *occupants;       /* for each slot, its group */
} FrequencyPolicy;

/* Makes the tables of a policy that started as all zeros. Returns false past the ledger's limit. */
bool frequency_allocate(FrequencyPolicy *policy, Ledger *ledger, uint32_t count);
/* Leaves the policy all zeros, and accepts such a policy. */
void frequency_release(FrequencyPolicy *policy);

void frequency_decay(FrequencyPolicy *policy, float factor);
/* Decays the scores by a batch of `tokens`, then credits starts[i + 1] - starts[i] uses to i. */
void frequency_count_batch(FrequencyPolicy *policy, const uint32_t *starts, uint32_t tokens);

/* Gives group `id` a slot, if one is empty or its occupant may be evicted, and returns the slot or
 * NO_SLOT. A group with a non-zero entry in `pinned`, which may be NULL, is never evicted. */
uint32_t frequency_admit(FrequencyPolicy *policy, uint32_t id, EvictionRule rule,
                         const uint8_t *pinned);

/* Gives the empty slots to the highest scores that have none. `order` lists all groups and breaks
 * ties; with NULL, lower ids win. The slots go by rising id, so that rows load in the file's order.
 */
void frequency_fill(FrequencyPolicy *policy, const uint32_t *order);

/* Sets the number of slots, and evicts the lowest scores until the rest fit. Survivors from slots
 * that are gone get the freed ones. The slots that are gone keep their entry in `occupants`, so
 * that the caller can tell which rows to move. */
void frequency_resize(FrequencyPolicy *policy, uint32_t capacity);

#endif
