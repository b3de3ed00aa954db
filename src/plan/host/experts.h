/* Sizes the memory of experts. Each layer has slots of its own size. The plan fixes how many, and
 * the runtime picks their occupants. An expert without one passes through a transit slot. */
#ifndef SNUG_PLAN_HOST_EXPERTS_H
#define SNUG_PLAN_HOST_EXPERTS_H

#include "plan/plan.h"

#define MOST_TRANSIT_SLOTS 16

typedef struct FileRange {
    uint32_t file;
    uint64_t offset, bytes;
} FileRange;

/* The experts of one op. */
typedef struct ExpertLayerSize {
    bool repacks;           /* they are read into a transit slot, and repacked from there */
    uint64_t slot_bytes;    /* for one as the kernels take it */
    uint64_t transit_bytes; /* for one that has no slot, with its stored form if it is repacked */
    uint64_t read_bytes;    /* of one, on average */
    /* Ranges that hold all of them as they are used, and little else; or none. */
    FileRange ranges[EXPERT_MATRICES];
    uint32_t range_count;
} ExpertLayerSize;

ExpertLayerSize expert_layer_measure(const Graph *graph, const ExpertsOp *layer);
ExpertsShape experts_shape_of(const Graph *graph, const Op *op);

/* All experts of a model. */
typedef struct ExpertSizes {
    uint64_t mapped_bytes, owned_bytes; /* when all are resident */
    uint64_t loading_bytes;             /* the transit slot that loading them takes */
    uint64_t all_slot_bytes;
    uint64_t transit_bytes; /* of a slot that serves every layer */
    uint32_t layers, most_in_layer;
} ExpertSizes;

void expert_sizes_add(ExpertSizes *sizes, const Graph *graph, const ExpertsOp *layer);

/* The transit slots that keep a disk busy, or as many as `room` holds, but at least one. */
Ring transit_choose(const ExpertSizes *sizes, uint64_t room);
Ring transit_for_loading(const ExpertSizes *sizes);

/* Both fill `made->experts`. The second gives every layer the same share of slots, for up to `room`
 * bytes, and returns the bytes that they take. */
void experts_keep_all(Plan *plan);
uint64_t experts_keep_share(Plan *plan, const ExpertSizes *sizes, uint64_t room);

#endif
