/* What the attention kernels share: masking scores, and merging online softmaxes. */
#ifndef SNUG_BACKEND_CPU_KERNELS_SOFTMAX_H
#define SNUG_BACKEND_CPU_KERNELS_SOFTMAX_H

#include "backend/cpu/kernels/vector_math.h"

/* Whether row_mask would leave the first `slots` scores of the page at `position` as they are. */
INLINE bool row_sees_all(const QueryRow *row, uint32_t position, uint32_t slots) {
    const bool has_branches = row->tree != NULL && row->tree->first_slot < position + slots;
    return row->slope == 0 && !has_branches && row->first <= position &&
           row->position >= position + (slots - 1);
}

/* Returns all ones in the lanes whose slot, from `first` on, belongs to another branch. */
static __attribute__((noinline)) vi tree_hides(const TreeRow *tree, uint32_t first) {
    vi hidden = {0};
    for (uint32_t lane = 0; first + LANES > tree->first_slot && lane < LANES; lane++) {
        const uint32_t bit = first + lane - tree->first_slot;
        hidden[lane] =
            bit < TREE_MAX_SLOTS ? -(int32_t)(tree->hidden[bit / 64] >> bit % 64 & 1) : 0;
    }
    return hidden;
}

/* Adds the ALiBi bias, and sets scores outside the causal window, stale slots included, to −∞. */
INLINE vf row_mask(const QueryRow *row, uint32_t position, uint32_t slot, vf scores) {
    const float last = (float)((int64_t)row->position - position);
    const float first = (float)((int64_t)row->first - position);
    const vf slots = vf_lane_numbers() + (float)slot;
    const vf biased = vf_fma(slots - last, vf_splat(row->slope), scores);
    vi is_seen = (slots >= first) & (slots <= last);
    if (row->tree != NULL) {
        is_seen &= ~tree_hides(row->tree, position + slot);
    }
    return vf_select(is_seen, biased, vf_splat(-INFINITY));
}

INLINE void softmax_rescale(SoftmaxState *state, uint32_t head_size, float maximum) {
    if (maximum > state->maximum) {
        const vf factor = vf_exp(vf_splat(state->maximum - maximum));
        float *values = softmax_values(state);
        for (uint32_t i = 0; i < head_size; i += LANES) {
            vf_store(values + i, vf_load(values + i) * factor);
        }
        state->total *= factor[0];
        state->maximum = maximum;
    }
}

static void attend_merge(SoftmaxState *into, SoftmaxState *part, uint32_t head_size) {
    softmax_rescale(into, head_size, part->maximum);
    softmax_rescale(part, head_size, into->maximum);
    float *values = softmax_values(into);
    for (uint32_t i = 0; i < head_size; i += LANES) {
        vf_store(values + i, vf_load(values + i) + vf_load(softmax_values(part) + i));
    }
    into->total += part->total;
}

#endif
