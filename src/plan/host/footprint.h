/* Counts the bytes that a model takes at a given context and batch. */
#ifndef SNUG_PLAN_HOST_FOOTPRINT_H
#define SNUG_PLAN_HOST_FOOTPRINT_H

#include "plan/host/activations.h"
#include "plan/host/experts.h"
#include "plan/host/neurons.h"
#include "plan/host/pieces.h"

/* What one model needs whatever the context and batch. */
typedef struct sizer {
    activation_placer placer;
    uint64_t mapped_bytes, owned_bytes; /* of its matrices, when all are resident */
    uint64_t vector_bytes;
    uint64_t lookup_bytes, repack_bytes; /* the two uses of REGION_STAGING */
    slot_range slots;
    expert_sizes experts;
    neuron_sizes neurons;
    const struct sizer *draft;
} sizer;

typedef struct shape_choice {
    uint32_t context, batch;
} shape_choice;

/* False past the ledger's limit. Release the placer in either case. */
bool sizer_init(sizer *sizes, ledger *book, const graph *model);

/* All leave the values' offsets in the placer. */
footprint footprint_resident(const sizer *sizes, const plan_request *request, shape_choice shape);
/* Experts or neurons are read on demand, into `slot_bytes` of slots. All else is resident. */
footprint footprint_cached(const sizer *sizes, const plan_request *request, shape_choice shape,
                           uint64_t slot_bytes);

/* Matrices are streamed, but for `owned_bytes` of them, and no expert is kept. */
typedef struct stream_choice {
    ring reader, transit;
    uint64_t owned_bytes;
    uint64_t neuron_bytes, neuron_read_bytes;
} stream_choice;

footprint footprint_streamed(const sizer *sizes, const plan_request *request, shape_choice shape,
                             stream_choice streams);
/* The smallest rings, and nothing resident. */
stream_choice streams_least(const sizer *sizes);

/* The request that the draft model is planned with. */
plan_request draft_request(const plan_request *request, shape_choice shape);

#endif
