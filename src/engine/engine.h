/* An engine owns a memory budget, the compute threads and the reader threads, and lends them to
 * models. It is shared if a program made it with snug_engine_create. Otherwise a session made it
 * for itself.
 *
 * A lease grows with its KV cache, and the engine's part of the budget shrinks when the machine's
 * free memory does. Tenants then give way in this order, the least recently used first: the weights
 * of idle ones, their scratch and KV caches, the weights of running ones, their pages, and last the
 * tables of idle ones whose pages are on the disk. This happens between forward passes, or between
 * two ops after weights were shed, and never changes a logit. */
#ifndef SNUG_ENGINE_ENGINE_H
#define SNUG_ENGINE_ENGINE_H

#include "engine/governor.h"
#include "engine/tenant.h"

struct snug_engine {
    Ledger ledger; /* the root ledger: the budget, less what the process holds outside any lease */
    uint64_t outside_bytes;
    uint64_t budget_bytes;
    const char *budget_bound_by;
    snug_machine machine; /* the machine as it was when a shared engine was created */
    Pool *pool;
    Reader *reader;
    Governor governor;
    bool is_shared;
    bool may_shed;

    snug_model *models; /* the open models of a shared engine, linked through `next` */
    Tenant *tenants;
    uint64_t clock;   /* ticks when a tenant's use ends, to set `last_used` */
    bool is_resizing; /* a tenant is loading, and its progress callback may call the library */
};

/* An engine for one session. Its leases may add up to `peak_bytes`, until engine_set_budget. */
snug_status engine_create_private(uint64_t peak_bytes, uint32_t threads, snug_engine **engine,
                                  snug_error *error);

typedef struct EngineBudget {
    uint64_t bytes;         /* for the process */
    uint64_t outside_bytes; /* of those, what is on none of the engine's ledgers */
    bool may_rise;          /* take more, if the machine has more later and the models can use it */
    uint64_t tmpfs_bytes;   /* files in memory that the models map */
} EngineBudget;

/* Starts to follow the machine from this budget on. */
void engine_set_budget(snug_engine *engine, EngineBudget budget);

/* Adds a model that is being opened, whose ledger becomes a lease that grows on demand. */
void engine_add_model(snug_engine *engine, snug_model *model);
/* Grows a model's lease to at least `bytes`, or returns false. */
bool engine_extend_model_lease(snug_model *model, uint64_t bytes);
void engine_remove_model(snug_engine *engine, snug_model *model);

/* Adds an unloaded tenant. The caller sets its model, plan and range. */
void engine_add_tenant(snug_engine *engine, Tenant *tenant);
void engine_remove_tenant(snug_engine *engine, Tenant *tenant);

/* Looks at the machine if that is due, takes what other tenants can spare of what this one wants,
 * and fits it to that. It is loaded afterwards, with room for its KV cache's demand if there is. */
snug_status engine_fit(Tenant *tenant, const snug_progress *progress, snug_error *error);
/* Follows the machine while no pass runs. */
void engine_tend(snug_engine *engine);
/* Whether the machine allows the root ledger `bytes` more than it has now. */
bool engine_is_allowed(const snug_engine *engine, uint64_t bytes);
/* Whether it would, if all tenants gave way. */
bool engine_could_allow(snug_engine *engine, uint64_t bytes);

/* Evicts from tenants until the root ledger has `bytes` free. If evicting everything would not be
 * enough, this returns false and evicts nothing. */
bool engine_make_room(snug_engine *engine, uint64_t bytes);
/* Takes up to `bytes` out of the budget for good, for a library that the process has loaded. */
void engine_charge_process(snug_engine *engine, uint64_t bytes);
/* The part of the budget that no tenant can have: the process, the models and sessions' buffers. */
uint64_t engine_fixed_bytes(snug_engine *engine);

/* Loads tenants that run together, and keeps them loaded until engine_end_use. */
snug_status engine_begin_use(snug_engine *engine, Tenant *tenants, uint32_t count,
                             const snug_progress *progress, snug_error *error);
void engine_end_use(snug_engine *engine, Tenant *tenants, uint32_t count);
bool engine_has_running_tenants(const snug_engine *engine);

#endif
