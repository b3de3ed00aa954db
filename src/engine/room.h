/* Shares an engine's memory among its tenants, and with the rest of the machine. room.c carries out
 * the calls of engine.h that move memory. This is what it shares with engine.c. */
#ifndef SNUG_ENGINE_ROOM_H
#define SNUG_ENGINE_ROOM_H

#include "engine/engine.h"

#define EACH_TENANT(engine, tenant)                                                                \
    for (Tenant * (tenant) = (engine)->tenants; (tenant) != NULL; (tenant) = (tenant)->next)

static inline uint64_t room_used_bytes(const snug_engine *engine) {
    return atomic_load(&engine->ledger.used);
}

static inline uint64_t room_free_bytes(const snug_engine *engine) {
    return engine->ledger.limit - room_used_bytes(engine);
}

/* A private engine has nobody to lend memory to, so its tenants never count as idle. */
static inline bool tenant_is_idle(const Tenant *tenant) {
    return tenant->users == 0 && tenant->engine->is_shared;
}

/* Shrinks the leases of models that grew for a passing need, such as tokenizing a long text. */
void room_trim_model_leases(snug_engine *engine);
/* What the root ledger would have free with idle tenants unloaded and the others at their floors.
 */
uint64_t room_reachable_bytes(const snug_engine *engine);

#endif
