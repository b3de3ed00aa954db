#include "weights/frequency.h"

#include "base/size.h"
#include "quant/half.h"

#include <math.h>

/* Each use of an expert counts half as much in its score after this many tokens. */
#define HALF_LIFE_TOKENS 32.0F
/* A batch weighs as this many tokens at most, so that one prefill does not flush the slots. */
#define MAX_BATCH_WEIGHT 32.0F
/* This floor keeps the scores of unused groups from becoming subnormal, which is slow. */
#define MIN_SCORE 1e-20F

_Static_assert(sizeof(float) + 2 * sizeof(uint32_t) <= POLICY_ENTRY_BYTES, "the plan counts it");

bool frequency_allocate(FrequencyPolicy *policy, Ledger *ledger, uint32_t count) {
    uint32_t *table = ledger_alloc(ledger, (uint64_t)count * POLICY_ENTRY_BYTES);
    if (table == NULL) {
        return false;
    }
    policy->count = count;
    policy->slot_of = table;
    policy->occupants = table + count;
    policy->scores = (float *)(policy->occupants + count);
    for (uint32_t id = 0; id < count; id++) {
        table[id] = NO_SLOT;
    }
    return true;
}

void frequency_release(FrequencyPolicy *policy) {
    ledger_free(policy->slot_of);
    *policy = (FrequencyPolicy){0};
}

void frequency_decay(FrequencyPolicy *policy, float factor) {
    for (uint32_t id = 0; id < policy->count; id++) {
        policy->scores[id] = policy->scores[id] * factor + MIN_SCORE;
    }
}

void frequency_count_batch(FrequencyPolicy *policy, const uint32_t *starts, uint32_t tokens) {
    const float weight = fminf((float)tokens, MAX_BATCH_WEIGHT);
    frequency_decay(policy, exp2f(-weight / HALF_LIFE_TOKENS));
    for (uint32_t id = 0; id < policy->count; id++) {
        policy->scores[id] += (float)(starts[id + 1] - starts[id]) * (weight / (float)tokens);
    }
}

/* Returns the candidate slot with the lowest score, if a group with `score` may take it. */
static uint32_t find_victim(FrequencyPolicy *policy, float score, EvictionRule rule,
                            const uint8_t *pinned) {
    uint32_t victim = NO_SLOT;
    float lowest = score / rule.margin;
    for (uint64_t i = 0; i < size_min(rule.candidates, policy->filled); i++) {
        policy->next_candidate = (policy->next_candidate + (i > 0)) % policy->filled;
        const uint32_t id = policy->occupants[policy->next_candidate];
        if (policy->scores[id] < lowest && (pinned == NULL || pinned[id] == 0)) {
            lowest = policy->scores[id];
            victim = policy->next_candidate;
        }
    }
    return victim;
}

uint32_t frequency_admit(FrequencyPolicy *policy, uint32_t id, EvictionRule rule,
                         const uint8_t *pinned) {
    uint32_t slot = policy->filled;
    if (slot < policy->capacity) {
        policy->filled++;
    } else {
        slot = find_victim(policy, policy->scores[id], rule, pinned);
        if (slot == NO_SLOT) {
            return NO_SLOT;
        }
        policy->slot_of[policy->occupants[slot]] = NO_SLOT;
    }
    policy->occupants[slot] = id;
    policy->slot_of[id] = slot;
    return slot;
}

/* Picks the highest scores from a list of groups. A tie goes to the group that is offered first. */
typedef struct Selection {
    uint32_t lowest_bits; /* the lowest score that is picked */
    uint32_t ties;        /* how many more groups with that score are picked */
} Selection;

/* Scores are never negative, so their bit patterns sort as the scores do. */
static uint32_t count_scores_from(const FrequencyPolicy *policy, const uint32_t *ids,
                                  uint32_t count, uint32_t bits) {
    uint32_t found = 0;
    for (uint32_t i = 0; i < count; i++) {
        found += float_to_bits(policy->scores[ids[i]]) >= bits;
    }
    return found;
}

/* Bisection finds the lowest of the `wanted` best scores. Unlike sorting, it needs no memory. */
static Selection selection_start(const FrequencyPolicy *policy, const uint32_t *ids, uint32_t count,
                                 uint32_t wanted) {
    uint32_t lowest = 0;
    for (uint32_t bit = UINT32_C(1) << 30; bit > 0; bit >>= 1) {
        lowest |= count_scores_from(policy, ids, count, lowest | bit) >= wanted ? bit : 0;
    }
    return (Selection){lowest, wanted - count_scores_from(policy, ids, count, lowest + 1)};
}

static bool selection_picks(Selection *selection, float score) {
    const uint32_t bits = float_to_bits(score);
    const bool wins_tie = bits == selection->lowest_bits && selection->ties > 0;
    selection->ties -= wins_tie;
    return wins_tie || bits > selection->lowest_bits;
}

void frequency_fill(FrequencyPolicy *policy, const uint32_t *order) {
    const uint32_t first = policy->filled;
    /* The table of occupants has an entry for every group, so its end can list those without a
     * slot. */
    uint32_t *absent = policy->occupants + first;
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < policy->count; rank++) {
        const uint32_t id = order != NULL ? order[rank] : rank;
        if (policy->slot_of[id] == NO_SLOT) {
            absent[count++] = id;
        }
    }
    /* The first empty slot's number is unused, so in `slot_of` it can mark the picked groups. */
    Selection best = selection_start(policy, absent, count, policy->capacity - first);
    for (uint32_t i = 0; i < count; i++) {
        if (selection_picks(&best, policy->scores[absent[i]])) {
            policy->slot_of[absent[i]] = first;
        }
    }
    for (uint32_t id = 0; id < policy->count; id++) {
        if (policy->slot_of[id] == first) {
            policy->slot_of[id] = policy->filled;
            policy->occupants[policy->filled++] = id;
        }
    }
}

void frequency_resize(FrequencyPolicy *policy, uint32_t capacity) {
    policy->capacity = capacity;
    if (policy->filled <= capacity) {
        return;
    }
    Selection survivors = selection_start(policy, policy->occupants, policy->filled, capacity);
    uint32_t hole = 0;
    for (uint32_t slot = 0; slot < policy->filled; slot++) {
        const uint32_t id = policy->occupants[slot];
        if (!selection_picks(&survivors, policy->scores[id])) {
            policy->slot_of[id] = NO_SLOT;
        } else if (slot >= capacity) {
            while (policy->slot_of[policy->occupants[hole]] != NO_SLOT) {
                hole++;
            }
            policy->occupants[hole] = id;
            policy->slot_of[id] = hole;
        }
    }
    policy->filled = capacity;
}
