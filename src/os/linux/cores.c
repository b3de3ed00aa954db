/* Counts physical cores with hwloc. Kept loaded, hwloc would hold 0.6 MiB of every budget, so it is
 * loaded once, asked which core each CPU belongs to, and unloaded. */
#include "os/linux/proc.h"

#include <dlfcn.h>
#include <hwloc.h>
#include <pthread.h>
#include <stdlib.h>

#define HWLOC_CALL(name) ((__typeof__(name) *)dlsym(library, #name))

/* For each CPU, 1 + the index of its core, or 0 if hwloc does not know the CPU. */
static uint16_t core_of_cpu[MAX_CPUS];

static void read_topology(void *library) {
    hwloc_topology_t topology;
    /* Releases before 2.1 have the same soname, but lack hwloc_topology_set_components. */
    if (HWLOC_CALL(hwloc_topology_set_components) == NULL ||
        HWLOC_CALL(hwloc_topology_init)(&topology) != 0) {
        return;
    }
    /* The affinity mask may grow later, so CPUs that are forbidden now are included. */
    HWLOC_CALL(hwloc_topology_set_flags)(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    HWLOC_CALL(hwloc_topology_set_all_types_filter)(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    HWLOC_CALL(hwloc_topology_set_type_filter)
    (topology, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_ALL);
    /* The x86 component would move this thread to every CPU in turn, to run CPUID there. */
    HWLOC_CALL(hwloc_topology_set_components)
    (topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    if (HWLOC_CALL(hwloc_topology_load)(topology) == 0) {
        const int depth = HWLOC_CALL(hwloc_get_type_depth)(topology, HWLOC_OBJ_PU);
        hwloc_obj_t cpu = HWLOC_CALL(hwloc_get_obj_by_depth)(topology, depth, 0);
        for (; cpu != NULL; cpu = cpu->next_cousin) {
            if (cpu->os_index < MAX_CPUS && cpu->parent->type == HWLOC_OBJ_CORE) {
                core_of_cpu[cpu->os_index] = (uint16_t)(cpu->parent->logical_index + 1);
            }
        }
    }
    HWLOC_CALL(hwloc_topology_destroy)(topology);
}

static void load_core_map(void) {
    /* Only the environment can stop hwloc from printing warnings, and from loading its plug-ins,
     * which bring in graphics and XML libraries. setenv is safe only while there is one thread. */
    const bool is_alone = proc_number("", "proc/self/status", "Threads:", 0) == 1;
    static const char *const settings[][2] = {{"HWLOC_PLUGINS_PATH", "/dev/null"},
                                              {"HWLOC_HIDE_ERRORS", "2"}};
    bool is_set[2];
    for (size_t i = 0; i < 2; i++) {
        is_set[i] = is_alone && getenv(settings[i][0]) == NULL &&
                    setenv(settings[i][0], settings[i][1], 0) == 0;
    }
    void *library = dlopen("libhwloc.so.15", RTLD_LAZY | RTLD_LOCAL);
    if (library != NULL) {
        read_topology(library);
        (void)dlclose(library);
    }
    for (size_t i = 0; i < 2; i++) {
        if (is_set[i]) {
            (void)unsetenv(settings[i][0]);
        }
    }
}

uint32_t cpu_mask_count_cores(const CpuMask *mask) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, load_core_map);
    CpuMask cores = {0};
    uint32_t unknown = 0;
    for (size_t cpu = 0; cpu < MAX_CPUS; cpu++) {
        if (!CPU_ISSET_S(cpu, sizeof *mask, mask->sets)) {
            continue;
        }
        if (core_of_cpu[cpu] == 0) {
            unknown++;
        } else {
            CPU_SET_S(core_of_cpu[cpu] - 1U, sizeof cores, cores.sets);
        }
    }
    return unknown + (uint32_t)CPU_COUNT_S(sizeof cores, cores.sets);
}
