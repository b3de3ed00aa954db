/* What the files of the speculator share. proposals.c adds guesses to the trees, growth.c decides
 * how far they grow and which are checked, and speculator.c runs the rounds and learns from them.
 */
#ifndef SNUG_ENGINE_SPECULATION_ROUND_H
#define SNUG_ENGINE_SPECULATION_ROUND_H

#include "engine/session.h"
#include "engine/speculation/drafter.h"
#include "engine/speculation/suffix.h"

/* One job in a round. */
typedef struct RoundJob {
    snug_job *job;
    uint32_t most_depth; /* the longest path of guesses that is of use */
    uint32_t most_slots; /* the guesses that a drafter's KV cache has room for */
    uint32_t evaluated;  /* by the drafter */
    uint32_t in_line;    /* the first so many of those follow each other from the text */
    uint16_t last;       /* the node that it evaluated last */
    int32_t guesses[TREE_MAX_SLOTS]; /* by slot */
    uint16_t rows[MOST_GUESSES];     /* the chosen nodes, as the target's pass has them */
} RoundJob;

typedef struct Round {
    RoundJob jobs[MOST_DRAFTING_JOBS];
    uint32_t job_count;
    uint32_t text_rows;                   /* what the pass has without any guess */
    uint32_t least_guesses, most_guesses; /* of all jobs together */
    bool branches;                        /* the target may check more than one path for a job */
    DraftLimits limits;
    bool has_stepped;
    double seconds; /* the draft steps so far, as estimated */
    double expected_tokens;
    GuessTree tree;
} Round;

/* Whether a low-bit copy that takes the place of streamed weights is worth it. */
typedef struct CopyTrial {
    uint32_t passes; /* in the present trial, or since the copy was given up */
    double saved;    /* seconds, against plain decoding without the copy */
    uint32_t failures;
} CopyTrial;

struct Speculator {
    snug_session *session;
    Drafter drafter;
    CostCurve target_cost, draft_cost;
    const Plan *costed_plan; /* what the curves' typical costs are for, with `costed_bytes` */
    uint64_t costed_bytes;
    bool takes_branches;
    Record records[MODEL_CLASSES];
    Record favourites; /* of the drafter's first choices */
    double credit;     /* seconds that may go to a draft step which does not seem to pay */
    uint32_t audition; /* the rounds in which the drafter guesses, whatever it promises */
    CopyTrial trial;
    double token_seconds; /* what each token of this round saves in that trial */
    bool is_in_round;
    double round_began, pass_began;
    Round round;
    AnswerHistory history;
};

static inline uint64_t speculator_bytes(void) {
    return ledger_cost(sizeof(Speculator));
}

/* Whether measured times may steer. A device rounds by the shape of a pass, so there they would
 * make a seed's text differ from run to run. */
static inline bool speculator_is_timed(const Speculator *speculator) {
    const snug_plan *plan = speculator->session->plan;
    return plan->ranks > 1 ? !plan->ranks_use_devices : !plan_uses_devices(plan->plan);
}

/* Adds a chain of guesses under a node without children: what a schema forces, or else what
 * followed the same tokens before. */
void propose_from_text(Speculator *speculator, uint16_t node);
/* Adds or rates again the children of a node, from the drafter's logits for it. */
void propose_from_logits(Speculator *speculator, uint16_t node, const float *logits);

/* Grows the round's trees, and marks the guesses to check. A failure is the drafter's. */
snug_status round_grow(Speculator *speculator, snug_error *error);

#endif
