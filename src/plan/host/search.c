#include "plan/host/search.h"

#define USEFUL_CONTEXT 4096
/* Once weights are streamed, every byte of KV cache is a byte more to read for each token. */
#define LEAN_CONTEXT 1024
#define LEAST_CONTEXT 512
/* When streaming, a larger batch may take at most 1/4 of the memory that is left for weights, and
 * add at most 1/16 to what each token reads. */
#define BATCH_SHARE_DIVISOR 4
#define BATCH_READS_DIVISOR 16
/* The prefill kernels take at most this many tokens at once, so a larger batch only saves reads. */
#define RESIDENT_BATCH 256
#define BEST_BATCH 512
/* Models with experts get a larger batch, since each expert sees only a few of a batch's tokens,
 * and a batch reads nearly every expert. */
#define EXPERT_BATCH 1024
/* A larger batch may take at most 1/2 of the memory that is left for experts, and displace at most
 * 1/32 of all experts. */
#define EXPERT_BATCH_SHARE_DIVISOR 2
#define EXPERT_BATCH_READS_DIVISOR 32
/* A longer context may take 1/8 of the experts' memory, as a token needs few of those experts. */
#define EXPERT_CONTEXT_SHARE_DIVISOR 8

uint32_t search_best_batch(const Graph *graph) {
    return graph->expert_count > 0 ? EXPERT_BATCH : BEST_BATCH;
}

uint32_t search_answer_tokens(const PlanRequest *request) {
    return request->new_tokens != 0 ? request->new_tokens : LEAST_CONTEXT;
}

PlanShape plan_shape(const PlanRequest *request, uint32_t context, uint32_t batch) {
    const uint64_t tokens =
        size_max(request->batch != 0 ? request->batch : batch, request->sequences);
    return (PlanShape){context, (uint32_t)size_min(tokens, (uint64_t)context * request->sequences)};
}

ContextTargets search_context_targets(const PlanRequest *request) {
    const Graph *graph = request->graph;
    uint64_t hard = PLAN_MAX_CONTEXT;
    for (const PlanRequest *tenant = request; tenant != NULL; tenant = tenant->cotenant) {
        if (tenant->graph->context_is_hard_limit) {
            hard = size_min(hard, tenant->graph->trained_context);
        }
    }
    const uint64_t trained = size_min(graph->trained_context, hard);
    const uint64_t limit = request->context != 0 ? request->context : trained;
    const uint64_t prompt = size_max(request->prompt_tokens, request->context);
    const uint64_t answered = prompt + search_answer_tokens(request);
    const uint64_t useful = size_min(size_max(answered, USEFUL_CONTEXT), limit);
    return (ContextTargets){.least = (uint32_t)size_min(size_max(prompt + 1, LEAST_CONTEXT), limit),
                            .lean = (uint32_t)size_min(size_max(answered, LEAN_CONTEXT), limit),
                            .useful = (uint32_t)useful,
                            .ample = (uint32_t)(request->shares_engine ? useful : limit),
                            .limit = (uint32_t)limit,
                            .largest = (uint32_t)size_max(trained, request->context),
                            .hard = (uint32_t)hard};
}

static bool has_experts(const Sizer *sizer) {
    return sizer->experts.all_slot_bytes > 0;
}

static uint64_t on_demand_bytes(const Sizer *sizer) {
    return size_add(sizer->experts.all_slot_bytes, sizer->neurons.all_slot_bytes);
}

/* Returns the peak memory under `residency`, keeping no more weights resident than it requires. */
static uint64_t peak_at(const Sizer *sizer, const PlanRequest *request, Residency residency,
                        uint32_t context, uint32_t batch) {
    const PlanShape shape = plan_shape(request, context, batch);
    uint64_t peak = SIZE_HUGE;
    for (Residency each = 0; each < RESIDENCY_ANY; each++) {
        const bool possible = each != RESIDENCY_CACHED || on_demand_bytes(sizer) > 0;
        if (possible && (residency == each || residency == RESIDENCY_ANY)) {
            const Footprint weights = footprint_start(sizer, each);
            peak = size_min(peak, footprint_complete(sizer, request, shape, weights).peak_bytes);
        }
    }
    return peak;
}

/* The longest context in (fitting, most] that fits the budget, or else `fitting`. Unless it is
 * `most`, it is a whole number of KV cache pages. */
static uint32_t longest_context(const Sizer *sizer, const PlanRequest *request, Residency residency,
                                uint32_t batch, uint32_t fitting, uint32_t most) {
    const uint64_t budget = request->budget_bytes;
    if (peak_at(sizer, request, residency, most, batch) <= budget) {
        return most;
    }
    uint32_t low = fitting / CACHE_PAGE_TOKENS;
    for (uint32_t high = (most - 1) / CACHE_PAGE_TOKENS; low < high;) {
        const uint32_t pages = (low + high + 1) / 2;
        if (peak_at(sizer, request, residency, pages * CACHE_PAGE_TOKENS, batch) <= budget) {
            low = pages;
        } else {
            high = pages - 1;
        }
    }
    return (uint32_t)size_max(fitting, (uint64_t)low * CACHE_PAGE_TOKENS);
}

static PlanChoice try_resident(const Sizer *sizer, const PlanRequest *request, uint32_t context,
                               uint32_t most) {
    const uint32_t best = has_experts(sizer) ? EXPERT_BATCH : RESIDENT_BATCH;
    for (uint32_t batch = best; batch >= MIN_BATCH; batch /= 2) {
        if (peak_at(sizer, request, RESIDENCY_FULL, context, batch) <= request->budget_bytes) {
            context = longest_context(sizer, request, RESIDENCY_FULL, batch, context, most);
            return (PlanChoice){true, RESIDENCY_FULL, plan_shape(request, context, batch)};
        }
    }
    return (PlanChoice){.fits = false};
}

/* Halves the best batch until the peak memory is at most `allowed`, or MIN_BATCH is reached. */
static PlanChoice choose_batch(const Sizer *sizer, const PlanRequest *request, Residency residency,
                               uint32_t context, uint64_t allowed) {
    uint32_t batch = search_best_batch(request->graph);
    while (batch > MIN_BATCH && peak_at(sizer, request, residency, context, batch) > allowed) {
        batch /= 2;
    }
    return (PlanChoice){true, residency, plan_shape(request, context, batch)};
}

/* With experts, lengthens a context towards ContextTargets.useful, using up to 1/8 of `room`. */
static uint32_t context_beside_experts(const Sizer *sizer, const PlanRequest *request,
                                       uint32_t context, uint64_t room) {
    if (!has_experts(sizer)) {
        return context;
    }
    PlanRequest sharing = *request;
    sharing.earlier_peak = 0;
    sharing.budget_bytes =
        size_add(peak_at(sizer, &sharing, RESIDENCY_CACHED, context, MIN_BATCH),
                 size_min(room, sizer->experts.all_slot_bytes) / EXPERT_CONTEXT_SHARE_DIVISOR);
    return longest_context(sizer, &sharing, RESIDENCY_CACHED, MIN_BATCH, context,
                           search_context_targets(request).useful);
}

/* Returns the context below which the planner streams weights rather than shorten it further. */
static uint32_t shortest_resident_context(const Sizer *sizer, const PlanRequest *request) {
    return context_beside_experts(sizer, request, search_context_targets(request).lean, SIZE_HUGE);
}

static PlanChoice try_cached(const Sizer *sizer, const PlanRequest *request, uint32_t context) {
    const uint64_t budget = request->budget_bytes;
    uint64_t floor = peak_at(sizer, request, RESIDENCY_CACHED, context, MIN_BATCH);
    if (floor > budget) {
        return (PlanChoice){.fits = false};
    }
    context = context_beside_experts(sizer, request, context, budget - floor);
    floor = peak_at(sizer, request, RESIDENCY_CACHED, context, MIN_BATCH);
    const uint64_t allowed = floor + size_min((budget - floor) / EXPERT_BATCH_SHARE_DIVISOR,
                                              on_demand_bytes(sizer) / EXPERT_BATCH_READS_DIVISOR);
    return choose_batch(sizer, request, RESIDENCY_CACHED, context, allowed);
}

static PlanChoice try_streamed(const Sizer *sizer, const PlanRequest *request, uint32_t context) {
    const uint64_t budget = request->budget_bytes;
    const uint64_t floor = peak_at(sizer, request, RESIDENCY_STREAMED, context, MIN_BATCH);
    if (floor > budget) {
        return (PlanChoice){.fits = false};
    }
    const uint64_t resident = peak_at(sizer, request, RESIDENCY_FULL, context, MIN_BATCH);
    const uint64_t allowed = floor + size_min((budget - floor) / BATCH_SHARE_DIVISOR,
                                              (resident - budget) / BATCH_READS_DIVISOR);
    return choose_batch(sizer, request, RESIDENCY_STREAMED, context, allowed);
}

static PlanChoice smallest_choice(const Sizer *sizer, const PlanRequest *request,
                                  uint32_t context) {
    const uint64_t least = peak_at(sizer, request, RESIDENCY_ANY, context, MIN_BATCH);
    Residency residency = RESIDENCY_FULL;
    while (peak_at(sizer, request, residency, context, MIN_BATCH) != least) {
        residency++;
    }
    return (PlanChoice){false, residency, plan_shape(request, context, MIN_BATCH)};
}

PlanChoice search_choose(const Sizer *sizer, const PlanRequest *request) {
    const ContextTargets targets = search_context_targets(request);
    uint32_t most = targets.useful;
    PlanChoice choice = try_resident(sizer, request, most, targets.ample);
    if (!choice.fits) {
        choice = try_resident(sizer, request, shortest_resident_context(sizer, request), most);
    }
    for (uint32_t context = targets.lean; !choice.fits;) {
        choice = try_cached(sizer, request, context);
        if (!choice.fits) {
            choice = try_resident(sizer, request, context, most);
        }
        if (!choice.fits) {
            choice = try_streamed(sizer, request, context);
        }
        if (!choice.fits && context == targets.least) {
            return smallest_choice(sizer, request, context);
        }
        /* The context is halved, as the longest that fits would starve the ring and the batch. */
        most = context;
        context = (uint32_t)size_max(context / 2, targets.least);
    }
    return choice;
}

uint64_t search_minimum_bytes(const Sizer *sizer, const PlanRequest *request) {
    return peak_at(sizer, request, RESIDENCY_ANY, search_context_targets(request).least, MIN_BATCH);
}

uint64_t search_resident_bytes(const Sizer *sizer, const PlanRequest *request) {
    const uint32_t context = shortest_resident_context(sizer, request);
    return peak_at(sizer, request, RESIDENCY_FULL, context, MIN_BATCH);
}

uint32_t search_largest_context(const Sizer *sizer, const PlanRequest *request,
                                Residency residency) {
    const uint32_t most = search_context_targets(request).largest;
    return longest_context(sizer, request, residency, MIN_BATCH, 0, most);
}
