/* What Linux tells about this process: /proc, the cgroup file systems and affinity masks. */
#ifndef SNUG_OS_LINUX_PROC_H
#define SNUG_OS_LINUX_PROC_H

#include "os/file.h"

#include <sched.h>

/* The number after `key` at the start of a line of `folder`/`name`; in bytes if "kB" follows it.
 * `fallback` stands in for a missing file or key, and for "max" and "-1". */
uint64_t proc_number(const char *folder, const char *name, const char *key, uint64_t fallback);

/* The figure on the line "key type figure" of a ZFS kstat file, or 0. */
uint64_t proc_kstat(const char *folder, const char *name, const char *key);

/* Reads the first line of `folder`/`name`. */
bool proc_line(const char *folder, const char *name, char *line, size_t capacity);

typedef struct Cgroup {
    int version;
    char folder[OS_PATH_BYTES];
    size_t mount_length; /* the length of the mount point at the start of `folder` */
} Cgroup;

/* Finds this process's group in the hierarchy that has `controller`. */
bool cgroup_find(const char *root, const char *controller, Cgroup *cgroup);
/* Moves to the parent cgroup. Returns false at the highest cgroup that this process can see. */
bool cgroup_ascend(Cgroup *cgroup);

/* Four times the most CPUs that Linux can be built for. */
#define MAX_CPUS 32768

typedef struct CpuMask {
    cpu_set_t sets[MAX_CPUS / CPU_SETSIZE];
} CpuMask;

#endif
