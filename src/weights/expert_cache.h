/* A model's experts: resident, or read on demand into the slots that the plan gave each layer. */
#ifndef SNUG_WEIGHTS_EXPERT_CACHE_H
#define SNUG_WEIGHTS_EXPERT_CACHE_H

#include "plan/plan.h"
#include "weights/mappings.h"

typedef struct expert_cache expert_cache;

/* An expert counts once in a pass, however many of its tokens use it. One that was read early
 * on a guess is a miss. */
typedef struct expert_use {
    uint64_t hits, misses, read_bytes;
} expert_use;

/* Borrows its arguments, and starts empty. */
snug_status expert_cache_create(ledger *book, const checkpoint *source, const plan *chosen,
                                pool *workers, expert_cache **created, snug_error *error);
/* Accepts NULL. */
void expert_cache_destroy(expert_cache *cache);

/* Brings in all experts of an op, for a plan that does not read them on demand. */
snug_status expert_cache_load(expert_cache *cache, const op *step, mappings *mapped,
                              snug_error *error);

/* Starts to read an expert that one token will probably use in the next op that is run. `ids` has
 * the likeliest first. A wrong guess costs only time. */
void expert_cache_guess(expert_cache *cache, const op *step, const float *ids, uint32_t count);

/* Carries out an op, given the inputs in `run`. Each missing expert is read once, while others are
 * computed. After a failure, the cache may only be destroyed. */
snug_status expert_cache_run(expert_cache *cache, const op *step, experts_run *run,
                             snug_error *error);

expert_use expert_cache_use(const expert_cache *cache);

#endif
