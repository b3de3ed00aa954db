#include "os/limits.h"

#include "os/cores.h"
#include "os/linux/proc.h"

#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define UNLIMITED UINT64_MAX
#define STRICT_OVERCOMMIT 2

static uint64_t subtract(uint64_t amount, uint64_t taken) {
    return amount > taken ? amount - taken : 0;
}

/* Applies one more limit. All processes under `limit` together hold `used` bytes, and `own` of
 * those are this process's, which count as available to it. */
static void tighten(OsMemoryLimits *limits, const char *name, uint64_t limit, uint64_t used,
                    uint64_t own) {
    const uint64_t available = subtract(limit, subtract(used, own));
    if (limit != UNLIMITED && available < limits->available_bytes) {
        limits->available_bytes = available;
        limits->bound_by = name;
    }
}

static uint64_t meminfo(const char *root, const char *key, uint64_t fallback) {
    return proc_number(root, "proc/meminfo", key, fallback);
}

static uint64_t own_status(const char *root, const char *key) {
    return proc_number(root, "proc/self/status", key, 0);
}

static uint64_t arc_stat(const char *root, const char *key) {
    return proc_kstat(root, "proc/spl/kstat/zfs/arcstats", key);
}

/* ZFS caches files in its ARC, which is reclaimable but is not part of MemAvailable. An ARC that is
 * larger than all `used` memory is the host's, seen from a container, and does not count. */
static uint64_t reclaimable_arc(const char *root, uint64_t used) {
    const uint64_t size = arc_stat(root, "size ");
    return size == 0 || size > used
               ? 0
               : subtract(size, arc_stat(root, "c_min ") + arc_stat(root, "anon_size "));
}

static void apply_machine(OsMemoryLimits *limits, const char *root, uint64_t own) {
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    limits->total_bytes = meminfo(root, "MemTotal:", (uint64_t)sysconf(_SC_PHYS_PAGES) * page);
    uint64_t available = meminfo(root, "MemAvailable:", UNLIMITED);
    if (available == UNLIMITED) {
        available = meminfo(root, "MemFree:", (uint64_t)sysconf(_SC_AVPHYS_PAGES) * page) +
                    meminfo(root, "Active(file):", 0) + meminfo(root, "Inactive(file):", 0);
    }
    const uint64_t used = subtract(limits->total_bytes, available);
    tighten(limits, "available memory", limits->total_bytes, used - reclaimable_arc(root, used),
            own);
}

static uint64_t cgroup_stat(const Cgroup *cgroup, const char *key) {
    return proc_number(cgroup->folder, "memory.stat", key, 0);
}

/* A cgroup's usage less what the kernel can reclaim. Shared memory and locked pages are not on the
 * active and inactive file lists, so those lists are exactly the page cache that can be dropped. */
static uint64_t cgroup_held_bytes(const Cgroup *cgroup) {
    if (cgroup->version == 1) {
        return subtract(proc_number(cgroup->folder, "memory.usage_in_bytes", "", 0),
                        cgroup_stat(cgroup, "total_active_file ") +
                            cgroup_stat(cgroup, "total_inactive_file "));
    }
    return subtract(proc_number(cgroup->folder, "memory.current", "", 0),
                    cgroup_stat(cgroup, "active_file ") + cgroup_stat(cgroup, "inactive_file ") +
                        cgroup_stat(cgroup, "slab_reclaimable "));
}

static uint64_t cgroup_limit(const Cgroup *cgroup) {
    if (cgroup->version == 2) {
        return proc_number(cgroup->folder, "memory.max", "", UNLIMITED);
    }
    /* The hierarchical limit includes those of ancestors that a container cannot see. */
    const uint64_t inherited =
        proc_number(cgroup->folder, "memory.stat", "hierarchical_memory_limit ", UNLIMITED);
    const uint64_t own = proc_number(cgroup->folder, "memory.limit_in_bytes", "", UNLIMITED);
    return inherited < own ? inherited : own;
}

static void apply_cgroups(OsMemoryLimits *limits, const char *root, uint64_t own) {
    Cgroup cgroup;
    if (!cgroup_find(root, "memory", &cgroup)) {
        return;
    }
    do {
        const uint64_t held = cgroup_held_bytes(&cgroup);
        tighten(limits, "the cgroup limit", cgroup_limit(&cgroup), held, own);
        tighten(limits, "the cgroup's memory.high",
                proc_number(cgroup.folder, "memory.high", "", UNLIMITED), held, own);
    } while (cgroup_ascend(&cgroup) && proc_number(cgroup.folder, "memory.use_hierarchy", "", 1));
}

static uint64_t soft_limit(int resource) {
    struct rlimit limit;
    const bool limited = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return limited ? limit.rlim_cur : UNLIMITED;
}

/* Applies the limits that count address space, whether or not it is resident. */
static void apply_address_space(OsMemoryLimits *limits, const char *root, uint64_t own) {
    tighten(limits, "ulimit -v", soft_limit(RLIMIT_AS), own_status(root, "VmSize:"),
            own_status(root, "VmRSS:"));
    tighten(limits, "ulimit -d", soft_limit(RLIMIT_DATA), own_status(root, "VmData:"), own);
    if (proc_number(root, "proc/sys/vm/overcommit_memory", "", 0) == STRICT_OVERCOMMIT) {
        /* The kernel also holds back a reserve for root, and up to 1/32 of a process's size. */
        const uint64_t admin = proc_number(root, "proc/sys/vm/admin_reserve_kbytes", "", 0) * 1024;
        const uint64_t user = proc_number(root, "proc/sys/vm/user_reserve_kbytes", "", 0) * 1024;
        const uint64_t share = limits->available_bytes / 32;
        tighten(limits, "strict overcommit", meminfo(root, "CommitLimit:", UNLIMITED),
                meminfo(root, "Committed_AS:", 0) + admin + (user < share ? user : share), own);
    }
}

OsMemoryLimits os_read_memory_limits_mapping(const char *root, uint64_t tmpfs_bytes) {
    /* Only anonymous pages count as ours: mapped files are page cache, which counts as free. */
    const uint64_t own = own_status(root, "RssAnon:");
    /* `tmpfs_bytes` is capped at meminfo's Shmem, as tmpfs pages in swap are not in memory. */
    const uint64_t shared = tmpfs_bytes > 0 ? meminfo(root, "Shmem:", 0) : 0;
    const uint64_t held = own + (tmpfs_bytes < shared ? tmpfs_bytes : shared);
    OsMemoryLimits limits = {.available_bytes = UNLIMITED};
    apply_machine(&limits, root, held);
    limits.machine_bytes = limits.available_bytes;
    apply_cgroups(&limits, root, held);
    limits.tmpfs_room_bytes = subtract(limits.available_bytes, held);
    limits.physical_bytes = limits.available_bytes;
    limits.physical_bound_by = limits.bound_by;
    limits.limits_addresses =
        soft_limit(RLIMIT_AS) != UNLIMITED || soft_limit(RLIMIT_DATA) != UNLIMITED;
    apply_address_space(&limits, root, own);
    return limits;
}

OsMemoryLimits os_read_memory_limits(const char *root) {
    return os_read_memory_limits_mapping(root, 0);
}

uint64_t os_major_faults(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    return (uint64_t)usage.ru_majflt;
}

/* The first line of a pressure file is "some avg10=… avg60=… avg300=… total=MICROSECONDS". */
static void read_stalls(const char *folder, const char *name, double *seconds) {
    char line[128];
    const char *total = proc_line(folder, name, line, sizeof line) ? strrchr(line, '=') : NULL;
    if (total != NULL) {
        *seconds = (double)strtoull(total + 1, NULL, 10) / 1e6;
    }
}

OsMemoryStrain os_read_memory_strain(const char *root) {
    OsMemoryStrain strain = {.major_faults = os_major_faults()};
    uint64_t mapped = meminfo(root, "Mapped:", 0);
    uint64_t tightest = meminfo(root, "MemTotal:", UNLIMITED);
    read_stalls(root, "proc/pressure/memory", &strain.stalled_seconds);
    Cgroup cgroup;
    for (bool more = cgroup_find(root, "memory", &cgroup); more; more = cgroup_ascend(&cgroup)) {
        const uint64_t limit = cgroup_limit(&cgroup);
        if (limit <= tightest) {
            tightest = limit;
            mapped =
                cgroup_stat(&cgroup, cgroup.version == 1 ? "total_mapped_file " : "file_mapped ");
            read_stalls(cgroup.folder, "memory.pressure", &strain.stalled_seconds);
        }
    }
    strain.others_mapped_bytes = subtract(mapped, own_status(root, "RssFile:"));
    return strain;
}

static bool is_in_memory(const struct statfs *system) {
    return system->f_type == TMPFS_MAGIC || system->f_type == RAMFS_MAGIC;
}

bool os_folder_is_in_memory(const char *path) {
    struct statfs system;
    return statfs(path, &system) == 0 && is_in_memory(&system);
}

uint64_t os_file_memory_bytes(OsFile file) {
    struct statfs system;
    struct stat status;
    return fstatfs(file.native, &system) == 0 && is_in_memory(&system) &&
                   fstat(file.native, &status) == 0
               ? (uint64_t)status.st_blocks * S_BLKSIZE
               : 0;
}

/* A cgroup's CPU quota, rounded to the nearest whole CPU. It is not rounded up, because a thread
 * with little quota only makes the others wait. */
static uint64_t cgroup_cpus(const Cgroup *cgroup) {
    uint64_t quota = 0, period = 0;
    char line[64];
    if (cgroup->version == 1) {
        quota = proc_number(cgroup->folder, "cpu.cfs_quota_us", "", 0);
        period = proc_number(cgroup->folder, "cpu.cfs_period_us", "", 0);
    } else if (proc_line(cgroup->folder, "cpu.max", line, sizeof line)) {
        char *rest;
        quota = strtoull(line, &rest, 10);
        period = strtoull(rest, NULL, 10);
    }
    return quota && period ? (quota + period / 2) / period : UNLIMITED;
}

uint32_t os_usable_threads(const char *root) {
    uint64_t threads = os_count_cores();
    Cgroup cgroup;
    for (bool more = cgroup_find(root, "cpu", &cgroup); more; more = cgroup_ascend(&cgroup)) {
        const uint64_t quota = cgroup_cpus(&cgroup);
        threads = quota < threads ? quota : threads;
    }
    return threads ? (uint32_t)threads : 1;
}

uint64_t os_peak_resident_bytes(void) {
    /* VmHWM is preferred, because getrusage may report the peak of the program before exec. */
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    return proc_number("", "proc/self/status", "VmHWM:", (uint64_t)usage.ru_maxrss * 1024);
}
