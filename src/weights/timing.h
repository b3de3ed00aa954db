/* Times the disk on the reads that a plan's passes would make, to estimate the speed of decoding.
 * Each call holds one read buffer of the plan for a moment, and no weights. */
#ifndef SNUG_WEIGHTS_TIMING_H
#define SNUG_WEIGHTS_TIMING_H

#include "plan/plan.h"
#include "weights/reader.h"

/* For a plan that streams matrices or reads experts on demand. */
snug_status disk_time_row_groups(Ledger *ledger, Reader *reader, const Checkpoint *checkpoint,
                                 const Plan *plan, double *bytes_per_second, snug_error *error);
/* The size of the buffer that disk_time_row_groups charges to its ledger. */
uint64_t disk_timing_bytes(const Plan *plan);

/* For a plan that reads neurons on demand. */
snug_status disk_time_neurons(Ledger *ledger, Reader *reader, const Checkpoint *checkpoint,
                              const Plan *plan, double *bytes_per_second, snug_error *error);

#endif
