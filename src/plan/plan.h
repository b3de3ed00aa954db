/* The planner turns a graph, a memory budget and a request into a plan that sizes every allocation
 * and places every weight. It does no I/O, so a plan can be made for any machine. */
#ifndef SNUG_PLAN_PLAN_H
#define SNUG_PLAN_PLAN_H

#include "base/size.h"
#include "plan/device/device_plan.h"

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
    /* The most memory that the machine can give, and the name of the limit that sets it. A refusal
     * suggests no larger budget. The name is NULL if the machine is not known. */
    uint64_t machine_bytes;
    const char *machine_bound_by;
    uint64_t held_bytes;     /* memory outside the runtime: program, tokenizer, sampler, caller */
    uint64_t token_bytes;    /* memory outside the runtime, for each token of the context */
    uint64_t earlier_peak;   /* the most memory that the process held before planning */
    uint32_t context, batch; /* in tokens; 0 lets the planner choose */
    uint32_t threads, sequences;
    uint32_t output_rows; /* rows of logits that one pass may ask for; the batch caps it */
    uint32_t rewind_rows; /* guesses of one pass that a recurrent state can be taken back over */
    uint32_t prompt_tokens, new_tokens;
    CacheTypes cache;
    /* Sequences share KV cache pages for this many tokens, or for one context if that is more. With
     * 0, each has pages for a whole context. With 1, plan_for_machine picks a size. In one process
     * with a spill folder, this limits only the pages in memory. */
    uint32_t shared_tokens;
    uint32_t snapshots; /* extra copies of each sequence's sliding windows and recurrent state */
    const char *spill_folder; /* where KV cache pages go when memory is short; or NULL */
    /* What the caller can always borrow from the weights and the KV cache, and the most it may. */
    uint64_t least_loan_bytes, most_loan_bytes;
    bool has_fixed_cache; /* weights never use the KV cache's room, as with layers on devices */
    bool weights_only;    /* the budget does not include the KV cache, whose room the engine sets */
    /* The plan is for an engine that several models share, so memory that is left over does not
     * lengthen a context that cannot spill. */
    bool shares_engine;
    bool wants_copy;   /* the weights' room also holds a low-bit copy for drafting, if it can */
    bool skips_limits; /* the plan's least resident budget and longest contexts are not wanted */
} PlanRequest;

/* The runtime's large uses of memory. The weight store divides the first six among buffers that it
 * can resize, and the KV cache takes a page at a time. Each of the others is one allocation of
 * exactly the planned size. */
typedef enum Region {
    REGION_OWNED,        /* resident rows that are not mapped */
    REGION_COPY,         /* the low-bit copy */
    REGION_EXPERTS,      /* slots for experts that are not mapped */
    REGION_TRANSIT,      /* experts on their way from the disk */
    REGION_NEURONS,      /* slots for neurons that are not mapped */
    REGION_NEURON_READS, /* neurons on their way from the disk */
    REGION_VECTORS,      /* norms, biases and column orders */
    REGION_STAGING,      /* rows read on demand, and streamed rows after repacking */
    REGION_CACHE,        /* the KV cache and recurrent state, for the first tokens */
    REGION_ACTIVATIONS,
    REGION_SHARED_SCRATCH,
    REGION_THREAD_SCRATCH,
    REGION_REWIND, /* the recurrent ops' inputs, for taking guesses back */
    REGION_COUNT
} Region;

/* What a draft pass multiplies by, in a plan with a low-bit copy. */
typedef enum DraftRows {
    DRAFT_ROWS_NONE,   /* the plan has no copy */
    DRAFT_ROWS_SHARED, /* the matrix itself, which is wholly resident */
    DRAFT_ROWS_COPIED
} DraftRows;

/* The placement of a matrix. Its first rows are resident, and the rest are streamed on every pass.
 * A table that is only looked up has all zeros here, since its rows are read when needed. */
typedef struct Placement {
    bool mapped;        /* the rows are mapped from the file, rather than copied to owned memory */
    bool by_columns;    /* the resident rows are transposed, so that zero inputs can be skipped */
    uint8_t draft_rows; /* a DraftRows */
    uint32_t resident_rows;
    uint32_t rows_per_group; /* the rows in a row group, which fills one slot of the read ring */
} Placement;

/* The shape of a ring buffer that weights are read through. */
typedef struct Ring {
    uint32_t slots;
    uint64_t slot_bytes;
} Ring;

/* The cache of a model's experts, or of its neurons. A slot holds one expert or one neuron. */
typedef struct SlotPlan {
    bool on_demand; /* if false, all are resident, and mapped where they can be */
    uint32_t layers;
    uint64_t count, slot_count; /* experts or neurons on the host, and slots, over all layers */
    /* The bytes read from disk, if routing is even or neurons fire at their recorded rates. */
    uint64_t bytes_per_token;
    uint32_t *slots; /* the number of slots, indexed by op */
} SlotPlan;

/* A plan's bytes by purpose, as `snug plan` shows them. */
typedef struct MemoryUse {
    uint64_t weights, stream_buffer, cache, scratch, overhead;
} MemoryUse;

typedef struct Footprint {
    uint64_t regions[REGION_COUNT];
    Ring ring;    /* for matrices; it outlasts loading only if some rows are streamed */
    Ring transit; /* for experts */
    /* Of what the budget has left: room that the KV cache and the caller's loan can grow into
     * before any weight gives way. They count in `use` as cache and as overhead. */
    uint64_t spare_cache_bytes, loan_bytes;
    MemoryUse use;
    uint64_t peak_bytes;    /* the sum of `use` */
    uint64_t runtime_bytes; /* the part of the peak that this model's runtime allocates or maps */
    uint64_t elastic_bytes; /* that of all models, the spare room and the loan */
    uint64_t mapped_bytes;  /* the part of the peak that is mapped from files */
} Footprint;

typedef struct Plan {
    PlanRequest request;
    bool fits; /* if false, this is the smallest plan, and it must not be run */
    uint32_t context, batch, output_rows;
    Footprint memory;                  /* its totals include `request.cotenant` */
    uint64_t streamed_bytes_per_token; /* of matrices, experts and neurons together */
    SlotPlan experts, neurons;
    /* The smallest budgets that run the request at all, and with nothing streamed. */
    uint64_t minimum_bytes, resident_bytes;
    /* The longest contexts that this budget allows at all, and with nothing streamed. */
    uint32_t largest_context, largest_resident_context;
    Placement *placements;   /* for each matrix */
    uint64_t *value_offsets; /* for each value, its offset in REGION_ACTIVATIONS */
    /* NULL if no device was considered. With devices, the fields above are the host's part. */
    DevicePlan *device_plan;
    char refusal[sizeof(((snug_error *)0)->message)];
} Plan;

static inline bool plan_uses_devices(const Plan *plan) {
    return plan->device_plan != NULL && plan->device_plan->subgraph_count > 0;
}

/* The model's whole graph, including the ops that run on devices or on other ranks. */
static inline const Graph *plan_whole_model(const Plan *plan) {
    if (plan->request.whole != NULL) {
        return plan->request.whole;
    }
    return plan->device_plan != NULL ? plan->device_plan->view.graph : plan->request.graph;
}

/* Whether every pass streams rows of dense matrices, as opposed to only experts or neurons. */
static inline bool plan_streams_matrices(const Plan *plan) {
    return plan->streamed_bytes_per_token >
           plan->experts.bytes_per_token + plan->neurons.bytes_per_token;
}

/* The part of a plan's weights that is not mapped, and so is lost if memory has to be freed fast.
 */
static inline uint64_t plan_owned_weight_bytes(const Plan *plan) {
    const uint64_t *regions = plan->memory.regions;
    return regions[REGION_OWNED] + regions[REGION_COPY] + regions[REGION_EXPERTS] +
           regions[REGION_NEURONS];
}

static inline bool plan_has_copy(const Plan *plan) {
    return plan->memory.regions[REGION_COPY] > 0;
}

/* Returns `*request->cotenant`, with this context and batch and the request's KV cache types. */
static inline PlanRequest plan_cotenant_request(const PlanRequest *request, uint32_t context,
                                                uint32_t batch) {
    PlanRequest cotenant = *request->cotenant;
    cotenant.budget_bytes = SIZE_HUGE - 1;
    cotenant.context = context;
    cotenant.batch = batch;
    cotenant.kernels = request->kernels;
    cotenant.threads = request->threads;
    cotenant.cache = request->cache;
    cotenant.spill_folder = request->spill_folder;
    cotenant.shares_engine = request->shares_engine;
    return cotenant;
}

/* Fails for an invalid request. A request that does not fit gives a plan with a refusal. */
snug_status plan_make(Ledger *ledger, const PlanRequest *request, Plan **plan, snug_error *error);
/* As plan_make, but places layers on the devices in `choice`, which may be NULL. */
snug_status plan_make_with_devices(Ledger *ledger, const PlanRequest *request,
                                   const DeviceChoice *choice, Plan **plan, snug_error *error);
/* Accepts NULL. */
void plan_free(Plan *plan);

#endif
