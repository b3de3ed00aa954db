#include "plan/lease.h"

#include "plan/host/footprint.h"
#include "plan/host/state.h"

/* Beside a cache that spills, weights keep 1/3 of the spare room, up to what gives them an ample
 * ring buffer, since they are still read on every pass. */
#define LEAN_SHARE_DIVISOR 3
#define AMPLE_LEAN_BYTES (3 * AMPLE_RING_BYTES)
/* Weights leave a growing cache 1/8 more than it needs, and grow by at least 1/16 of their lack. */
#define CACHE_STEP_DIVISOR 8
#define WEIGHT_STEP_DIVISOR 16
/* This covers the buffers for streaming weights, and the page tables that a neighbour brings. */
#define NEIGHBOUR_SLACK_DIVISOR 10
#define CUSHION_DIVISOR 8
#define MOST_CUSHION_BYTES (512 * MIB)

uint64_t lease_roomy_cache(const LeaseRange *range, uint64_t needed_bytes) {
    return needed_bytes + size_max(range->step_bytes, needed_bytes / CACHE_STEP_DIVISOR);
}

LeaseSplit lease_divide(const LeaseRange *range, uint64_t bytes, uint64_t cache_limit,
                        CacheDemand demand, uint64_t weights_now) {
    const uint64_t spare = size_sub(bytes, range->least_weights);
    const uint64_t lean =
        size_min(size_min(range->full_weights - range->least_weights, AMPLE_LEAN_BYTES),
                 size_sub(spare, range->least_cache) / LEAN_SHARE_DIVISOR);
    uint64_t limit = size_min(size_max(cache_limit, range->least_cache), range->most_cache);
    uint64_t top = size_min(limit, spare - lean);
    if (demand.least_bytes > top) {
        limit = size_max(limit, size_min(demand.least_bytes, range->most_cache));
        top = size_min(range->most_cache, spare);
    }
    const uint64_t needed =
        size_min(size_max(size_min(demand.wanted_bytes, limit), demand.least_bytes), top);
    const uint64_t roomy = size_min(lease_roomy_cache(range, needed), top);
    const uint64_t fitting =
        size_min(size_max(size_sub(bytes, roomy), range->least_weights), range->full_weights);
    const uint64_t step =
        size_max(range->step_bytes, (range->full_weights - weights_now) / WEIGHT_STEP_DIVISOR);
    /* A cache near `top` may lack one step, or else every jitter of `top` would move weights. */
    const uint64_t least = size_max(range->least_cache, demand.least_bytes);
    const uint64_t slack = size_min(range->step_bytes, size_sub(top, least));
    const bool moves = weights_now == 0 || weights_now + size_min(needed, top - slack) > bytes ||
                       fitting == range->full_weights || fitting >= weights_now + step;
    const uint64_t weights = moves ? fitting : weights_now;
    return (LeaseSplit){weights, size_min(size_min(size_sub(bytes, weights), limit),
                                          size_max(demand.kept_bytes, needed))};
}

snug_status plan_for_lease(Ledger *ledger, const Plan *shape, uint64_t weight_bytes,
                           uint64_t machine_bytes, Plan **plan, snug_error *error) {
    PlanRequest request = shape->request;
    request.context = shape->context;
    request.batch = shape->batch;
    /* The engine accounts for all that lies outside this one runtime. */
    request.cotenant = NULL;
    request.held_bytes = request.token_bytes = request.earlier_peak = 0;
    request.least_loan_bytes = request.most_loan_bytes = 0;
    request.weights_only = true;
    request.machine_bytes = machine_bytes;
    request.budget_bytes = weight_bytes + footprint_stack_bytes(request.threads);
    return plan_make(ledger, &request, plan, error);
}

LeaseRange plan_fixed_range(const Plan *plan, uint64_t outside_bytes) {
    const StateLayout layout = state_layout(&plan->request, plan->context, plan->batch);
    const uint64_t weights =
        plan->memory.runtime_bytes - plan->memory.regions[REGION_CACHE] + outside_bytes;
    return (LeaseRange){weights,
                        weights,
                        layout.least_bytes,
                        layout.most_bytes,
                        state_opening_bytes(&layout, plan->context),
                        plan->memory.regions[REGION_COPY]};
}

snug_status plan_lease_range(Ledger *ledger, const Plan *shape, LeaseRange *range,
                             snug_error *error) {
    Plan *ample;
    TRY(plan_for_lease(ledger, shape, SIZE_HUGE / 2, 0, &ample, error));
    *range = plan_fixed_range(ample, 0);
    range->least_weights = ample->minimum_bytes - footprint_stack_bytes(shape->request.threads);
    plan_free(ample);
    return SNUG_OK;
}

uint64_t lease_cache_limit(uint64_t available_bytes, uint64_t fixed_bytes) {
    return size_sub(available_bytes / 2 - available_bytes / NEIGHBOUR_SLACK_DIVISOR, fixed_bytes);
}

uint64_t lease_cushion_bytes(uint64_t available_bytes) {
    return size_min(available_bytes / CUSHION_DIVISOR, MOST_CUSHION_BYTES);
}
