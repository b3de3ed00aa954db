/* What this process may really use. */
#ifndef SNUG_OS_LIMITS_H
#define SNUG_OS_LIMITS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct OsMemoryLimits {
    uint64_t total_bytes;
    uint64_t machine_bytes; /* what `available_bytes` would be without any limit */
    /* The most that the whole process can hold without swap, what it holds now included: the
     * tightest of available memory, cgroup limits, rlimits and strict overcommit. */
    uint64_t available_bytes;
    const char *bound_by;      /* static words, such as "the cgroup limit" or "ulimit -v" */
    uint64_t tmpfs_room_bytes; /* what new files on tmpfs may take beside the process */
} OsMemoryLimits;

/* `root` goes before /proc and /sys: "" but in tests. */
OsMemoryLimits os_read_memory_limits(const char *root);
/* The same, taking so much of the files on tmpfs as the process's own: mapping them is free. */
OsMemoryLimits os_read_memory_limits_mapping(const char *root, uint64_t tmpfs_bytes);

/* These are about tmpfs and ramfs. A file anywhere else holds 0 bytes of memory. */
bool os_folder_is_in_memory(const char *path);
uint64_t os_file_memory_bytes(int descriptor);

/* Physical cores in the affinity mask, capped by the cgroup's CPU quota; at least 1. */
uint32_t os_usable_threads(const char *root);

uint64_t os_peak_resident_bytes(void);

#endif
