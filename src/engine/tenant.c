#include "engine/tenant.h"

#include "engine/engine.h"
#include "os/pages.h"

static snug_status create_runtime(Tenant *tenant, snug_error *error) {
    const snug_engine *engine = tenant->engine;
    Ledger *ledger = &tenant->lease.ledger;
    TRY(runtime_create(ledger, tenant->checkpoint, tenant->plan, engine->pool, engine->reader,
                       &tenant->runtime, error));
    Runtime *runtime = tenant->runtime;
    runtime->user = runtime->cache.store.user = tenant;
    runtime->reload_weights = runtime->cache.store.ask_engine = tenant->ask_engine;
    return prefix_cache_init(&tenant->prefixes, ledger, &runtime->cache, tenant->plan->context,
                             error);
}

static uint64_t unmapped_bytes(const Plan *plan) {
    return plan->memory.runtime_bytes - plan->memory.regions[REGION_CACHE] -
           plan->memory.mapped_bytes;
}

static bool is_worth_shedding(const Plan *plan) {
    return plan_owned_weight_bytes(plan) > LEASE_LEAST_SHED_BYTES && !plan_uses_devices(plan);
}

/* A plan for a lease holds bytes back for rounding, so in the first plan's own room it reads more.
 */
static bool first_plan_is_better(const Plan *first, const Plan *other, LeaseSplit split,
                                 TenantLimits limits) {
    return first->request.cotenant == NULL && plan_has_copy(first) == plan_has_copy(other) &&
           first->streamed_bytes_per_token < other->streamed_bytes_per_token &&
           first->memory.runtime_bytes - first->memory.regions[REGION_CACHE] <= split.weights &&
           unmapped_bytes(first) + split.cache <= limits.unmapped_bytes;
}

/* Plans the weights for `split`. `*plan` is NULL if the tenant's first plan is the one. */
static snug_status plan_weights(const Tenant *tenant, LeaseSplit split, TenantLimits limits,
                                Plan **plan, snug_error *error) {
    const LeaseRange *range = &tenant->range;
    *plan = NULL;
    if (tenant->has_fixed_weights) {
        return SNUG_OK;
    }
    Plan shape = *tenant->plan;
    shape.request.wants_copy &= !tenant->declines_copy;
    TRY(plan_for_lease(tenant->plan_ledger, &shape, split.weights, limits.machine_bytes, plan,
                       error));
    if (first_plan_is_better(tenant->plan, *plan, split, limits)) {
        plan_free(*plan);
        *plan = NULL;
        return SNUG_OK;
    }
    const uint64_t excess = size_sub(unmapped_bytes(*plan) + split.cache, limits.unmapped_bytes);
    if (excess == 0 || !is_worth_shedding(*plan)) {
        return SNUG_OK;
    }
    const uint64_t smaller =
        size_max(size_sub((*plan)->memory.runtime_bytes, excess), range->least_weights);
    plan_free(*plan);
    return plan_for_lease(tenant->plan_ledger, &shape, smaller, limits.machine_bytes, plan, error);
}

static snug_status load_weights(Tenant *tenant, LeaseSplit split, TenantLimits limits,
                                const snug_progress *progress, snug_error *error) {
    /* Freed heap, as from tokenizing a long prompt, would stay resident outside any budget. */
    os_trim_heap();
    const bool is_new = tenant->runtime == NULL;
    TRY(is_new ? create_runtime(tenant, error) : SNUG_OK);
    Plan *resized;
    TRY(plan_weights(tenant, split, limits, &resized, error));
    const Plan *plan = resized != NULL ? resized : tenant->plan;
    Runtime *runtime = tenant->runtime;
    /* At the floor, shedding would only make the same weights load again. */
    if (limits.may_shed && split.weights > tenant->range.least_weights && is_worth_shedding(plan)) {
        const uint64_t own = size_min(unmapped_bytes(plan) + split.cache, limits.unmapped_bytes);
        lookout_arm(&tenant->lookout, &runtime->weights, limits.other_bytes + own);
    } else {
        lookout_disarm(&tenant->lookout);
    }
    const snug_status status = runtime_resize(runtime, plan, progress, error);
    if (status != SNUG_OK) {
        plan_free(resized);
        return status;
    }
    plan_free(tenant->resized);
    tenant->resized = resized;
    tenant->weight_room = split.weights;
    tenant->must_replan = false;
    governor_excuse_faults(&tenant->engine->governor);
    return is_new && plan_uses_devices(plan)
               ? devices_start(runtime, progress, &tenant->shortage, error)
               : SNUG_OK;
}

/* Divides `bytes`, and makes the KV cache fit its part. Weights yield what the cache cannot. */
static LeaseSplit fit_cache(Tenant *tenant, uint64_t bytes, uint64_t cache_limit,
                            uint64_t weights_now) {
    PageStore *pages = tenant_pages(tenant);
    CacheDemand demand = pages != NULL ? pages->demand : (CacheDemand){0};
    LeaseSplit split = lease_divide(&tenant->range, bytes, cache_limit, demand, weights_now);
    if (pages == NULL) {
        return split;
    }
    if (!tenant->runtime->is_computing) {
        page_store_set_room(pages, split.cache);
    }
    if (pages->resident_bytes > split.cache) {
        demand.least_bytes = size_max(demand.least_bytes, pages->resident_bytes);
        split = lease_divide(&tenant->range, bytes, cache_limit, demand, weights_now);
        split.cache = size_max(split.cache, pages->resident_bytes);
    }
    pages->room_bytes = split.cache;
    return split;
}

snug_status tenant_fit(Tenant *tenant, uint64_t bytes, TenantLimits limits,
                       const snug_progress *progress, snug_error *error) {
    const bool is_new = tenant->runtime == NULL;
    const bool was_shed = !is_new && weight_store_was_shed(&tenant->runtime->weights);
    const uint64_t weights_now = was_shed || tenant->must_replan ? 0 : tenant->weight_room;
    const LeaseSplit split = fit_cache(tenant, bytes, limits.cache_bytes, weights_now);
    const uint64_t total = split.weights + split.cache;
    /* The lease can only grow here. A smaller lease is set once the weights have shrunk. */
    snug_status status = lease_resize(&tenant->lease, size_max(total, tenant->lease.bytes),
                                      tenant->device_host_bytes)
                             ? SNUG_OK
                             : FAIL_MEMORY(tenant->lease.root, "the model", error);
    if (status == SNUG_OK && split.weights != weights_now) {
        status = load_weights(tenant, split, limits, progress, error);
    }
    if (status == SNUG_OK) {
        (void)lease_resize(&tenant->lease, total, tenant->device_host_bytes);
        tenant_pages(tenant)->room_bytes = split.cache;
    } else if (is_new &&
               (tenant->runtime == NULL || !weight_store_was_shed(&tenant->runtime->weights))) {
        tenant_unload(tenant);
    } else {
        tenant_release_weights(tenant);
    }
    return status;
}

static void shrink_lease_to_use(Tenant *tenant) {
    tenant_pages(tenant)->room_bytes = tenant_pages(tenant)->resident_bytes;
    (void)lease_resize(&tenant->lease, atomic_load(&tenant->lease.ledger.used), 0);
}

void tenant_release_weights(Tenant *tenant) {
    if (plan_uses_devices(tenant->plan)) {
        tenant_unload(tenant);
        return;
    }
    lookout_disarm(&tenant->lookout);
    weight_store_unload(&tenant->runtime->weights);
    tenant->weight_room = 0;
    shrink_lease_to_use(tenant);
}

void tenant_suspend(Tenant *tenant) {
    tenant_release_weights(tenant);
    if (tenant->runtime == NULL) {
        return;
    }
    runtime_release_scratch(tenant->runtime);
    if (tenant_pages(tenant)->spill_folder != NULL) {
        page_store_set_room(tenant_pages(tenant), 0);
    }
    shrink_lease_to_use(tenant);
}

void tenant_unload(Tenant *tenant) {
    tenant->earlier_use = tenant_weight_use(tenant);
    lookout_stop(&tenant->lookout);
    prefix_cache_free(&tenant->prefixes);
    runtime_destroy(tenant->runtime);
    plan_free(tenant->resized);
    tenant->runtime = NULL;
    tenant->resized = NULL;
    tenant->weight_room = 0;
    (void)lease_resize(&tenant->lease, 0, 0);
}

WeightUse tenant_weight_use(const Tenant *tenant) {
    WeightUse use = tenant->earlier_use;
    if (tenant->runtime != NULL) {
        const WeightUse *now = &tenant->runtime->weights.use;
        use.read_bytes += now->read_bytes;
        use.expert_hits += now->expert_hits;
        use.expert_misses += now->expert_misses;
    }
    return use;
}
