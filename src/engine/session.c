#include "engine/session.h"

#include "base/size.h"
#include "os/pages.h"
#include "text/sampler.h"
#include "text/stop_filter.h"

/* The session, its plan and its pool, and the rounding of its allocations. */
#define STRUCT_BYTES (128 * KIB)

static uint64_t piece_bytes(const snug_model *model) {
    return model->vocabulary != NULL ? detokenizer_max_bytes(model->vocabulary) : 0;
}

uint64_t session_fixed_bytes(const snug_model *model) {
    return STRUCT_BYTES + ledger_cost(sampler_scratch_bytes(model->ops->vocabulary)) +
           2 * ledger_cost(piece_bytes(model) + STOP_MAX_BYTES);
}

snug_status session_check_length(const snug_session *session, const char *what, size_t tokens,
                                 snug_error *error) {
    const uint32_t context = session->planned->chosen->context;
    if (tokens > context) {
        return FAIL(error, SNUG_NO_FIT,
                    "the %s has %zu tokens, but the context holds %u. Shorten it, or raise -c",
                    what, tokens, context);
    }
    return SNUG_OK;
}

static snug_status start_sequence(snug_session *session, const snug_model *model,
                                  const plan *chosen, const snug_progress *progress,
                                  sequence *state, snug_error *error) {
    state->tokens = ledger_alloc(&session->book, chosen->context * sizeof *state->tokens);
    if (state->tokens == NULL) {
        return FAIL_MEMORY(&session->book, "the context's tokens", error);
    }
    return runtime_create(&session->book, model->source, chosen, session->workers, progress,
                          &state->machine, error);
}

static snug_status start(snug_session *session, const snug_progress *progress, shortage *lack,
                         snug_error *error) {
    const snug_plan *planned = session->planned;
    const snug_model *model = planned->model;
    const plan *chosen = planned->chosen;
    ledger *book = &session->book;
    session->text = ledger_alloc(book, (chosen->context + 1) * sizeof *session->text);
    session->sampler_scratch = ledger_alloc(book, sampler_scratch_bytes(model->ops->vocabulary));
    session->piece_scratch = ledger_alloc(book, piece_bytes(model));
    session->stop_scratch = ledger_alloc(book, piece_bytes(model) + STOP_MAX_BYTES);
    if (session->text == NULL || session->sampler_scratch == NULL ||
        session->piece_scratch == NULL || session->stop_scratch == NULL) {
        return FAIL_MEMORY(book, "sampling", error);
    }
    TRY(pool_create(book, chosen->request.threads, &session->workers, error));
    TRY(start_sequence(session, model, chosen, progress, &session->target, error));
    if (plan_uses_devices(chosen)) {
        TRY(devices_start(session->target.machine, progress, lack, error));
    }
    if (planned->draft_model == NULL) {
        return SNUG_OK;
    }
    return start_sequence(session, planned->draft_model, chosen->draft, progress, &session->draft,
                          error);
}

static snug_status carry_out(const snug_plan *planned, const snug_progress *progress,
                             shortage *lack, snug_session **created, snug_error *error) {
    /* Tokenizing a long prompt leaves freed heap behind, which the plan does not count. */
    os_trim_heap();
    snug_session *session = ledger_alloc(planned->model->book, sizeof *session);
    if (session == NULL) {
        return FAIL_MEMORY(planned->model->book, "the session", error);
    }
    session->planned = planned;
    const plan *chosen = planned->chosen;
    ledger_init(&session->book, chosen->memory.runtime_bytes + session_fixed_bytes(planned->model) +
                                    chosen->context * SESSION_BYTES_PER_TOKEN);
    const snug_status status = start(session, progress, lack, error);
    if (status != SNUG_OK) {
        snug_session_free(session);
        return status;
    }
    *created = session;
    return SNUG_OK;
}

snug_status snug_session_create(const snug_plan *planned, const snug_progress *progress,
                                snug_session **created, snug_error *error) {
    *created = NULL;
    TRY(plan_check_runnable(planned, error));
    shortage lack = {0};
    snug_status status = carry_out(planned, progress, &lack, created, error);
    snug_plan *second = NULL;
    if (lack.happened) {
        TRY(plan_with_less(planned, &lack, &second, error));
    }
    if (second != NULL) {
        status = carry_out(second, progress, &lack, created, error);
        if (status == SNUG_OK) {
            (*created)->second_plan = second;
        } else {
            snug_plan_free(second);
        }
    }
    return status;
}

const snug_plan *snug_session_plan(const snug_session *session) {
    return session->planned;
}

void snug_session_free(snug_session *session) {
    if (session == NULL) {
        return;
    }
    runtime_destroy(session->draft.machine);
    runtime_destroy(session->target.machine);
    pool_destroy(session->workers);
    ledger_free(session->draft.tokens);
    ledger_free(session->target.tokens);
    ledger_free(session->text);
    ledger_free(session->sampler_scratch);
    ledger_free(session->piece_scratch);
    ledger_free(session->stop_scratch);
    snug_plan_free(session->second_plan);
    ledger_free(session);
}
