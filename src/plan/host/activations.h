/* Places a graph's values in one activation arena, so that values alive together never overlap. */
#ifndef SNUG_PLAN_HOST_ACTIVATIONS_H
#define SNUG_PLAN_HOST_ACTIVATIONS_H

#include "graph/graph.h"

typedef struct ActivationPlacer {
    const Graph *graph;
    Lifetime *lifetimes;
    ValueId *alive;    /* the values that are alive at the current op, by rising offset */
    uint64_t *offsets; /* each value's place in the arena */
} ActivationPlacer;

/* Returns false past the ledger's limit. Release the placer in either case. */
bool activation_placer_init(ActivationPlacer *placer, Ledger *ledger, const Graph *graph);
void activation_placer_release(ActivationPlacer *placer);

/* Fills `offsets`, and returns the size of the arena. */
uint64_t activations_place(const ActivationPlacer *placer, uint32_t batch, uint32_t output_rows);

#endif
