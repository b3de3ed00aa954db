/* Counts the memory that a model takes at a given context and batch, for each Residency. */
#ifndef SNUG_PLAN_HOST_FOOTPRINT_H
#define SNUG_PLAN_HOST_FOOTPRINT_H

#include "plan/host/experts.h"
#include "plan/host/neurons.h"
#include "plan/host/rows.h"

/* The sizes of one model that depend on neither the context nor the batch. */
typedef struct Sizer {
    const Graph *graph;
    uint64_t mapped_bytes, owned_bytes; /* dense matrices if resident: mapped, and copied */
    uint64_t vector_bytes;
    uint64_t lookup_bytes, repack_bytes; /* REGION_STAGING for lookups, and for streaming */
    SlotRange slots;
    ExpertSizes experts;
    NeuronSizes neurons;
    struct Sizer *cotenant; /* for a second resident model, such as a draft; or NULL */
    Lifetime *lifetimes;
    /* activations_place fills the next two arrays, which have room for every value. */
    ValueId *alive;    /* the values that are alive at the current op, by rising offset */
    uint64_t *offsets; /* each value's place in the activation arena */
} Sizer;

/* The context and the batch, in tokens. A replan that only moves weights keeps both. */
typedef struct PlanShape {
    uint32_t context, batch;
} PlanShape;

/* Measures the request's model. Returns false if out of memory. Call sizer_release either way. */
bool sizer_init(Sizer *sizer, Ledger *ledger, const PlanRequest *request);
void sizer_release(Sizer *sizer);

/* Fills `sizer->offsets`, and returns the size of the activation arena. */
uint64_t activations_place(const Sizer *sizer, uint32_t batch, uint32_t output_rows);

typedef enum Residency {
    RESIDENCY_FULL,     /* all weights are resident */
    RESIDENCY_CACHED,   /* matrices are resident, and experts or neurons are read on demand */
    RESIDENCY_STREAMED, /* matrices are partly streamed too, and no expert is cached */
    RESIDENCY_ANY       /* in a search: whichever of the three takes the least memory */
} Residency;

/* Starts a footprint with the rings, mappings and regions that weights need at least under this
 * residency. The caller may enlarge those before it completes the footprint. */
Footprint footprint_start(const Sizer *sizer, Residency residency);
/* How much of the KV cache a footprint counts: a number of tokens in each sequence (or in one, if
 * they share their pages), or one of these. A fixed cache always counts whole. */
#define FILL_OPENING 0U /* the first tokens, beside which the weights are loaded */
#define FILL_FLOOR                                                                                 \
    (UINT32_MAX - 1) /* the least that runs the whole context, and the least loan                  \
                      */
#define FILL_MOST UINT32_MAX

/* Adds the KV cache, the scratch, any second model and all overhead, and sums the bytes. */
Footprint footprint_complete(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                             uint32_t fill, Footprint footprint);

/* The stack of the thread that frees owned weights when memory runs out. Each model has one. */
#define LOOKOUT_STACK_BYTES (128 * KIB)

/* The stacks of the engine's compute and reader threads, which no ledger is charged for. */
uint64_t footprint_stack_bytes(uint32_t threads);

#endif
