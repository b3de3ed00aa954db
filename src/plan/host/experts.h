/* Plans how many cache slots, of one expert each, every layer gets. The runtime picks the experts
 * to cache. Any other expert is read through a ring buffer, the transit ring. */
#ifndef SNUG_PLAN_HOST_EXPERTS_H
#define SNUG_PLAN_HOST_EXPERTS_H

#include "plan/host/rows.h"

/* The sizes of the experts of one op. */
typedef struct ExpertLayerSize {
    bool repacks;           /* experts are read into the transit ring, and repacked from there */
    uint64_t slot_bytes;    /* one expert, in the form that the kernels take */
    uint64_t transit_bytes; /* one expert as it is stored, plus its repacked form if it has one */
    uint64_t read_bytes;    /* what the disk delivers for one expert, on average */
    /* File ranges that hold the op's experts and little else; none if they cannot be mapped. */
    FileRange ranges[EXPERT_MATRICES];
    uint32_t range_count;
} ExpertLayerSize;

/* The part of a slot that one matrix of a repacked expert takes. */
static inline uint64_t repacked_matrix_bytes(const Weight *weight) {
    return size_round_up(size_mul(weight->rows, weight->format.bytes), 64);
}

ExpertLayerSize expert_layer_measure(const Graph *graph, const ExpertsOp *layer);

typedef struct ExpertSizes {
    uint64_t mapped_bytes, owned_bytes; /* mapped and allocated, with all experts resident */
    uint64_t loading_bytes;             /* the transit slot that loading all experts needs */
    uint64_t all_slot_bytes;            /* a slot for every expert */
    uint64_t transit_bytes;             /* a transit slot that is large enough for every layer */
    uint32_t layers, most_in_layer;
} ExpertSizes;

void expert_sizes_add(ExpertSizes *sizes, const Graph *graph, const ExpertsOp *layer);

/* Returns a ring buffer for reading experts, cut to fit `room` bytes but with at least one slot. */
Ring transit_choose(const ExpertSizes *sizes, uint64_t room);

/* Fills `plan->experts`, and returns the bytes that the slots take. Every layer gets slots for the
 * same share of its experts, within `room` bytes. A room of SIZE_HUGE makes all resident. */
uint64_t experts_keep_share(Plan *plan, const ExpertSizes *sizes, uint64_t room);

#endif
