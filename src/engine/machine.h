/* What this machine offers, and what this process already takes of it. */
#ifndef SNUG_ENGINE_MACHINE_H
#define SNUG_ENGINE_MACHINE_H

#include "snug.h"

/* Like snug_machine_read. `tmpfs_bytes` of files that the process will map are in memory already,
 * and count as available. */
snug_machine machine_read(uint64_t tmpfs_bytes);

/* What a plan sets aside for the program itself: what it holds now, and the code and stack that it
 * has yet to touch. Rounded, so that the same command gives the same plan. */
uint64_t machine_process_bytes(void);

/* The memory that opening a model may take under a budget, where 0 is what the machine has. */
uint64_t machine_opening_bytes(uint64_t budget_bytes);

#endif
