#include "engine/session.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/admission.h"
#include "engine/cluster.h"
#include "engine/spread.h"
#include "engine/unwritten.h"
#include "os/pages.h"

#include <math.h>

/* The session, its plan and its pool, and the rounding of its allocations. */
#define STRUCT_BYTES (128 * KIB)
/* No batch that the planner picks is larger. */
#define MOST_CHOSEN_BATCH 8192

static uint64_t logit_bytes(const snug_model *model) {
    return (uint64_t)model->ops->vocabulary * sizeof(float);
}

uint64_t session_fixed_bytes(const snug_plan *plan, const PlanRequest *request) {
    const snug_model *model = plan->model;
    const uint64_t batch = size_max(request->batch, MOST_CHOSEN_BATCH);
    return STRUCT_BYTES + ledger_cost(sampler_scratch_bytes(model->ops->vocabulary)) +
           ledger_cost(logit_bytes(model)) + ledger_cost(speech_bytes(model, request->sequences)) +
           ledger_cost((uint64_t)request->sequences * sizeof(snug_job)) + batch * sizeof(int32_t) +
           ledger_cost(relay_bytes(plan->ranks, request->sequences, batch));
}

uint64_t session_token_bytes(const PlanRequest *request) {
    return ((uint64_t)request->sequences + (request->cotenant != NULL)) * sizeof(int32_t);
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

static snug_status allocate(snug_session *session, snug_error *error) {
    const snug_model *model = session->plan->model;
    const Plan *plan = session->plan->plan;
    const PlanRequest *request = &plan->request;
    Ledger *ledger = &session->ledger;
    session->jobs = ledger_alloc(ledger, request->sequences * sizeof *session->jobs);
    session->tokens = ledger_alloc(ledger, (plan->context + 1) * session_token_bytes(request));
    session->pass_tokens = ledger_alloc(ledger, plan->batch * sizeof *session->pass_tokens);
    session->sampler_scratch = ledger_alloc(ledger, sampler_scratch_bytes(model->ops->vocabulary));
    session->adjusted_logits = ledger_alloc(ledger, logit_bytes(model));
    session->speech_memory = ledger_alloc(ledger, speech_bytes(model, request->sequences));
    if (session->jobs == NULL || session->tokens == NULL || session->pass_tokens == NULL ||
        session->sampler_scratch == NULL || session->adjusted_logits == NULL ||
        session->speech_memory == NULL) {
        return FAIL_MEMORY(ledger, "sampling", error);
    }
    session->speech = speech_place(model, session->speech_memory);
    return pool_create(ledger, request->threads, &session->pool, error);
}

static snug_status start(snug_session *session, const snug_progress *progress, Shortage *shortage,
                         snug_error *error) {
    const snug_plan *planned = session->plan;
    const Plan *plan = planned->plan;
    TRY(allocate(session, error));
    TRY(runtime_create(&session->ledger, planned->model->checkpoint, plan, session->pool, progress,
                       &session->runtime, error));
    int32_t *tokens = session->tokens;
    for (uint32_t i = 0; i < plan->request.sequences; i++, tokens += plan->context + 1) {
        session->jobs[i] =
            (snug_job){.session = session,
                       .sequence = {.runtime = session->runtime, .index = i, .tokens = tokens}};
    }
    if (plan_uses_devices(plan)) {
        TRY(devices_start(session->runtime, progress, shortage, error));
    }
    TRY(relay_init(&session->relay, &session->ledger, session->runtime,
                   planned->cluster != NULL ? &planned->cluster->peers : NULL, error));
    if (planned->draft_model == NULL) {
        return SNUG_OK;
    }
    session->draft.tokens = tokens;
    return runtime_create(&session->ledger, planned->draft_model->checkpoint, planned->draft_plan,
                          session->pool, progress, &session->draft.runtime, error);
}

static snug_status carry_out(const snug_plan *planned, const snug_progress *progress,
                             Shortage *shortage, snug_session **created, snug_error *error) {
    /* Tokenizing a long prompt leaves freed heap behind, which the plan does not count. */
    os_trim_heap();
    snug_session *session = ledger_alloc(planned->model->ledger, sizeof *session);
    if (session == NULL) {
        return FAIL_MEMORY(planned->model->ledger, "the session", error);
    }
    session->plan = planned;
    const Plan *plan = planned->plan;
    ledger_init(&session->ledger,
                plan->memory.runtime_bytes +
                    (planned->draft_plan ? planned->draft_plan->memory.runtime_bytes : 0) +
                    session_fixed_bytes(planned, &plan->request) +
                    plan->context * session_token_bytes(&plan->request));
    const snug_status status = start(session, progress, shortage, error);
    if (status != SNUG_OK) {
        snug_session_free(session);
        return status;
    }
    *created = session;
    return SNUG_OK;
}

static snug_status check_written(const snug_plan *plan, snug_error *error) {
    const snug_model *draft = plan->draft_model;
    TRY(unwritten_check(plan->model->checkpoint, plan->model->ops, error));
    return draft != NULL ? unwritten_check(draft->checkpoint, draft->ops, error) : SNUG_OK;
}

static snug_status load(const snug_plan *plan, const snug_progress *progress,
                        snug_session **created, snug_error *error) {
    TRY(check_written(plan, error));
    Shortage shortage = {0};
    snug_status status = carry_out(plan, progress, &shortage, created, error);
    snug_plan *second = NULL;
    if (shortage.happened) {
        TRY(plan_with_less(plan, &shortage, &second, error));
    }
    if (second != NULL) {
        status = carry_out(second, progress, &shortage, created, error);
        if (status == SNUG_OK) {
            (*created)->second_plan = second;
        } else {
            snug_plan_free(second);
        }
    }
    return status;
}

snug_status snug_session_create(const snug_plan *plan, const snug_progress *progress,
                                snug_session **created, snug_error *error) {
    *created = NULL;
    TRY(plan_check_runnable(plan, error));
    if (plan->cluster_plan == NULL) {
        return load(plan, progress, created, error);
    }
    TRY(spread_begin_loading(plan->cluster_plan, error));
    bool can_copy = true;
    const snug_status status = spread_end_loading(
        plan->cluster_plan, load(plan, progress, created, error), &can_copy, error);
    if (status != SNUG_OK || *created == NULL) {
        spread_unload(plan->cluster_plan);
        snug_session_free(*created);
        *created = NULL;
        return status;
    }
    (*created)->leads_ranks = true;
    (*created)->runtime->cache.can_copy &= can_copy;
    return SNUG_OK;
}

const snug_plan *snug_session_plan(const snug_session *session) {
    return session->plan;
}

void snug_session_read_use(const snug_session *session, snug_session_use *use) {
    if (session->runtime == NULL) {
        copy_shared_fields(use, &(snug_session_use)SNUG_SESSION_USE_INIT);
        return;
    }
    const KvCache *cache = &session->runtime->cache;
    const uint32_t reserved = admission_reserved_pages(session);
    const ExpertUse experts = runtime_expert_use(session->runtime);
    snug_session_use now = {.struct_size = sizeof now,
                            .reserved_tokens = reserved * CACHE_PAGE_TOKENS,
                            .resident_bytes = os_resident_bytes(),
                            .disk_read_bytes = runtime_read_bytes(session->runtime),
                            .expert_hits = experts.hits,
                            .expert_misses = experts.misses};
    uint32_t unwritten = 0;
    for (const snug_job *job = session->jobs; job < session->jobs + cache->sequences; job++) {
        now.jobs += job->busy;
        unwritten +=
            job->busy ? job->reserved_pages - cache_pages_for(job->sequence.length + job->in_flight)
                      : 0;
    }
    /* A reservation may count on pages that ended jobs still hold. */
    const uint64_t free_pages = size_sub(cache->free_count, unwritten);
    now.cached_tokens =
        (uint32_t)size_sub(cache->pool_pages - free_pages, reserved) * CACHE_PAGE_TOKENS;
    copy_shared_fields(use, &now);
}

/* Undoes `start`, however far that came. */
static void unload(snug_session *session) {
    relay_release(&session->relay);
    runtime_destroy(session->draft.runtime);
    runtime_destroy(session->runtime);
    pool_destroy(session->pool);
    ledger_free(session->jobs);
    ledger_free(session->tokens);
    ledger_free(session->pass_tokens);
    ledger_free(session->sampler_scratch);
    ledger_free(session->adjusted_logits);
    ledger_free(session->speech_memory);
    session->relay = (Relay){0};
    session->draft = (Sequence){0};
    session->runtime = NULL;
    session->pool = NULL;
    session->jobs = NULL;
    session->tokens = session->pass_tokens = NULL;
    session->sampler_scratch = NULL;
    session->adjusted_logits = NULL;
    session->speech_memory = NULL;
}

static void check_passes(const snug_session *session, snug_session_health *health) {
    const Runtime *draft = session->draft.runtime;
    if (session->runtime == NULL) {
        error_set(&health->cause, SNUG_FAILED, "the model did not load again");
    } else {
        const bool is_drafts = draft != NULL && draft->fault.status != SNUG_OK;
        health->cause = is_drafts ? draft->fault : session->runtime->fault;
    }
    health->state = health->cause.status != SNUG_OK ? SNUG_SESSION_FAILED : SNUG_SESSION_USABLE;
}

snug_session_state snug_session_check(snug_session *session, snug_session_health *health) {
    snug_session_health found = {.struct_size = sizeof found, .quiet_seconds = INFINITY};
    check_passes(session, &found);
    const snug_plan *plan = session->plan;
    /* In a cluster, the pass that meets a changed file ends every rank. */
    if (!session->leads_ranks) {
        file_watch_check(&session->files, plan->model, &found);
        if (plan->draft_model != NULL) {
            file_watch_check(&session->draft_files, plan->draft_model, &found);
        }
    }
    copy_shared_fields(health, &found);
    return found.state;
}

static snug_status load_again(snug_session *session, const snug_progress *progress,
                              snug_error *error) {
    const snug_plan *plan = session->plan;
    TRY(file_watch_accept(&session->files, plan->model, error));
    if (plan->draft_model != NULL) {
        TRY(file_watch_accept(&session->draft_files, plan->draft_model, error));
    }
    TRY(check_written(plan, error));
    os_trim_heap();
    return start(session, progress, &(Shortage){0}, error);
}

snug_status snug_session_reload(snug_session *session, const snug_progress *progress,
                                snug_error *error) {
    if (session->leads_ranks) {
        return FAIL(error, SNUG_FAILED, "a cluster cannot load its model again. Start it anew");
    }
    if (session->runtime != NULL) {
        TRY(admission_clear(session, error));
    }
    unload(session);
    const snug_status status = load_again(session, progress, error);
    if (status != SNUG_OK) {
        unload(session);
    }
    return status;
}

void snug_session_free(snug_session *session) {
    if (session == NULL) {
        return;
    }
    if (session->leads_ranks) {
        for (TokenBatch batch; session->relay.count > 0;) {
            const float *logits;
            (void)relay_land(&session->relay, &batch, &logits, NULL);
        }
        spread_unload(session->plan->cluster_plan);
    }
    unload(session);
    snug_plan_free(session->second_plan);
    ledger_free(session);
}
