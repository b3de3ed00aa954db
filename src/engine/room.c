#include "engine/room.h"

#include "os/pages.h"

/* Resizing a model reads from the disk, so a step below 1/16 of its memory lease is avoided. */
#define RESIZE_STEP_DIVISOR 16
/* An alarm takes a quarter of what is allowed, so this many lead from any budget to the floor. */
#define MOST_SHED_LOADS 64

/* The part of the root ledger's limit that the machine allows now. */
static uint64_t allowed_bytes(const snug_engine *engine) {
    return size_min(engine->ledger.limit,
                    size_sub(engine->governor.allowed_bytes, engine->outside_bytes));
}

/* What has to be freed before `bytes` more are allowed. */
static uint64_t missing_bytes(const snug_engine *engine, uint64_t bytes) {
    return size_sub(size_add(room_used_bytes(engine), bytes), allowed_bytes(engine));
}

bool engine_is_allowed(const snug_engine *engine, uint64_t bytes) {
    return missing_bytes(engine, bytes) == 0;
}

static Holding measure_holding(const snug_engine *engine) {
    Holding holding = {.bytes = engine->outside_bytes + room_used_bytes(engine)};
    EACH_TENANT(engine, tenant) {
        holding.bytes -=
            size_sub(tenant->lease.ledger.limit, atomic_load(&tenant->lease.ledger.used));
        if (tenant->weight_room > 0) {
            const Plan *plan = tenant->runtime->plan;
            holding.mapped_bytes += tenant_mapped_bytes(tenant);
            holding.needs_cushion |= atomic_load(&tenant->lookout.is_armed);
            holding.is_short |= !tenant->has_fixed_weights && (plan->streamed_bytes_per_token > 0);
        }
    }
    return holding;
}

static TenantLimits limits_for(const Tenant *tenant) {
    const snug_engine *engine = tenant->engine;
    const uint64_t available =
        size_sub(engine->governor.last.available_bytes, engine->governor.tmpfs_bytes);
    uint64_t others = engine->outside_bytes + room_used_bytes(engine) - tenant->lease.bytes;
    EACH_TENANT(engine, other) {
        others -= other != tenant ? size_min(tenant_mapped_bytes(other), other->lease.bytes) : 0;
    }
    return (TenantLimits){
        .machine_bytes = engine->governor.last.budget_bytes,
        .cache_bytes = lease_cache_limit(available, others + tenant->range.least_weights),
        .unmapped_bytes = size_sub(available - lease_cushion_bytes(available), others),
        .other_bytes = others,
        .may_shed = engine->may_shed};
}

/* What a running tenant keeps in order to go on, whatever the machine says. */
static uint64_t least_lease_bytes(const Tenant *tenant) {
    const LeaseRange *range = &tenant->range;
    const bool can_wait = tenant->plan->request.spill_folder == NULL &&
                          tenant->plan->request.whole == NULL && !tenant->has_fixed_weights;
    return range->least_weights +
           size_min(range->least_cache, can_wait ? range->step_bytes : SIZE_HUGE);
}

static snug_status fit_within(Tenant *tenant, uint64_t bytes, const snug_progress *progress,
                              snug_error *error) {
    snug_engine *engine = tenant->engine;
    bytes = size_min(size_max(bytes, least_lease_bytes(tenant)),
                     tenant->lease.bytes + room_free_bytes(engine));
    engine->is_resizing = true;
    const snug_status status = tenant_fit(tenant, bytes, limits_for(tenant), progress, error);
    engine->is_resizing = false;
    return status;
}

/* ---- Eviction ---- */

typedef enum Eviction {
    EVICT_COPIES, /* the low-bit copies of resident models, idle or not */
    EVICT_IDLE_WEIGHTS,
    EVICT_IDLE_PAGES,
    EVICT_IDLE_TENANTS,
    EVICT_RUNNING_WEIGHTS,
    EVICT_RUNNING_PAGES,
    EVICT_SUSPENDED_TENANTS /* they hold only tables, without which their pages on disk are lost */
} Eviction;

void room_trim_model_leases(snug_engine *engine) {
    for (snug_model *model = engine->models; model != NULL; model = model->next) {
        const uint64_t bytes = size_max(atomic_load(&model->ledger->used), model->kept_bytes);
        if (bytes < model->lease.bytes) {
            os_trim_heap();
            (void)lease_resize(&model->lease, bytes, 0);
        }
    }
}

uint64_t room_reachable_bytes(const snug_engine *engine) {
    uint64_t bytes = room_free_bytes(engine), floors = 0;
    EACH_TENANT(engine, tenant) {
        bytes += tenant->lease.bytes;
        floors += tenant_is_idle(tenant) ? 0 : tenant_floor_bytes(tenant);
    }
    return size_sub(bytes, floors);
}

static uint64_t lease_without_copy(const Tenant *tenant) {
    return lease_resident_weights(&tenant->range) +
           size_max(tenant->lease.bytes - tenant->weight_room,
                    lease_roomy_cache(&tenant->range, tenant_wanted_cache_bytes(tenant)));
}

static bool can_give_way(const Tenant *tenant, Eviction kind) {
    if (kind == EVICT_COPIES) {
        return !tenant->has_given_way && tenant->weight_room > 0 &&
               lease_without_copy(tenant) < tenant->lease.bytes;
    }
    const bool wants_running = kind == EVICT_RUNNING_WEIGHTS || kind == EVICT_RUNNING_PAGES;
    const PageStore *pages = tenant_pages(tenant);
    if (tenant->has_given_way || pages == NULL || tenant_is_idle(tenant) == wants_running) {
        return false;
    }
    if (kind == EVICT_IDLE_TENANTS) {
        return pages->resident_bytes > 0 || pages->spilled_bytes == 0;
    }
    return tenant->weight_room > 0 || (kind != EVICT_IDLE_WEIGHTS && !wants_running);
}

static Tenant *least_recently_used(const snug_engine *engine, Eviction kind) {
    Tenant *oldest = NULL;
    EACH_TENANT(engine, tenant) {
        if (can_give_way(tenant, kind) &&
            (oldest == NULL || tenant->last_used < oldest->last_used)) {
            oldest = tenant;
        }
    }
    return oldest;
}

static void give_way(Tenant *tenant, Eviction kind, uint64_t missing) {
    const uint64_t lease = tenant->lease.bytes;
    const uint64_t smaller = size_sub(lease, size_max(missing, lease / RESIZE_STEP_DIVISOR));
    const uint64_t with_pages = kind == EVICT_RUNNING_PAGES ? 0
                                                            : tenant->range.least_weights +
                                                                  tenant_wanted_cache_bytes(tenant);
    snug_error cause;
    if (kind == EVICT_COPIES) {
        (void)fit_within(tenant, size_max(smaller, lease_without_copy(tenant)), NULL, &cause);
    } else if (kind == EVICT_IDLE_PAGES) {
        tenant_suspend(tenant);
    } else if (kind == EVICT_IDLE_TENANTS || kind == EVICT_SUSPENDED_TENANTS) {
        tenant_unload(tenant);
    } else if (kind != EVICT_IDLE_WEIGHTS) {
        /* If the weights cannot be read again, the tenant's next pass tries that itself. */
        if (with_pages < lease) {
            (void)fit_within(tenant, size_max(smaller, with_pages), NULL, &cause);
        }
    } else if (tenant->weight_room < lease_resident_weights(&tenant->range) &&
               smaller >= size_max(with_pages, tenant_floor_bytes(tenant))) {
        (void)fit_within(tenant, smaller, NULL, &cause);
    } else {
        /* Weights that were all resident come back from the page cache, which is cheaper than
         * reading a part of them into the buffers of a plan that streams. */
        tenant_release_weights(tenant);
    }
}

/* Makes tenants other than `asker` give way, up to the kind `last`, until `bytes` more are allowed.
 */
static void evict(snug_engine *engine, const Tenant *asker, Eviction last, uint64_t bytes) {
    for (Eviction kind = EVICT_COPIES; kind <= last; kind++) {
        EACH_TENANT(engine, tenant) {
            tenant->has_given_way = tenant == asker;
        }
        for (Tenant *tenant; missing_bytes(engine, bytes) > 0 &&
                             (tenant = least_recently_used(engine, kind)) != NULL;) {
            tenant->has_given_way = true;
            give_way(tenant, kind, missing_bytes(engine, bytes));
        }
    }
}

bool engine_could_allow(snug_engine *engine, uint64_t bytes) {
    room_trim_model_leases(engine);
    uint64_t spare = 0;
    EACH_TENANT(engine, tenant) {
        spare +=
            size_sub(tenant->lease.bytes, tenant_is_idle(tenant) ? 0 : least_lease_bytes(tenant));
    }
    return missing_bytes(engine, bytes) <= spare;
}

bool engine_make_room(snug_engine *engine, uint64_t bytes) {
    if (engine->is_resizing) {
        return false;
    }
    room_trim_model_leases(engine);
    if (room_reachable_bytes(engine) < bytes) {
        return false;
    }
    if (missing_bytes(engine, bytes) > 0) {
        evict(engine, NULL, EVICT_SUSPENDED_TENANTS, bytes);
        os_trim_heap();
    }
    return room_free_bytes(engine) >= bytes;
}

/* ---- Following the machine ---- */

static GovernorChange follow_machine(snug_engine *engine) {
    Governor *governor = &engine->governor;
    uint64_t at_alarm = SIZE_HUGE;
    EACH_TENANT(engine, tenant) {
        uint64_t available;
        if (lookout_take_alarm(&tenant->lookout, &available)) {
            at_alarm = size_min(at_alarm, available + governor->tmpfs_bytes);
        }
    }
    if (at_alarm == SIZE_HUGE && os_seconds() - governor->last.seconds < GOVERNOR_SAMPLE_SECONDS) {
        return GOVERNOR_STEADY;
    }
    MachineSample sample = governor_sample(governor->tmpfs_bytes);
    /* Other engines may have shed at the same moment, and will want their share again. */
    sample.is_alarm = at_alarm != SIZE_HUGE;
    sample.available_bytes = size_min(sample.available_bytes, at_alarm);
    sample.budget_bytes = size_min(sample.budget_bytes, at_alarm);
    const GovernorChange change = governor_update(governor, sample, measure_holding(engine));
    engine->ledger.limit = governor->highest_bytes - engine->outside_bytes;
    return change;
}

static void announce(const Tenant *tenant, GovernorChange change) {
    const snug_engine *engine = tenant->engine;
    if (change == GOVERNOR_STEADY || tenant->notices.say == NULL || tenant->weight_room == 0) {
        return;
    }
    const PageStore *pages = tenant_pages(tenant);
    const uint64_t from_disk = tenant->runtime->plan->streamed_bytes_per_token +
                               size_sub(pages->demand.wanted_bytes, pages->room_bytes);
    snug_error cause = {.message = "memory is free again, so Snug grows"};
    if (change == GOVERNOR_SHRANK) {
        error_set(&cause, SNUG_OK, "memory is short (%s), so Snug shrinks",
                  engine->governor.is_crowded ? "other programs' files crowd out the weights"
                                              : engine->governor.last.bound_by);
    }
    notice_say(tenant->notices, "%.200s to %s and reads %s from disk for each token", cause.message,
               size_format(measure_holding(engine).bytes).text,
               from_disk > 0 ? size_format(from_disk).text : "nothing");
}

static void announce_to_all(const snug_engine *engine, GovernorChange change) {
    EACH_TENANT(engine, tenant) {
        announce(tenant, change);
    }
}

/* Makes other tenants give way for this one, as far as its need comes before theirs. */
static void claim_room(Tenant *tenant) {
    const LeaseRange *range = &tenant->range;
    const PageStore *pages = tenant_pages(tenant);
    const uint64_t lease = tenant->lease.bytes, wanted = tenant_wanted_cache_bytes(tenant);
    const uint64_t least =
        size_max(pages != NULL ? pages->demand.least_bytes : 0,
                 size_min(range->least_cache, size_max(wanted, range->step_bytes)));
    const struct {
        Eviction last;
        uint64_t bytes;
    } claims[] = {{EVICT_IDLE_TENANTS, lease_resident_weights(range) + size_max(wanted, least)},
                  {EVICT_RUNNING_WEIGHTS, range->least_weights + wanted},
                  {EVICT_SUSPENDED_TENANTS, range->least_weights + least}};
    for (size_t i = 0; i < COUNT_OF(claims); i++) {
        if (claims[i].bytes > lease) {
            evict(tenant->engine, tenant, claims[i].last, claims[i].bytes - lease);
        }
    }
}

static snug_status fit_to_allowed(Tenant *tenant, const snug_progress *progress,
                                  snug_error *error) {
    const snug_engine *engine = tenant->engine;
    return fit_within(
        tenant, size_sub(allowed_bytes(engine) + tenant->lease.bytes, room_used_bytes(engine)),
        progress, error);
}

/* Like fit_to_allowed, and sets `change` if weights had to go because of a neighbour. */
static snug_status fit_and_note(Tenant *tenant, const snug_progress *progress,
                                GovernorChange *change, snug_error *error) {
    const uint64_t before = tenant->weight_room;
    TRY(fit_to_allowed(tenant, progress, error));
    if (tenant->weight_room < before &&
        governor_note_eviction(&tenant->engine->governor) == GOVERNOR_SHRANK) {
        *change = GOVERNOR_SHRANK;
        return fit_to_allowed(tenant, progress, error);
    }
    return SNUG_OK;
}

snug_status engine_fit(Tenant *tenant, const snug_progress *progress, snug_error *error) {
    snug_engine *engine = tenant->engine;
    GovernorChange change = GOVERNOR_STEADY;
    snug_status status;
    uint32_t tries = 0;
    /* Each alarm lowers what is allowed, so a load that keeps being shed ends at the floor. */
    do {
        const GovernorChange latest = follow_machine(engine);
        change = latest != GOVERNOR_STEADY ? latest : change;
        evict(engine, tenant, latest == GOVERNOR_SHRANK ? EVICT_IDLE_PAGES : EVICT_IDLE_WEIGHTS, 0);
        claim_room(tenant);
        status = fit_and_note(tenant, progress, &change, error);
    } while (status != SNUG_OK && tenant->runtime != NULL &&
             weight_store_was_shed(&tenant->runtime->weights) && ++tries < MOST_SHED_LOADS);
    if (status == SNUG_OK && change == GOVERNOR_SHRANK) {
        evict(engine, tenant, EVICT_RUNNING_PAGES, 0);
    }
    announce_to_all(engine, change);
    return status;
}

void engine_tend(snug_engine *engine) {
    GovernorChange change = follow_machine(engine);
    evict(engine, NULL, EVICT_IDLE_PAGES, 0);
    EACH_TENANT(engine, tenant) {
        /* After a failure here, the tenant's next pass tries again and reports the cause. */
        if (!tenant_is_idle(tenant) && tenant->weight_room > 0 &&
            tenant->runtime->fault.status == SNUG_OK) {
            /* With no job, the last pass's pages are a cached prefix, and go before weights. */
            if (change == GOVERNOR_SHRANK && tenant->users == 0 &&
                tenant_pages(tenant)->spill_folder != NULL) {
                tenant_pages(tenant)->demand.wanted_bytes = 0;
            }
            (void)fit_and_note(tenant, NULL, &change, NULL);
        }
    }
    announce_to_all(engine, change);
}
