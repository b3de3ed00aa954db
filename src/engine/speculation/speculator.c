#include "engine/speculation/round.h"

#include "os/thread.h"

#include <math.h>

/* Where runtime_take_back cannot replay, a recurrent model evaluates accepted guesses again. It
 * gets no new ones while it has more than this many tokens that are not evaluated. */
#define MOST_RECURRENT_BEHIND 8
/* Nothing is known of a draft model, so it makes this many guesses in each of its first rounds, or
 * until it misses. */
#define AUDITION_ROUNDS 4
#define AUDITION_GUESSES 4
/* With this many tokens a pass from texts, a resident copy would add none. */
#define ENOUGH_FROM_TEXTS 2.5
/* What three guesses for each of several jobs must promise. */
#define LEAST_SHARED_COPY_GAIN 1.3
/* This share of the time may go to finding out whether a drafter has begun to pay again. */
#define PROBING_SHARE 0.01
/* A copy that has lost time over this many passes is given up, and is tried again after that many,
 * which double with each failure. */
#define TRIAL_PASSES 6
#define RETRIAL_PASSES 256
#define MOST_RETRIAL_DOUBLINGS 8

void speculator_start(Speculator *speculator, snug_session *session) {
    static const DrafterOps *const drafters[DRAFTER_AUTOMATIC] = {[DRAFTER_COPY] = &copy_drafter,
                                                                  [DRAFTER_MODEL] = &model_drafter,
                                                                  [DRAFTER_HEAD] = &head_drafter};
    if (speculator->session != NULL) {
        return;
    }
    const DrafterKind kind = session->plan->speculation.kind;
    speculator->session = speculator->drafter.session = session;
    speculator->drafter.ops = drafters[kind];
    speculator->credit = INFINITY;
    speculator->audition = kind == DRAFTER_MODEL ? AUDITION_ROUNDS : 0;
    cost_curve_start(&speculator->target_cost);
    cost_curve_start(&speculator->draft_cost);
}

/* ---- Starting a round ---- */

static void follow_plan(Speculator *speculator) {
    const snug_plan *first = speculator->session->plan;
    const Runtime *runtime = session_runtime(speculator->session);
    const Plan *plan = runtime->plan;
    if (plan == speculator->costed_plan && plan->memory.runtime_bytes == speculator->costed_bytes) {
        return;
    }
    speculator->costed_plan = plan;
    speculator->costed_bytes = plan->memory.runtime_bytes;
    speculator->takes_branches = runtime_takes_branches(runtime);
    PassCost *typical = &speculator->target_cost.typical;
    *typical = pass_cost(plan, false);
    if (first->ranks > 1 && plan->request.whole->expert_count == 0) {
        typical->dense_disk = disk_seconds(first->info.streamed_bytes_per_token);
    }
    if (speculator->drafter.ops != NULL) {
        speculator->draft_cost.typical =
            speculator->drafter.ops->typical_cost(&speculator->drafter);
    }
}

/* The guesses that fit after a job's text in the context and in its share of the KV cache. */
static uint32_t room_after_text(const snug_job *job) {
    const Plan *plan = job->session->plan->plan;
    const KvCache *cache = job->sequence->cache;
    uint64_t most = size_min(MOST_GUESSES, plan->context - job->length - 1);
    if (!kv_cache_is_ample(cache)) {
        most = size_min(most, (uint64_t)job->reserved_pages * CACHE_PAGE_TOKENS - job->length);
    }
    /* Guesses must not cross the length at which LongRoPE switches its angles. */
    const uint32_t switches_after = plan->request.graph->extended_after;
    if (switches_after != 0 && job->length <= switches_after + 1) {
        most = size_min(most, size_sub(switches_after, job->length));
    }
    /* A sliding window's ring has room for one batch. */
    return (uint32_t)size_min(most, size_sub(plan->batch, job->length - job->sequence->length));
}

static uint32_t most_useful_depth(const snug_job *job) {
    const KvCache *cache = job->sequence->cache;
    if (cache->is_recurrent &&
        (!cache->can_copy || job->length - job->sequence->length > MOST_RECURRENT_BEHIND)) {
        return 0;
    }
    uint64_t most = size_min(room_after_text(job), job->session->plan->speculation.most_guesses);
    if (job->options.max_tokens >= 0) {
        most = size_min(most, (uint64_t)job->options.max_tokens - job->result.new_tokens - 1);
    }
    return (uint32_t)most;
}

static void start_round(Speculator *speculator, snug_job *const *jobs, uint32_t count) {
    Round *round = &speculator->round;
    const SpeculationChoice *choice = &speculator->session->plan->speculation;
    const Runtime *runtime = session_runtime(speculator->session);
    const PageStore *pages = &runtime->cache.store;
    round->job_count = count;
    round->text_rows = 0;
    bool can_all_guess = true;
    for (uint32_t i = 0; i < count; i++) {
        RoundJob *own = &round->jobs[i];
        own->job = jobs[i];
        own->most_depth = most_useful_depth(jobs[i]);
        own->most_slots = room_after_text(jobs[i]);
        own->evaluated = own->in_line = 0;
        own->last = jobs[i]->draft.root = jobs[i]->draft.at = (uint16_t)i;
        jobs[i]->draft.has_root = true;
        round->text_rows += jobs[i]->length - jobs[i]->sequence->length;
        can_all_guess &= own->most_depth > 0;
    }
    const uint64_t rows = size_min(runtime->plan->batch, 2 * (uint64_t)TREE_MAX_SLOTS);
    round->most_guesses = (uint32_t)size_min(
        size_min(choice->most_guesses, size_sub(runtime->plan->output_rows, count)),
        size_sub(rows, round->text_rows));
    const uint64_t least =
        size_max(choice->least_guesses, speculator->audition > 0 ? AUDITION_GUESSES : 0);
    speculator->audition -= speculator->audition > 0;
    round->least_guesses = (uint32_t)size_min(least, round->most_guesses);
    /* Each branch reads the KV cache again, and an accepted side branch is evaluated again. */
    round->branches = speculator->takes_branches &&
                      pass_waits_for_disk(&speculator->target_cost.typical) &&
                      pages->demand.wanted_bytes <= pages->room_bytes;
    round->limits = speculator->drafter.ops != NULL && can_all_guess && round->most_guesses > 0
                        ? speculator->drafter.ops->limits(&speculator->drafter)
                        : (DraftLimits){0};
    round->limits.rows = (uint32_t)size_min(round->limits.rows, round->most_guesses + count);
    round->has_stepped = false;
    round->seconds = 0;
    tree_start(&round->tree, count);
}

/* Gives up a copy for the weights that it displaces, or takes it back. The pass's own request for
 * room then plans them again. */
static void judge_copy(Speculator *speculator) {
    Tenant *target = &speculator->session->tenants[TENANT_TARGET];
    CopyTrial *trial = &speculator->trial;
    const uint64_t wait = RETRIAL_PASSES << size_min(trial->failures, MOST_RETRIAL_DOUBLINGS);
    if (target->declines_copy ? trial->passes < wait : trial->passes < TRIAL_PASSES) {
        return;
    }
    const bool has_lost = !target->declines_copy && trial->saved < 0 &&
                          speculator->session->plan->speculation.least_guesses == 0;
    if (has_lost != target->declines_copy) {
        tenant_decline_copy(target, has_lost);
        speculator->credit = INFINITY;
        speculator->favourites = (Record){0};
    }
    /* A part of what the copy has saved carries it through a bad stretch. */
    *trial = (CopyTrial){0, fmax(trial->saved / 2, 0), trial->failures + has_lost};
}

void speculator_draft(Speculator *speculator, snug_job *const *jobs, uint32_t count) {
    Round *round = &speculator->round;
    if (count > MOST_DRAFTING_JOBS) {
        return;
    }
    speculator->is_in_round = true;
    speculator->round_began = os_seconds();
    judge_copy(speculator);
    follow_plan(speculator);
    start_round(speculator, jobs, count);
    snug_error cause;
    const snug_status status = round_grow(speculator, &cause);
    uint32_t text_rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        text_rows += jobs[i]->length - jobs[i]->sequence->length;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (status != SNUG_OK) {
            job_fail(jobs[i], &cause);
        }
        /* After trouble with the KV cache, a job's text needs all of the pass. */
        if (jobs[i]->done || text_rows != round->text_rows) {
            jobs[i]->draft.has_root = speculator->is_in_round = false;
            continue;
        }
        jobs[i]->draft.guesses = tree_flatten(&round->tree, (uint16_t)i, round->jobs[i].rows);
        if (jobs[i]->draft.guesses > 0) {
            sequence_save_before_guesses(jobs[i]->sequence);
        }
    }
}

/* ---- The target's pass ---- */

uint32_t speculator_add_spans(Speculator *speculator, const snug_job *job, Span *span,
                              int32_t *tokens) {
    const Round *round = &speculator->round;
    const uint16_t *rows = round->jobs[job->draft.root].rows;
    Span *const first = span;
    for (uint32_t i = 0; i < job->draft.guesses; i++) {
        const Guess *guess = &round->tree.nodes[rows[i]];
        if (i > 0 && guess->parent != rows[i - 1]) {
            *++span = sequence_span(job->sequence, 0, 0);
            span->position = job->length + guess->depth - 1;
        }
        span->count++;
        span->outputs++;
        tokens[i] = guess->token;
    }
    return (uint32_t)(span - first);
}

/* Writing a resident copy takes a few passes' time. It can wait while texts give good guesses, or
 * while so many jobs share a pass that drafts would add little. */
static bool needs_copy(const Speculator *speculator) {
    const Round *round = &speculator->round;
    const uint32_t jobs = round->job_count;
    if (plan_streams_matrices(speculator->costed_plan) || round->least_guesses > 0) {
        return true;
    }
    const PassCost *target = &speculator->target_cost.typical;
    const double hits = COPY_ACCEPTANCE, tokens = 1 + hits * (1 + hits * (1 + hits));
    const double seconds =
        pass_seconds(target, 4 * jobs) + 3 * pass_seconds(&speculator->draft_cost.typical, jobs);
    return round->expected_tokens < ENOUGH_FROM_TEXTS * jobs &&
           (jobs == 1 || tokens * pass_seconds(target, jobs) >= LEAST_SHARED_COPY_GAIN * seconds);
}

CopyUse speculator_begin_pass(Speculator *speculator) {
    speculator->pass_began = os_seconds();
    const Runtime *runtime = session_runtime(speculator->session);
    return speculator->is_in_round && runtime->plan == speculator->costed_plan &&
                   plan_has_copy(runtime->plan) && !weight_store_has_copy(&runtime->weights) &&
                   needs_copy(speculator)
               ? COPY_WRITE
               : COPY_UNUSED;
}

/* The time that a plain pass would take for this round's jobs, without the copy. */
static double seconds_without_copy(const Speculator *speculator) {
    CostCurve plain = speculator->target_cost;
    plain.typical = pass_cost_without_copy(speculator->costed_plan);
    return cost_curve_seconds(&plain, speculator->round.job_count);
}

void speculator_end_pass(Speculator *speculator, const TokenBatch *batch) {
    if (!speculator->is_in_round) {
        return;
    }
    speculator->is_in_round = false;
    const double now = os_seconds();
    const Tenant *target = &speculator->session->tenants[TENANT_TARGET];
    const bool is_usual =
        batch->copy == COPY_UNUSED && target->runtime->plan == speculator->costed_plan;
    uint32_t rows = 0;
    for (uint32_t i = 0; i < batch->span_count; i++) {
        rows += batch->spans[i].count;
    }
    if (is_usual && speculator_is_timed(speculator)) {
        cost_curve_learn(&speculator->target_cost, rows, now - speculator->pass_began);
    }
    speculator->credit += PROBING_SHARE * cost_curve_seconds(&speculator->target_cost, rows);
    const bool is_on_trial = is_usual && plan_has_copy(speculator->costed_plan) &&
                             plan_streams_matrices(speculator->costed_plan);
    speculator->token_seconds =
        is_on_trial ? seconds_without_copy(speculator) / speculator->round.job_count : 0;
    speculator->trial.saved -= is_on_trial ? now - speculator->round_began : 0;
    speculator->trial.passes += is_on_trial || target->declines_copy;
}

/* ---- Checking the guesses ---- */

/* Every guess for a token shows how good its class is, whether or not the pass has checked it. */
static void learn_from(Speculator *speculator, snug_job *job, const Guess *parent, int32_t token) {
    const Guess *nodes = speculator->round.tree.nodes;
    for (uint16_t at = parent->first_child; at != NO_NODE; at = nodes[at].next_sibling) {
        const Guess *guess = &nodes[at];
        const bool is_hit = guess->token == token;
        if (guess->source != FROM_MODEL) {
            record_add(&job->draft.records[guess->text_odds.group], guess->text_odds.prior, is_hit);
        }
        if (parent->is_expanded) {
            record_add(&speculator->records[guess->odds.group], guess->odds.prior, is_hit);
        }
        if (at == parent->favourite) {
            record_add(&speculator->favourites, speculator->drafter.ops->acceptance, is_hit);
            speculator->audition = is_hit ? speculator->audition : 0;
        }
    }
}

uint32_t speculator_accept(Speculator *speculator, snug_job *job, int32_t token) {
    JobDraft *draft = &job->draft;
    const GuessTree *tree = &speculator->round.tree;
    speculator->trial.saved += speculator->token_seconds;
    learn_from(speculator, job, &tree->nodes[draft->at], token);
    const uint16_t child = tree_find(tree, draft->at, token);
    if (child == NO_NODE || !tree->nodes[child].is_chosen) {
        return 0;
    }
    const Guess *guess = &tree->nodes[child];
    draft->at = child;
    draft->cached += guess->stays_cached && draft->cached + 1 == guess->depth;
    job->result.accepted_tokens++;
    job->result.accepted_prediction_tokens += guess->source == FROM_PREDICTION;
    job->result.rejected_prediction_tokens -= guess->source == FROM_PREDICTION;
    return guess->row;
}

void speculator_settle(Speculator *speculator, snug_job *job, uint32_t text_length) {
    JobDraft *draft = &job->draft;
    const Round *round = &speculator->round;
    for (uint32_t i = 0; i < draft->guesses; i++) {
        const Guess *guess = &round->tree.nodes[round->jobs[draft->root].rows[i]];
        job->result.rejected_prediction_tokens += guess->source == FROM_PREDICTION;
    }
    job->result.drafted_tokens += draft->guesses;
    if (job->sequence->length > text_length + draft->cached) {
        runtime_take_back(session_runtime(speculator->session), job->sequence,
                          text_length + draft->cached);
    }
    draft->guesses = draft->cached = 0;
    draft->has_root = false;
}

void speculator_remember(Speculator *speculator, const snug_job *job) {
    if (job->sequence->owner.private_job == 0 && job->result.new_tokens > 1) {
        history_add(&speculator->history, job->sequence->owner.scope,
                    (Tokens){job->sequence->tokens, job->length}, job->result.new_tokens);
    }
}
