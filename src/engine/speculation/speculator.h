/* Speculative decoding. In each round, drafters guess the next tokens of the decoding jobs, and one
 * pass of the target checks them all. A guess is accepted only if the target's own sampling picks
 * the same token, so speculation changes the speed and never the text.
 *
 * A round grows its trees by whatever promises the most tokens a second, by the costs and the
 * acceptance measured so far. Where nothing does, it is a plain decode step. */
#ifndef SNUG_ENGINE_SPECULATION_SPECULATOR_H
#define SNUG_ENGINE_SPECULATION_SPECULATOR_H

#include "engine/speculation/estimates.h"
#include "runtime/runtime.h"

typedef struct Speculator Speculator;

/* What a job keeps for speculation. All zeros is a new job. */
typedef struct JobDraft {
    uint32_t guesses;  /* in the pass that is being built or is in flight */
    bool has_root;     /* it takes part in the present round */
    uint16_t root, at; /* `at` is the node of the tokens accepted so far */
    uint32_t cached;   /* accepted guesses whose keys and values the pass has left in the cache */
    Record records[TEXT_CLASSES];
} JobDraft;

/* Call this before each job starts. A session allocates its speculator as all zeros. */
void speculator_start(Speculator *speculator, snug_session *session);

/* Starts a round for jobs that are about to decode together, with no other pass in flight. It may
 * fail jobs, or make them recompute. */
void speculator_draft(Speculator *speculator, snug_job *const *jobs, uint32_t count);
/* Extends a job's span, which ends its text, by its guesses. Further branches get spans after it.
 * Returns their number, and writes `job->draft.guesses` tokens. */
uint32_t speculator_add_spans(Speculator *speculator, const snug_job *job, Span *span,
                              int32_t *tokens);
/* Call these around every pass, before any token is sampled. The first says whether the pass should
 * write the low-bit copy. */
CopyUse speculator_begin_pass(Speculator *speculator);
void speculator_end_pass(Speculator *speculator, const TokenBatch *batch);

/* Takes the token that the target has sampled for a job. If that was a guess which the pass has
 * checked, returns its row among the job's logits, and otherwise 0. */
uint32_t speculator_accept(Speculator *speculator, snug_job *job, int32_t token);
/* Ends a job's part in a round, whether or not its pass has run. `text_length` is as it was at the
 * start. This takes the rejected guesses out of the KV cache. */
void speculator_settle(Speculator *speculator, snug_job *job, uint32_t text_length);

/* Keeps a job's answer for guessing later answers in the same scope. */
void speculator_remember(Speculator *speculator, const snug_job *job);

#endif
