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

typedef struct search {
    ledger *book;
    const plan_request *asked;
    offload *split;
    bool out_of_memory;
} search;

typedef struct verdict {
    bool works;      /* something is on a device, and every budget holds */
    bool complete;   /* nothing that a device could run was left out */
    bool has_layers; /* the same, experts aside */
    bool host_fits, streams;
    uint32_t placed, experts_placed;
    uint64_t minimum_bytes, resident_bytes; /* of the host */
} verdict;

static plan_request host_request(const search *job) {
    const offload *split = job->split;
    plan_request request = *job->asked;
    request.model = &split->host;
    request.context = split->layers.work.context;
    request.batch = split->layers.work.batch;
    request.held_bytes = size_add(request.held_bytes, offload_host_bytes(split));
    return request;
}

static void set_shape(const search *job, uint32_t context, uint32_t batch) {
    const shape_choice shape = shape_of(job->asked, context, batch);
    workload *work = &job->split->layers.work;
    work->context = shape.context;
    work->batch = shape.batch;
    work->output_rows = (uint32_t)size_min(job->asked->output_rows, shape.batch);
    work->sequences = job->asked->sequences;
    work->snapshots = job->asked->snapshots;
    work->cache = job->asked->cache;
}

static verdict judge(search *job, uint32_t layers, bool forced) {
    placement *stages = &job->split->layers;
    placement_fill(stages, layers, forced);
    offload_settle(job->split);
    const plan_request request = host_request(job);
    verdict found = {.placed = stages->placed,
                     .experts_placed = stages->experts_placed,
                     .has_layers = stages->placed == stages->runnable &&
                                   (forced || layers > job->split->cut.layers)};
    found.complete = found.has_layers && stages->experts_crowded_out == 0;
    sizer sizes = {0};
    sizer draft_sizes = {0};
    if (sizer_init(&sizes, job->book, request.model) &&
        (request.draft == NULL || sizer_init(&draft_sizes, job->book, request.draft))) {
        sizes.draft = request.draft != NULL ? &draft_sizes : NULL;
        found.minimum_bytes = ladder_minimum_bytes(&sizes, &request);
        found.resident_bytes = ladder_resident_bytes(&sizes, &request);
        found.host_fits = found.minimum_bytes <= request.budget_bytes;
        found.streams = found.resident_bytes > request.budget_bytes;
        found.works = found.host_fits && found.placed > 0 && !stages->overfull;
    } else {
        job->out_of_memory = true;
    }
    activation_placer_release(&sizes.placer);
    activation_placer_release(&draft_sizes.placer);
    return found;
}

static bool takes_too_much(const search *job, const verdict *found) {
    const uint64_t needed = size_add(found->minimum_bytes, STREAMING_ROOM_BYTES);
    return job->split->layers.overfull ||
           (job->split->in_host_bytes > 0 && found->streams && needed > job->asked->budget_bytes);
}

static bool is_forced(const search *job) {
    return job->split->choice.layers != LAYERS_AUTOMATIC;
}

/* The most layers, up to `most`, that do not take too much; at least 1. */
static uint32_t most_layers(search *job, uint32_t most, bool forced) {
    uint32_t fitting = 1;
    for (uint32_t layers = most; fitting < most; layers = (fitting + most + 1) / 2) {
        const verdict found = judge(job, layers, forced);
        if (takes_too_much(job, &found)) {
            most = layers - 1;
        } else {
            fitting = layers;
        }
    }
    return fitting;
}

/* Leaves its placement in `job->split`. */
static verdict place(search *job, uint32_t context, uint32_t batch) {
    set_shape(job, context, batch);
    const bool forced = is_forced(job);
    const uint32_t layers = forced ? job->split->choice.layers : job->split->cut.layers + 1;
    job->split->layers.spares_experts = false;
    verdict found = judge(job, layers, forced);
    /* Memory that is short does more good in the host's cache of experts than in whole layers. */
    if (found.streams && found.experts_placed > 0 && job->split->in_host_bytes > 0) {
        job->split->layers.spares_experts = true;
        found = judge(job, layers, forced);
    }
    return !forced && takes_too_much(job, &found)
               ? judge(job, most_layers(job, layers - 1, false), false)
               : found;
}

static bool is_as_good(verdict found, verdict standard) {
    return found.works && found.placed >= standard.placed &&
           found.experts_placed >= standard.experts_placed && found.streams <= standard.streams;
}

/* The longest context in (fitting, most] that is as good as `standard`, or `fitting`. */
static uint32_t longest_context(search *job, uint32_t batch, verdict standard, uint32_t fitting,
                                uint32_t most) {
    if (most <= fitting || is_as_good(place(job, most, batch), standard)) {
        return (uint32_t)size_max(most, fitting);
    }
    uint32_t low = fitting / WIRE_CELL_STEP;
    for (uint32_t high = (most - 1) / WIRE_CELL_STEP; low < high;) {
        const uint32_t steps = (low + high + 1) / 2;
        const bool good = is_as_good(place(job, steps * WIRE_CELL_STEP, batch), standard);
        low = good ? steps : low;
        high = good ? high : steps - 1;
    }
    return (uint32_t)size_max(fitting, (uint64_t)low * WIRE_CELL_STEP);
}

/* Leaves the best placement in `job->split`, or else the one at the least context. */
static verdict climb(search *job, uint32_t least) {
    const ladder_contexts aims = ladder_list_contexts(job->asked);
    uint32_t context = aims.useful;
    verdict standard = place(job, context, LEAST_BATCH);
    /* A token needs few of the experts that a longer context pushes out. */
    if (standard.streams && !(standard.has_layers && job->asked->model->expert_count > 0)) {
        context = (uint32_t)size_max(aims.lean, least);
        standard = place(job, context, LEAST_BATCH);
    }
    while (!standard.works && context > least) {
        context = (uint32_t)size_max(context / 2, least);
        standard = place(job, context, LEAST_BATCH);
    }
    if (!standard.works) {
        return standard;
    }
    standard.placed -= standard.has_layers ? 0 : standard.placed / BATCH_SHARE_DIVISOR;
    if (!standard.complete) {
        standard.experts_placed -=
            (uint32_t)size_div_up(standard.experts_placed, BATCH_SHARE_DIVISOR);
    }
    uint32_t batch = ladder_best_batch(job->asked->model);
    while (batch > LEAST_BATCH && !is_as_good(place(job, context, batch), standard)) {
        batch /= 2;
    }
    if (!standard.streams) {
        const uint32_t most = standard.complete ? ladder_context_limit(job->asked) : aims.useful;
        context = longest_context(job, batch, standard, context, most);
    }
    return place(job, context, batch);
}

typedef struct reach {
    uint64_t minimum_bytes, resident_bytes;
    uint32_t largest_context, largest_resident_context;
} reach;

/* What other budgets and contexts would allow. */
static reach measure_reach(search *job) {
    const plan_request *asked = job->asked;
    plan_request changed = *asked;
    changed.context = 0;
    const uint32_t most = (uint32_t)size_max(ladder_context_limit(&changed), asked->context);
    reach found = {
        .largest_context = longest_context(job, LEAST_BATCH, (verdict){.streams = true}, 0, most),
        .largest_resident_context = longest_context(job, LEAST_BATCH, (verdict){0}, 0, most)};
    changed = *asked;
    changed.budget_bytes = SIZE_HUGE - 1;
    job->asked = &changed;
    found.resident_bytes = place(job, ladder_list_contexts(asked).lean, LEAST_BATCH).resident_bytes;
    found.minimum_bytes = place(job, ladder_list_contexts(asked).least, LEAST_BATCH).minimum_bytes;
    if (!is_forced(job) && job->split->in_host_bytes > 0) {
        found.minimum_bytes = size_min(found.minimum_bytes, judge(job, 1, false).minimum_bytes);
    }
    job->asked = asked;
    return found;
}

static void set_reach(plan *made, reach found, const plan *on_cpu) {
    if (on_cpu != NULL) {
        found.minimum_bytes = size_min(found.minimum_bytes, on_cpu->minimum_bytes);
        found.resident_bytes = size_min(found.resident_bytes, on_cpu->resident_bytes);
        found.largest_context = (uint32_t)size_max(found.largest_context, on_cpu->largest_context);
        found.largest_resident_context =
            (uint32_t)size_max(found.largest_resident_context, on_cpu->largest_resident_context);
    }
    made->minimum_bytes = found.minimum_bytes;
    made->resident_bytes = found.resident_bytes;
    made->largest_context = found.largest_context;
    made->largest_resident_context = found.largest_resident_context;
}

static void suggest_device_budgets(const placement *stages, char *text, size_t capacity) {
    char sizes[400] = "";
    for (uint32_t i = 0; i < stages->choice->count; i++) {
        const chosen_device *device = &stages->choice->devices[i];
        device_use use;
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
static void refuse_devices(search *job, uint32_t context, char *text, size_t capacity) {
    const placement *stages = &job->split->layers;
    const uint32_t all = job->split->cut.layers + 1;
    const uint32_t layers = is_forced(job) ? (uint32_t)size_min(stages->choice->layers, all) : 1;
    char fewer[32] = "";
    set_shape(job, context, LEAST_BATCH);
    const uint32_t fitting = most_layers(job, layers, true);
    if (judge(job, fitting, true).works) {
        (void)snprintf(fewer, sizeof fewer, "-ngl %u; or ", fitting);
    }
    char larger[440] = "";
    if (judge(job, layers, true).host_fits) {
        suggest_device_budgets(stages, larger, sizeof larger);
    }
    device_use use;
    uint32_t index = 0;
    for (placement_use(stages, 0, &use); use.total <= stages->choice->devices[index].budget_bytes &&
                                         index + 1 < stages->choice->count;) {
        placement_use(stages, ++index, &use);
    }
    const chosen_device *device = &stages->choice->devices[index];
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

static const char *crowding_of(const search *job) {
    if (is_forced(job)) {
        return "-ngl says so";
    }
    return job->split->in_host_bytes > 0 ? "the devices' budgets or the host's are full"
                                         : "the devices' budgets are full";
}

/* `*made` is NULL where the CPU alone does better, and then `*why` is the reason. */
static snug_status plan_on_devices(search *job, const plan *on_cpu, plan **made, const char **why,
                                   snug_error *error) {
    const bool insisted = job->split->choice.insisted;
    const uint32_t least = ladder_list_contexts(job->asked).least;
    const uint32_t useful = ladder_list_contexts(job->asked).useful;
    const reach others = measure_reach(job);
    const verdict best =
        climb(job, !insisted && on_cpu->fits ? (uint32_t)size_min(useful, on_cpu->context) : least);
    const placement *stages = &job->split->layers;
    *why = is_forced(job) || best.placed == 0
               ? crowding_of(job)
               : "the driver would take too much of the host's budget";
    if (stages->runnable == 0 ||
        (!insisted && !best.works && on_cpu->minimum_bytes <= others.minimum_bytes)) {
        return SNUG_OK;
    }
    char refusal[sizeof on_cpu->refusal] = "";
    if (stages->overfull || best.placed == 0) {
        refuse_devices(job, least, refusal, sizeof refusal);
    }
    const plan_request request = host_request(job);
    TRY(plan_make(job->book, &request, made, error));
    if (!insisted && on_cpu->fits &&
        (*made)->streamed_bytes_per_token > on_cpu->streamed_bytes_per_token) {
        plan_free(*made);
        *made = NULL;
        return SNUG_OK;
    }
    if (refusal[0] == '\0' && !(*made)->fits) {
        const uint64_t theirs = offload_host_bytes(job->split);
        (void)snprintf(refusal, sizeof refusal, "the devices take %s of host memory, so %.940s",
                       size_format(theirs).text, (*made)->refusal);
    }
    (*made)->fits &= refusal[0] == '\0';
    memcpy((*made)->refusal, refusal, sizeof refusal);
    set_reach(*made, others, insisted ? NULL : on_cpu);
    *why = crowding_of(job);
    return SNUG_OK;
}

snug_status plan_make_with_devices(ledger *book, const plan_request *request,
                                   const device_choice *choice, plan **made, snug_error *error) {
    TRY(plan_make(book, request, made, error));
    if (choice == NULL || choice->count == 0 ||
        request->prompt_tokens > ladder_context_limit(request)) {
        return SNUG_OK;
    }
    search job = {book, request, offload_create(book, request->model, choice), false};
    plan *better = NULL;
    const char *why = "";
    snug_status status = SNUG_OK;
    if (job.split != NULL) {
        status = plan_on_devices(&job, *made, &better, &why, error);
    }
    if (job.split == NULL || job.out_of_memory) {
        status = FAIL_MEMORY(book, "the plan", error);
    }
    if (better != NULL) {
        plan_free(*made);
        *made = better;
    }
    (*made)->split = job.split;
    if (status != SNUG_OK) {
        plan_free(*made);
        *made = NULL;
        return status;
    }
    if (better == NULL) {
        placement_fill(&job.split->layers, 0, false);
        offload_settle(job.split);
    }
    placement_explain(&job.split->layers, why, job.split->note, sizeof job.split->note);
    return SNUG_OK;
}
