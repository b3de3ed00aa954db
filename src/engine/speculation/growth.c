/* Decides how deep and how wide a round's trees grow. The aim is the round's tokens a second: a
 * draft step or a row in the target's pass is taken if it adds tokens faster than that. */
#include "engine/speculation/round.h"

#include "os/thread.h"

#include <math.h>

/* More rows than this in one draft step are bound by arithmetic, so two steps do as well. */
#define MOST_STEP_ROWS 32
/* A drafter that has fallen further behind a text invests in it, which no one round pays for. */
#define MOST_CHARGED_TEXT_ROWS 1

/* The best guesses to check, of those that the trees have now. */
typedef struct Selection {
    uint32_t guesses; /* the first so many in the order of chance */
    double rate;      /* the round's expected tokens a second */
    double bar;       /* the chance that a further guess must exceed to be of use */
} Selection;

static Selection select_guesses(const Speculator *speculator) {
    const Round *round = &speculator->round;
    const GuessTree *tree = &round->tree;
    const CostCurve *cost = &speculator->target_cost;
    double tokens = round->job_count, seconds = cost_curve_seconds(cost, round->text_rows);
    Selection best = {0, tokens / (round->seconds + seconds), 0};
    double last_chance = 0, best_seconds = seconds;
    for (uint32_t count = 1; count <= round->most_guesses && tree->roots + count <= tree->count;
         count++) {
        const double chance = tree->nodes[tree->order[tree->roots + count - 1]].chance;
        if (chance < 0) {
            break;
        }
        tokens += chance;
        /* Noise must not make a row look free. */
        seconds = fmax(seconds * 1.001, cost_curve_seconds(cost, round->text_rows + count));
        const double rate = tokens / (round->seconds + seconds);
        if (rate > best.rate || count <= round->least_guesses) {
            best = (Selection){count, rate, 0};
            last_chance = chance;
            best_seconds = seconds;
        }
    }
    const double more =
        cost_curve_seconds(cost, round->text_rows + best.guesses + 1) - best_seconds;
    best.bar = best.guesses == round->most_guesses ? last_chance : fmax(best.rate * more, 0);
    return best;
}

/* The tokens that evaluating a node is expected to add. */
static double expansion_gain(const Speculator *speculator, uint16_t node, double bar) {
    const GuessTree *tree = &speculator->round.tree;
    const Guess *guess = &tree->nodes[node];
    const double hits =
        record_correct(&speculator->favourites, speculator->drafter.ops->acceptance);
    if (guess->is_expanded) {
        return 0;
    }
    if (guess->first_child == NO_NODE) {
        return fmax(guess->chance * hits - bar, 0);
    }
    /* A guess from a text is there. If it is wrong, the right one also saves what follows. */
    const double known = tree->nodes[guess->first_child].odds.value;
    const double replaced = guess->chance * (hits - known) * (1 + hits);
    const double beside = speculator->round.branches ? guess->chance * (1 - known) * hits : 0;
    return fmax(fmax(replaced - (guess->chance * known > bar ? 0 : bar), beside - bar), 0);
}

/* The nodes that one draft step evaluates, each after its parent. */
typedef struct StepChoice {
    uint16_t nodes[MOST_DRAFTING_JOBS + MOST_STEP_ROWS];
    uint32_t count;
    uint32_t extra_rows; /* of text, beyond one for each job */
} StepChoice;

/* Lists the nodes that the drafter could evaluate next, the likeliest first. */
static StepChoice list_candidates(const Round *round) {
    const GuessTree *tree = &round->tree;
    StepChoice step = {.count = 0};
    uint16_t last[MOST_DRAFTING_JOBS];
    uint32_t slots[MOST_DRAFTING_JOBS];
    bool is_listed[TREE_MAX_NODES] = {false};
    for (uint32_t i = 0; i < round->job_count; i++) {
        last[i] = round->jobs[i].last;
        slots[i] = round->jobs[i].evaluated;
        step.nodes[step.count] = (uint16_t)i;
        step.count += !round->has_stepped;
    }
    const uint64_t most = !round->has_stepped && round->limits.starts_alone
                              ? 0
                              : size_min(round->limits.rows, step.count + MOST_STEP_ROWS);
    for (uint32_t i = tree->roots; i < tree->count && step.count < most; i++) {
        const uint16_t node = tree->order[i];
        const Guess *guess = &tree->nodes[node];
        const RoundJob *own = &round->jobs[guess->job];
        const bool has_parent = round->limits.branches
                                    ? guess->depth == 1 || is_listed[guess->parent] ||
                                          tree->nodes[guess->parent].slot != NO_NODE
                                    : guess->parent == last[guess->job];
        const uint32_t chain = round->limits.chain_guesses;
        const bool is_taken = chain == 0 || (!is_listed[guess->parent] && guess->depth <= chain);
        if (guess->chance >= 0 && guess->slot == NO_NODE && has_parent && is_taken &&
            guess->depth < own->most_depth && slots[guess->job] < own->most_slots) {
            step.nodes[step.count++] = last[guess->job] = node;
            slots[guess->job]++;
            is_listed[node] = true;
        }
    }
    return step;
}

static DraftSpan draft_span(const RoundJob *own) {
    return (DraftSpan){own->job->sequence, own->job->length, own->evaluated, own->guesses, 0};
}

static uint32_t expanded_nodes(const GuessTree *tree) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < tree->count; i++) {
        count += tree->nodes[i].is_expanded && tree->nodes[i].chance >= 0;
    }
    return count;
}

/* Returns a step without nodes if none pays. */
static StepChoice choose_step(const Speculator *speculator, Selection now) {
    const Round *round = &speculator->round;
    const Drafter *drafter = &speculator->drafter;
    StepChoice step = list_candidates(round);
    const uint32_t least = round->has_stepped ? 1 : round->job_count;
    for (uint32_t i = 0; !round->has_stepped && i < round->job_count; i++) {
        const DraftSpan span = draft_span(&round->jobs[i]);
        step.extra_rows += drafter->ops->text_rows(drafter, &span) - 1;
    }
    const uint32_t charged = (uint32_t)size_min(step.extra_rows, MOST_CHARGED_TEXT_ROWS);
    const bool is_probe =
        !round->has_stepped &&
        speculator->credit >= cost_curve_seconds(&speculator->draft_cost, least + step.extra_rows);
    const bool is_forced = is_probe || expanded_nodes(&round->tree) < round->least_guesses;
    double gain = 0, best_surplus = is_forced ? -INFINITY : 0;
    uint32_t best = 0;
    for (uint32_t count = 1; count <= step.count; count++) {
        gain += expansion_gain(speculator, step.nodes[count - 1], now.bar);
        const double surplus =
            gain - now.rate * cost_curve_seconds(&speculator->draft_cost, count + charged);
        if (count >= least && surplus > best_surplus) {
            best_surplus = surplus;
            best = count;
        }
    }
    step.count = best;
    return step;
}

/* Gives the step's guesses their slots, job by job, and puts `choice` in the order of the logits.
 */
static DraftStep lay_out_step(Round *round, StepChoice *choice, DraftSpan *spans, TreeRow *masks) {
    const StepChoice given = *choice;
    uint32_t rows = 0, mask_count = 0;
    bool has_branches = false;
    for (uint32_t i = 0; i < round->job_count; i++) {
        RoundJob *own = &round->jobs[i];
        spans[i] = draft_span(own);
        for (const uint16_t *node = given.nodes; node < given.nodes + given.count; node++) {
            Guess *guess = &round->tree.nodes[*node];
            if (guess->job == i) {
                choice->nodes[rows++] = *node;
            }
            if (guess->job == i && guess->depth > 0) {
                own->in_line += own->in_line == own->evaluated && guess->parent == own->last;
                own->guesses[own->evaluated] = guess->token;
                guess->slot = (uint16_t)own->evaluated++;
                own->last = *node;
                masks[mask_count++] = tree_row(&round->tree, *node, own->job->length);
                spans[i].count++;
            }
        }
        has_branches |= own->in_line < own->evaluated;
    }
    return (DraftStep){spans, round->job_count, !round->has_stepped, has_branches ? masks : NULL};
}

/* Continues each job's likeliest path from a text, if the drafter has just led it somewhere new. */
static void extend_best_paths(Speculator *speculator) {
    const GuessTree *tree = &speculator->round.tree;
    for (uint32_t root = 0; root < tree->roots; root++) {
        uint16_t tip = (uint16_t)root;
        while (tree->nodes[tip].first_child != NO_NODE) {
            tip = tree_best_child(tree, tip);
        }
        if (tree->nodes[tip].source == FROM_MODEL && !tree->nodes[tip].is_expanded) {
            propose_from_text(speculator, tip);
        }
    }
}

/* `*has_logits` is false if the drafter gave up. */
static snug_status take_step(Speculator *speculator, StepChoice *choice, bool *has_logits,
                             snug_error *error) {
    Round *round = &speculator->round;
    DraftSpan spans[MOST_DRAFTING_JOBS];
    TreeRow masks[COUNT_OF(choice->nodes)];
    const DraftStep step = lay_out_step(round, choice, spans, masks);
    const double began = os_seconds();
    const float *logits = NULL;
    round->has_stepped = true;
    TRY(speculator->drafter.ops->step(&speculator->drafter, &step, &logits, error));
    *has_logits = logits != NULL;
    for (uint64_t i = 0; logits != NULL && i < choice->count; i++) {
        propose_from_logits(speculator, choice->nodes[i], logits + i * round->limits.vocabulary);
    }
    if (logits != NULL) {
        tree_rank(&round->tree, round->branches);
        extend_best_paths(speculator);
    } else {
        /* A drafter that cannot go on is tried again only as a probe. */
        record_add(&speculator->favourites, speculator->drafter.ops->acceptance, false);
    }
    if (logits != NULL && choice->extra_rows <= MOST_STEP_ROWS && speculator_is_timed(speculator)) {
        cost_curve_learn(&speculator->draft_cost, choice->count + choice->extra_rows,
                         os_seconds() - began);
    }
    const uint32_t charged = (uint32_t)size_min(choice->extra_rows, MOST_CHARGED_TEXT_ROWS);
    round->seconds += cost_curve_seconds(&speculator->draft_cost, choice->count + charged);
    speculator->credit = 0;
    return SNUG_OK;
}

static void end_drafting(Speculator *speculator) {
    const Round *round = &speculator->round;
    DraftSpan spans[MOST_DRAFTING_JOBS];
    for (uint32_t i = 0; i < round->job_count; i++) {
        spans[i] = draft_span(&round->jobs[i]);
        spans[i].evaluated = round->jobs[i].in_line;
    }
    speculator->drafter.ops->end(&speculator->drafter, spans, round->job_count);
}

snug_status round_grow(Speculator *speculator, snug_error *error) {
    Round *round = &speculator->round;
    GuessTree *tree = &round->tree;
    for (uint32_t root = 0; root < tree->roots; root++) {
        propose_from_text(speculator, (uint16_t)root);
    }
    snug_status status = SNUG_OK;
    bool can_step = round->job_count <= size_min(round->limits.jobs, round->limits.rows);
    Selection selection;
    for (;;) {
        tree_rank(tree, round->branches);
        selection = select_guesses(speculator);
        StepChoice step = can_step && status == SNUG_OK ? choose_step(speculator, selection)
                                                        : (StepChoice){.count = 0};
        if (step.count == 0) {
            break;
        }
        status = take_step(speculator, &step, &can_step, error);
    }
    if (round->has_stepped) {
        end_drafting(speculator);
    } else if (can_step) {
        /* An idle drafter gives no evidence, so what has stopped it must fade. */
        record_fade(&speculator->favourites);
        cost_curve_fade(&speculator->draft_cost, &speculator->target_cost);
    }
    round->expected_tokens = round->job_count;
    for (uint32_t i = 0; i < selection.guesses; i++) {
        Guess *guess = &tree->nodes[tree->order[tree->roots + i]];
        guess->is_chosen = true;
        round->expected_tokens += guess->chance;
    }
    return status;
}
