#include "weights/expert_policy.h"

#include <math.h>
#include <stddef.h>

/* A use counts half after this many tokens. */
#define HALF_LIFE_TOKENS 32.0F
/* A batch weighs as this many tokens at most, so that a prompt does not wipe out what is known. */
#define MOST_BATCH_TOKENS 32.0F
/* Keeps the scores of unused experts from becoming subnormal, which is slow. */
#define LEAST_SCORE 1e-20F

ExpertPolicy expert_policy_make(ExpertStanding *experts, uint32_t count, uint32_t slots) {
    for (uint32_t id = 0; id < count; id++) {
        experts[id] = (ExpertStanding){.slot = NO_SLOT};
    }
    return (ExpertPolicy){experts, count, slots, 0};
}

void expert_policy_note(ExpertPolicy *policy, const uint32_t *starts, uint32_t tokens) {
    const float counted = fminf((float)tokens, MOST_BATCH_TOKENS);
    const float decay = exp2f(-counted / HALF_LIFE_TOKENS);
    const float worth = counted / (float)tokens;
    for (uint32_t id = 0; id < policy->count; id++) {
        ExpertStanding *expert = &policy->experts[id];
        const uint32_t uses = starts[id + 1] - starts[id];
        expert->score = expert->score * decay + (float)uses * worth + LEAST_SCORE;
        expert->wanted = uses > 0;
    }
}

uint32_t expert_policy_admit(ExpertPolicy *policy, uint32_t id) {
    ExpertStanding *newcomer = &policy->experts[id];
    if (policy->filled < policy->slots) {
        newcomer->slot = policy->filled++;
        return newcomer->slot;
    }
    ExpertStanding *least = newcomer;
    for (ExpertStanding *at = policy->experts; at < policy->experts + policy->count; at++) {
        if (at->slot != NO_SLOT && !at->wanted && !at->loading && at->score < least->score) {
            least = at;
        }
    }
    const uint32_t slot = least->slot;
    least->slot = NO_SLOT;
    newcomer->slot = slot;
    return slot;
}

uint32_t expert_policy_admit_early(ExpertPolicy *policy, uint32_t id) {
    const float score = policy->experts[id].score;
    policy->experts[id].score += 1;
    const uint32_t slot = expert_policy_admit(policy, id);
    policy->experts[id].score = score;
    return slot;
}
