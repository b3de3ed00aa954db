/* The rungs from "everything resident" down to a refusal. None changes the model's answers. */
#ifndef SNUG_PLAN_HOST_LADDER_H
#define SNUG_PLAN_HOST_LADDER_H

#include "plan/host/footprint.h"

#define LEAST_BATCH 32
#define BEST_BATCH 512

typedef enum StreamedPart {
    STREAMS_NOTHING,
    STREAMS_EXPERTS, /* or neurons */
    STREAMS_MATRICES /* and all experts */
} StreamedPart;

typedef struct Rung {
    bool fits; /* otherwise this is the smallest rung */
    StreamedPart streams;
    ShapeChoice shape;
} Rung;

Rung ladder_climb(const Sizer *sizer, const PlanRequest *request);

/* The smallest budgets that fit the request: at all, and from which on nothing is streamed. */
uint64_t ladder_minimum_bytes(const Sizer *sizer, const PlanRequest *request);
uint64_t ladder_resident_bytes(const Sizer *sizer, const PlanRequest *request);

/* The largest -c that fits the budget, up to the trained context; 0 if none does. */
uint32_t ladder_largest_context(const Sizer *sizer, const PlanRequest *request, bool may_stream);

/* The largest batch that is worth its memory. */
uint32_t ladder_best_batch(const Graph *graph);

/* The room that a context should leave after the prompt. */
uint32_t ladder_answer_tokens(const PlanRequest *request);

/* The contexts that the ladder aims for: while all is resident, once it streams, and at worst. */
typedef struct LadderContexts {
    uint32_t useful, lean, least;
} LadderContexts;

LadderContexts ladder_list_contexts(const PlanRequest *request);

/* The user's batch overrides `batch`. A pass takes a token of each sequence, at the least. */
ShapeChoice shape_of(const PlanRequest *request, uint32_t context, uint32_t batch);

/* The longest prompt that the request allows. */
uint32_t ladder_context_limit(const PlanRequest *request);
/* The context that the planner picks when memory is ample. */
uint32_t ladder_ample_context(const PlanRequest *request);

#endif
