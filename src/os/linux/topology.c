/* Kept loaded, hwloc would hold 0.6 MiB of every budget, so it is loaded once, asked about every
 * CPU, and unloaded. */
#include "os/linux/topology.h"

#include "os/linux/proc.h"

#include <dlfcn.h>
#include <hwloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define HWLOC_CALL(name) ((__typeof__(name) *)dlsym(library, #name))

/* Ratings, as parts of the best core's. Cores of one design differ by up to a tenth in their top
 * frequency, and hwloc makes a kind of each. */
#define SLOW_RATING 0.85
#define WEAK_RATING 0.55

static CpuFacts cpus[MAX_CPUS];

static void read_cores(void *library, hwloc_topology_t topology) {
    const int depth = HWLOC_CALL(hwloc_get_type_depth)(topology, HWLOC_OBJ_PU);
    hwloc_obj_t cpu = HWLOC_CALL(hwloc_get_obj_by_depth)(topology, depth, 0);
    __typeof__(hwloc_bitmap_first) *const first = HWLOC_CALL(hwloc_bitmap_first);
    for (; cpu != NULL; cpu = cpu->next_cousin) {
        if (cpu->os_index >= MAX_CPUS) {
            continue;
        }
        /* Of a CPU's nodes, Linux numbers the ordinary memory first. */
        const int node = first(cpu->nodeset);
        cpus[cpu->os_index].node = node > 0 && node < MAX_NODES ? (unsigned)node : 0;
        if (cpu->parent->type == HWLOC_OBJ_CORE) {
            cpus[cpu->os_index].core = cpu->parent->logical_index + 1;
        }
    }
}

#if HWLOC_API_VERSION >= 0x00020400

/* What hwloc tells about a kind of core. A figure that it lacks is 0. */
typedef struct Kind {
    double capacity, megahertz;
    bool is_atom;
} Kind;

/* Also sets `members` to the kind's CPUs. */
static Kind read_kind(void *library, hwloc_topology_t topology, int index, hwloc_bitmap_t members) {
    unsigned count = 0;
    struct hwloc_info_s *facts = NULL;
    HWLOC_CALL(hwloc_cpukinds_get_info)
    (topology, (unsigned)index, members, NULL, &count, &facts, 0);
    Kind kind = {0};
    for (unsigned i = 0; i < count; i++) {
        if (strcmp(facts[i].name, "LinuxCapacity") == 0) {
            kind.capacity = (double)strtoul(facts[i].value, NULL, 10);
        } else if (strcmp(facts[i].name, "FrequencyMaxMHz") == 0) {
            kind.megahertz = (double)strtoul(facts[i].value, NULL, 10);
        } else if (strcmp(facts[i].name, "CoreType") == 0) {
            kind.is_atom = strcmp(facts[i].value, "IntelAtom") == 0;
        }
    }
    return kind;
}

static bool is_rated_below(Kind kind, Kind best, double rating) {
    return (kind.capacity > 0 && kind.capacity < rating * best.capacity) ||
           (kind.megahertz > 0 && kind.megahertz < rating * best.megahertz);
}

static CpuGrade grade_of(Kind kind, Kind best) {
    if (is_rated_below(kind, best, WEAK_RATING)) {
        return GRADE_WEAK;
    }
    return kind.is_atom || is_rated_below(kind, best, SLOW_RATING) ? GRADE_SLOW : GRADE_FAST;
}

static void read_grades(void *library, hwloc_topology_t topology) {
    __typeof__(hwloc_cpukinds_get_nr) *const count_kinds = HWLOC_CALL(hwloc_cpukinds_get_nr);
    const int kinds = count_kinds != NULL ? count_kinds(topology, 0) : 0;
    hwloc_bitmap_t members = kinds > 1 ? HWLOC_CALL(hwloc_bitmap_alloc)() : NULL;
    if (members == NULL) {
        return;
    }
    Kind best = {0};
    for (int i = 0; i < kinds; i++) {
        const Kind kind = read_kind(library, topology, i, members);
        best.capacity = kind.capacity > best.capacity ? kind.capacity : best.capacity;
        best.megahertz = kind.megahertz > best.megahertz ? kind.megahertz : best.megahertz;
    }
    __typeof__(hwloc_bitmap_next) *const next = HWLOC_CALL(hwloc_bitmap_next);
    for (int i = 0; i < kinds; i++) {
        const CpuGrade grade = grade_of(read_kind(library, topology, i, members), best);
        for (int cpu = next(members, -1); cpu >= 0 && cpu < MAX_CPUS; cpu = next(members, cpu)) {
            cpus[cpu].grade = grade;
        }
    }
    HWLOC_CALL(hwloc_bitmap_free)(members);
}

#else

/* Releases before 2.4 know no kinds of cores. */
static void read_grades(void *library, hwloc_topology_t topology) {
    (void)library, (void)topology;
}

#endif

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
    /* Without groups to hang them on, all nodes would seem local to every CPU. */
    HWLOC_CALL(hwloc_topology_set_type_filter)
    (topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
    /* The x86 component would move this thread to every CPU in turn, to run CPUID there. */
    HWLOC_CALL(hwloc_topology_set_components)
    (topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    if (HWLOC_CALL(hwloc_topology_load)(topology) == 0) {
        read_cores(library, topology);
        read_grades(library, topology);
    }
    HWLOC_CALL(hwloc_topology_destroy)(topology);
}

static void load_topology(void) {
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

const CpuFacts *topology_cpus(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, load_topology);
    return cpus;
}
