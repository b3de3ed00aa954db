/* Takes rejected guesses back from a sequence. A recurrent state cannot be trimmed, so a pass that
 * verifies guesses keeps the inputs of its recurrent ops. Running only those ops again, from the
 * snapshot before the guesses, gives the state after any of the pass's tokens. */
#ifndef SNUG_RUNTIME_REWIND_H
#define SNUG_RUNTIME_REWIND_H

#include "backend/cpu/cpu.h"
#include "kv/kv_pass.h"
#include "kv/prefix_cache.h"

typedef struct Runtime Runtime;

/* A span whose inputs are kept, all but those of its last token. */
typedef struct KeptSpan {
    uint32_t sequence, position, count;
    uint32_t pass_row, kept_row; /* where it starts in the pass, and among the kept rows */
} KeptSpan;

/* What the last pass has kept. */
typedef struct Rewind {
    uint8_t *memory; /* REGION_REWIND, or NULL */
    KeptSpan spans[PLAN_MAX_SEQUENCES];
    uint32_t span_count, rows;
    /* While the pass runs: where the next input goes, and the latest recurrent op. */
    float *next;
    const Op *previous;
} Rewind;

/* Forgets the last pass, and chooses the spans of the next that verify guesses. */
void rewind_begin(Runtime *runtime, const Span *spans, uint32_t count);
/* Runs a recurrent op for each span of a pass, and keeps its inputs. */
void rewind_run_op(Runtime *runtime, const Op *op, const Span *spans, uint32_t count,
                   float *const in[OP_MAX_INPUTS], float *out);

/* Trims a sequence to `length`, within its span of the last pass. Where that cannot be replayed, as
 * on devices and ranks, this is sequence_trim. It keeps the pass's logits, and allocates nothing.
 */
void runtime_take_back(Runtime *runtime, Sequence *sequence, uint32_t length);

#endif
