/* A model's experts: resident, or read on demand into the slots that the plan gave each layer. */
#ifndef SNUG_WEIGHTS_EXPERT_CACHE_H
#define SNUG_WEIGHTS_EXPERT_CACHE_H

#include "plan/plan.h"
#include "weights/mappings.h"

typedef struct ExpertCache ExpertCache;

/* An expert counts once in a pass, however many of its tokens use it. One that was read early
 * on a guess is a miss. */
typedef struct ExpertUse {
    uint64_t hits, misses, read_bytes;
} ExpertUse;

/* Borrows its arguments, and starts empty. */
snug_status expert_cache_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                                Pool *pool, ExpertCache **created, snug_error *error);
/* Accepts NULL. */
void expert_cache_destroy(ExpertCache *cache);

/* Brings in all experts of an op, for a plan that does not read them on demand. */
snug_status expert_cache_load(ExpertCache *cache, const Op *op, Mappings *mapped,
                              snug_error *error);

/* Starts to read an expert that one token will probably use in the next op that is run. `ids` has
 * the likeliest first. A wrong guess costs only time. */
void expert_cache_guess(ExpertCache *cache, const Op *op, const float *ids, uint32_t count);

/* Carries out an op, given the inputs in `run`. Each missing expert is read once, while others are
 * computed. After a failure, the cache may only be destroyed. */
snug_status expert_cache_run(ExpertCache *cache, const Op *op, ExpertsRun *run, snug_error *error);

ExpertUse expert_cache_use(const ExpertCache *cache);

#endif
