#include "plan/device/ladder.h"

#include "base/size.h"
#include "plan/host/ladder.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A device in host memory leaves this much for streaming the layers that it does not take. */
#define STREAMING_ROOM_BYTES (32 * MIB)
/* On crowded devices, a larger batch may push out this share of the stages. */
#define BATCH_SHARE_DIVISOR 8

typedef struct Search {
    Ledger *ledger;
    const PlanRequest *asked;
    Offload *offload;
    bool out_of_memory;
} Search;

typedef struct Verdict {
    bool works;      /* something is on a device, and every budget holds */
    bool complete;   /* nothing that a device could run was left out */
    bool has_layers; /* the same, experts aside */
    bool host_fits, streams;
    uint32_t placed, experts_placed;
    uint64_t minimum_bytes, resident_bytes; /* of the host */
} Verdict;

static PlanRequest host_request(const Search *search) {
    const Offload *offload = search->offload;
    PlanRequest request = *search->asked;
    request.graph = &offload->host;
    request.context = offload->layers.workload.context;
    request.batch = offload->layers.workload.batch;
    request.held_bytes = size_add(request.held_bytes, offload_host_bytes(offload));
    return request;
}

static void set_shape(const Search *search, uint32_t context, uint32_t batch) {
    const ShapeChoice shape = shape_of(search->asked, context, batch);
    Workload *workload = &search->offload->layers.workload;
    workload->context = shape.context;
    workload->batch = shape.batch;
    workload->output_rows = (uint32_t)size_min(search->asked->output_rows, shape.batch);
    workload->sequences = search->asked->sequences;
    workload->snapshots = search->asked->snapshots;
    workload->cache = search->asked->cache;
}

static Verdict judge(Search *search, uint32_t layers, bool forced) {
    DevicePlacement *stages = &search->offload->layers;
    placement_fill(stages, layers, forced);
    offload_settle(search->offload);
    const PlanRequest request = host_request(search);
    Verdict found = {.placed = stages->placed,
                     .experts_placed = stages->experts_placed,
                     .has_layers = stages->placed == stages->runnable &&
                                   (forced || layers > search->offload->cut.layers)};
    found.complete = found.has_layers && stages->experts_crowded_out == 0;
    Sizer sizer = {0};
    if (sizer_init(&sizer, search->ledger, &request)) {
        found.minimum_bytes = ladder_minimum_bytes(&sizer, &request);
        found.resident_bytes = ladder_resident_bytes(&sizer, &request);
        found.host_fits = found.minimum_bytes <= request.budget_bytes;
        found.streams = found.resident_bytes > request.budget_bytes;
        found.works = found.host_fits && found.placed > 0 && !stages->overfull;
    } else {
        search->out_of_memory = true;
    }
    sizer_release(&sizer);
    return found;
}

static bool takes_too_much(const Search *search, const Verdict *found) {
    const uint64_t needed = size_add(found->minimum_bytes, STREAMING_ROOM_BYTES);
    return search->offload->layers.overfull ||
           (search->offload->in_host_bytes > 0 && found->streams &&
            needed > search->asked->budget_bytes);
}

static bool is_forced(const Search *search) {
    return search->offload->choice.layers != LAYERS_AUTOMATIC;
}

/* The most layers, up to `most`, that do not take too much; at least 1. */
static uint32_t most_layers(Search *search, uint32_t most, bool forced) {
    uint32_t fitting = 1;
    for (uint32_t layers = most; fitting < most; layers = (fitting + most + 1) / 2) {
        const Verdict found = judge(search, layers, forced);
        if (takes_too_much(search, &found)) {
            most = layers - 1;
        } else {
            fitting = layers;
        }
    }
    return fitting;
}

/* Leaves its placement in `job->split`. */
static Verdict place(Search *search, uint32_t context, uint32_t batch) {
    set_shape(search, context, batch);
    const bool forced = is_forced(search);
    const uint32_t layers =
        forced ? search->offload->choice.layers : search->offload->cut.layers + 1;
    search->offload->layers.spares_experts = false;
    Verdict found = judge(search, layers, forced);
    /* Memory that is short does more good in the host's cache of experts than in whole layers. */
    if (found.streams && found.experts_placed > 0 && search->offload->in_host_bytes > 0) {
        search->offload->layers.spares_experts = true;
        found = judge(search, layers, forced);
    }
    return !forced && takes_too_much(search, &found)
               ? judge(search, most_layers(search, layers - 1, false), false)
               : found;
}

static bool is_as_good(Verdict found, Verdict standard) {
    return found.works && found.placed >= standard.placed &&
           found.experts_placed >= standard.experts_placed && found.streams <= standard.streams;
}

/* The longest context in (fitting, most] that is as good as `standard`, or `fitting`. */
static uint32_t longest_context(Search *search, uint32_t batch, Verdict standard, uint32_t fitting,
                                uint32_t most) {
    if (most <= fitting || is_as_good(place(search, most, batch), standard)) {
        return (uint32_t)size_max(most, fitting);
    }
    uint32_t low = fitting / WIRE_CELL_STEP;
    for (uint32_t high = (most - 1) / WIRE_CELL_STEP; low < high;) {
        const uint32_t steps = (low + high + 1) / 2;
        const bool good = is_as_good(place(search, steps * WIRE_CELL_STEP, batch), standard);
        low = good ? steps : low;
        high = good ? high : steps - 1;
    }
    return (uint32_t)size_max(fitting, (uint64_t)low * WIRE_CELL_STEP);
}

/* Leaves the best placement in `job->split`, or else the one at the least context. */
static Verdict climb(Search *search, uint32_t least) {
    const LadderContexts aims = ladder_list_contexts(search->asked);
    uint32_t context = aims.useful;
    Verdict standard = place(search, context, LEAST_BATCH);
    /* A token needs few of the experts that a longer context pushes out. */
    if (standard.streams && !(standard.has_layers && search->asked->graph->expert_count > 0)) {
        context = (uint32_t)size_max(aims.lean, least);
        standard = place(search, context, LEAST_BATCH);
    }
    while (!standard.works && context > least) {
        context = (uint32_t)size_max(context / 2, least);
        standard = place(search, context, LEAST_BATCH);
    }
    if (!standard.works) {
        return standard;
    }
    standard.placed -= standard.has_layers ? 0 : standard.placed / BATCH_SHARE_DIVISOR;
    if (!standard.complete) {
        standard.experts_placed -=
            (uint32_t)size_div_up(standard.experts_placed, BATCH_SHARE_DIVISOR);
    }
    uint32_t batch = ladder_best_batch(search->asked->graph);
    while (batch > LEAST_BATCH && !is_as_good(place(search, context, batch), standard)) {
        batch /= 2;
    }
    if (!standard.streams) {
        const uint32_t most = standard.complete ? ladder_ample_context(search->asked) : aims.useful;
        context = longest_context(search, batch, standard, context, most);
    }
    return place(search, context, batch);
}

typedef struct Reach {
    uint64_t minimum_bytes, resident_bytes;
    uint32_t largest_context, largest_resident_context;
} Reach;

/* What other budgets and contexts would allow. */
static Reach measure_reach(Search *search) {
    const PlanRequest *asked = search->asked;
    PlanRequest changed = *asked;
    changed.context = 0;
    const uint32_t most = (uint32_t)size_max(ladder_context_limit(&changed), asked->context);
    Reach found = {.largest_context =
                       longest_context(search, LEAST_BATCH, (Verdict){.streams = true}, 0, most),
                   .largest_resident_context =
                       longest_context(search, LEAST_BATCH, (Verdict){0}, 0, most)};
    changed = *asked;
    changed.budget_bytes = SIZE_HUGE - 1;
    search->asked = &changed;
    found.resident_bytes =
        place(search, ladder_list_contexts(asked).lean, LEAST_BATCH).resident_bytes;
    found.minimum_bytes =
        place(search, ladder_list_contexts(asked).least, LEAST_BATCH).minimum_bytes;
    if (!is_forced(search) && search->offload->in_host_bytes > 0) {
        found.minimum_bytes = size_min(found.minimum_bytes, judge(search, 1, false).minimum_bytes);
    }
    search->asked = asked;
    return found;
}

static void set_reach(Plan *plan, Reach found, const Plan *on_cpu) {
    if (on_cpu != NULL) {
        found.minimum_bytes = size_min(found.minimum_bytes, on_cpu->minimum_bytes);
        found.resident_bytes = size_min(found.resident_bytes, on_cpu->resident_bytes);
        found.largest_context = (uint32_t)size_max(found.largest_context, on_cpu->largest_context);
        found.largest_resident_context =
            (uint32_t)size_max(found.largest_resident_context, on_cpu->largest_resident_context);
    }
    plan->minimum_bytes = found.minimum_bytes;
    plan->resident_bytes = found.resident_bytes;
    plan->largest_context = found.largest_context;
    plan->largest_resident_context = found.largest_resident_context;
}

static void suggest_device_budgets(const DevicePlacement *stages, char *text, size_t capacity) {
    char sizes[400] = "";
    for (uint32_t i = 0; i < stages->choice->count; i++) {
        const ChosenDevice *device = &stages->choice->devices[i];
        DeviceUse use;
        placement_use(stages, i, &use);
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

/* Leaves the placement that exceeds a device's budget in `job->split`, for the plan to show. */
static void refuse_devices(Search *search, uint32_t context, char *text, size_t capacity) {
    const DevicePlacement *stages = &search->offload->layers;
    const uint32_t all = search->offload->cut.layers + 1;
    const uint32_t layers = is_forced(search) ? (uint32_t)size_min(stages->choice->layers, all) : 1;
    char fewer[32] = "";
    set_shape(search, context, LEAST_BATCH);
    const uint32_t fitting = most_layers(search, layers, true);
    if (judge(search, fitting, true).works) {
        (void)snprintf(fewer, sizeof fewer, "-ngl %u; or ", fitting);
    }
    char larger[440] = "";
    if (judge(search, layers, true).host_fits) {
        suggest_device_budgets(stages, larger, sizeof larger);
    }
    DeviceUse use;
    uint32_t index = 0;
    for (placement_use(stages, 0, &use); use.total <= stages->choice->devices[index].budget_bytes &&
                                         index + 1 < stages->choice->count;) {
        placement_use(stages, ++index, &use);
    }
    const ChosenDevice *device = &stages->choice->devices[index];
    const uint32_t held = stages->loads[index].layers;
    (void)snprintf(text, capacity,
                   "%s needs %s for %u layer%s%s with a context of %u tokens (%s of it for the "
                   "cache, %s left to the driver), but its budget is %s (%s). This would work: "
                   "%s%s--device none",
                   device->facts.name, size_format(use.total).text, held, held == 1 ? "" : "s",
                   stages->loads[index].has_output ? " and the output matrix" : "", context,
                   size_format(use.cache).text, size_format(use.headroom).text,
                   size_format(device->budget_bytes).text, device->bound_by, fewer, larger);
}

static const char *crowding_of(const Search *search) {
    if (is_forced(search)) {
        return "-ngl says so";
    }
    return search->offload->in_host_bytes > 0 ? "the devices' budgets or the host's are full"
                                              : "the devices' budgets are full";
}

/* `*made` is NULL where the CPU alone does better, and then `*why` is the reason. */
static snug_status plan_on_devices(Search *search, const Plan *on_cpu, Plan **plan,
                                   const char **why, snug_error *error) {
    const bool insisted = search->offload->choice.insisted;
    const uint32_t least = ladder_list_contexts(search->asked).least;
    const uint32_t useful = ladder_list_contexts(search->asked).useful;
    const Reach others = measure_reach(search);
    const Verdict best = climb(
        search, !insisted && on_cpu->fits ? (uint32_t)size_min(useful, on_cpu->context) : least);
    const DevicePlacement *stages = &search->offload->layers;
    *why = is_forced(search) || best.placed == 0
               ? crowding_of(search)
               : "the driver would take too much of the host's budget";
    if (stages->runnable == 0 ||
        (!insisted && !best.works && on_cpu->minimum_bytes <= others.minimum_bytes)) {
        return SNUG_OK;
    }
    char refusal[sizeof on_cpu->refusal] = "";
    if (stages->overfull || best.placed == 0) {
        refuse_devices(search, least, refusal, sizeof refusal);
    }
    const PlanRequest request = host_request(search);
    TRY(plan_make(search->ledger, &request, plan, error));
    if (!insisted && on_cpu->fits &&
        (*plan)->streamed_bytes_per_token > on_cpu->streamed_bytes_per_token) {
        plan_free(*plan);
        *plan = NULL;
        return SNUG_OK;
    }
    if (refusal[0] == '\0' && !(*plan)->fits) {
        const uint64_t theirs = offload_host_bytes(search->offload);
        (void)snprintf(refusal, sizeof refusal, "the devices take %s of host memory, so %.940s",
                       size_format(theirs).text, (*plan)->refusal);
    }
    (*plan)->fits &= refusal[0] == '\0';
    memcpy((*plan)->refusal, refusal, sizeof refusal);
    set_reach(*plan, others, insisted ? NULL : on_cpu);
    *why = crowding_of(search);
    return SNUG_OK;
}

snug_status plan_make_with_devices(Ledger *ledger, const PlanRequest *request,
                                   const DeviceChoice *choice, Plan **plan, snug_error *error) {
    TRY(plan_make(ledger, request, plan, error));
    if (choice == NULL || choice->count == 0 ||
        request->prompt_tokens > ladder_context_limit(request)) {
        return SNUG_OK;
    }
    Search search = {ledger, request, offload_create(ledger, request->graph, choice), false};
    Plan *better = NULL;
    const char *why = "";
    snug_status status = SNUG_OK;
    if (search.offload != NULL) {
        status = plan_on_devices(&search, *plan, &better, &why, error);
    }
    if (search.offload == NULL || search.out_of_memory) {
        status = FAIL_MEMORY(ledger, "the plan", error);
    }
    if (better != NULL) {
        plan_free(*plan);
        *plan = better;
    }
    (*plan)->offload = search.offload;
    if (status != SNUG_OK) {
        plan_free(*plan);
        *plan = NULL;
        return status;
    }
    if (better == NULL) {
        placement_fill(&search.offload->layers, 0, false);
        offload_settle(search.offload);
    }
    placement_explain(&search.offload->layers, why, search.offload->note,
                      sizeof search.offload->note);
    return SNUG_OK;
}
