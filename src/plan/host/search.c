#include "plan/host/search.h"

#define USEFUL_CONTEXT 4096
/* A smaller batch is worth it if that keeps all weights resident for this many tokens. */
#define LEAN_CONTEXT 1024
#define LEAST_CONTEXT 512
/* When streaming, a larger batch may take at most 1/4 of the memory that is left for weights, and
 * add at most 1/16 to what each token reads. */
#define BATCH_SHARE_DIVISOR 4
#define BATCH_READS_DIVISOR 16
#define BATCH_WORTH_TOKENS 640
/* Twice this batch is only about 2% faster in memory, which is not worth its scratch. */
#define RESIDENT_BATCH 256
#define BEST_BATCH 512
/* Models with experts get a larger batch, since each expert sees only a few of a batch's tokens,
 * and a batch reads nearly every expert. */
#define EXPERT_BATCH 1024
/* A larger batch may take at most 1/2 of the memory that is left for experts, and displace at most
 * 1/32 of all experts. */
#define EXPERT_BATCH_SHARE_DIVISOR 2
#define EXPERT_BATCH_READS_DIVISOR 32
/* Other processes may start at the same moment, and scratch cannot be given back. So a larger batch
 * may take at most 1/16 of what the machine has. */
#define BATCH_MACHINE_DIVISOR 16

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

static uint64_t on_demand_bytes(const Sizer *sizer) {
    return size_add(sizer->experts.all_slot_bytes, sizer->neurons.all_slot_bytes);
}

/* Returns the peak memory under `residency`, keeping no more weights resident than it requires. */
static uint64_t peak_at(const Sizer *sizer, const PlanRequest *request, Residency residency,
                        PlanShape wanted, uint32_t fill) {
    const PlanShape shape = plan_shape(request, wanted.context, wanted.batch);
    uint64_t peak = SIZE_HUGE;
    for (Residency each = 0; each < RESIDENCY_ANY; each++) {
        const bool possible = each != RESIDENCY_CACHED || on_demand_bytes(sizer) > 0;
        if (possible && (residency == each || residency == RESIDENCY_ANY)) {
            const Footprint weights = footprint_start(sizer, each);
            peak =
                size_min(peak, footprint_complete(sizer, request, shape, fill, weights).peak_bytes);
        }
    }
    return peak;
}

/* The smallest budget that runs the whole context. */
static uint64_t floor_at(const Sizer *sizer, const PlanRequest *request, PlanShape shape) {
    return peak_at(sizer, request, RESIDENCY_ANY, shape, FILL_FLOOR);
}

/* The smallest budget that runs the whole context, and keeps all weights for `tokens` of it. */
static uint64_t resident_at(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                            uint32_t tokens) {
    return size_max(peak_at(sizer, request, RESIDENCY_FULL, shape, tokens),
                    floor_at(sizer, request, shape));
}

static bool context_fits(const Sizer *sizer, const PlanRequest *request, Residency residency,
                         PlanShape shape) {
    return (residency == RESIDENCY_FULL ? resident_at(sizer, request, shape, shape.context)
                                        : floor_at(sizer, request, shape)) <= request->budget_bytes;
}

/* The longest context in (fitting, most] that fits the budget, or else `fitting`. Unless it is
 * `most`, it is a whole number of KV cache pages. */
static uint32_t longest_context(const Sizer *sizer, const PlanRequest *request, Residency residency,
                                uint32_t batch, uint32_t fitting, uint32_t most) {
    if (context_fits(sizer, request, residency, (PlanShape){most, batch})) {
        return most;
    }
    uint32_t low = fitting / CACHE_PAGE_TOKENS;
    for (uint32_t high = (most - 1) / CACHE_PAGE_TOKENS; low < high;) {
        const uint32_t pages = (low + high + 1) / 2;
        if (context_fits(sizer, request, residency,
                         (PlanShape){pages * CACHE_PAGE_TOKENS, batch})) {
            low = pages;
        } else {
            high = pages - 1;
        }
    }
    return (uint32_t)size_max(fitting, (uint64_t)low * CACHE_PAGE_TOKENS);
}

/* Halves `batch` until it adds at most `extra` to the peak, and leaves room to run the whole
 * context, or until MIN_BATCH is reached. */
static PlanChoice choose_batch(const Sizer *sizer, const PlanRequest *request, Residency residency,
                               PlanShape shape, uint32_t fill, uint64_t extra) {
    const PlanShape smallest = {shape.context, MIN_BATCH};
    if (request->machine_bytes != 0) {
        extra = size_min(extra, request->machine_bytes / BATCH_MACHINE_DIVISOR);
    }
    const uint64_t allowed = size_add(peak_at(sizer, request, residency, smallest, fill), extra);
    const uint64_t floor = floor_at(sizer, request, smallest);
    const uint64_t spare = request->budget_bytes - floor;
    const uint64_t allowed_floor = floor + (residency == RESIDENCY_STREAMED ? spare / 2 : spare);
    while (shape.batch > MIN_BATCH && (peak_at(sizer, request, residency, shape, fill) > allowed ||
                                       floor_at(sizer, request, shape) > allowed_floor)) {
        shape.batch /= 2;
    }
    return (PlanChoice){true, residency, plan_shape(request, shape.context, shape.batch)};
}

static PlanChoice try_residency(const Sizer *sizer, const PlanRequest *request, Residency residency,
                                uint32_t context, uint32_t fill) {
    const PlanShape smallest = {context, MIN_BATCH};
    const uint64_t least = peak_at(sizer, request, residency, smallest, fill);
    if (least > request->budget_bytes) {
        return (PlanChoice){.fits = false};
    }
    PlanShape best = {context, search_best_batch(request->graph)};
    uint64_t extra = request->budget_bytes - least;
    if (residency == RESIDENCY_FULL) {
        best.batch = sizer->experts.all_slot_bytes > 0 ? EXPERT_BATCH : RESIDENT_BATCH;
    } else if (residency == RESIDENCY_CACHED) {
        extra = size_min(extra / EXPERT_BATCH_SHARE_DIVISOR,
                         on_demand_bytes(sizer) / EXPERT_BATCH_READS_DIVISOR);
    } else {
        const uint64_t resident = peak_at(sizer, request, RESIDENCY_FULL, smallest, fill);
        const uint64_t reads = size_sub(resident, request->budget_bytes);
        /* A long prompt will push more weights out, so a batch is worth a few pages in any case. */
        const uint64_t pages =
            size_sub(peak_at(sizer, request, residency, smallest, BATCH_WORTH_TOKENS), least);
        extra = size_min(extra / BATCH_SHARE_DIVISOR, size_max(reads / BATCH_READS_DIVISOR, pages));
    }
    return choose_batch(sizer, request, residency, best, fill, extra);
}

/* The floor for this context must fit the budget. */
static PlanChoice choose_residency(const Sizer *sizer, const PlanRequest *request,
                                   uint32_t context) {
    const uint32_t lean = (uint32_t)size_min(search_context_targets(request).lean, context);
    PlanChoice choice = try_residency(sizer, request, RESIDENCY_FULL, context, lean);
    const Residency others[] = {RESIDENCY_CACHED, RESIDENCY_FULL, RESIDENCY_STREAMED};
    for (size_t i = 0; i < COUNT_OF(others) && !choice.fits; i++) {
        choice = try_residency(sizer, request, others[i], context, FILL_OPENING);
    }
    /* The batch was chosen to stream beside a longer text, yet all weights may fit at first. */
    if (peak_at(sizer, request, RESIDENCY_FULL, choice.shape, FILL_OPENING) <=
        request->budget_bytes) {
        choice.residency = RESIDENCY_FULL;
    }
    return choice;
}

static PlanChoice smallest_choice(const Sizer *sizer, const PlanRequest *request,
                                  uint32_t context) {
    const PlanShape shape = {context, MIN_BATCH};
    Residency residency = RESIDENCY_FULL;
    while (peak_at(sizer, request, residency, shape, FILL_FLOOR) !=
           floor_at(sizer, request, shape)) {
        residency++;
    }
    return (PlanChoice){false, residency, plan_shape(request, context, MIN_BATCH)};
}

/* A cache that cannot spill gets the longest context that fits once the weights have given way. */
static PlanChoice lengthen_context(const Sizer *sizer, const PlanRequest *request,
                                   PlanShape shape) {
    PlanRequest longer = *request;
    const uint64_t spare = request->budget_bytes - floor_at(sizer, request, shape);
    longer.batch = shape.batch;
    longer.budget_bytes -= size_min(spare / BATCH_SHARE_DIVISOR, AMPLE_RING_BYTES);
    const uint32_t context = longest_context(sizer, &longer, RESIDENCY_ANY, shape.batch,
                                             shape.context, search_context_targets(request).ample);
    longer.budget_bytes = request->budget_bytes;
    return choose_residency(sizer, &longer, context);
}

static uint32_t least_context(const PlanRequest *request) {
    const ContextTargets targets = search_context_targets(request);
    return request->spill_folder != NULL ? targets.limit : targets.least;
}

PlanChoice search_choose(const Sizer *sizer, const PlanRequest *request) {
    const uint32_t least = least_context(request);
    uint32_t context = (uint32_t)size_max(search_context_targets(request).lean, least);
    while (!context_fits(sizer, request, RESIDENCY_ANY, (PlanShape){context, MIN_BATCH})) {
        if (context == least) {
            return smallest_choice(sizer, request, context);
        }
        /* The context is halved, as the longest that fits would starve the ring and the batch. */
        context = (uint32_t)size_max(context / 2, least);
    }
    const PlanChoice choice = choose_residency(sizer, request, context);
    return context < search_context_targets(request).ample
               ? lengthen_context(sizer, request, choice.shape)
               : choice;
}

uint64_t search_minimum_bytes(const Sizer *sizer, const PlanRequest *request) {
    return floor_at(sizer, request, (PlanShape){least_context(request), MIN_BATCH});
}

uint64_t search_resident_bytes(const Sizer *sizer, const PlanRequest *request) {
    const uint32_t lean = search_context_targets(request).lean;
    const PlanShape shape = {(uint32_t)size_max(lean, least_context(request)), MIN_BATCH};
    return resident_at(sizer, request, shape, lean);
}

uint32_t search_largest_context(const Sizer *sizer, const PlanRequest *request,
                                Residency residency) {
    const uint32_t most = search_context_targets(request).largest;
    return longest_context(sizer, request, residency, MIN_BATCH, 0, most);
}
