/* Counts the memory that a model takes at a given context and batch, for each kind of residency. */
#ifndef SNUG_PLAN_HOST_FOOTPRINT_H
#define SNUG_PLAN_HOST_FOOTPRINT_H

#include "plan/host/activations.h"
#include "plan/host/experts.h"
#include "plan/host/neurons.h"
#include "plan/host/rows.h"

/* The sizes of one model that depend on neither the context nor the batch. */
typedef struct Sizer {
    ActivationPlacer placer;
    uint64_t mapped_bytes, owned_bytes; /* the dense matrices, when all are resident */
    uint64_t vector_bytes;
    uint64_t lookup_bytes, repack_bytes; /* REGION_STAGING for reading, and for streaming */
    SlotRange slots;
    ExpertSizes experts;
    NeuronSizes neurons;
    struct Sizer *cotenant; /* for the request's cotenant, or NULL */
} Sizer;

/* The part of a plan that stays fixed when its residency changes. Both are in tokens. */
typedef struct PlanShape {
    uint32_t context, batch;
} PlanShape;

/* Returns false past the ledger's limit. Release the sizer in either case. */
bool sizer_init(Sizer *sizer, Ledger *ledger, const PlanRequest *request);
void sizer_release(Sizer *sizer);

/* The footprint with all weights resident. */
Footprint footprint_resident(const Sizer *sizer, const PlanRequest *request, PlanShape shape);
/* The footprint with resident matrices, and with experts or neurons read on demand and cached in
 * `slot_bytes` of slots. */
Footprint footprint_cached(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                           uint64_t slot_bytes);

/* How a plan that streams matrices spends the memory for weights. It caches no expert. */
typedef struct StreamingSizes {
    Ring ring, transit;
    uint64_t owned_bytes;                     /* the pinned rows */
    uint64_t neuron_bytes, neuron_read_bytes; /* REGION_NEURONS and REGION_NEURON_READS */
} StreamingSizes;

Footprint footprint_streamed(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                             StreamingSizes sizes);
/* The smallest read buffers, with no resident weights. */
StreamingSizes streaming_sizes_minimal(const Sizer *sizer);

/* The stacks of the engine's compute and reader threads, which no ledger is charged for. */
uint64_t footprint_stack_bytes(uint32_t threads);

#endif
