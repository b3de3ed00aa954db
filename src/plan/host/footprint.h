/* Counts the bytes that a model takes at a given context and batch. */
#ifndef SNUG_PLAN_HOST_FOOTPRINT_H
#define SNUG_PLAN_HOST_FOOTPRINT_H

#include "plan/host/activations.h"
#include "plan/host/experts.h"
#include "plan/host/neurons.h"
#include "plan/host/pieces.h"

/* What one model needs whatever the context and batch. */
typedef struct Sizer {
    ActivationPlacer placer;
    uint64_t mapped_bytes, owned_bytes; /* of its matrices, when all are resident */
    uint64_t vector_bytes;
    uint64_t lookup_bytes, repack_bytes; /* the two uses of REGION_STAGING */
    SlotRange slots;
    ExpertSizes experts;
    NeuronSizes neurons;
    struct Sizer *cotenant; /* for the request's cotenant, or NULL */
} Sizer;

typedef struct ShapeChoice {
    uint32_t context, batch;
} ShapeChoice;

/* Returns false past the ledger's limit. Release the sizer in either case. */
bool sizer_init(Sizer *sizer, Ledger *ledger, const PlanRequest *request);
void sizer_release(Sizer *sizer);

/* All leave the values' offsets in the placer. */
Footprint footprint_resident(const Sizer *sizer, const PlanRequest *request, ShapeChoice shape);
/* Experts or neurons are read on demand, into `slot_bytes` of slots. All else is resident. */
Footprint footprint_cached(const Sizer *sizer, const PlanRequest *request, ShapeChoice shape,
                           uint64_t slot_bytes);

/* Matrices are streamed, but for `owned_bytes` of them, and no expert is kept. */
typedef struct StreamChoice {
    Ring reader, transit;
    uint64_t owned_bytes;
    uint64_t neuron_bytes, neuron_read_bytes;
} StreamChoice;

Footprint footprint_streamed(const Sizer *sizer, const PlanRequest *request, ShapeChoice shape,
                             StreamChoice streams);
/* The smallest rings, and nothing resident. */
StreamChoice streams_least(const Sizer *sizer);

/* The stacks of the engine's compute and reader threads, which no ledger is charged for. */
uint64_t footprint_stack_bytes(uint32_t threads);

#endif
