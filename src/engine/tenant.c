#include "engine/tenant.h"

#include "os/pages.h"
#include "plan/replan.h"

static snug_status create_runtime(Tenant *tenant, const Plan *plan, const snug_progress *progress,
                                  snug_error *error) {
    Ledger *ledger = &tenant->lease.ledger;
    TRY(runtime_create(ledger, tenant->model->checkpoint, plan, tenant->pool, tenant->reader,
                       progress, &tenant->runtime, error));
    if (plan_uses_devices(plan)) {
        TRY(devices_start(tenant->runtime, progress, &tenant->shortage, error));
    }
    return prefix_cache_init(&tenant->prefixes, ledger, &tenant->runtime->cache, plan->context,
                             error);
}

snug_status tenant_load(Tenant *tenant, uint64_t lease_bytes, const snug_progress *progress,
                        snug_error *error) {
    /* Freed heap, as from tokenizing a long prompt, stays resident but is in no plan. */
    os_trim_heap();
    Plan *resized = NULL;
    snug_status status = SNUG_OK;
    if (tenant->floor_bytes < tenant->full_bytes) {
        status = plan_for_lease(tenant->plan_ledger, tenant->plan, lease_bytes, &resized, error);
    }
    /* A lease that shrinks does so only after the weights have. */
    if (status == SNUG_OK &&
        !lease_resize(&tenant->lease, size_max(lease_bytes, tenant->lease.bytes),
                      tenant->device_host_bytes)) {
        status = FAIL_MEMORY(tenant->lease.root, "the model", error);
    }
    const bool is_new = tenant->runtime == NULL;
    if (status == SNUG_OK) {
        const Plan *plan = resized != NULL ? resized : tenant->plan;
        status = is_new ? create_runtime(tenant, plan, progress, error)
                        : runtime_resize(tenant->runtime, plan, progress, error);
    }
    if (status != SNUG_OK) {
        (is_new ? tenant_unload : tenant_release_weights)(tenant);
        plan_free(resized);
        return status;
    }
    plan_free(tenant->resized);
    tenant->resized = resized;
    tenant->has_weights = true;
    (void)lease_resize(&tenant->lease, lease_bytes, tenant->device_host_bytes);
    return SNUG_OK;
}

void tenant_release_weights(Tenant *tenant) {
    if (plan_uses_devices(tenant->plan)) {
        tenant_unload(tenant);
        return;
    }
    weight_store_unload(&tenant->runtime->weights);
    tenant->has_weights = false;
    (void)lease_resize(&tenant->lease, atomic_load(&tenant->lease.ledger.used), 0);
}

void tenant_unload(Tenant *tenant) {
    tenant->earlier_use = tenant_weight_use(tenant);
    prefix_cache_free(&tenant->prefixes);
    runtime_destroy(tenant->runtime);
    plan_free(tenant->resized);
    tenant->runtime = NULL;
    tenant->resized = NULL;
    tenant->has_weights = false;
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
