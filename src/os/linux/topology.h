/* What hwloc knows about each logical CPU. */
#ifndef SNUG_OS_LINUX_TOPOLOGY_H
#define SNUG_OS_LINUX_TOPOLOGY_H

#include <stdint.h>

/* The most NUMA nodes that Linux can be built for. */
#define MAX_NODES 1024

/* A CPU that hwloc does not know is all zeros. */
typedef struct CpuFacts {
    unsigned core : 16; /* 1 + the index of its core */
    unsigned node : 12;
    unsigned grade : 4; /* a CpuGrade */
} CpuFacts;

typedef enum CpuGrade { GRADE_FAST, GRADE_SLOW, GRADE_WEAK } CpuGrade;

/* Returns MAX_CPUS entries, which the first call reads. */
const CpuFacts *topology_cpus(void);

#endif
