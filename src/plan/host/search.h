/* Searches for the context, the batch and the residency with which a request fits its budget. It
 * tries resident weights first, then cached experts or neurons, and then streamed matrices. No
 * choice changes the model's answers. */
#ifndef SNUG_PLAN_HOST_SEARCH_H
#define SNUG_PLAN_HOST_SEARCH_H

#include "plan/host/footprint.h"

#define MIN_BATCH 32
#define BEST_BATCH 512

typedef enum Residency {
    RESIDENCY_FULL,    /* all weights are resident */
    RESIDENCY_CACHED,  /* matrices are resident, and experts or neurons are read on demand */
    RESIDENCY_STREAMED /* matrices are partly streamed too */
} Residency;

typedef struct PlanChoice {
    bool fits; /* if false, this is the choice that takes the least memory */
    Residency residency;
    PlanShape shape;
} PlanChoice;

PlanChoice search_choose(const Sizer *sizer, const PlanRequest *request);

/* The smallest budgets that run the request at all, and with nothing streamed. */
uint64_t search_minimum_bytes(const Sizer *sizer, const PlanRequest *request);
uint64_t search_resident_bytes(const Sizer *sizer, const PlanRequest *request);

/* The largest -c that fits the budget, up to the trained context; 0 if none does. */
uint32_t search_largest_context(const Sizer *sizer, const PlanRequest *request, bool may_stream);

/* The largest batch that is worth its memory. */
uint32_t search_best_batch(const Graph *graph);

/* The tokens that a context should leave free after the prompt. */
uint32_t search_answer_tokens(const PlanRequest *request);

/* The contexts that the planner aims for: with resident weights, when streaming, and at worst. */
typedef struct ContextTargets {
    uint32_t useful, lean, least;
} ContextTargets;

ContextTargets search_context_targets(const PlanRequest *request);

/* The request's own batch overrides `batch`. A batch holds at least a token of each sequence. */
PlanShape plan_shape(const PlanRequest *request, uint32_t context, uint32_t batch);

/* The longest prompt that the request allows. */
uint32_t search_context_limit(const PlanRequest *request);
/* The context that the planner picks when memory is ample. */
uint32_t search_ample_context(const PlanRequest *request);

#endif
