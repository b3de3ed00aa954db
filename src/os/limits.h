/* How much memory and how many threads this process may really use. The parameter `root` is put
 * before the paths /proc and /sys, and is "" except in tests. */
#ifndef SNUG_OS_LIMITS_H
#define SNUG_OS_LIMITS_H

#include "os/file.h"

typedef struct OsMemoryLimits {
    uint64_t total_bytes;
    uint64_t machine_bytes; /* what `available_bytes` would be without cgroups and rlimits */
    /* The most that the whole process can hold without swap, including what it holds now: the
     * tightest of available memory, cgroup limits, rlimits and strict overcommit. */
    uint64_t available_bytes;
    const char *bound_by;      /* names the tightest limit, such as "ulimit -v"; a static string */
    uint64_t tmpfs_room_bytes; /* how much new files on tmpfs may take beside the process */
    /* The same without the limits on address space, which no other process can change. */
    uint64_t physical_bytes;
    const char *physical_bound_by;
    bool limits_addresses;
} OsMemoryLimits;

OsMemoryLimits os_read_memory_limits(const char *root);
/* Like os_read_memory_limits, for a process that will map `tmpfs_bytes` of files on tmpfs. Those
 * are in memory already, so they count as memory that the process holds. */
OsMemoryLimits os_read_memory_limits_mapping(const char *root, uint64_t tmpfs_bytes);

/* Signs that memory is too short for the page cache, which the limits count as free. */
typedef struct OsMemoryStrain {
    uint64_t major_faults;  /* of this process, so far */
    double stalled_seconds; /* that tasks of its cgroup, or else the machine, waited for memory */
    uint64_t others_mapped_bytes; /* files that other processes under the same limit have mapped */
} OsMemoryStrain;

OsMemoryStrain os_read_memory_strain(const char *root);
/* The `major_faults` alone, which cost less to read. */
uint64_t os_major_faults(void);

/* Whether the folder is on tmpfs or ramfs. */
bool os_folder_is_in_memory(const char *path);
/* The memory that a file on tmpfs or ramfs occupies, or 0 for a file anywhere else. */
uint64_t os_file_memory_bytes(OsFile file);

/* What os_count_cores returns, capped by the cgroup's CPU quota, and at least 1. */
uint32_t os_usable_threads(const char *root);

uint64_t os_peak_resident_bytes(void);

#endif
