/* Divides a model's lease, its share of the memory budget, between its weights and its KV cache.
 *
 * Each token reads every weight and every page in use once, so a byte of either costs the same to
 * leave on the disk. Cached prefixes give way first. Weights follow, since they need no write, and
 * pages in use go last. */
#ifndef SNUG_PLAN_LEASE_H
#define SNUG_PLAN_LEASE_H

#include "plan/plan.h"

/* The memory that a KV cache asks for. */
typedef struct CacheDemand {
    uint64_t least_bytes;  /* without this the pass cannot run; 0 if the plan's floor will do */
    uint64_t wanted_bytes; /* holds all pages in use */
    uint64_t kept_bytes;   /* also holds the cached prefixes */
} CacheDemand;

/* What a plan's shape can run in. The weights' figures include the scratch and the tables. */
typedef struct LeaseRange {
    uint64_t least_weights, full_weights;
    uint64_t least_cache, most_cache;
    uint64_t step_bytes; /* weights move by at least this much, since that means planning again */
    uint64_t copy_bytes; /* of `full_weights`: a low-bit copy, which takes only spare memory */
} LeaseRange;

typedef struct LeaseSplit {
    uint64_t weights, cache;
} LeaseSplit;

/* The plan `shape` must use no device. */
snug_status plan_lease_range(Ledger *ledger, const Plan *shape, LeaseRange *range,
                             snug_error *error);

/* The range of a plan whose weights stay where they are, beside `outside_bytes` of drivers. */
LeaseRange plan_fixed_range(const Plan *plan, uint64_t outside_bytes);

/* The least room in which no weight is streamed. */
static inline uint64_t lease_resident_weights(const LeaseRange *range) {
    return range->full_weights - range->copy_bytes;
}

/* The room that the weights leave a cache which needs this much now. */
uint64_t lease_roomy_cache(const LeaseRange *range, uint64_t needed_bytes);

/* Divides `bytes`. The weights keep `weights_now` unless they must shrink or can grow by a large
 * step; 0 says that none are loaded. A cache that can spill gets no more than `cache_limit`, unless
 * it cannot do with that. */
LeaseSplit lease_divide(const LeaseRange *range, uint64_t bytes, uint64_t cache_limit,
                        CacheDemand demand, uint64_t weights_now);

/* Plans anew which weights are in memory, so that the new plan's `memory.runtime_bytes` is at most
 * `weight_bytes`. The context, the batch and the scratch stay as in the plan `shape`.
 * `machine_bytes` is what the machine can give the process now, or 0 if that is not known. */
snug_status plan_for_lease(Ledger *ledger, const Plan *shape, uint64_t weight_bytes,
                           uint64_t machine_bytes, Plan **plan, snug_error *error);

/* ---- Room for a sudden neighbour ----
 * The kernel takes mapped weights back by itself, but it kills a process for anything else. */

/* The `cache_limit` that keeps what cannot be freed at once within half of the available memory.
 * `fixed_bytes` is the process's memory outside its weights and its KV cache. */
uint64_t lease_cache_limit(uint64_t available_bytes, uint64_t fixed_bytes);

/* Weights that are not mapped can be freed within milliseconds. If there are more than this many,
 * they leave a cushion of the available memory, for a neighbour to take meanwhile. */
#define LEASE_LEAST_SHED_BYTES (8 * MIB)
uint64_t lease_cushion_bytes(uint64_t available_bytes);

#endif
