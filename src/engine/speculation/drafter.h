/* The interface of the drafters that compute logits: a low-bit copy, a draft model or a head. The
 * speculator samples from those logits, and decides what to evaluate next. */
#ifndef SNUG_ENGINE_SPECULATION_DRAFTER_H
#define SNUG_ENGINE_SPECULATION_DRAFTER_H

#include "engine/speculation/tree.h"
#include "engine/tenant.h"
#include "plan/speed.h"

/* One job's part of a draft step. */
typedef struct DraftSpan {
    Sequence *target;       /* its `tokens` hold the job's text */
    uint32_t text_length;   /* the target has not evaluated at least the last of these tokens */
    uint32_t evaluated;     /* the guesses that earlier steps of this round took */
    const int32_t *guesses; /* those, and then this step's. Without a tree each follows the last */
    uint32_t count;         /* this step's guesses; may be 0 */
} DraftSpan;

typedef struct DraftStep {
    const DraftSpan *spans; /* the same jobs in every step of a round */
    uint32_t span_count;
    bool is_first;       /* each span has a row of logits for its text, before its guesses' rows */
    const TreeRow *tree; /* for each of this step's guesses; NULL while no job's guesses branch */
} DraftStep;

/* What a drafter can do in the next round. */
typedef struct DraftLimits {
    uint32_t jobs;          /* 0 if it cannot draft now */
    uint32_t rows;          /* of logits in one step */
    uint32_t vocabulary;    /* the width of a row of logits */
    bool branches;          /* it takes a `tree` */
    bool starts_alone;      /* the first step takes no guesses */
    uint32_t chain_guesses; /* unless 0: a step takes one guess of a job, and a round this many */
} DraftLimits;

typedef struct Drafter Drafter;

typedef struct DrafterOps {
    float acceptance; /* the share of its first choices that are taken to be right at first */
    float blur;       /* how far its logits typically are from the target's */
    DraftLimits (*limits)(const Drafter *drafter);
    PassCost (*typical_cost)(const Drafter *drafter);
    /* The rows that a first step would have to evaluate for this job's text. */
    uint32_t (*text_rows)(const Drafter *drafter, const DraftSpan *span);
    /* `*logits` is valid until the next call, or NULL if the drafter has to give up this round. A
     * failure is the target's, and ends the jobs. */
    snug_status (*step)(Drafter *drafter, const DraftStep *step, const float **logits,
                        snug_error *error);
    /* Ends a round that has had a step, and leaves the target's sequences as they were. The first
     * `evaluated` guesses of each span are now just those that follow each other from the text. */
    void (*end)(Drafter *drafter, const DraftSpan *spans, uint32_t count);
} DrafterOps;

struct Drafter {
    const DrafterOps *ops; /* NULL if the session has no drafter of this kind */
    snug_session *session;
    /* For each job of a round: the sequence that takes its guesses, and its length before. */
    Sequence *sequences[MOST_DRAFTING_JOBS];
    uint32_t lengths[MOST_DRAFTING_JOBS];
};

extern const DrafterOps copy_drafter, model_drafter, head_drafter;

/* A recurrent state cannot be trimmed, so the last snapshot slot saves it before any guess. */
static inline void sequence_save_before_guesses(const Sequence *sequence) {
    if (sequence->cache->is_recurrent) {
        kv_cache_save(sequence->cache, sequence->index, sequence->cache->snapshots - 1);
    }
}

/* Whether a runtime can take the branches of a tree in one pass: see Span. */
bool runtime_takes_branches(const Runtime *runtime);

#endif
