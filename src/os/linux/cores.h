/* The choices of os/cores.h for any affinity mask. */
#ifndef SNUG_OS_LINUX_CORES_H
#define SNUG_OS_LINUX_CORES_H

#include "os/cores.h"
#include "os/linux/proc.h"

/* The hardware threads of one core count once. A CPU whose core is unknown counts as a core. */
uint32_t cpu_mask_count_cores(const CpuMask *mask);
/* The mask must not be empty. */
void cpu_mask_choose_seats(const CpuMask *mask, OsSeat *seats, uint32_t count);

#endif
