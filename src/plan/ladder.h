/* The rungs from "everything resident" down to a refusal. None changes the model's answers. */
#ifndef SNUG_PLAN_LADDER_H
#define SNUG_PLAN_LADDER_H

#include "plan/footprint.h"

#define LEAST_BATCH 32

typedef struct rung {
    bool fits; /* otherwise this is the smallest rung */
    bool streams;
    shape_choice shape;
} rung;

rung ladder_climb(const sizer *sizes, const plan_request *request);

/* The smallest budgets that fit the request: at all, and from which on nothing is streamed. */
uint64_t ladder_minimum_bytes(const sizer *sizes, const plan_request *request);
uint64_t ladder_resident_bytes(const sizer *sizes, const plan_request *request);

/* The largest -c that fits the budget, up to the trained context; 0 if none does. */
uint32_t ladder_largest_context(const sizer *sizes, const plan_request *request, bool may_stream);

/* The room that a context should leave after the prompt. */
uint32_t ladder_answer_tokens(const plan_request *request);

/* The longest prompt that the request allows. */
uint32_t ladder_context_limit(const plan_request *request);

#endif
