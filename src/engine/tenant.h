/* A tenant is one model running in an engine: its runtime and its prefix cache, held under a lease.
 * A session's target model is a tenant, and so is its draft model. The engine decides how large
 * each lease is, and the functions here make the tenant fit it. */
#ifndef SNUG_ENGINE_TENANT_H
#define SNUG_ENGINE_TENANT_H

#include "engine/file_watch.h"
#include "engine/lease.h"
#include "kv/prefix_cache.h"
#include "runtime/devices.h"

typedef struct Tenant {
    const snug_model *model;
    const Plan *plan; /* fixes the shape; `runtime->plan` has the residency that is in force */
    Pool *pool;
    Reader *reader;
    Ledger *plan_ledger; /* for `resized`, which is made while the lease has no room to spare */

    Lease lease;
    /* The smallest lease that runs the model, and the largest that is of any use. They are equal
     * for a tenant that cannot be resized. */
    uint64_t floor_bytes, full_bytes;
    uint64_t device_host_bytes; /* the part of the lease that device drivers take */

    Runtime *runtime; /* NULL while the tenant is unloaded */
    bool has_weights;
    Plan *resized; /* the plan for the present lease, or NULL if that is `plan` */
    PrefixCache prefixes;
    WeightUse earlier_use; /* the totals of the runtimes that have been unloaded */
    Shortage shortage;     /* set when a device ran out of memory while loading */
    FileWatch files;

    struct Tenant *next; /* in the engine's list */
    uint32_t users;      /* running jobs and calls; a tenant with none is idle */
    uint64_t last_used;
} Tenant;

/* Loads or resizes a tenant for a lease between its floor and its full size, which the root ledger
 * must have room for. The KV cache survives. After a failure the tenant holds no weights. */
snug_status tenant_load(Tenant *tenant, uint64_t lease_bytes, const snug_progress *progress,
                        snug_error *error);
/* Frees the weights and keeps the KV cache, unless the tenant uses devices and must unload. */
void tenant_release_weights(Tenant *tenant);
/* Frees everything, cached prefixes included, and gives back the whole lease. */
void tenant_unload(Tenant *tenant);

WeightUse tenant_weight_use(const Tenant *tenant);

#endif
