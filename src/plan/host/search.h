/* Searches for a context, a batch and a Residency with which a request fits its budget. It tries
 * keeping all weights in memory, then caching experts or neurons, and then streaming matrices from
 * disk. That is for an empty context: lease.h moves weights out as it fills. No choice changes the
 * model's answers. */
#ifndef SNUG_PLAN_HOST_SEARCH_H
#define SNUG_PLAN_HOST_SEARCH_H

#include "plan/host/footprint.h"

#define MIN_BATCH 32

typedef struct PlanChoice {
    bool fits; /* if false, this is the choice that takes the least memory */
    Residency residency;
    PlanShape shape;
} PlanChoice;

PlanChoice search_choose(const Sizer *sizer, const PlanRequest *request);

/* The smallest budgets that run the request at all, and with nothing streamed. */
uint64_t search_minimum_bytes(const Sizer *sizer, const PlanRequest *request);
uint64_t search_resident_bytes(const Sizer *sizer, const PlanRequest *request);

/* The largest -c that fits the budget, with RESIDENCY_ANY, or that keeps all weights in memory when
 * it is full, with RESIDENCY_FULL. It is 0 if none does. */
uint32_t search_largest_context(const Sizer *sizer, const PlanRequest *request,
                                Residency residency);

/* The largest batch that is worth its memory. */
uint32_t search_best_batch(const Graph *graph);

/* The tokens that a context should leave free after the prompt. */
uint32_t search_answer_tokens(const PlanRequest *request);

/* Context lengths for a request. If it names a context, all but `largest` and `hard` equal that. */
typedef struct ContextTargets {
    uint32_t least, lean, useful; /* the shortest, and the aims with and without streaming */
    uint32_t ample;               /* the aim when memory is ample */
    uint32_t limit;               /* the longest prompt that is allowed */
    uint32_t largest;             /* the most that a plan reports as its largest context */
    uint32_t hard; /* the most that the models can run, even past their trained contexts */
} ContextTargets;

ContextTargets search_context_targets(const PlanRequest *request);

/* `request->batch`, if set, overrides `batch`. The result has at least a token per sequence. */
PlanShape plan_shape(const PlanRequest *request, uint32_t context, uint32_t batch);

/* Writes `refused->refusal`: why its request does not fit, and which flags would. */
void refusal_write(const Sizer *sizer, Plan *refused);

#endif
