/* Affinity masks, and the physical cores in them. */
#ifndef SNUG_OS_LINUX_CORES_H
#define SNUG_OS_LINUX_CORES_H

#include <sched.h>
#include <stdint.h>

/* Four times the most CPUs that Linux can be built for. */
#define MAX_CPUS 32768

typedef struct CpuMask {
    cpu_set_t sets[MAX_CPUS / CPU_SETSIZE];
} CpuMask;

/* The hardware threads of one core count once. A CPU whose core is unknown counts as a core. */
uint32_t cpu_mask_count_cores(const CpuMask *mask);

#endif
