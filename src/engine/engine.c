#include "engine/engine.h"

#include "base/sized_struct.h"
#include "engine/machine.h"
#include "engine/room.h"
#include "os/pages.h"
#include "plan/host/footprint.h"
#include "plan/replan.h"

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

void engine_charge_process(snug_engine *engine, uint64_t bytes) {
    (void)engine_make_room(engine, bytes);
    (void)ledger_charge(&engine->ledger, size_min(bytes, room_free_bytes(engine)));
}

uint64_t engine_fixed_bytes(snug_engine *engine) {
    room_trim_model_leases(engine);
    uint64_t bytes = engine->outside_bytes + room_used_bytes(engine);
    EACH_TENANT(engine, tenant) {
        bytes -= tenant->lease.bytes;
    }
    return bytes;
}

/* ---- Models ---- */

bool engine_extend_model_lease(snug_model *model, uint64_t bytes) {
    snug_engine *engine = model->engine;
    /* engine_make_room would trim this model's lease too, so trim before computing `missing`. */
    room_trim_model_leases(engine);
    const uint64_t missing = size_sub(bytes, model->lease.bytes);
    if (room_free_bytes(engine) < missing && !engine_make_room(engine, missing)) {
        return false;
    }
    /* Up to 1 MiB of slack lets the next small allocations pass without extending the lease. */
    const uint64_t slack = size_min(room_free_bytes(engine) - missing, MIB);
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

static snug_status refit_tenant(void *tenant, snug_error *error) {
    return engine_fit(tenant, NULL, error);
}

void engine_add_tenant(snug_engine *engine, Tenant *tenant) {
    lease_init(&tenant->lease, &engine->ledger);
    tenant->engine = engine;
    tenant->ask_engine = refit_tenant;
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
    room_trim_model_leases(engine);
    uint64_t floors = 0;
    const uint64_t left = room_reachable_bytes(engine);
    for (uint32_t i = 0; i < count; i++) {
        floors += tenant_is_idle(&tenants[i]) ? tenant_floor_bytes(&tenants[i]) : 0;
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
