/* Jobs of a tiny model, whose logits are compared with those of a cold run alone. Define
 * UNIT_CONTEXT_PAGES first. */
#ifndef SNUG_TESTS_SUPPORT_UNIT_JOBS_H
#define SNUG_TESTS_SUPPORT_UNIT_JOBS_H

#include "engine/generation/admission.h"
#include "unit_model.h"

#include <math.h>

enum { PAGE = CACHE_PAGE_TOKENS, CONTEXT = UNIT_CONTEXT_PAGES * PAGE, UNLIMITED = -1 };

static const UnitShape shape = {1, 32, 64, 64, CONTEXT, .is_hollow = false};
static snug_model *model;
static snug_plan *plan, *reference_plan;
static snug_session *session, *reference;

typedef struct Request {
    uint32_t seed, shared; /* prompts with different seeds share their first `shared` tokens */
    uint32_t count;
    int64_t max_tokens;
    uint64_t scope;
    uint64_t digest; /* of the logits */
    snug_job *job;
} Request;

static inline snug_plan_options plain_options(void) {
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.context = CONTEXT;
    options.batch = PAGE;
    options.threads = 1;
    options.devices = "none";
    options.spill = "none";
    options.drafter = "none"; /* so that a step gives each job one token */
    return options;
}

static inline int open_model(void **state) {
    (void)state;
    model = unit_model_open(&shape);
    const snug_plan_options options = plain_options();
    return snug_plan_create(model, &options, &reference_plan, NULL) != SNUG_OK ||
           snug_session_create(reference_plan, NULL, &reference, NULL) != SNUG_OK;
}

static inline int close_model(void **state) {
    (void)state;
    snug_session_free(reference);
    snug_plan_free(reference_plan);
    snug_model_close(model);
    return 0;
}

/* The sequences share memory for this many pages. */
static inline void open_session_with(uint32_t sequences, uint32_t pages, const char *spill,
                                     bool drafts) {
    snug_plan_options options = plain_options();
    options.sequences = sequences;
    options.cache_tokens = pages * PAGE;
    options.spill = spill;
    if (drafts) {
        options.drafter = "copy";
        options.draft_tokens = options.least_draft_tokens = 6;
    }
    assert_int_equal(snug_plan_create(model, &options, &plan, NULL), SNUG_OK);
    assert_int_equal(snug_session_create(plan, NULL, &session, NULL), SNUG_OK);
}

static inline int close_session(void **state) {
    (void)state;
    snug_session_free(session);
    snug_plan_free(plan);
    return 0;
}

/* Stands in for a neighbour that leaves the session only its floor, or that has gone. */
static inline void set_pressure(bool is_pressed) {
    Governor *governor = &session->tenants[TENANT_TARGET].engine->governor;
    governor->allowed_bytes = is_pressed ? 0 : governor->first_bytes;
    governor->calm_seconds = INFINITY;
}

static inline bool add_to_digest(void *user, const snug_token *token) {
    Request *request = user;
    for (uint32_t i = 0; token->id >= 0 && i < shape.vocabulary; i++) {
        uint32_t bits;
        memcpy(&bits, &token->logits[i], sizeof bits);
        request->digest = unit_mix(request->digest ^ bits);
    }
    return true;
}

/* Returns whether the job was admitted. */
static inline bool start_in(snug_session *target, Request *request, bool is_private) {
    int32_t prompt[CONTEXT];
    for (uint32_t i = 0; i < request->count; i++) {
        prompt[i] = (int32_t)(i < request->shared ? unit_mix(i) % 32
                                                  : 32 + (unit_mix(i) + request->seed) % 32);
    }
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.temperature = 0;
    options.ignore_end_tokens = true;
    options.max_tokens = request->max_tokens;
    options.cache_scope = request->scope;
    options.no_prefix_cache = is_private;
    options.on_token = add_to_digest;
    options.user = request;
    request->digest = 0;
    assert_int_equal(snug_job_start(target, prompt, request->count, &options, &request->job, NULL),
                     SNUG_OK);
    return request->job != NULL;
}

static inline bool start(Request *request) {
    return start_in(session, request, false);
}

/* Ends a job, and compares the logits of its tokens with those of a cold run alone. */
static inline snug_result end(Request *request) {
    snug_result result = SNUG_RESULT_INIT;
    assert_int_equal(snug_job_end(request->job, &result, NULL), SNUG_OK);
    request->job = NULL;
    Request alone = *request;
    alone.max_tokens = result.new_tokens;
    assert_true(start_in(reference, &alone, true));
    while (snug_session_step(reference)) {
    }
    assert_int_equal(snug_job_end(alone.job, NULL, NULL), SNUG_OK);
    assert_int_equal(request->digest, alone.digest);
    return result;
}

#endif
