/* What this machine offers, and what this process already takes of it. */
#ifndef SNUG_ENGINE_MACHINE_H
#define SNUG_ENGINE_MACHINE_H

#include "snug.h"

/* Like snug_machine_read. `tmpfs_bytes` of files that the process will map are in memory already,
 * and count as available. */
snug_machine machine_read(uint64_t tmpfs_bytes);

/* Takes a margin off the figures of the same names in OsMemoryLimits. */
uint64_t machine_default_budget(uint64_t available_bytes, uint64_t machine_bytes);

/* The memory that a plan sets aside for the program: what is resident now, and the code and stack
 * that are yet to be touched. It is rounded, so that the same command gives the same plan. */
uint64_t machine_process_bytes(void);

/* The memory that opening a model may take under a budget. A budget of 0 means all available. */
uint64_t machine_opening_bytes(uint64_t budget_bytes);

#endif
