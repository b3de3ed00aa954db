/* What tells one machine from another, and what processes on one have in common. */
#ifndef SNUG_OS_HOST_H
#define SNUG_OS_HOST_H

#include <stdint.h>

/* Processes with equal ids share that thing. Only `machine` says anything across machines. */
typedef struct OsHost {
    char name[64];
    uint64_t machine, memory_group, cpus;
} OsHost;

OsHost os_host_read(void);

/* Lets this thread, and those that it starts, run on every CPU that its cgroup allows. */
void os_use_all_cpus(void);

#endif
