/* One model running in an engine: its runtime and its prefix cache, held under a lease whose size
 * the engine decides. A session's target model is a tenant, and so is its draft model. */
#ifndef SNUG_ENGINE_TENANT_H
#define SNUG_ENGINE_TENANT_H

#include "engine/file_watch.h"
#include "engine/lease.h"
#include "engine/lookout.h"
#include "kv/prefix_cache.h"
#include "runtime/devices.h"

typedef struct Tenant {
    snug_engine *engine;
    snug_status (*ask_engine)(void *tenant, snug_error *error); /* for a new fit, within a pass */
    const snug_model *model;
    const Checkpoint *checkpoint; /* the model's, with the files of any drafting head */
    const Plan *plan;             /* as first made; `runtime->plan` says what is resident now */
    Ledger *plan_ledger; /* pays for `resized`, since the lease may be full when that is made */
    snug_notices notices;

    Lease lease;
    LeaseRange range;
    bool has_fixed_weights; /* they stay where `plan` has them, as for a draft or with devices */
    bool declines_copy;     /* the plan's low-bit copy has not paid, so weights have its room */
    bool must_replan;
    uint64_t weight_room; /* the part of the lease for all but the KV cache; 0 without weights */
    uint64_t device_host_bytes; /* the part of that which device drivers take */

    Runtime *runtime; /* NULL while the tenant is unloaded */
    Plan *resized;    /* the plan for `weight_room`, or NULL if that is `plan` */
    PrefixCache prefixes;
    Lookout lookout;
    WeightUse earlier_use; /* the read counters of runtimes that have been unloaded */
    Shortage shortage;     /* set when a device ran out of memory while loading */
    FileWatch files;

    struct Tenant *next; /* in the engine's list */
    uint32_t users;      /* running jobs and calls */
    uint64_t last_used;
    bool has_given_way; /* in the present round of evictions */
} Tenant;

/* What the machine allows a tenant, besides the size of its lease. */
typedef struct TenantLimits {
    uint64_t machine_bytes;  /* what the process can have */
    uint64_t cache_bytes;    /* from lease_cache_limit */
    uint64_t unmapped_bytes; /* what leaves a cushion, if the tenant has owned weights */
    uint64_t other_bytes;    /* the rest of the process, but for mapped weights */
    bool may_shed;
} TenantLimits;

/* The smallest lease that runs the whole context. */
static inline uint64_t tenant_floor_bytes(const Tenant *tenant) {
    return tenant->range.least_weights + tenant->range.least_cache;
}

static inline PageStore *tenant_pages(const Tenant *tenant) {
    return tenant->runtime != NULL ? &tenant->runtime->cache.store : NULL;
}

static inline uint64_t tenant_mapped_bytes(const Tenant *tenant) {
    return tenant->weight_room > 0 && !plan_uses_devices(tenant->plan)
               ? tenant->runtime->plan->memory.mapped_bytes
               : 0;
}

/* The memory that the pages in use at the last pass would take. */
static inline uint64_t tenant_wanted_cache_bytes(const Tenant *tenant) {
    const PageStore *pages = tenant_pages(tenant);
    return size_min(pages != NULL ? pages->demand.wanted_bytes : 0, tenant->range.most_cache);
}

/* Loads or resizes a tenant, and divides up to `bytes` between its weights and its KV cache. It
 * takes less if it has no use for that, and more if it cannot do with less; the root ledger must
 * have that room. The KV cache survives. After a failure the tenant holds no weights. */
snug_status tenant_fit(Tenant *tenant, uint64_t bytes, TenantLimits limits,
                       const snug_progress *progress, snug_error *error);
/* Takes effect at the next fit. */
static inline void tenant_decline_copy(Tenant *tenant, bool declines) {
    tenant->declines_copy = declines;
    tenant->must_replan = true;
}
/* Frees the weights and keeps the KV cache, unless the tenant uses devices and must unload. */
void tenant_release_weights(Tenant *tenant);
/* Also frees the scratch, and moves the KV cache to the disk as far as it can. */
void tenant_suspend(Tenant *tenant);
/* Frees a tenant's weights and KV cache, and gives its whole lease back to the engine. */
void tenant_unload(Tenant *tenant);

WeightUse tenant_weight_use(const Tenant *tenant);

#endif
