#include "engine/engine.h"

#include "base/sized_struct.h"
#include "engine/machine.h"
#include "os/pages.h"
#include "plan/host/footprint.h"
#include "plan/replan.h"

/* Resizing a model reads from the disk, so a step below 1/16 of its memory lease is avoided. */
#define RESIZE_STEP_DIVISOR 16
/* An alarm takes a quarter of what is allowed, so this many lead from any budget to the floor. */
#define MOST_SHED_LOADS 64

#define EACH_TENANT(engine, tenant)                                                                \
    for (Tenant * (tenant) = (engine)->tenants; (tenant) != NULL; (tenant) = (tenant)->next)

snug_status engine_create_private(uint64_t peak_bytes, uint32_t threads, snug_engine **created,
                                  snug_error *error) {
    /* The engine holds the root ledger, so no ledger can be charged for it. */
    snug_engine *engine = *created = os_pages_alloc(sizeof *engine);
    if (engine == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left for an engine. Free some");
    }
    ledger_init(&engine->ledger, peak_bytes);
    snug_status status = pool_create(&engine->ledger, threads, &engine->pool, error);
    if (status == SNUG_OK) {
        status = reader_create(&engine->ledger, &engine->reader, error);
    }
    if (status != SNUG_OK) {
        snug_engine_free(engine);
        *created = NULL;
    }
    return status;
}

void engine_set_budget(snug_engine *engine, EngineBudget budget) {
    /* A thread that reads files gets a heap of its own, for which such a limit has no room. */
    engine->may_shed = !os_read_memory_limits("").limits_addresses;
    engine->outside_bytes = budget.outside_bytes;
    engine->ledger.limit = budget.bytes - budget.outside_bytes;
    engine->governor =
        governor_start(budget.bytes, budget.may_rise && engine->may_shed ? SIZE_HUGE : budget.bytes,
                       governor_sample(budget.tmpfs_bytes));
    engine->governor.tmpfs_bytes = budget.tmpfs_bytes;
    /* Other processes may have started since the plan was made, so the first load looks again. */
    engine->governor.last.seconds -= GOVERNOR_SAMPLE_SECONDS;
}

snug_status snug_engine_create(const snug_engine_options *given, snug_engine **created,
                               snug_error *error) {
    *created = NULL;
    snug_engine_options options = SNUG_ENGINE_OPTIONS_INIT;
    sized_struct_copy(&options, given);
    const snug_machine machine = machine_read(0);
    const uint32_t threads = options.threads != 0 ? options.threads : machine.threads;
    if (threads > POOL_MAX_THREADS) {
        return FAIL(error, SNUG_BAD_USAGE, "the number of threads is %u; the limit is %d", threads,
                    POOL_MAX_THREADS);
    }
    if (!budget_is_within_reach(options.memory_bytes, &machine)) {
        return FAIL(
            error, SNUG_NO_FIT,
            "the budget is %s, but this process can have only %s, bound by %s. Ask for less",
            size_format(options.memory_bytes).text, size_format(machine.available_bytes).text,
            machine.bound_by);
    }
    const bool is_given = options.memory_bytes != 0 && options.memory_bytes <= machine.budget_bytes;
    const uint64_t budget = is_given ? options.memory_bytes : machine.budget_bytes;
    const uint64_t outside =
        size_add(options.host_bytes, machine_process_bytes() + footprint_stack_bytes(threads));
    if (budget < size_add(outside, MIB)) {
        return FAIL(error, SNUG_NO_FIT,
                    "the budget is %s, but the process takes %s before any model. Raise the budget",
                    size_format(budget).text, size_format(outside).text);
    }
    TRY(engine_create_private(budget - outside, threads, created, error));
    engine_set_budget(*created, (EngineBudget){budget, outside, false, 0});
    (*created)->is_shared = true;
    (*created)->budget_bytes = budget;
    (*created)->budget_bound_by = is_given ? "the engine's budget" : machine.bound_by;
    (*created)->machine = machine;
    (*created)->machine.threads = threads;
    return SNUG_OK;
}

void snug_engine_free(snug_engine *engine) {
    if (engine != NULL) {
        reader_destroy(engine->reader);
        pool_destroy(engine->pool);
        os_pages_free(engine, sizeof *engine);
    }
}

/* ---- Room ---- */

static uint64_t used_bytes(const snug_engine *engine) {
    return atomic_load(&engine->ledger.used);
}

static uint64_t free_bytes(const snug_engine *engine) {
    return engine->ledger.limit - used_bytes(engine);
}

/* The part of the root ledger's limit that the machine allows now. */
static uint64_t allowed_bytes(const snug_engine *engine) {
    return size_min(engine->ledger.limit,
                    size_sub(engine->governor.allowed_bytes, engine->outside_bytes));
}

/* What has to be freed before `bytes` more are allowed. */
static uint64_t missing_bytes(const snug_engine *engine, uint64_t bytes) {
    return size_sub(size_add(used_bytes(engine), bytes), allowed_bytes(engine));
}

bool engine_is_allowed(const snug_engine *engine, uint64_t bytes) {
    return missing_bytes(engine, bytes) == 0;
}

/* A private engine has nobody to lend memory to, so its tenants never count as idle. */
static bool is_idle(const Tenant *tenant) {
    return tenant->users == 0 && tenant->engine->is_shared;
}

static Holding measure_holding(const snug_engine *engine) {
    Holding holding = {.bytes = engine->outside_bytes + used_bytes(engine)};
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
    uint64_t others = engine->outside_bytes + used_bytes(engine) - tenant->lease.bytes;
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
                     tenant->lease.bytes + free_bytes(engine));
    engine->is_resizing = true;
    const snug_status status = tenant_fit(tenant, bytes, limits_for(tenant), progress, error);
    engine->is_resizing = false;
    return status;
}

/* ---- Eviction ---- */

typedef enum Eviction {
    EVICT_IDLE_WEIGHTS,
    EVICT_IDLE_PAGES,
    EVICT_IDLE_TENANTS,
    EVICT_RUNNING_WEIGHTS,
    EVICT_RUNNING_PAGES,
    EVICT_SUSPENDED_TENANTS /* they hold only tables, without which their pages on disk are lost */
} Eviction;

/* Shrinks the leases of models that grew for a passing need, such as tokenizing a long text. */
static void trim_model_leases(snug_engine *engine) {
    for (snug_model *model = engine->models; model != NULL; model = model->next) {
        const uint64_t bytes = size_max(atomic_load(&model->ledger->used), model->kept_bytes);
        if (bytes < model->lease.bytes) {
            os_trim_heap();
            (void)lease_resize(&model->lease, bytes, 0);
        }
    }
}

/* What the root ledger would have free with idle tenants unloaded and the others at their floors.
 */
static uint64_t reachable_bytes(const snug_engine *engine) {
    uint64_t bytes = free_bytes(engine), floors = 0;
    EACH_TENANT(engine, tenant) {
        bytes += tenant->lease.bytes;
        floors += is_idle(tenant) ? 0 : tenant_floor_bytes(tenant);
    }
    return size_sub(bytes, floors);
}

static bool can_give_way(const Tenant *tenant, Eviction kind) {
    const bool wants_running = kind == EVICT_RUNNING_WEIGHTS || kind == EVICT_RUNNING_PAGES;
    const PageStore *pages = tenant_pages(tenant);
    if (tenant->has_given_way || pages == NULL || is_idle(tenant) == wants_running) {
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
    if (kind == EVICT_IDLE_PAGES) {
        tenant_suspend(tenant);
    } else if (kind == EVICT_IDLE_TENANTS || kind == EVICT_SUSPENDED_TENANTS) {
        tenant_unload(tenant);
    } else if (kind != EVICT_IDLE_WEIGHTS) {
        /* If the weights cannot be read again, the tenant's next pass tries that itself. */
        if (with_pages < lease) {
            (void)fit_within(tenant, size_max(smaller, with_pages), NULL, &cause);
        }
    } else if (tenant->weight_room < tenant->range.full_weights &&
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
    for (Eviction kind = EVICT_IDLE_WEIGHTS; kind <= last; kind++) {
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
    trim_model_leases(engine);
    uint64_t spare = 0;
    EACH_TENANT(engine, tenant) {
        spare += size_sub(tenant->lease.bytes, is_idle(tenant) ? 0 : least_lease_bytes(tenant));
    }
    return missing_bytes(engine, bytes) <= spare;
}

bool engine_make_room(snug_engine *engine, uint64_t bytes) {
    if (engine->is_resizing) {
        return false;
    }
    trim_model_leases(engine);
    if (reachable_bytes(engine) < bytes) {
        return false;
    }
    if (missing_bytes(engine, bytes) > 0) {
        evict(engine, NULL, EVICT_SUSPENDED_TENANTS, bytes);
        os_trim_heap();
    }
    return free_bytes(engine) >= bytes;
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
    } claims[] = {{EVICT_IDLE_TENANTS, range->full_weights + size_max(wanted, least)},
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
    return fit_within(tenant,
                      size_sub(allowed_bytes(engine) + tenant->lease.bytes, used_bytes(engine)),
                      progress, error);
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
        status = fit_to_allowed(tenant, progress, error);
    } while (status != SNUG_OK && tenant->runtime != NULL &&
             weight_store_was_shed(&tenant->runtime->weights) && ++tries < MOST_SHED_LOADS);
    if (status == SNUG_OK && change == GOVERNOR_SHRANK) {
        evict(engine, tenant, EVICT_RUNNING_PAGES, 0);
    }
    announce_to_all(engine, change);
    return status;
}

void engine_tend(snug_engine *engine) {
    const GovernorChange change = follow_machine(engine);
    evict(engine, NULL, EVICT_IDLE_PAGES, 0);
    EACH_TENANT(engine, tenant) {
        /* After a failure here, the tenant's next pass tries again and reports the cause. */
        if (!is_idle(tenant) && tenant->weight_room > 0 &&
            tenant->runtime->fault.status == SNUG_OK) {
            (void)fit_to_allowed(tenant, NULL, NULL);
        }
    }
    announce_to_all(engine, change);
}

void engine_charge_process(snug_engine *engine, uint64_t bytes) {
    (void)engine_make_room(engine, bytes);
    (void)ledger_charge(&engine->ledger, size_min(bytes, free_bytes(engine)));
}

uint64_t engine_fixed_bytes(snug_engine *engine) {
    trim_model_leases(engine);
    uint64_t bytes = engine->outside_bytes + used_bytes(engine);
    EACH_TENANT(engine, tenant) {
        bytes -= tenant->lease.bytes;
    }
    return bytes;
}

/* ---- Models ---- */

bool engine_extend_model_lease(snug_model *model, uint64_t bytes) {
    snug_engine *engine = model->engine;
    /* engine_make_room would trim this model's lease too, so trim before computing `missing`. */
    trim_model_leases(engine);
    const uint64_t missing = size_sub(bytes, model->lease.bytes);
    if (free_bytes(engine) < missing && !engine_make_room(engine, missing)) {
        return false;
    }
    /* Up to 1 MiB of slack lets the next small allocations pass without extending the lease. */
    const uint64_t slack = size_min(free_bytes(engine) - missing, MIB);
    return lease_resize(&model->lease, model->lease.bytes + missing + slack, 0);
}

static bool raise_model_limit(Ledger *ledger, uint64_t total) {
    return engine_extend_model_lease(
        (snug_model *)((char *)ledger - offsetof(snug_model, lease.ledger)), total);
}

void engine_add_model(snug_engine *engine, snug_model *model) {
    lease_init(&model->lease, &engine->ledger);
    model->lease.ledger.raise_limit = raise_model_limit;
    model->engine = engine;
    model->next = engine->models;
    engine->models = model;
}

void engine_remove_model(snug_engine *engine, snug_model *model) {
    snug_model **link = &engine->models;
    while (*link != model) {
        link = &(*link)->next;
    }
    *link = model->next;
    os_trim_heap();
    (void)lease_resize(&model->lease, 0, 0);
}

/* ---- Running tenants ---- */

void engine_add_tenant(snug_engine *engine, Tenant *tenant) {
    lease_init(&tenant->lease, &engine->ledger);
    tenant->engine = engine;
    tenant->next = engine->tenants;
    engine->tenants = tenant;
}

void engine_remove_tenant(snug_engine *engine, Tenant *tenant) {
    tenant_unload(tenant);
    Tenant **link = &engine->tenants;
    while (*link != tenant) {
        link = &(*link)->next;
    }
    *link = tenant->next;
}

static snug_status refuse_lease(const Tenant *tenant, uint64_t needed_bytes, uint64_t left_bytes,
                                snug_error *error) {
    return FAIL(error, SNUG_NO_FIT,
                "%s needs at least %s, but other models leave it %s of the engine's budget. "
                "End their jobs, close one, or plan a shorter context",
                tenant->model->info.path, size_format(needed_bytes).text,
                size_format(left_bytes).text);
}

snug_status engine_begin_use(snug_engine *engine, Tenant *tenants, uint32_t count,
                             const snug_progress *progress, snug_error *error) {
    /* The tenants' floors are checked first, so that a refusal evicts nothing. */
    trim_model_leases(engine);
    uint64_t floors = 0;
    const uint64_t left = reachable_bytes(engine);
    for (uint32_t i = 0; i < count; i++) {
        floors += is_idle(&tenants[i]) ? tenant_floor_bytes(&tenants[i]) : 0;
    }
    const bool was_idle = tenants->users == 0;
    for (uint32_t i = 0; i < count; i++) {
        tenants[i].users++;
    }
    snug_status status = left < floors ? refuse_lease(tenants, floors, left, error) : SNUG_OK;
    /* Tenant 0 gets its lease last, since it takes whatever memory is left. */
    for (uint32_t i = count; was_idle && status == SNUG_OK && i-- > 0;) {
        const bool is_whole = tenants[i].weight_room == tenants[i].range.full_weights;
        if (tenants[i].weight_room == 0 || (engine->is_shared && !is_whole)) {
            status = engine_fit(&tenants[i], progress, error);
        }
    }
    if (status != SNUG_OK) {
        engine_end_use(engine, tenants, count);
    }
    return status;
}

void engine_end_use(snug_engine *engine, Tenant *tenants, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        tenants[i].users--;
        tenants[i].last_used = ++engine->clock;
    }
}

bool engine_has_running_tenants(const snug_engine *engine) {
    EACH_TENANT(engine, tenant) {
        if (tenant->users > 0) {
            return true;
        }
    }
    return false;
}
