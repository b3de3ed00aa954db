#include "engine/speculation/choice.h"

#include "engine/planning.h"
#include "engine/speculation/round.h"
#include "plan/host/copy.h"
#include "plan/host/state.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

/* What a draft model and a cluster always get. Devices build a graph for each shape of a pass, and
 * a recurrent model keeps inputs for each guess, so they get no more unless asked. */
#define FEW_GUESSES 7
#define RESIDENT_GUESSES 31
/* A draft model serves this many jobs at once, and evaluates this many guesses in a step. */
#define DRAFT_MODEL_SEQUENCES 8
#define DRAFT_MODEL_ROWS 24
/* Room for guesses may cost a text without any hit this share of its speed: less where only texts
 * are matched, since then most have few. */
#define SUFFIX_SLOWDOWN 0.015
#define DRAFTER_SLOWDOWN 0.06
/* A copy must promise this gain, an answer long enough to pay for making it, and have weights that
 * no CPU's cache holds. */
#define LEAST_COPY_GAIN 1.15
#define LEAST_COPY_TOKENS 16
#define LEAST_COPY_BYTES (16 * MIB)
/* A head must promise this gain. Its guesses are seldom right for longer than this. */
#define LEAST_HEAD_GAIN 1.1
#define HEAD_GUESSES 15
/* The draft model that a plan suggests is this many times smaller than the model. */
#define SUGGESTED_DRAFT_DIVISOR 12

static const char *const kind_names[] = {
    [DRAFTER_NONE] = "none",   [DRAFTER_SUFFIX] = "suffix", [DRAFTER_COPY] = "copy",
    [DRAFTER_MODEL] = "model", [DRAFTER_HEAD] = "head",     [DRAFTER_AUTOMATIC] = "auto"};

/* Sets the room for guesses in a request that has room for `before` of them. */
static void request_guesses(snug_plan *plan, PlanRequest *request, uint32_t before,
                            uint32_t guesses) {
    if (before == 0 && guesses > 0) {
        request->held_bytes = size_add(request->held_bytes, speculator_bytes());
        request->snapshots += state_is_recurrent(plan->model->graph);
    }
    request->output_rows = (uint32_t)size_max(request->output_rows, request->sequences + guesses);
    request->rewind_rows = guesses;
    if (plan->cotenant != NULL) {
        PlanRequest *draft = &plan->cotenant->inputs.request;
        /* Without a disk, each sequence would need room for a whole context. */
        draft->sequences = request->spill_folder != NULL
                               ? (uint32_t)size_min(request->sequences, DRAFT_MODEL_SEQUENCES)
                               : 1;
        draft->output_rows = draft->sequences + (uint32_t)size_min(guesses / 4, DRAFT_MODEL_ROWS);
    }
}

static snug_status read_kind(const snug_plan_options *options, DrafterKind *kind,
                             snug_error *error) {
    const char *name = options->drafter != NULL ? options->drafter : "auto";
    for (*kind = 0; strcasecmp(kind_names[*kind], name) != 0;) {
        if (++*kind == COUNT_OF(kind_names)) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "there is no drafter '%s'. Use auto, none, suffix, copy, head or model",
                        name);
        }
    }
    if (options->draft_model != NULL && options->draft_model->lone_head != NULL) {
        return *kind == DRAFTER_AUTOMATIC || *kind == DRAFTER_HEAD
                   ? SNUG_OK
                   : FAIL(error, SNUG_BAD_USAGE, "the drafter '%s' leaves the %s unused", name,
                          options->draft_model->lone_head);
    }
    if (options->draft_model != NULL && *kind == DRAFTER_AUTOMATIC) {
        *kind = DRAFTER_MODEL;
    }
    if ((options->draft_model != NULL) != (*kind == DRAFTER_MODEL)) {
        return FAIL(error, SNUG_BAD_USAGE, "the drafter '%s' %s", name,
                    *kind == DRAFTER_MODEL ? "needs a draft model. Name one with -md"
                                           : "leaves the draft model unused");
    }
    return SNUG_OK;
}

static snug_status find_head(snug_plan *plan, const snug_model *named, snug_error *error) {
    SpeculationChoice *choice = &plan->speculation;
    const snug_model *model = plan->model;
    if (named == NULL || named->lone_head == NULL) {
        choice->head = model->head.graph != NULL ? &model->head : NULL;
        return choice->head != NULL || choice->asked != DRAFTER_HEAD ? SNUG_OK
               : model->no_head.message[0] != '\0'
                   ? FAIL(error, SNUG_BAD_MODEL, "%s", model->no_head.message)
                   : FAIL(error, SNUG_BAD_USAGE,
                          "%s has no drafting head. Name one with -md, or leave out --drafter",
                          model->checkpoint->path);
    }
    const uint64_t before = atomic_load(&model->ledger->used);
    TRY(draft_head_attach(model->ledger, model->checkpoint, named->checkpoint, &choice->named_head,
                          error));
    choice->head = &choice->named_head;
    /* In an engine, the models' own leases hold these bytes. */
    if (model->engine == NULL) {
        const uint64_t bytes =
            named->opened_bytes + size_sub(atomic_load(&model->ledger->used), before);
        plan->inputs.request.held_bytes += bytes;
        plan->inputs.request.earlier_peak += atomic_load(&named->ledger->peak);
    }
    return SNUG_OK;
}

snug_status speculation_prepare(snug_plan *plan, const snug_plan_options *options,
                                snug_error *error) {
    SpeculationChoice *choice = &plan->speculation;
    TRY(read_kind(options, &choice->asked, error));
    TRY(find_head(plan, options->draft_model, error));
    const uint32_t most = options->draft_tokens, least = options->least_draft_tokens;
    if (size_max(most, least) > MOST_GUESSES) {
        return FAIL(error, SNUG_BAD_USAGE, "a draft of %u tokens is too long; the limit is %d",
                    (uint32_t)size_max(most, least), MOST_GUESSES);
    }
    if (most != 0 && least > most) {
        return FAIL(error, SNUG_BAD_USAGE, "a draft cannot have at least %u tokens and at most %u",
                    least, most);
    }
    if (choice->asked == DRAFTER_NONE ||
        (options->all_logits && choice->asked == DRAFTER_AUTOMATIC)) {
        choice->asked = DRAFTER_NONE;
        return SNUG_OK;
    }
    /* The ranks of a cluster must agree on the guesses before any of them plans. */
    choice->has_fixed_guesses = most != 0 || plan->ranks > 1;
    const bool is_asked = choice->asked != DRAFTER_AUTOMATIC || least != 0 || plan->ranks > 1;
    choice->least_guesses = least;
    choice->most_guesses = most != 0 ? most : is_asked ? (uint32_t)size_max(least, FEW_GUESSES) : 0;
    choice->kind = choice->asked == DRAFTER_MODEL ? DRAFTER_MODEL
                   : choice->most_guesses > 0     ? DRAFTER_SUFFIX
                                                  : DRAFTER_NONE;
    request_guesses(plan, &plan->inputs.request, 0, choice->most_guesses);
    return SNUG_OK;
}

/* ---- Trying plans ---- */

/* A plan with more room for speculation than `plan->plan`, and the inputs that gave it. */
typedef struct Trial {
    PlanInputs inputs;
    Plan *plan;
    uint32_t guesses;
} Trial;

static double plain_speed(const Plan *plan) {
    const PassCost cost = pass_cost(plan, false);
    return expected_speed(&cost, NULL, 0, 0);
}

static uint32_t usable_guesses(const Plan *plan, uint32_t guesses) {
    return (uint32_t)size_min(guesses, plan->output_rows - 1);
}

static double copy_speed(const Plan *plan, uint32_t guesses) {
    const PassCost target = pass_cost(plan, false), draft = pass_cost(plan, true);
    return expected_speed(&target, &draft, COPY_ACCEPTANCE, usable_guesses(plan, guesses));
}

static double head_speed(const Plan *plan, uint32_t guesses) {
    const PassCost target = pass_cost(plan, false), draft = head_step_cost(plan);
    return expected_speed(&target, &draft, HEAD_ACCEPTANCE, usable_guesses(plan, guesses));
}

static bool keeps_devices(const Plan *made, const Plan *base) {
    return plan_uses_devices(made) == plan_uses_devices(base) &&
           made->request.graph->op_count == base->request.graph->op_count;
}

/* Plans for the same context. `trial->plan` is NULL if that does not fit as well as the plan does.
 */
static snug_status try_plan(snug_plan *plan, uint32_t guesses, DrafterKind kind, Trial *trial,
                            snug_error *error) {
    const Plan *base = plan->plan;
    const bool with_copy = kind == DRAFTER_COPY, with_head = kind == DRAFTER_HEAD;
    PlanInputs inputs = plan->inputs;
    request_guesses(plan, &inputs.request, plan->speculation.most_guesses, guesses);
    inputs.request.wants_copy = with_copy;
    *trial = (Trial){.inputs = inputs, .guesses = guesses};
    if (with_head) {
        inputs.request.graph = plan->speculation.head->graph;
        inputs.devices = NULL;
    }
    inputs.request.skips_limits = true;
    inputs.request.context = base->context;
    if (inputs.request.batch == 0) {
        inputs.request.batch = (uint32_t)size_max(base->batch, inputs.request.sequences + guesses);
    }
    TRY(planning_make(plan, &inputs, &trial->plan, error));
    trial->inputs.machine = inputs.machine;
    trial->inputs.request.budget_bytes = inputs.request.budget_bytes;
    const Plan *made = trial->plan;
    const bool is_as_good =
        made->fits && usable_guesses(made, guesses) > 0 &&
        made->minimum_bytes <= size_max(inputs.machine.budget_bytes, base->memory.peak_bytes) &&
        (made->streamed_bytes_per_token == 0 || base->streamed_bytes_per_token > 0 || with_head) &&
        (with_head ? plan_holds_head(made) : keeps_devices(made, base)) &&
        with_copy == plan_has_copy(made);
    if (!is_as_good) {
        plan_free(trial->plan);
        trial->plan = NULL;
    }
    return SNUG_OK;
}

static uint32_t most_useful_guesses(const snug_plan *plan) {
    const PassCost cost = pass_cost(plan->plan, false);
    const bool takes_few = plan_uses_devices(plan->plan) || state_is_recurrent(plan->model->graph);
    const uint32_t most = plan->speculation.has_fixed_guesses ? 0
                          : plan_streams_matrices(plan->plan) && pass_waits_for_disk(&cost)
                              ? (takes_few ? RESIDENT_GUESSES : MOST_GUESSES)
                              : (takes_few ? FEW_GUESSES : RESIDENT_GUESSES);
    return (uint32_t)size_max(most, plan->speculation.most_guesses);
}

/* Finds the most guesses whose memory slows a plain pass by at most `slowdown`. */
static snug_status find_guesses(snug_plan *plan, uint32_t most, bool with_copy, double slowdown,
                                Trial *trial, snug_error *error) {
    const uint32_t had = plan->speculation.most_guesses;
    const double least_speed = plain_speed(plan->plan) * (1 - slowdown);
    for (uint32_t guesses = most; guesses > 0 && guesses >= had + !with_copy; guesses /= 2) {
        TRY(try_plan(plan, guesses, with_copy ? DRAFTER_COPY : DRAFTER_SUFFIX, trial, error));
        if (trial->plan != NULL) {
            const PassCost cost = pass_cost_without_copy(trial->plan);
            if (expected_speed(&cost, NULL, 0, 0) >= least_speed ||
                (with_copy && guesses / 2 < size_max(had, FEW_GUESSES))) {
                return SNUG_OK;
            }
            plan_free(trial->plan);
        }
    }
    trial->plan = NULL;
    return SNUG_OK;
}

static bool may_copy(const snug_plan *plan) {
    const PlanRequest *request = &plan->inputs.request;
    const DrafterKind asked = plan->speculation.asked;
    const uint64_t bytes = copy_least_bytes(request->graph);
    const uint64_t room = size_sub(plan->plan->context, request->prompt_tokens);
    const bool is_long =
        size_min(request->new_tokens != 0 ? request->new_tokens : room, room) >= LEAST_COPY_TOKENS;
    return bytes > 0 && plan->ranks == 1 && !plan_uses_devices(plan->plan) &&
           (asked == DRAFTER_COPY ||
            (asked == DRAFTER_AUTOMATIC && is_long && bytes >= LEAST_COPY_BYTES));
}

static void adopt(snug_plan *plan, Trial *trial, DrafterKind kind) {
    Plan *base = plan->plan, *chosen = trial->plan;
    /* The room for guesses is optional, so the reported limits stay those without it. */
    chosen->minimum_bytes = base->minimum_bytes;
    chosen->resident_bytes = base->resident_bytes;
    chosen->largest_context = base->largest_context;
    chosen->largest_resident_context = base->largest_resident_context;
    plan_free(base);
    plan->plan = chosen;
    plan->inputs = trial->inputs;
    plan->speculation.most_guesses = trial->guesses;
    plan->speculation.kind = kind;
}

static bool may_use_head(const snug_plan *plan) {
    const SpeculationChoice *choice = &plan->speculation;
    return choice->head != NULL && plan->ranks == 1 && !plan_uses_devices(plan->plan) &&
           (choice->asked == DRAFTER_HEAD || choice->asked == DRAFTER_AUTOMATIC);
}

/* Takes the head if it fits, and if it was asked for or promises more than `rival_speed`. */
static snug_status choose_head(snug_plan *plan, double rival_speed, snug_error *error) {
    const SpeculationChoice *choice = &plan->speculation;
    const bool is_asked = choice->asked == DRAFTER_HEAD || choice->head == &choice->named_head;
    const uint32_t most =
        choice->has_fixed_guesses
            ? choice->most_guesses
            : (uint32_t)size_max(choice->most_guesses,
                                 size_min(most_useful_guesses(plan), HEAD_GUESSES));
    Trial trial = {.plan = NULL};
    for (uint32_t guesses = most;
         may_use_head(plan) && trial.plan == NULL && guesses >= size_max(choice->most_guesses, 1);
         guesses /= 2) {
        TRY(try_plan(plan, guesses, DRAFTER_HEAD, &trial, error));
    }
    if (trial.plan != NULL && (is_asked || head_speed(trial.plan, trial.guesses) > rival_speed)) {
        adopt(plan, &trial, DRAFTER_HEAD);
        return SNUG_OK;
    }
    plan_free(trial.plan);
    if (choice->asked != DRAFTER_HEAD) {
        return SNUG_OK;
    }
    const char *name = choice->head->graph->draft_head.name;
    return may_use_head(plan)
               ? FAIL(error, SNUG_NO_FIT,
                      "the budget has no room for the %s and the output matrix. Raise --mem, or "
                      "leave out --drafter",
                      name)
               : FAIL(error, SNUG_BAD_USAGE,
                      "the %s drafts only in one process on the CPU. Leave out --drafter", name);
}

snug_status speculation_choose(snug_plan *plan, snug_error *error) {
    SpeculationChoice *choice = &plan->speculation;
    if (choice->asked == DRAFTER_NONE || !plan->plan->fits) {
        return SNUG_OK;
    }
    const uint32_t most = most_useful_guesses(plan);
    Trial trial = {.plan = NULL};
    if (may_copy(plan)) {
        /* The copy's own room makes a streamed pass wait for the disk. */
        const bool streams = plan_streams_matrices(plan->plan) && most == RESIDENT_GUESSES &&
                             !choice->has_fixed_guesses && !state_is_recurrent(plan->model->graph);
        TRY(find_guesses(plan, streams ? MOST_GUESSES : most, true, DRAFTER_SLOWDOWN, &trial,
                         error));
    }
    const double rival_speed = fmax(LEAST_HEAD_GAIN * plain_speed(plan->plan),
                                    trial.plan != NULL ? copy_speed(trial.plan, trial.guesses) : 0);
    const snug_status status = choose_head(plan, rival_speed, error);
    if (status != SNUG_OK || choice->kind == DRAFTER_HEAD) {
        plan_free(trial.plan);
        return status;
    }
    if (trial.plan != NULL &&
        (choice->asked == DRAFTER_COPY ||
         copy_speed(trial.plan, trial.guesses) >= LEAST_COPY_GAIN * plain_speed(plan->plan))) {
        adopt(plan, &trial, DRAFTER_COPY);
        return SNUG_OK;
    }
    plan_free(trial.plan);
    if (choice->asked == DRAFTER_COPY && !may_copy(plan)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a 4-bit copy needs a model of 8 bits or more without experts, in one "
                    "process on the CPU. Leave out --drafter");
    }
    const bool has_model = choice->kind == DRAFTER_MODEL;
    TRY(find_guesses(plan, most, false, has_model ? DRAFTER_SLOWDOWN : SUFFIX_SLOWDOWN, &trial,
                     error));
    if (trial.plan != NULL) {
        adopt(plan, &trial, has_model ? DRAFTER_MODEL : DRAFTER_SUFFIX);
    } else {
        request_guesses(plan, &plan->inputs.request, choice->most_guesses, choice->most_guesses);
    }
    return SNUG_OK;
}

/* ---- Describing the choice ---- */

static void advise(snug_plan *plan) {
    const Plan *chosen = plan->plan;
    snug_error *advice = &plan->speculation.advice;
    const PassCost target = pass_cost(chosen, false);
    const double share = 1.0 / SUGGESTED_DRAFT_DIVISOR;
    const PassCost small = {.fixed = target.fixed,
                            .per_row = target.per_row * share,
                            .dense_memory = (target.dense_memory + target.sparse_memory) * share,
                            .sparse_share = 1};
    const double gain =
        expected_speed(&target, &small, MODEL_ACCEPTANCE, RESIDENT_GUESSES) / plain_speed(chosen);
    const uint64_t copy = may_copy(plan) ? copy_least_bytes(chosen->request.graph) : 0;
    const uint64_t budget = chosen->streamed_bytes_per_token > 0 ? chosen->minimum_bytes + copy / 4
                                                                 : chosen->resident_bytes;
    const DraftHead *head =
        plan->speculation.asked == DRAFTER_AUTOMATIC ? plan->speculation.head : NULL;
    if (head != NULL && target.sparse_disk == 0) {
        error_set(advice, SNUG_OK, "the %s is not used, since it %s", head->graph->draft_head.name,
                  may_use_head(plan) ? "does not fit the budget or would not pay"
                                     : "drafts only in one process on the CPU");
    } else if (copy > 0 && budget + copy > plan->info.budget_bytes) {
        error_set(advice, SNUG_OK, "from about --mem %" PRIu64 "M, a 4-bit copy would draft",
                  size_div_up(budget + copy, MIB));
    } else if (gain >= LEAST_COPY_GAIN) {
        error_set(advice, SNUG_OK,
                  "a model of the same family with about a twelfth of the weights, as -md, might "
                  "decode %.1f times as fast",
                  gain);
    } else if (target.sparse_disk > 0) {
        error_set(advice, SNUG_OK,
                  "no draft would help, since each guess reads more from the disk");
    }
}

void speculation_describe(snug_plan *plan) {
    SpeculationChoice *choice = &plan->speculation;
    snug_plan_info *info = &plan->info;
    choice->advice.message[0] = '\0';
    if (plan->plan->fits && choice->asked != DRAFTER_NONE && choice->kind <= DRAFTER_SUFFIX) {
        advise(plan);
    }
    info->drafter = kind_names[choice->kind];
    info->draft_tokens = usable_guesses(plan->plan, choice->most_guesses);
    info->draft_bytes = plan->plan->memory.regions[REGION_COPY] +
                        head_weight_bytes(plan->plan->request.graph) +
                        (plan->cotenant != NULL ? plan->cotenant->plan->memory.use.weights : 0);
    info->draft_note = choice->advice.message[0] != '\0' ? choice->advice.message : NULL;
}
