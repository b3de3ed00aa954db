/* One of a runtime's sequences, together with the tokens that its cache holds. */
#ifndef SNUG_ENGINE_SEQUENCE_H
#define SNUG_ENGINE_SEQUENCE_H

#include "runtime/runtime.h"

/* Whose tokens a sequence holds. Nobody else may reuse them. */
typedef struct CacheOwner {
    uint64_t scope;
    uint64_t lone_job; /* the stamp of a job that shares nothing, or 0 */
} CacheOwner;

static inline bool cache_owner_equals(CacheOwner a, CacheOwner b) {
    return a.scope == b.scope && a.lone_job == b.lone_job;
}

typedef struct Sequence {
    Runtime *runtime;
    uint32_t index;
    int32_t *tokens;       /* room for the context and one more */
    uint32_t length;       /* of those that have been evaluated */
    uint32_t exact_length; /* of those that were evaluated as a cold, long prompt would be */
    bool extended;
    CacheOwner owner;
} Sequence;

/* Whether a text of this length has LongRoPE's other angles, at every position. */
bool sequence_is_extended(const Sequence *sequence, uint64_t length);

/* How many of `tokens` the cache holds for a text that is `extended` or not. */
uint32_t sequence_match(const Sequence *sequence, const int32_t *tokens, uint32_t count,
                        bool extended);

/* Goes back to `position`, or further where the cache cannot stop there. */
void sequence_rewind(Sequence *sequence, uint32_t position);
/* Likewise from what another sequence holds. The caller fills in the tokens. */
void sequence_fork(Sequence *sequence, const Sequence *source, uint32_t position);

/* Empties the sequence if it holds another owner's tokens. */
void sequence_claim(Sequence *sequence, CacheOwner owner);

/* The span for its next tokens, and the record that a pass has run it. */
Span sequence_span(const Sequence *sequence, uint32_t count, uint32_t outputs);
void sequence_advance(Sequence *sequence, uint32_t count, MatmulPath path);

/* Lets a recurrent model take back the guesses that follow. Other models can without it. */
void sequence_save_for_guesses(const Sequence *sequence);

typedef struct SequenceGoal {
    const int32_t *tokens;
    uint32_t count;                /* at least `outputs`, and at most the context */
    uint32_t outputs;              /* from 1 to the plan's output_rows */
    uint32_t scored_length;        /* where this is a step in scoring a text, that text's length */
    const snug_progress *progress; /* of scoring; may be NULL */
} SequenceGoal;

/* For a sequence that has the runtime to itself: makes the cache hold the goal's tokens, evaluating
 * only those after the part that it shares. `*logits` are for the last `outputs` of them. */
snug_status sequence_reach(Sequence *sequence, const SequenceGoal *goal, const float **logits,
                           snug_error *error);

/* The path for `tokens` new tokens of a prompt. It depends on their number and not on the batch
 * that the budget allows, so that the answers do not either. */
MatmulPath sequence_prompt_path(const Plan *plan, uint32_t tokens);

/* Whether that is the path of the longest prompts, which `exact_length` counts. */
bool sequence_is_long_path(const Plan *plan, MatmulPath path);

snug_status check_token_ids(const Graph *graph, const int32_t *tokens, size_t count,
                            snug_error *error);

#endif
