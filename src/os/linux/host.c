#include "os/host.h"

#include "os/linux/limits_proc.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* FNV-1a. */
static uint64_t id_of(const void *data, size_t bytes) {
    uint64_t id = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < bytes; i++) {
        id = (id ^ ((const uint8_t *)data)[i]) * UINT64_C(0x100000001b3);
    }
    return id;
}

OsHost os_host_read(void) {
    OsHost host = {0};
    (void)gethostname(host.name, sizeof host.name - 1);
    /* Containers on one machine have names of their own, but not memory. */
    char boot[64];
    const bool booted = proc_line("", "proc/sys/kernel/random/boot_id", boot, sizeof boot);
    host.machine = booted ? id_of(boot, strlen(boot)) : id_of(host.name, sizeof host.name);
    Cgroup cgroup;
    struct stat folder;
    if (cgroup_find("", "memory", &cgroup) && stat(cgroup.folder, &folder) == 0) {
        host.memory_group = folder.st_ino;
    }
    CpuMask mask = {0};
    (void)sched_getaffinity(0, sizeof mask, mask.sets);
    host.cpus = id_of(&mask, sizeof mask);
    return host;
}

void os_use_all_cpus(void) {
    CpuMask mask;
    memset(&mask, 0xff, sizeof mask);
    (void)sched_setaffinity(0, sizeof mask, mask.sets);
}
