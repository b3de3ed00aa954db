/* Turns a checkpoint's settings and tensor directory into a graph. */
#ifndef SNUG_MODEL_MODEL_H
#define SNUG_MODEL_MODEL_H

#include "graph/graph.h"
#include "quant/half.h"

/* The user's overrides for a PowerInfer model's predictors. All zeros changes nothing. */
typedef struct PredictionChoice {
    bool off;
    bool has_threshold;
    float threshold;
} PredictionChoice;

/* A number that differs between any two choices. */
static inline uint64_t prediction_choice_bits(PredictionChoice choice) {
    return (uint64_t)float_to_bits(choice.threshold) << 2 | (uint64_t)choice.has_threshold << 1 |
           choice.off;
}

/* Makes the model's graph, which borrows from `checkpoint`. No weight's data is read. */
snug_status model_describe(Ledger *ledger, const Checkpoint *checkpoint, PredictionChoice choice,
                           Graph **described, snug_error *error);

/* As model_describe, with the ops of the drafting head in `head`, which may be `checkpoint`. */
snug_status model_describe_with_head(Ledger *ledger, const Checkpoint *checkpoint,
                                     const Checkpoint *head, Graph **described, snug_error *error);
/* Whether the graph's family has drafting heads, and whether `checkpoint` holds one of that kind.
 */
bool model_takes_head(const Graph *graph);
bool model_holds_head(const Graph *graph, const Checkpoint *checkpoint);
/* If a checkpoint holds a drafting head and no model, returns the name of its kind, or else NULL.
 */
const char *model_lone_head(const Checkpoint *checkpoint);
/* Sets the error for using such a checkpoint as a model. */
snug_status model_refuse_lone_head(const Checkpoint *checkpoint, snug_error *error);

/* Ranks the neurons of a PowerInfer model by the firing counts in the activation/ folder beside it.
 * If the counts are absent or damaged, it assumes a typical skew, and `note` says so. */
snug_status model_rank_neurons(const Checkpoint *checkpoint, Graph *graph, snug_error *note,
                               snug_error *error);

#endif
