/* The planner: an op list, a budget and a request go in, and every byte's place comes out. It does
 * no I/O, so a plan can be made for any machine. */
#ifndef SNUG_PLAN_PLAN_H
#define SNUG_PLAN_PLAN_H

#include "base/size.h"
#include "plan/device/offload.h"

#define PLAN_MAX_CONTEXT (UINT32_C(1) << 26)
#define PLAN_MAX_BATCH 65536
#define PLAN_MAX_SEQUENCES 256

typedef struct PlanRequest {
    const Graph *graph;
    const Graph *whole; /* the model that `graph` is one rank's share of, or NULL */
    /* Another model that must stay resident beside this one, such as a draft model; or NULL. It has
     * a plan of its own, from plan_cotenant_request, and this plan leaves room for it. */
    const struct PlanRequest *cotenant;
    const CpuKernels *kernels;
    uint64_t budget_bytes;
    /* The most that the machine gives, and the limit behind that in words. A refusal suggests
     * nothing larger. NULL for a machine that is not known. */
    uint64_t machine_bytes;
    const char *machine_bound_by;
    uint64_t held_bytes;     /* outside the runtime: program, tokenizer, sampler, the caller's */
    uint64_t token_bytes;    /* likewise, for each token of context */
    uint64_t earlier_peak;   /* the most that the process held before it came to plan */
    uint32_t context, batch; /* 0 leaves them to the planner */
    uint32_t threads, sequences;
    uint32_t output_rows; /* rows of logits that one pass may ask for; the batch caps it */
    uint32_t prompt_tokens, new_tokens;
    CacheTypes cache;
    /* With this, the sequences share the pages for so many tokens, or for one context if that is
     * more. With 0, each has a whole context's. */
    uint32_t shared_tokens;
    uint32_t snapshots; /* extra copies of each sequence's sliding windows and recurrent state */
    /* The plan is for an engine that several models share, so weights may be loaded while the KV
     * cache and the scratch exist, and memory that is left over does not lengthen the context. */
    bool shares_engine;
} PlanRequest;

/* The runtime's large allocations, each made once and at exactly the planned size. */
typedef enum Region {
    REGION_OWNED,   /* resident rows that are not mapped */
    REGION_EXPERTS, /* slots for experts that are not mapped */
    REGION_TRANSIT, /* experts on their way from the disk */
    REGION_NEURONS, /* slots for neurons that are not mapped */
    REGION_NEURON_READS,
    REGION_VECTORS, /* norms, biases and column orders */
    REGION_STAGING, /* rows read on demand, and streamed rows after repacking */
    REGION_CACHE,
    REGION_ACTIVATIONS,
    REGION_SHARED_SCRATCH,
    REGION_THREAD_SCRATCH,
    REGION_COUNT
} Region;

/* Where a matrix lives. Its first rows are resident; the rest are read again for every pass. A
 * table that is only looked up has no home: its rows are read as they are needed. */
typedef struct Placement {
    bool mapped;
    bool by_columns; /* the resident rows are transposed, so that zero inputs can be skipped */
    uint32_t resident_rows;
    uint32_t piece_rows; /* how many rows one slot of the ring takes */
} Placement;

/* The buffer that weights are read through. It outlasts loading only if some are streamed. */
typedef struct Ring {
    uint32_t slots;
    uint64_t slot_bytes;
} Ring;

typedef struct ExpertPlan {
    bool on_demand; /* otherwise all are loaded at the start, and mapped where they can be */
    uint32_t layers;
    uint32_t count, slot_count; /* of all layers */
    uint64_t bytes_per_token;   /* from the disk, if routing is even; any skew makes it less */
    uint32_t *slots;            /* for each op */
} ExpertPlan;

typedef struct NeuronPlan {
    bool on_demand; /* otherwise all are loaded at the start, and mapped where they can be */
    uint32_t layers;
    uint64_t count, slot_count; /* of all layers, without those on devices */
    uint64_t bytes_per_token;   /* from the disk, if they fire as often as their rates say */
    uint32_t *slots;            /* for each op */
} NeuronPlan;

typedef struct MemoryUse {
    uint64_t weights, stream_buffer, cache, scratch, overhead;
} MemoryUse;

typedef struct Footprint {
    uint64_t regions[REGION_COUNT];
    Ring reader, transit;
    MemoryUse use;
    uint64_t peak_bytes;    /* the sum of `use` */
    uint64_t runtime_bytes; /* the part of the peak that this model's runtime allocates or maps */
    uint64_t mapped_bytes;  /* the part of the peak that is mapped from files */
} Footprint;

typedef struct Plan {
    PlanRequest request;
    bool fits; /* otherwise this describes the smallest plan, which may not be run */
    uint32_t context, batch, output_rows;
    Footprint memory;                  /* its totals count the cotenant too */
    uint64_t streamed_bytes_per_token; /* with the experts' and the neurons' */
    ExpertPlan experts;
    NeuronPlan neurons;
    uint64_t minimum_bytes, resident_bytes;
    uint32_t largest_context, largest_resident_context;
    Placement *placements;   /* for each matrix */
    uint64_t *value_offsets; /* into REGION_ACTIVATIONS, for each value */
    /* NULL if no device was considered. If any is used, all of the above is the host's part. */
    Offload *offload;
    char refusal[sizeof(((snug_error *)0)->message)];
} Plan;

static inline bool plan_uses_devices(const Plan *plan) {
    return plan->offload != NULL && plan->offload->segment_count > 0;
}

/* With the ops that run elsewhere too. */
static inline const Graph *plan_whole_model(const Plan *plan) {
    if (plan->request.whole != NULL) {
        return plan->request.whole;
    }
    return plan->offload != NULL ? plan->offload->cut.graph : plan->request.graph;
}

/* Whether every pass reads some matrices again, whatever becomes of experts and neurons. */
static inline bool plan_streams_matrices(const Plan *plan) {
    return plan->streamed_bytes_per_token >
           plan->experts.bytes_per_token + plan->neurons.bytes_per_token;
}

/* The request for the cotenant of `request`, which takes its context, batch and KV cache types. */
static inline PlanRequest plan_cotenant_request(const PlanRequest *request, uint32_t context,
                                                uint32_t batch) {
    PlanRequest cotenant = *request->cotenant;
    cotenant.budget_bytes = SIZE_HUGE - 1;
    cotenant.context = context;
    cotenant.batch = batch;
    cotenant.kernels = request->kernels;
    cotenant.threads = request->threads;
    cotenant.cache = request->cache;
    cotenant.shares_engine = request->shares_engine;
    return cotenant;
}

/* Fails only for a request that makes no sense; one that does not fit gives a refusal. */
snug_status plan_make(Ledger *ledger, const PlanRequest *request, Plan **plan, snug_error *error);
/* Accepts NULL. */
void plan_free(Plan *plan);

#endif
