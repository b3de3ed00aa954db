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
/* An expert sees only a few of a batch's tokens, and a batch reads nearly every expert. */
#define EXPERT_BATCH 1024
/* A larger batch may take at most 1/2 of the memory that is left for experts, and displace at most
 * 1/32 of all experts. */
#define EXPERT_BATCH_SHARE_DIVISOR 2
#define EXPERT_BATCH_READS_DIVISOR 32
/* A longer context may take 1/8 of the experts' memory, as a token needs few of those experts. */
#define EXPERT_CONTEXT_SHARE_DIVISOR 8

uint32_t search_context_limit(const PlanRequest *request) {
    if (request->context != 0) {
        return request->context;
    }
    uint64_t limit = size_min(request->graph->trained_context, PLAN_MAX_CONTEXT);
    for (const PlanRequest *other = request->cotenant; other != NULL; other = other->cotenant) {
        if (other->graph->context_is_hard_limit) {
            limit = size_min(limit, other->graph->trained_context);
        }
    }
    return (uint32_t)limit;
}

static uint32_t context_of_at_least(const PlanRequest *request, uint64_t least, uint64_t tokens) {
    if (request->context != 0) {
        return request->context;
    }
    return (uint32_t)size_min(size_max(least, tokens), search_context_limit(request));
}

uint32_t search_best_batch(const Graph *graph) {
    return graph->expert_count > 0 ? EXPERT_BATCH : BEST_BATCH;
}

uint32_t search_answer_tokens(const PlanRequest *request) {
    return request->new_tokens != 0 ? request->new_tokens : LEAST_CONTEXT;
}

static uint32_t context_with_answer(const PlanRequest *request, uint64_t least) {
    return context_of_at_least(request, least,
                               (uint64_t)request->prompt_tokens + search_answer_tokens(request));
}

static uint32_t least_context(const PlanRequest *request) {
    return context_of_at_least(request, LEAST_CONTEXT, (uint64_t)request->prompt_tokens + 1);
}

uint32_t search_ample_context(const PlanRequest *request) {
    return request->shares_engine ? context_with_answer(request, USEFUL_CONTEXT)
                                  : search_context_limit(request);
}

PlanShape plan_shape(const PlanRequest *request, uint32_t context, uint32_t batch) {
    const uint64_t tokens =
        size_max(request->batch != 0 ? request->batch : batch, request->sequences);
    return (PlanShape){context, (uint32_t)size_min(tokens, (uint64_t)context * request->sequences)};
}

ContextTargets search_context_targets(const PlanRequest *request) {
    return (ContextTargets){context_with_answer(request, USEFUL_CONTEXT),
                            context_with_answer(request, LEAN_CONTEXT), least_context(request)};
}

static uint64_t resident_peak(const Sizer *sizer, const PlanRequest *request, PlanShape shape) {
    return footprint_resident(sizer, request, shape).peak_bytes;
}

/* The peak with every matrix streamed through the smallest ring. */
static uint64_t streamed_peak(const Sizer *sizer, const PlanRequest *request, PlanShape shape) {
    return footprint_streamed(sizer, request, shape, streaming_sizes_minimal(sizer)).peak_bytes;
}

static bool has_experts(const Sizer *sizer) {
    return sizer->experts.all_slot_bytes > 0;
}

static uint64_t on_demand_bytes(const Sizer *sizer) {
    return size_add(sizer->experts.all_slot_bytes, sizer->neurons.all_slot_bytes);
}

/* The peak with resident matrices, and with no slot for any expert or neuron. */
static uint64_t cached_peak(const Sizer *sizer, const PlanRequest *request, PlanShape shape) {
    return on_demand_bytes(sizer) > 0 ? footprint_cached(sizer, request, shape, 0).peak_bytes
                                      : SIZE_HUGE;
}

static uint64_t least_peak(const Sizer *sizer, const PlanRequest *request, PlanShape shape) {
    return size_min(
        size_min(resident_peak(sizer, request, shape), cached_peak(sizer, request, shape)),
        streamed_peak(sizer, request, shape));
}

typedef uint64_t PeakFunction(const Sizer *sizer, const PlanRequest *request, PlanShape shape);

/* The longest context in (fitting, most] that fits the budget, or else `fitting`. Unless it is
 * `most`, it is a whole number of KV cache pages. */
static uint32_t longest_context(const Sizer *sizer, const PlanRequest *request, PeakFunction *peak,
                                uint32_t batch, uint32_t fitting, uint32_t most) {
    if (peak(sizer, request, plan_shape(request, most, batch)) <= request->budget_bytes) {
        return most;
    }
    uint32_t low = fitting / CACHE_PAGE_TOKENS;
    for (uint32_t high = (most - 1) / CACHE_PAGE_TOKENS; low < high;) {
        const uint32_t pages = (low + high + 1) / 2;
        const PlanShape shape = plan_shape(request, pages * CACHE_PAGE_TOKENS, batch);
        if (peak(sizer, request, shape) <= request->budget_bytes) {
            low = pages;
        } else {
            high = pages - 1;
        }
    }
    return (uint32_t)size_max(fitting, (uint64_t)low * CACHE_PAGE_TOKENS);
}

static PlanChoice try_resident(const Sizer *sizer, const PlanRequest *request, uint32_t context,
                               uint32_t most) {
    for (uint32_t batch = has_experts(sizer) ? EXPERT_BATCH : RESIDENT_BATCH; batch >= MIN_BATCH;
         batch /= 2) {
        if (resident_peak(sizer, request, plan_shape(request, context, batch)) <=
            request->budget_bytes) {
            context = longest_context(sizer, request, resident_peak, batch, context, most);
            return (PlanChoice){true, RESIDENCY_FULL, plan_shape(request, context, batch)};
        }
    }
    return (PlanChoice){.fits = false};
}

static PlanShape largest_batch(const Sizer *sizer, const PlanRequest *request, PeakFunction *peak,
                               uint32_t context, uint64_t allowed) {
    uint32_t batch = search_best_batch(request->graph);
    while (batch > MIN_BATCH &&
           peak(sizer, request, plan_shape(request, context, batch)) > allowed) {
        batch /= 2;
    }
    return plan_shape(request, context, batch);
}

/* Lengthens a context towards a useful one, with a share of the `room` that experts could have. */
static uint32_t context_beside_experts(const Sizer *sizer, const PlanRequest *request,
                                       uint32_t context, uint64_t room) {
    if (!has_experts(sizer)) {
        return context;
    }
    PlanRequest sharing = *request;
    sharing.earlier_peak = 0;
    sharing.budget_bytes =
        size_add(cached_peak(sizer, &sharing, plan_shape(request, context, MIN_BATCH)),
                 size_min(room, sizer->experts.all_slot_bytes) / EXPERT_CONTEXT_SHARE_DIVISOR);
    return longest_context(sizer, &sharing, cached_peak, MIN_BATCH, context,
                           context_with_answer(request, USEFUL_CONTEXT));
}

/* Reading weights from the disk is better than keeping them resident with a shorter context. */
static uint32_t shortest_resident_context(const Sizer *sizer, const PlanRequest *request) {
    return context_beside_experts(sizer, request, context_with_answer(request, LEAN_CONTEXT),
                                  SIZE_HUGE);
}

static PlanChoice try_cached(const Sizer *sizer, const PlanRequest *request, uint32_t context) {
    const uint64_t budget = request->budget_bytes;
    uint64_t floor = cached_peak(sizer, request, plan_shape(request, context, MIN_BATCH));
    if (floor > budget) {
        return (PlanChoice){.fits = false};
    }
    context = context_beside_experts(sizer, request, context, budget - floor);
    floor = cached_peak(sizer, request, plan_shape(request, context, MIN_BATCH));
    const uint64_t allowed = floor + size_min((budget - floor) / EXPERT_BATCH_SHARE_DIVISOR,
                                              on_demand_bytes(sizer) / EXPERT_BATCH_READS_DIVISOR);
    return (PlanChoice){true, RESIDENCY_CACHED,
                        largest_batch(sizer, request, cached_peak, context, allowed)};
}

static PlanChoice smallest_choice(const Sizer *sizer, const PlanRequest *request, PlanShape shape) {
    const uint64_t least = least_peak(sizer, request, shape);
    const Residency residency = least == resident_peak(sizer, request, shape) ? RESIDENCY_FULL
                                : least == cached_peak(sizer, request, shape) ? RESIDENCY_CACHED
                                                                              : RESIDENCY_STREAMED;
    return (PlanChoice){false, residency, shape};
}

static PlanChoice try_streamed(const Sizer *sizer, const PlanRequest *request, uint32_t context) {
    const PlanShape least = plan_shape(request, context, MIN_BATCH);
    const uint64_t floor = streamed_peak(sizer, request, least);
    const uint64_t resident = resident_peak(sizer, request, least);
    if (floor > request->budget_bytes) {
        return smallest_choice(sizer, request, least);
    }
    const uint64_t allowed =
        floor + size_min((request->budget_bytes - floor) / BATCH_SHARE_DIVISOR,
                         (resident - request->budget_bytes) / BATCH_READS_DIVISOR);
    return (PlanChoice){true, RESIDENCY_STREAMED,
                        largest_batch(sizer, request, streamed_peak, context, allowed)};
}

PlanChoice search_choose(const Sizer *sizer, const PlanRequest *request) {
    const uint32_t least = least_context(request);
    uint32_t most = context_with_answer(request, USEFUL_CONTEXT);
    PlanChoice choice = try_resident(sizer, request, most, search_ample_context(request));
    if (!choice.fits) {
        choice = try_resident(sizer, request, shortest_resident_context(sizer, request), most);
    }
    if (choice.fits) {
        return choice;
    }
    for (uint32_t context = context_with_answer(request, LEAN_CONTEXT);;) {
        choice = try_cached(sizer, request, context);
        if (!choice.fits) {
            choice = try_resident(sizer, request, context, most);
        }
        if (!choice.fits) {
            choice = try_streamed(sizer, request, context);
        }
        if (choice.fits || context == least) {
            return choice;
        }
        /* Halving, unlike the longest context that fits, leaves room for a quick ring and batch. */
        most = context;
        context = (uint32_t)size_max(context / 2, least);
    }
}

uint64_t search_minimum_bytes(const Sizer *sizer, const PlanRequest *request) {
    return least_peak(sizer, request, plan_shape(request, least_context(request), MIN_BATCH));
}

uint64_t search_resident_bytes(const Sizer *sizer, const PlanRequest *request) {
    const uint32_t context = shortest_resident_context(sizer, request);
    return resident_peak(sizer, request, plan_shape(request, context, MIN_BATCH));
}

uint32_t search_largest_context(const Sizer *sizer, const PlanRequest *request, bool may_stream) {
    PlanRequest any_context = *request;
    any_context.context = 0;
    const uint32_t most = (uint32_t)size_max(search_context_limit(&any_context), request->context);
    return longest_context(sizer, request, may_stream ? least_peak : resident_peak, MIN_BATCH, 0,
                           most);
}
