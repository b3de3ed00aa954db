/* Places a graph's values in one arena, so that those alive together never overlap. */
#ifndef SNUG_PLAN_HOST_ACTIVATIONS_H
#define SNUG_PLAN_HOST_ACTIVATIONS_H

#include "graph/graph.h"

typedef struct ActivationPlacer {
    const Graph *graph;
    Lifetime *lifetimes;
    ValueId *alive;    /* in order of offset */
    uint64_t *offsets; /* the result, for each value */
} ActivationPlacer;

/* False past the ledger's limit. Release the placer in either case. */
bool activation_placer_init(ActivationPlacer *placer, Ledger *ledger, const Graph *graph);
void activation_placer_release(ActivationPlacer *placer);

/* Fills `offsets`, and returns the size of the arena. */
uint64_t activations_place(const ActivationPlacer *placer, uint32_t batch, uint32_t output_rows);

#endif
