/* Decides which of a layer's experts have its slots: those used most, with recent uses counting
 * more. It does no I/O. docs/experts.md has the measurements behind it. */
#ifndef SNUG_WEIGHTS_EXPERT_POLICY_H
#define SNUG_WEIGHTS_EXPERT_POLICY_H

#include <stdbool.h>
#include <stdint.h>

#define NO_SLOT UINT32_MAX

typedef struct ExpertStanding {
    float score;
    uint32_t slot; /* or NO_SLOT */
    bool wanted;   /* the running pass has yet to compute it, so it stays where it is */
    bool loading;  /* so it stays too */
} ExpertStanding;

typedef struct ExpertPolicy {
    ExpertStanding *experts;
    uint32_t count, slots, filled;
} ExpertPolicy;

/* With every slot empty. */
ExpertPolicy expert_policy_make(ExpertStanding *experts, uint32_t count, uint32_t slots);

/* Expert `id` is wanted by starts[id + 1] - starts[id] of a pass's tokens. */
void expert_policy_note(ExpertPolicy *policy, const uint32_t *starts, uint32_t tokens);

/* Gives a wanted expert a slot, if one is empty or has a lesser occupant. Returns it or NO_SLOT. */
uint32_t expert_policy_admit(ExpertPolicy *policy, uint32_t id);
/* The same for an expert that the next token will probably want. */
uint32_t expert_policy_admit_early(ExpertPolicy *policy, uint32_t id);

#endif
