/* Holds a sparse model's neurons where the plan put them, and runs OP_NEURONS. Where some are on
 * the disk, the slots start with the hottest by the statistics, and then follow what really fires.
 */
#ifndef SNUG_WEIGHTS_NEURON_STORE_H
#define SNUG_WEIGHTS_NEURON_STORE_H

#include "plan/plan.h"
#include "weights/mappings.h"

typedef struct NeuronStore NeuronStore;

/* Destroy `*created` whether or not this succeeds. */
snug_status neuron_store_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                                NeuronStore **created, snug_error *error);
/* Accepts NULL. */
void neuron_store_destroy(NeuronStore *store);

/* Call it once for each OP_NEURONS. */
snug_status neuron_store_load(NeuronStore *store, const Op *op, Mappings *mapped,
                              snug_error *error);

snug_status neuron_store_run(NeuronStore *store, const Op *op, NeuronsRun *run, snug_error *error);

/* What the disk has delivered for slots and for passes. */
uint64_t neuron_store_read_bytes(const NeuronStore *store);

#endif
