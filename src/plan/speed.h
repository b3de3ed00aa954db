/* How long passes would take on a typical machine. Only ratios matter: the planner compares
 * drafters by them, and the engine starts from them before it has timed any pass. */
#ifndef SNUG_PLAN_SPEED_H
#define SNUG_PLAN_SPEED_H

#include "plan/plan.h"

/* All times are in seconds. */
typedef struct PassCost {
    double fixed, per_row;
    double dense_memory, dense_disk;   /* reading what every row needs */
    double sparse_memory, sparse_disk; /* reading one row's experts or neurons */
    double sparse_share;               /* the part of all of those that one row uses */
} PassCost;

double disk_seconds(uint64_t bytes);

/* The cost of a pass through the whole model, or through its low-bit copy. */
PassCost pass_cost(const Plan *plan, bool through_copy);
/* What the pass would cost if the copy's memory held weights instead. */
PassCost pass_cost_without_copy(const Plan *plan);
/* The cost of one guess by the drafting head of the plan's graph. */
PassCost head_step_cost(const Plan *plan);
/* Whether the plan keeps all that a guess by its head multiplies by in memory, but for experts. */
bool plan_holds_head(const Plan *plan);
/* The size of the matrices and experts that only a graph's head uses; 0 without one. */
uint64_t head_weight_bytes(const Graph *graph);
double pass_seconds(const PassCost *cost, uint32_t rows);

/* Whether more rows are nearly free, because the CPU mostly waits for the disk. */
static inline bool pass_waits_for_disk(const PassCost *cost) {
    return cost->dense_disk > 2 * (cost->dense_memory + cost->sparse_memory + cost->sparse_disk);
}

/* The share of its guesses that each kind of drafter is taken to get right. */
#define COPY_ACCEPTANCE 0.92
#define HEAD_ACCEPTANCE 0.8
#define MODEL_ACCEPTANCE 0.65

/* The tokens a second with the best number of guesses up to `most`, each of which costs one pass of
 * `draft`. With `most` 0 that is plain decoding, and `draft` may be NULL. */
double expected_speed(const PassCost *target, const PassCost *draft, double acceptance,
                      uint32_t most);

#endif
