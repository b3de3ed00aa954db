/* The machine that this process runs on: its identity, its CPUs and its random numbers. */
#ifndef SNUG_OS_HOST_H
#define SNUG_OS_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Two processes share a machine, a memory cgroup or an affinity mask if their `machine`,
 * `memory_group` or `cpus` are equal. Compare the last two only within one machine. */
typedef struct OsHost {
    char name[64];
    uint64_t machine, memory_group, cpus;
} OsHost;

OsHost os_host_read(void);

/* Lets this thread, and the threads that it starts, run on every CPU that its cgroup allows. */
void os_use_all_cpus(void);

#if defined(__aarch64__)
/* Whether the CPU has NEON's dot product instructions, which only the system can tell. */
bool os_cpu_has_dot_product(void);
bool os_cpu_has_int8_matrices(void);
#elif defined(__x86_64__)
/* Asks the system to let this process use AMX's tile registers. Returns whether it may. */
bool os_cpu_permit_tiles(void);
#endif

/* Writes up to 256 unpredictable bytes. Returns 0 or an errno value. */
int os_random(void *bytes, size_t count);
/* Like os_random, but writes `length` letters and digits, and then a NUL. */
int os_random_name(char *name, size_t length);

#endif
