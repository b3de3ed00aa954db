/* The public calls on plans and sessions. Each goes to the cluster's leader, if there is one. */
#include "engine/session.h"

#include "base/sized_struct.h"
#include "cluster/leader.h"
#include "cluster/rank_plan.h"
#include "engine/generation/admission.h"
#include "os/pages.h"

static snug_status create_plan(const snug_model *model, snug_plan_options options, snug_plan **plan,
                               snug_error *error) {
    const bool has_ranks = options.cluster != NULL || options.rank_count > 1;
    TRY(has_ranks ? rank_plan_prepare(model, &options, plan, error)
                  : planning_prepare(model, &options, NULL, plan, error));
    const snug_status status =
        has_ranks ? leader_plan(*plan, &options, error) : planning_decide(*plan, error);
    if (status != SNUG_OK) {
        snug_plan_free(*plan);
        *plan = NULL;
    }
    return status;
}

/* The ranks of a cluster make room for guesses before they know what that costs. Where it may have
 * cost something, and was not asked for, this plans without them too, and keeps the better plan. */
static snug_status weigh_cluster_guesses(const snug_model *model, snug_plan_options options,
                                         snug_plan **plan, snug_error *error) {
    const snug_plan_info *with = &(*plan)->info;
    if (with->fits && with->streamed_bytes_per_token == 0 &&
        with->context >= (options.context != 0 ? options.context : model->graph->trained_context)) {
        return SNUG_OK;
    }
    options.drafter = "none";
    snug_plan *other;
    const snug_status status = create_plan(model, options, &other, error);
    const bool keeps = status == SNUG_OK && with->fits && with->context >= other->info.context &&
                       with->streamed_bytes_per_token - with->streamed_bytes_per_token / 32 <=
                           other->info.streamed_bytes_per_token;
    snug_plan_free(keeps ? other : *plan);
    *plan = keeps ? *plan : other;
    return status;
}

snug_status snug_plan_create(const snug_model *model, const snug_plan_options *given,
                             snug_plan **plan, snug_error *error) {
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    sized_struct_copy(&options, given);
    TRY(create_plan(model, options, plan, error));
    const bool is_unasked = (*plan)->speculation.asked == DRAFTER_AUTOMATIC &&
                            options.draft_tokens == 0 && options.least_draft_tokens == 0;
    return (*plan)->ranks > 1 && is_unasked ? weigh_cluster_guesses(model, options, plan, error)
                                            : SNUG_OK;
}

void snug_plan_free(snug_plan *plan) {
    ledger_free(plan != NULL ? plan->cluster_plan : NULL);
    planning_free(plan);
}

const snug_plan_info *snug_plan_describe(const snug_plan *plan) {
    return &plan->info;
}

snug_status snug_plan_residency(const snug_plan *plan, uint32_t tokens, snug_residency *residency,
                                snug_error *error) {
    if (!plan->plan->fits || tokens > plan->info.context) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "residency is known only for a plan that fits, and for at most its context");
    }
    snug_residency found = {.struct_size = sizeof found, .tokens = tokens};
    Plan *later;
    TRY(planning_residency(plan, &found, &later, error));
    plan_free(later);
    sized_struct_copy(residency, &found);
    return SNUG_OK;
}

const snug_device_plan *snug_plan_device(const snug_plan *plan, uint32_t index) {
    return index < plan->info.device_count ? &plan->device_plans[index] : NULL;
}

snug_status snug_session_create(const snug_plan *plan, const snug_progress *progress,
                                snug_session **session, snug_error *error) {
    *session = NULL;
    return (plan->cluster_plan != NULL ? leader_create_session : session_create)(plan, progress,
                                                                                 session, error);
}

void snug_session_free(snug_session *session) {
    const bool leads_ranks = session != NULL && session->plan->cluster_plan != NULL;
    (leads_ranks ? leader_free_session : session_free)(session);
}

const snug_plan *snug_session_plan(const snug_session *session) {
    return session->plan;
}

static void read_cache_use(const snug_session *session, snug_session_use *use) {
    const PagePool *pool = kv_cache_pool(&session_runtime(session)->cache);
    uint32_t unwritten = 0; /* pages that are reserved, and that no job holds yet */
    EACH_JOB(session, job) {
        if (job->sequence != NULL) {
            use->jobs++;
            unwritten += (uint32_t)size_sub(
                job->reserved_pages, cache_pages_for(job->sequence->length + job->in_flight));
        }
    }
    /* A reservation may count on pages that still hold a cached prefix. */
    const uint32_t reserved = admission_reserved_pages(session);
    const uint64_t unused = size_sub(pool->available - pool->cached, unwritten);
    use->reserved_tokens = reserved * CACHE_PAGE_TOKENS;
    use->cached_tokens = (uint32_t)size_sub(pool->count - unused, reserved) * CACHE_PAGE_TOKENS;
}

static void add_residency(const Tenant *tenant, snug_session_use *use) {
    const PageStore *pages = tenant_pages(tenant);
    if (tenant->weight_room > 0) {
        const Plan *plan = tenant->runtime->plan;
        use->weight_bytes += plan->memory.use.weights;
        use->stream_buffer_bytes += plan->memory.use.stream_buffer;
        use->streamed_bytes_per_token += plan->streamed_bytes_per_token;
    }
    if (pages != NULL) {
        use->cache_bytes += pages->resident_bytes;
        use->spilled_bytes += pages->spilled_bytes;
        use->spill_written_bytes += pages->written_bytes;
        use->spill_read_bytes += pages->read_bytes;
    }
}

void snug_session_read_use(const snug_session *session, snug_session_use *use) {
    const WeightUse weights = tenant_weight_use(&session->tenants[TENANT_TARGET]);
    const Governor *governor = &session->engine->governor;
    snug_session_use now = {.struct_size = sizeof now,
                            .resident_bytes = os_resident_bytes(),
                            .disk_read_bytes = weights.read_bytes,
                            .expert_hits = weights.expert_hits,
                            .expert_misses = weights.expert_misses,
                            .loan_bytes = session->loan_bytes,
                            .shrinks = governor->shrinks,
                            .regrowths = governor->regrowths,
                            .paused_jobs = session_paused_jobs(session)};
    /* The governor starts from the plan's peak, which may lie below the budget. */
    now.budget_bytes = size_max(session->plan->info.budget_bytes, governor->highest_bytes);
    now.peak_bytes = governor->highest_bytes > governor->first_bytes
                         ? governor->highest_bytes
                         : session->plan->info.peak_bytes;
    now.allowed_bytes = governor->allowed_bytes < governor->highest_bytes ? governor->allowed_bytes
                                                                          : now.budget_bytes;
    for (uint32_t i = 0; i < session->tenant_count; i++) {
        now.leased_bytes += session->tenants[i].lease.bytes;
        add_residency(&session->tenants[i], &now);
    }
    if (session->tenants[TENANT_TARGET].weight_room > 0 &&
        session->tenants[TENANT_TARGET].resized == NULL) {
        /* The first plan counts the draft model already. */
        now.weight_bytes = session->plan->info.weight_bytes;
        now.stream_buffer_bytes = session->plan->info.stream_buffer_bytes;
    }
    if (session_runtime(session) != NULL) {
        read_cache_use(session, &now);
    }
    sized_struct_copy(use, &now);
}

bool snug_session_device(snug_session *session, uint32_t index, snug_device_use *use) {
    const bool exists = index < session->plan->info.device_count;
    Devices *devices = exists ? session_devices(session) : NULL;
    snug_device_use found = {.struct_size = sizeof found};
    if (devices != NULL) {
        (void)devices_read_usage(devices, NULL);
        found.allocated_bytes = devices->usage[index].allocated_bytes;
        found.graphs_built = devices->usage[index].graphs_built;
        found.graphs_run = devices->usage[index].graphs_run;
    }
    sized_struct_copy(use, &found);
    return exists;
}
