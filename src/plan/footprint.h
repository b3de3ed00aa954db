/* Counts the bytes that a model takes at a given context and batch. */
#ifndef SNUG_PLAN_FOOTPRINT_H
#define SNUG_PLAN_FOOTPRINT_H

#include "plan/activations.h"
#include "plan/pieces.h"

/* What one model needs whatever the context and batch. */
typedef struct sizer {
    activation_placer placer;
    uint64_t mapped_bytes, owned_bytes; /* of its matrices, when all are resident */
    uint64_t vector_bytes;
    uint64_t lookup_bytes, repack_bytes; /* the two uses of REGION_STAGING */
    slot_range slots;
    const struct sizer *draft;
} sizer;

typedef struct shape_choice {
    uint32_t context, batch;
} shape_choice;

/* False past the ledger's limit. Release the placer in either case. */
bool sizer_init(sizer *sizes, ledger *book, const graph *model);

/* Both leave the values' offsets in the placer. */
footprint footprint_resident(const sizer *sizes, const plan_request *request, shape_choice shape);
footprint footprint_streamed(const sizer *sizes, const plan_request *request, shape_choice shape,
                             ring reader, uint64_t owned_bytes);

/* The request that the draft model is planned with. */
plan_request draft_request(const plan_request *request, shape_choice shape);

#endif
