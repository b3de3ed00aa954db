/* Times the disk on the small reads that neurons take. */
#ifndef SNUG_WEIGHTS_NEURON_TIMING_H
#define SNUG_WEIGHTS_NEURON_TIMING_H

#include "plan/plan.h"

/* For a plan that reads neurons on demand. */
snug_status neuron_time_disk(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                             double *bytes_per_second, snug_error *error);

#endif
