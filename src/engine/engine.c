#include "engine/engine.h"

#include "base/sized_struct.h"
#include "engine/machine.h"
#include "os/pages.h"
#include "plan/host/footprint.h"
#include "plan/replan.h"

/* Resizing a model reads from the disk, so a step below 1/16 of its memory lease is avoided. */
#define RESIZE_STEP_DIVISOR 16

#define EACH_TENANT(engine, tenant)                                                                \
    for (Tenant * (tenant) = (engine)->tenants; (tenant) != NULL; (tenant) = (tenant)->next)

snug_status engine_create_private(uint64_t budget_bytes, uint32_t threads, snug_engine **created,
                                  snug_error *error) {
    /* The engine holds the root ledger, so no ledger can be charged for it. */
    snug_engine *engine = *created = os_pages_alloc(sizeof *engine);
    if (engine == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left for an engine. Free some");
    }
    ledger_init(&engine->ledger, budget_bytes);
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

/* ---- Fitting a tenant to its lease ---- */

static snug_status create_runtime(const snug_engine *engine, Tenant *tenant, const Plan *plan,
                                  const snug_progress *progress, snug_error *error) {
    Ledger *ledger = &tenant->lease.ledger;
    TRY(runtime_create(ledger, tenant->model->checkpoint, plan, engine->pool, engine->reader,
                       progress, &tenant->runtime, error));
    if (plan_uses_devices(plan)) {
        TRY(devices_start(tenant->runtime, progress, &tenant->shortage, error));
    }
    return prefix_cache_init(&tenant->prefixes, ledger, &tenant->runtime->cache, plan->context,
                             error);
}

/* Frees the weights and keeps the KV cache, unless the tenant uses devices and must unload. */
static void tenant_release_weights(Tenant *tenant) {
    if (plan_uses_devices(tenant->plan)) {
        tenant_unload(tenant);
        return;
    }
    weight_store_unload(&tenant->runtime->weights);
    tenant->has_weights = false;
    (void)lease_resize(&tenant->lease, atomic_load(&tenant->lease.ledger.used), 0);
}

/* Loads or resizes a tenant to fit `lease_bytes`, for which the engine's root ledger must have
 * room. The KV cache survives. After a failure the tenant holds no weights. */
static snug_status tenant_load(const snug_engine *engine, Tenant *tenant, uint64_t lease_bytes,
                               const snug_progress *progress, snug_error *error) {
    /* Freed heap, as from tokenizing a long prompt, would stay resident outside any budget. */
    os_trim_heap();
    Plan *resized = NULL;
    snug_status status = SNUG_OK;
    if (tenant->floor_bytes < tenant->full_bytes) {
        status = plan_for_lease(tenant->plan_ledger, tenant->plan, lease_bytes, &resized, error);
    }
    /* The lease can only grow here. A smaller lease is set once the weights have shrunk. */
    if (status == SNUG_OK &&
        !lease_resize(&tenant->lease, size_max(lease_bytes, tenant->lease.bytes),
                      tenant->device_host_bytes)) {
        status = FAIL_MEMORY(tenant->lease.root, "the model", error);
    }
    const bool is_new = tenant->runtime == NULL;
    if (status == SNUG_OK) {
        const Plan *plan = resized != NULL ? resized : tenant->plan;
        status = is_new ? create_runtime(engine, tenant, plan, progress, error)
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

/* ---- Eviction ---- */

typedef enum Eviction { EVICT_IDLE_WEIGHTS, EVICT_IDLE_CACHES, EVICT_RUNNING_WEIGHTS } Eviction;

static uint64_t free_bytes(const snug_engine *engine) {
    return engine->ledger.limit - atomic_load(&engine->ledger.used);
}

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

/* The bytes that the root ledger would have free if every idle tenant unloaded. If `last` is
 * EVICT_RUNNING_WEIGHTS, running tenants also count as shrunk to their `floor_bytes`. */
static uint64_t reachable_bytes(const snug_engine *engine, Eviction last) {
    uint64_t bytes = free_bytes(engine);
    EACH_TENANT(engine, tenant) {
        if (tenant->users == 0) {
            bytes += tenant->lease.bytes;
        } else if (last == EVICT_RUNNING_WEIGHTS && tenant->has_weights) {
            bytes += tenant->lease.bytes - tenant->floor_bytes;
        }
    }
    return bytes;
}

static bool can_give_way(const Tenant *tenant, Eviction kind) {
    if (kind == EVICT_RUNNING_WEIGHTS) {
        return tenant->users > 0 && tenant->has_weights &&
               tenant->lease.bytes > tenant->floor_bytes;
    }
    return tenant->users == 0 &&
           (kind == EVICT_IDLE_WEIGHTS ? tenant->has_weights : tenant->runtime != NULL);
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

static void give_way(const snug_engine *engine, Tenant *tenant, Eviction kind,
                     uint64_t missing_bytes) {
    const uint64_t lease = tenant->lease.bytes;
    const uint64_t smaller = size_sub(lease, size_max(missing_bytes, lease / RESIZE_STEP_DIVISOR));
    if (kind == EVICT_IDLE_CACHES) {
        tenant_unload(tenant);
    } else if (kind == EVICT_RUNNING_WEIGHTS) {
        /* If the weights cannot be read again, the tenant's next pass fails with the cause. */
        snug_error cause;
        if (tenant_load(engine, tenant, size_max(smaller, tenant->floor_bytes), NULL, &cause) !=
            SNUG_OK) {
            tenant->runtime->fault = cause;
        }
    } else if (lease < tenant->full_bytes && smaller >= tenant->floor_bytes) {
        (void)tenant_load(engine, tenant, smaller, NULL, NULL);
    } else {
        /* Weights that were all resident come back from the page cache, which is cheaper than
         * reading a part of them into the buffers of a plan that streams. */
        tenant_release_weights(tenant);
    }
}

bool engine_make_room(snug_engine *engine, uint64_t bytes) {
    if (engine->is_resizing) {
        return false;
    }
    trim_model_leases(engine);
    if (reachable_bytes(engine, EVICT_RUNNING_WEIGHTS) < bytes) {
        return false;
    }
    for (Eviction kind = EVICT_IDLE_WEIGHTS; kind <= EVICT_RUNNING_WEIGHTS; kind++) {
        for (Tenant *tenant;
             free_bytes(engine) < bytes && (tenant = least_recently_used(engine, kind)) != NULL;) {
            give_way(engine, tenant, kind, bytes - free_bytes(engine));
            os_trim_heap();
        }
    }
    return free_bytes(engine) >= bytes;
}

void engine_charge_process(snug_engine *engine, uint64_t bytes) {
    (void)engine_make_room(engine, bytes);
    (void)ledger_charge(&engine->ledger, size_min(bytes, free_bytes(engine)));
}

uint64_t engine_fixed_bytes(snug_engine *engine) {
    trim_model_leases(engine);
    uint64_t bytes = engine->budget_bytes - free_bytes(engine);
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

/* Loads a tenant that was idle. Its lease is all the memory that is free or held by other idle
 * tenants, but at least its `floor_bytes` and at most its `full_bytes`. */
static snug_status grant_lease(snug_engine *engine, Tenant *tenant, const snug_progress *progress,
                               snug_error *error) {
    const uint64_t lease = tenant->lease.bytes;
    const uint64_t reachable = lease + reachable_bytes(engine, EVICT_IDLE_CACHES);
    const uint64_t bytes = size_max(size_min(reachable, tenant->full_bytes), tenant->floor_bytes);
    const bool is_worth_growing =
        bytes == tenant->full_bytes ? bytes > lease : bytes > lease + lease / RESIZE_STEP_DIVISOR;
    if (tenant->has_weights && !is_worth_growing) {
        return SNUG_OK;
    }
    if (!engine_make_room(engine, size_sub(bytes, lease))) {
        return refuse_lease(tenant, tenant->floor_bytes,
                            lease + reachable_bytes(engine, EVICT_RUNNING_WEIGHTS), error);
    }
    engine->is_resizing = true;
    const snug_status status = tenant_load(engine, tenant, bytes, progress, error);
    engine->is_resizing = false;
    return status;
}

snug_status engine_begin_use(snug_engine *engine, Tenant *tenants, uint32_t count,
                             const snug_progress *progress, snug_error *error) {
    const bool was_idle = tenants->users == 0;
    uint64_t floors = 0, held = 0;
    for (uint32_t i = 0; i < count; i++) {
        tenants[i].users++;
        floors += tenants[i].floor_bytes;
        held += size_min(tenants[i].lease.bytes, tenants[i].floor_bytes);
    }
    /* The tenants' minimum sizes are checked first, so that a refusal evicts nothing. */
    trim_model_leases(engine);
    const uint64_t left = held + reachable_bytes(engine, EVICT_RUNNING_WEIGHTS);
    snug_status status =
        was_idle && left < floors ? refuse_lease(tenants, floors, left, error) : SNUG_OK;
    /* Tenant 0 gets its lease last, since it takes whatever memory is left. */
    for (uint32_t i = count; was_idle && status == SNUG_OK && i-- > 0;) {
        status = grant_lease(engine, &tenants[i], progress, error);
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
