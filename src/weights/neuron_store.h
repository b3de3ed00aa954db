/* Holds a sparse model's neurons where the plan put them, and runs OP_NEURONS. Where some are on
 * the disk, the slots start with the hottest by the statistics, and then follow what really fires.
 */
#ifndef SNUG_WEIGHTS_NEURON_STORE_H
#define SNUG_WEIGHTS_NEURON_STORE_H

#include "plan/plan.h"
#include "weights/mappings.h"

typedef struct neuron_store neuron_store;

/* Destroy `*created` whether or not this succeeds. */
snug_status neuron_store_create(ledger *book, const checkpoint *source, const plan *chosen,
                                neuron_store **created, snug_error *error);
/* Accepts NULL. */
void neuron_store_destroy(neuron_store *store);

/* Call it once for each OP_NEURONS. */
snug_status neuron_store_load(neuron_store *store, const op *step, mappings *mapped,
                              snug_error *error);

snug_status neuron_store_run(neuron_store *store, const op *step, neurons_run *run,
                             snug_error *error);

/* What the disk has delivered for slots and for passes. */
uint64_t neuron_store_read_bytes(const neuron_store *store);

#endif
