/* Times the disk on the reads that an expert cache would make. */
#ifndef SNUG_WEIGHTS_EXPERT_TIMING_H
#define SNUG_WEIGHTS_EXPERT_TIMING_H

#include "plan/plan.h"

/* For a plan that reads experts on demand. Holds its REGION_TRANSIT for a moment. */
snug_status expert_time_disk(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                             double *bytes_per_second, snug_error *error);

#endif
