/* An engine owns a memory budget, the compute threads and the reader threads, and lends them to
 * models. It is shared if a program made it with snug_engine_create. Otherwise a session made it
 * for itself, and its leases never change.
 *
 * When a lease has to grow, others give way in this order, the least recently used first: the
 * weights of idle tenants, then the KV caches of idle tenants, then the resident weights of running
 * tenants. This happens only between forward passes, and never changes a logit. */
#ifndef SNUG_ENGINE_ENGINE_H
#define SNUG_ENGINE_ENGINE_H

#include "engine/file_watch.h"
#include "engine/lease.h"
#include "kv/prefix_cache.h"
#include "runtime/devices.h"

/* One model running in an engine: its runtime and its prefix cache, held under a lease whose size
 * the engine decides. A session's target model is a tenant, and so is its draft model. */
typedef struct Tenant {
    const snug_model *model;
    const Plan *plan;    /* as first made; `runtime->plan` says what is resident now */
    Ledger *plan_ledger; /* pays for `resized`, since the lease may be full when that is made */

    Lease lease;
    /* The smallest lease that runs the model, and the largest that is of any use. They are equal
     * for a tenant that cannot be resized. */
    uint64_t floor_bytes, full_bytes;
    uint64_t device_host_bytes; /* the part of the lease that device drivers take */

    Runtime *runtime; /* NULL while the tenant is unloaded */
    bool has_weights;
    Plan *resized; /* the plan for the present lease, or NULL if that is `plan` */
    PrefixCache prefixes;
    WeightUse earlier_use; /* the read counters of runtimes that have been unloaded */
    Shortage shortage;     /* set when a device ran out of memory while loading */
    FileWatch files;

    struct Tenant *next; /* in the engine's list */
    uint32_t users;      /* running jobs and calls; a tenant with none is idle */
    uint64_t last_used;
} Tenant;

struct snug_engine {
    Ledger ledger; /* the root ledger: the budget, less what the process holds outside any lease */
    uint64_t budget_bytes;
    const char *budget_bound_by;
    snug_machine machine; /* the machine as it was when a shared engine was created */
    Pool *pool;
    Reader *reader;

    snug_model *models; /* the open models of a shared engine, linked through `next` */
    Tenant *tenants;
    uint64_t clock;   /* ticks when a tenant's use ends, to set `last_used` */
    bool is_resizing; /* a tenant is loading, and its progress callback may call the library */
};

/* An engine for one session, whose leases may add up to `budget_bytes`. */
snug_status engine_create_private(uint64_t budget_bytes, uint32_t threads, snug_engine **engine,
                                  snug_error *error);

/* Adds a model that is being opened, whose ledger becomes a lease that grows on demand. */
void engine_add_model(snug_engine *engine, snug_model *model);
/* Grows a model's lease to at least `bytes`, or returns false. */
bool engine_extend_model_lease(snug_model *model, uint64_t bytes);
void engine_remove_model(snug_engine *engine, snug_model *model);

/* Adds an unloaded tenant. The caller sets its model, plan, `floor_bytes` and `full_bytes`. */
void engine_add_tenant(snug_engine *engine, Tenant *tenant);
void engine_remove_tenant(snug_engine *engine, Tenant *tenant);
/* Frees a tenant's weights and KV cache, and gives its whole lease back to the engine. */
void tenant_unload(Tenant *tenant);
WeightUse tenant_weight_use(const Tenant *tenant);

/* Evicts from tenants until the root ledger has `bytes` free. If evicting everything would not be
 * enough, this returns false and evicts nothing. */
bool engine_make_room(snug_engine *engine, uint64_t bytes);
/* Takes up to `bytes` out of the budget for good, for a library that the process has loaded. */
void engine_charge_process(snug_engine *engine, uint64_t bytes);
/* The part of the budget that no tenant can have: the process, the models and sessions' buffers. */
uint64_t engine_fixed_bytes(snug_engine *engine);

/* Loads tenants that run together, and keeps them loaded until engine_end_use. `tenants[0]` also
 * gets whatever memory idle tenants can give up. The other tenants have leases of a fixed size. */
snug_status engine_begin_use(snug_engine *engine, Tenant *tenants, uint32_t count,
                             const snug_progress *progress, snug_error *error);
void engine_end_use(snug_engine *engine, Tenant *tenants, uint32_t count);
bool engine_has_running_tenants(const snug_engine *engine);

#endif
