#include "engine/session.h"

#include "base/sized_struct.h"
#include "engine/model.h"
#include "engine/prompt_identity.h"
#include "engine/speculation/round.h"
#include "os/limits.h"
#include "os/pages.h"

#include <math.h>

#define EACH_TENANT(session, tenant)                                                               \
    for (Tenant * (tenant) = (session)->tenants;                                                   \
         (tenant) < (session)->tenants + (session)->tenant_count; (tenant)++)

static snug_status lease_buffers(snug_session *session, snug_error *error) {
    const snug_plan *plan = session->plan;
    const PlanRequest *request = &plan->plan->request;
    const uint64_t callers = plan->host_bytes + request->token_bytes * plan->plan->context;
    const bool speculates = plan->speculation.most_guesses > 0;
    const uint64_t bytes = callers + job_buffers_bytes(plan->model, request) +
                           planning_resize_bytes(plan->model) +
                           (speculates ? speculator_bytes() : 0);
    if ((request->shares_engine && !engine_make_room(session->engine, bytes)) ||
        !lease_resize(&session->lease, bytes, callers)) {
        return FAIL_MEMORY(&session->engine->ledger, "the session", error);
    }
    if (speculates &&
        (session->speculator = ledger_alloc(&session->lease.ledger, sizeof(Speculator))) == NULL) {
        return FAIL_MEMORY(&session->lease.ledger, "speculation", error);
    }
    return job_buffers_init(&session->buffers, &session->lease.ledger, plan->model, plan->plan,
                            error);
}

static snug_status add_tenant(snug_session *session, const snug_plan *planned, snug_error *error) {
    const Plan *plan = planned->plan;
    Tenant *tenant = &session->tenants[session->tenant_count++];
    *tenant = (Tenant){.model = planned->model,
                       .checkpoint = planning_checkpoint(planned),
                       .plan = plan,
                       .plan_ledger = &session->lease.ledger,
                       .notices = planned->notices,
                       .device_host_bytes = planned->info.device_host_bytes};
    engine_add_tenant(session->engine, tenant);
    /* A draft model helps only while fully resident. */
    tenant->has_fixed_weights = planned != session->plan || plan_uses_devices(plan);
    if (!tenant->has_fixed_weights) {
        return plan_lease_range(tenant->plan_ledger, plan, &tenant->range, error);
    }
    tenant->range = plan_fixed_range(plan, tenant->device_host_bytes);
    return SNUG_OK;
}

/* Gives a private engine what the plan has for its tenants and its loan, beyond what it holds. */
static void set_private_budget(snug_session *session) {
    const snug_plan *plan = session->plan;
    const uint64_t inside = atomic_load(&session->engine->ledger.used) +
                            plan->plan->memory.elastic_bytes + plan->info.device_host_bytes;
    const uint64_t peak = size_max(plan->info.peak_bytes, inside);
    engine_set_budget(session->engine,
                      (EngineBudget){.bytes = peak,
                                     .outside_bytes = peak - inside,
                                     .may_rise = plan->follows_machine && plan->ranks == 1,
                                     .tmpfs_bytes = plan->tmpfs_bytes});
}

static snug_status open_prompt_cache(snug_session *session, snug_error *error) {
    const snug_plan *plan = session->plan;
    const bool is_follower = plan->ranks > 1 && plan->cluster_plan == NULL;
    if (plan->prompt_cache.text[0] == '\0' || is_follower) {
        return SNUG_OK;
    }
    if (plan->ranks > 1 || plan_uses_devices(plan->plan)) {
        notice_say(plan->notices, "the prompt cache is off, since it does not work %s",
                   plan->ranks > 1 ? "in a cluster" : "with layers on a device");
        return SNUG_OK;
    }
    TRY(prompt_cache_open(&session->prompt_cache, plan->prompt_cache.text, plan->prompt_cache_bytes,
                          plan->notices, error));
    session->prompt_cache.pool = session->engine->pool;
    session->has_prompt_cache = true;
    return SNUG_OK;
}

static snug_status load(snug_session *session, const snug_progress *progress, snug_error *error) {
    EACH_TENANT(session, tenant) {
        TRY(unfinished_download_check(tenant->model->checkpoint, tenant->model->graph, error));
    }
    if (session->has_prompt_cache) {
        TRY(prompt_identity_take(session->plan->model, planning_checkpoint(session->plan),
                                 session->plan->plan, &session->prompt_cache.identity, error));
    }
    TRY(engine_begin_use(session->engine, session->tenants, session->tenant_count, progress,
                         error));
    session_end_use(session);
    return SNUG_OK;
}

static snug_status start(snug_session *session, const snug_progress *progress, snug_error *error) {
    const snug_plan *plan = session->plan;
    session->engine = plan->model->engine;
    if (session->engine == NULL) {
        TRY(engine_create_private(plan->info.peak_bytes, plan->info.threads, &session->engine,
                                  error));
    }
    if (plan->model->no_head.message[0] != '\0' && plan->speculation.asked == DRAFTER_AUTOMATIC &&
        plan->speculation.head == NULL) {
        notice_say(plan->notices, "%s", plan->model->no_head.message);
    }
    lease_init(&session->lease, &session->engine->ledger);
    TRY(open_prompt_cache(session, error));
    TRY(lease_buffers(session, error));
    if (!session->engine->is_shared) {
        set_private_budget(session);
    }
    for (; plan != NULL; plan = plan->cotenant) {
        TRY(add_tenant(session, plan, error));
    }
    return load(session, progress, error);
}

static snug_status try_plan(const snug_plan *plan, const snug_progress *progress,
                            Shortage *shortage, snug_session **created, snug_error *error) {
    snug_session *session = ledger_alloc(plan->model->ledger, sizeof *session);
    if (session == NULL) {
        return FAIL_MEMORY(plan->model->ledger, "the session", error);
    }
    session->plan = plan;
    const snug_status status = start(session, progress, error);
    if (status != SNUG_OK) {
        *shortage = session->tenants[TENANT_TARGET].shortage;
        session_free(session);
        return status;
    }
    *created = session;
    return SNUG_OK;
}

snug_status session_create(const snug_plan *plan, const snug_progress *progress,
                           snug_session **created, snug_error *error) {
    TRY(planning_check_runnable(plan, error));
    Shortage shortage = {0};
    snug_status status = try_plan(plan, progress, &shortage, created, error);
    snug_plan *second = NULL;
    if (shortage.happened) {
        TRY(planning_retry(plan, &shortage, &second, error));
    }
    if (second != NULL) {
        status = try_plan(second, progress, &shortage, created, error);
        if (status == SNUG_OK) {
            (*created)->second_plan = second;
        } else {
            planning_free(second);
        }
    }
    return status;
}

void session_free(snug_session *session) {
    if (session == NULL) {
        return;
    }
    EACH_TENANT(session, tenant) {
        engine_remove_tenant(session->engine, tenant);
    }
    ledger_free(session->buffers.jobs);
    ledger_free(session->speculator);
    if (session->engine != NULL) {
        (void)lease_resize(&session->lease, 0, 0);
        ledger_refund(&session->engine->ledger, session->loan_bytes);
    }
    if (session->plan->model->engine == NULL) {
        snug_engine_free(session->engine);
    }
    planning_free(session->second_plan);
    ledger_free(session);
}

snug_status session_begin_use(snug_session *session, const snug_progress *progress,
                              snug_error *error) {
    if (session->reload_failed) {
        return FAIL(error, SNUG_FAILED, "the model did not load again. Reload it, or open it anew");
    }
    return engine_begin_use(session->engine, session->tenants, session->tenant_count, progress,
                            error);
}

void session_end_use(snug_session *session) {
    engine_end_use(session->engine, session->tenants, session->tenant_count);
}

snug_status session_check_idle(const snug_session *session, snug_error *error) {
    return session->tenants[TENANT_TARGET].users == 0
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "the session has jobs. End them first");
}

void session_clear_cache(snug_session *session) {
    prefix_cache_clear(session_prefixes(session));
    session->holds_bench = false;
}

snug_status session_check_length(const snug_session *session, const char *what, size_t tokens,
                                 snug_error *error) {
    const uint32_t context = session->plan->plan->context;
    if (tokens > context) {
        return FAIL(error, SNUG_NO_FIT,
                    "the %s has %zu tokens, but the context holds %u. Shorten it, or raise -c",
                    what, tokens, context);
    }
    return SNUG_OK;
}

snug_status snug_session_borrow(snug_session *session, uint64_t bytes, snug_error *error) {
    snug_engine *engine = session->engine;
    const uint64_t more = size_sub(bytes, session->loan_bytes);
    if (more == 0) {
        ledger_refund(&engine->ledger, session->loan_bytes - bytes);
        session->loan_bytes = bytes;
        os_trim_heap();
        return SNUG_OK;
    }
    /* The caller is about to use the session, so its own tenants must not be unloaded for this. */
    EACH_TENANT(session, tenant) {
        tenant->users++;
    }
    /* The least loan is part of the floor. No tenant moves for a larger one that must fail. */
    const bool is_owed = bytes <= session->plan->inputs.request.least_loan_bytes;
    bool is_granted =
        (is_owed || engine_could_allow(engine, more)) && engine_make_room(engine, more);
    /* Idle sequences that cannot go to a disk are worth less than a request that cannot run. */
    while (!is_granted && session_runtime(session) != NULL &&
           session->plan->info.spill_folder == NULL && is_owed &&
           prefix_cache_retire(session_prefixes(session), false)) {
        is_granted = engine_make_room(engine, more);
    }
    is_granted = is_granted && (is_owed || engine_is_allowed(engine, more)) &&
                 ledger_charge(&engine->ledger, more);
    EACH_TENANT(session, tenant) {
        tenant->users--;
    }
    if (!is_granted) {
        return FAIL(error, SNUG_NO_FIT,
                    "the model cannot spare %s of its memory now. Free some, or raise --mem",
                    size_format(bytes).text);
    }
    session->loan_bytes = bytes;
    return SNUG_OK;
}

void snug_session_tend(snug_session *session) {
    if (!session->is_stepping && !session->engine->is_resizing) {
        engine_tend(session->engine);
    }
}

uint64_t snug_session_peak_bytes(snug_session *session) {
    Devices *devices = session_devices(session);
    uint64_t module_bytes = 0;
    if (devices != NULL) {
        (void)devices_read_usage(devices, NULL);
        for (uint32_t i = 0; i < devices->plan->choice.count; i++) {
            module_bytes = size_max(module_bytes, devices->usage[i].host_peak_bytes);
        }
    }
    return os_peak_resident_bytes() + module_bytes;
}

snug_session_state snug_session_check(snug_session *session, snug_session_health *health) {
    snug_session_health found = {.struct_size = sizeof found, .quiet_seconds = INFINITY};
    if (session->reload_failed) {
        error_set(&found.cause, SNUG_FAILED, "the model did not load again");
    }
    EACH_TENANT(session, tenant) {
        if (tenant->runtime != NULL && tenant->runtime->fault.status != SNUG_OK) {
            found.cause = tenant->runtime->fault;
        }
    }
    found.state = found.cause.status != SNUG_OK ? SNUG_SESSION_FAILED : SNUG_SESSION_USABLE;
    /* A cluster cannot reload. There, the pass that meets a changed file ends every rank. */
    EACH_TENANT(session, tenant) {
        if (session->plan->ranks == 1) {
            file_watch_check(&tenant->files, tenant->checkpoint, &found);
        }
    }
    sized_struct_copy(health, &found);
    return found.state;
}

snug_status snug_session_reload(snug_session *session, const snug_progress *progress,
                                snug_error *error) {
    if (session->plan->ranks > 1) {
        return FAIL(error, SNUG_FAILED, "a cluster cannot load its model again. Start it anew");
    }
    TRY(session_check_idle(session, error));
    session->reload_failed = true;
    EACH_TENANT(session, tenant) {
        tenant_unload(tenant);
    }
    EACH_TENANT(session, tenant) {
        TRY(file_watch_accept(&tenant->files, tenant->checkpoint, error));
    }
    TRY(load(session, progress, error));
    session->reload_failed = false;
    return SNUG_OK;
}
