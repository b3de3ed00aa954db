/* The planner for machines with devices. It fills the devices first, at a useful context, and the
 * host's planner fits or streams the rest. The context grows only while that evicts no layer. */
#include "plan/host/search.h"
#include "base/size.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A device that works in host memory leaves this much for streaming the layers it does not take. */
#define STREAMING_ROOM_BYTES (32 * MIB)
/* If devices cannot hold everything, a larger batch may evict 1/8 of their layers or experts. */
#define BATCH_SHARE_DIVISOR 8

typedef struct Search {
    Ledger *ledger;
    const PlanRequest *request;
    DevicePlan *plan;
    bool out_of_memory;
} Search;

typedef struct Evaluation {
    bool fits;       /* something is on a device, and every budget holds */
    bool complete;   /* everything that a device could run is on one */
    bool has_layers; /* every runnable layer is on a device, perhaps without its experts */
    bool host_fits, streams;
    uint32_t placed, experts_placed;
    uint64_t minimum_bytes, resident_bytes; /* least host budgets, with and without streaming */
} Evaluation;

static PlanRequest host_request(const Search *search) {
    const DevicePlan *device_plan = search->plan;
    PlanRequest request = *search->request;
    request.graph = &device_plan->host;
    request.has_fixed_cache = true;
    request.spill_folder = NULL;
    request.context = device_plan->placement.workload.context;
    request.batch = device_plan->placement.workload.batch;
    request.held_bytes = size_add(request.held_bytes, device_plan_host_bytes(device_plan));
    return request;
}

static void set_shape(const Search *search, uint32_t context, uint32_t batch) {
    const PlanShape shape = plan_shape(search->request, context, batch);
    Workload *workload = &search->plan->placement.workload;
    workload->context = shape.context;
    workload->batch = shape.batch;
    workload->output_rows = (uint32_t)size_min(search->request->output_rows, shape.batch);
    workload->sequences = search->request->sequences;
    workload->snapshots = search->request->snapshots;
    workload->cache = search->request->cache;
}

static Evaluation evaluate(Search *search, uint32_t layers, bool forced) {
    DevicePlacement *placement = &search->plan->placement;
    placement_fill(placement, layers, forced);
    device_plan_update(search->plan);
    const PlanRequest request = host_request(search);
    Evaluation result = {.placed = placement->placed,
                         .experts_placed = placement->experts_placed,
                         .has_layers = placement->placed == placement->runnable &&
                                       (forced || layers > search->plan->view.layers)};
    result.complete = result.has_layers && placement->experts_without_room == 0;
    Sizer sizer = {0};
    if (sizer_init(&sizer, search->ledger, &request)) {
        result.minimum_bytes = search_minimum_bytes(&sizer, &request);
        result.resident_bytes = search_resident_bytes(&sizer, &request);
        result.host_fits = result.minimum_bytes <= request.budget_bytes;
        result.streams = result.resident_bytes > request.budget_bytes;
        result.fits = result.host_fits && result.placed > 0 && !placement->overfull;
    } else {
        search->out_of_memory = true;
    }
    sizer_release(&sizer);
    return result;
}

static bool takes_too_much(const Search *search, const Evaluation *result) {
    const uint64_t needed = size_add(result->minimum_bytes, STREAMING_ROOM_BYTES);
    return search->plan->placement.overfull ||
           (search->plan->in_host_bytes > 0 && result->streams &&
            needed > search->request->budget_bytes);
}

static bool is_forced(const Search *search) {
    return search->plan->choice.layers != LAYERS_AUTOMATIC;
}

/* Bisects for the most layers, from 1 to `most`, that leave every budget enough room. */
static uint32_t most_layers(Search *search, uint32_t most, bool forced) {
    uint32_t fitting = 1;
    for (uint32_t layers = most; fitting < most; layers = (fitting + most + 1) / 2) {
        const Evaluation result = evaluate(search, layers, forced);
        if (takes_too_much(search, &result)) {
            most = layers - 1;
        } else {
            fitting = layers;
        }
    }
    return fitting;
}

/* Places as many layers as fit at this context and batch, in the search's plan. */
static Evaluation place_layers(Search *search, uint32_t context, uint32_t batch) {
    set_shape(search, context, batch);
    const bool forced = is_forced(search);
    const uint32_t layers = forced ? search->plan->choice.layers : search->plan->view.layers + 1;
    search->plan->placement.host_keeps_experts = false;
    Evaluation result = evaluate(search, layers, forced);
    /* When devices share the host's memory and it is short, the host's expert cache makes better
     * use of it than whole layers of experts do. */
    if (result.streams && result.experts_placed > 0 && search->plan->in_host_bytes > 0) {
        search->plan->placement.host_keeps_experts = true;
        result = evaluate(search, layers, forced);
    }
    return !forced && takes_too_much(search, &result)
               ? evaluate(search, most_layers(search, layers - 1, false), false)
               : result;
}

static bool is_as_good(Evaluation result, Evaluation baseline) {
    return result.fits && result.placed >= baseline.placed &&
           result.experts_placed >= baseline.experts_placed && result.streams <= baseline.streams;
}

/* Returns the longest context in (fitting, most] that passes is_as_good, or else `fitting`. */
static uint32_t longest_context(Search *search, uint32_t batch, Evaluation baseline,
                                uint32_t fitting, uint32_t most) {
    if (most <= fitting || is_as_good(place_layers(search, most, batch), baseline)) {
        return (uint32_t)size_max(most, fitting);
    }
    uint32_t low = fitting / WIRE_CELL_STEP;
    for (uint32_t high = (most - 1) / WIRE_CELL_STEP; low < high;) {
        const uint32_t steps = (low + high + 1) / 2;
        const bool good = is_as_good(place_layers(search, steps * WIRE_CELL_STEP, batch), baseline);
        low = good ? steps : low;
        high = good ? high : steps - 1;
    }
    return (uint32_t)size_max(fitting, (uint64_t)low * WIRE_CELL_STEP);
}

/* Chooses the context and the batch, and leaves the best placement in the search's plan. If none
 * fits, it leaves the one for the context `least`. */
static Evaluation choose_shape(Search *search, uint32_t least) {
    const ContextTargets contexts = search_context_targets(search->request);
    uint32_t context = contexts.useful;
    Evaluation baseline = place_layers(search, context, MIN_BATCH);
    /* Shorten the context if the host streams, unless it has only experts: a token reads few. */
    if (baseline.streams && !(baseline.has_layers && search->request->graph->expert_count > 0)) {
        context = (uint32_t)size_max(contexts.lean, least);
        baseline = place_layers(search, context, MIN_BATCH);
    }
    while (!baseline.fits && context > least) {
        context = (uint32_t)size_max(context / 2, least);
        baseline = place_layers(search, context, MIN_BATCH);
    }
    if (!baseline.fits) {
        return baseline;
    }
    baseline.placed -= baseline.has_layers ? 0 : baseline.placed / BATCH_SHARE_DIVISOR;
    if (!baseline.complete) {
        baseline.experts_placed -=
            (uint32_t)size_div_up(baseline.experts_placed, BATCH_SHARE_DIVISOR);
    }
    uint32_t batch = search_best_batch(search->request->graph);
    while (batch > MIN_BATCH && !is_as_good(place_layers(search, context, batch), baseline)) {
        batch /= 2;
    }
    if (!baseline.streams) {
        const uint32_t most = baseline.complete ? contexts.ample : contexts.useful;
        context = longest_context(search, batch, baseline, context, most);
    }
    return place_layers(search, context, batch);
}

typedef struct Limits {
    uint64_t minimum_bytes, resident_bytes;
    uint32_t largest_context, largest_resident_context;
} Limits;

/* Finds the smallest budgets and the longest contexts that would work, for the plan to report. */
static Limits measure_limits(Search *search, const Plan *on_cpu) {
    const PlanRequest *request = search->request;
    const ContextTargets contexts = search_context_targets(request);
    uint64_t context =
        longest_context(search, MIN_BATCH, (Evaluation){.streams = true}, 0, contexts.largest);
    uint64_t resident_context =
        longest_context(search, MIN_BATCH, (Evaluation){0}, 0, contexts.largest);
    PlanRequest unlimited = *request;
    unlimited.budget_bytes = SIZE_HUGE - 1;
    search->request = &unlimited;
    uint64_t resident = place_layers(search, contexts.lean, MIN_BATCH).resident_bytes;
    uint64_t minimum = place_layers(search, contexts.least, MIN_BATCH).minimum_bytes;
    if (!is_forced(search) && search->plan->in_host_bytes > 0) {
        minimum = size_min(minimum, evaluate(search, 1, false).minimum_bytes);
    }
    search->request = request;
    if (!search->plan->choice.required) {
        minimum = size_min(minimum, on_cpu->minimum_bytes);
        resident = size_min(resident, on_cpu->resident_bytes);
        context = size_max(context, on_cpu->largest_context);
        resident_context = size_max(resident_context, on_cpu->largest_resident_context);
    }
    return (Limits){minimum, resident, (uint32_t)context, (uint32_t)resident_context};
}

static void suggest_device_budgets(const DevicePlacement *placement, char *text, size_t capacity) {
    char sizes[400] = "";
    for (uint32_t i = 0; i < placement->choice->count; i++) {
        const ChosenDevice *device = &placement->choice->devices[i];
        DeviceUse use;
        placement_use(placement, i, &use);
        const uint64_t bytes = size_round_up(size_max(use.total, device->budget_bytes), MIB);
        if (use.total > device->facts.free_bytes) {
            return;
        }
        const size_t used = strlen(sizes);
        (void)snprintf(sizes + used, sizeof sizes - used, "%s%" PRIu64 "M", i > 0 ? "," : "",
                       bytes / MIB);
    }
    (void)snprintf(text, capacity, "--vram-budget %s; or ", sizes);
}

/* Writes the refusal for a device whose budget is too small, with options that would work. The
 * placement that exceeds the budget stays in the search's plan, to be shown. */
static void refuse_devices(Search *search, uint32_t context, char *text, size_t capacity) {
    const DevicePlacement *placement = &search->plan->placement;
    const DeviceChoice *choice = placement->choice;
    const uint32_t all = search->plan->view.layers + 1;
    const uint32_t layers = is_forced(search) ? (uint32_t)size_min(choice->layers, all) : 1;
    char fewer[32] = "";
    set_shape(search, context, MIN_BATCH);
    const uint32_t fitting = most_layers(search, layers, true);
    if (evaluate(search, fitting, true).fits) {
        (void)snprintf(fewer, sizeof fewer, "-ngl %u; or ", fitting);
    }
    char larger[440] = "";
    if (evaluate(search, layers, true).host_fits) {
        suggest_device_budgets(placement, larger, sizeof larger);
    }
    DeviceUse use;
    uint32_t index = 0; /* ends at the first device that is over its budget, or else the last */
    placement_use(placement, 0, &use);
    while (use.total <= choice->devices[index].budget_bytes && index + 1 < choice->count) {
        placement_use(placement, ++index, &use);
    }
    const ChosenDevice *device = &placement->choice->devices[index];
    const uint32_t held = placement->loads[index].layers;
    (void)snprintf(text, capacity,
                   "%s needs %s for %u layer%s%s with a context of %u tokens (%s of it for the "
                   "cache, %s left to the driver), but its budget is %s (%s). This would work: "
                   "%s%s--device none",
                   device->facts.name, size_format(use.total).text, held, held == 1 ? "" : "s",
                   placement->loads[index].has_output ? " and the output matrix" : "", context,
                   size_format(use.cache).text, size_format(use.headroom).text,
                   size_format(device->budget_bytes).text, device->bound_by, fewer, larger);
}

static const char *no_room_reason(const Search *search) {
    if (is_forced(search)) {
        return "-ngl says so";
    }
    return search->plan->in_host_bytes > 0 ? "the devices' budgets or the host's are full"
                                           : "the devices' budgets are full";
}

/* `*chosen` comes in as the plan for the CPU alone, and is replaced by a plan with devices unless
 * that is worse. `*reason` says why layers stay on the CPU. */
static snug_status plan_on_devices(Search *search, Plan **chosen, const char **reason,
                                   snug_error *error) {
    const Plan *on_cpu = *chosen;
    const bool required = search->plan->choice.required;
    const bool must_beat_cpu = !required && on_cpu->fits;
    const ContextTargets contexts = search_context_targets(search->request);
    const Limits limits = measure_limits(search, on_cpu);
    const uint64_t on_cpu_context = size_max(on_cpu->largest_resident_context, contexts.lean);
    const uint64_t least =
        must_beat_cpu ? size_min(contexts.useful, size_min(on_cpu->context, on_cpu_context))
                      : contexts.least;
    const Evaluation best = choose_shape(search, (uint32_t)least);
    const DevicePlacement *placement = &search->plan->placement;
    *reason = is_forced(search) || best.placed == 0
                  ? no_room_reason(search)
                  : "the driver would take too much of the host's budget";
    if (placement->runnable == 0 ||
        (!required && !best.fits && on_cpu->minimum_bytes <= limits.minimum_bytes)) {
        return SNUG_OK;
    }
    char refusal[sizeof on_cpu->refusal] = "";
    if (placement->overfull || best.placed == 0) {
        refuse_devices(search, contexts.least, refusal, sizeof refusal);
    }
    const PlanRequest request = host_request(search);
    Plan *plan;
    TRY(plan_make(search->ledger, &request, &plan, error));
    if (must_beat_cpu && plan->streamed_bytes_per_token > on_cpu->streamed_bytes_per_token) {
        plan_free(plan);
        return SNUG_OK;
    }
    if (refusal[0] == '\0' && !plan->fits) {
        (void)snprintf(refusal, sizeof refusal, "the devices take %s of host memory, so %.940s",
                       size_format(device_plan_host_bytes(search->plan)).text, plan->refusal);
    }
    plan->fits &= refusal[0] == '\0';
    memcpy(plan->refusal, refusal, sizeof refusal);
    plan->minimum_bytes = limits.minimum_bytes;
    plan->resident_bytes = limits.resident_bytes;
    plan->largest_context = limits.largest_context;
    plan->largest_resident_context = limits.largest_resident_context;
    plan_free(*chosen);
    *chosen = plan;
    *reason = no_room_reason(search);
    return SNUG_OK;
}

snug_status plan_make_with_devices(Ledger *ledger, const PlanRequest *request,
                                   const DeviceChoice *choice, Plan **plan, snug_error *error) {
    TRY(plan_make(ledger, request, plan, error));
    if (choice == NULL || choice->count == 0 ||
        request->prompt_tokens > search_context_targets(request).limit) {
        return SNUG_OK;
    }
    DevicePlan *device_plan = device_plan_create(ledger, request->graph, choice);
    Search search = {ledger, request, device_plan, .out_of_memory = device_plan == NULL};
    const char *reason = "";
    const snug_status status =
        device_plan != NULL ? plan_on_devices(&search, plan, &reason, error) : SNUG_OK;
    (*plan)->device_plan = device_plan;
    if (status != SNUG_OK || search.out_of_memory) {
        plan_free(*plan);
        *plan = NULL;
        return search.out_of_memory ? FAIL_MEMORY(ledger, "the plan", error) : status;
    }
    if ((*plan)->request.graph == request->graph) { /* the plan for the CPU alone has won */
        placement_fill(&device_plan->placement, 0, false);
        device_plan_update(device_plan);
    }
    placement_explain(&device_plan->placement, reason, device_plan->note);
    return SNUG_OK;
}
