/* Thread counts and seats on made-up machines, which hwloc reads from made-up /sys trees. */
#include "base/size.h"
#include "os/linux/cores.h"

#include <ftw.h>
#include <hwloc.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { MOST_SEATS = 32 };
#define ALL UINT32_MAX

/* A run of equal cores. A rating of 0 is left out of the tree. */
typedef struct Cluster {
    uint32_t cores, siblings, node, megahertz, capacity;
} Cluster;

static void put(const char *root, const char *folder, uint32_t index, const char *name,
                const char *format, uint32_t value) {
    char path[OS_PATH_BYTES], text[64];
    (void)snprintf(path, sizeof path, "%s/sys/devices/system/%s/%s%u/%s", root, folder, folder,
                   index, name);
    (void)snprintf(text, sizeof text, format, value);
    assert_int_equal(os_path_write_file(path, text, strlen(text)), 0);
}

/* CPUs are numbered in the order of the clusters, with siblings side by side. */
static void describe(const char *root, const Cluster *clusters, size_t count) {
    uint32_t cpu = 0, node_cpus[4] = {0};
    for (const Cluster *cluster = clusters; cluster < clusters + count; cluster++) {
        for (uint32_t i = 0; i < cluster->cores * cluster->siblings; i++, cpu++) {
            const uint32_t first = cpu - i % cluster->siblings;
            const uint32_t siblings = ((1U << cluster->siblings) - 1) << first;
            put(root, "cpu", cpu, "topology/thread_siblings", "%08x\n", siblings);
            put(root, "cpu", cpu, "topology/core_siblings", "%08x\n", ALL);
            put(root, "cpu", cpu, "topology/core_id", "%u\n", first);
            if (cluster->megahertz != 0) {
                put(root, "cpu", cpu, "cpufreq/cpuinfo_max_freq", "%u000\n", cluster->megahertz);
            }
            if (cluster->capacity != 0) {
                put(root, "cpu", cpu, "cpu_capacity", "%u\n", cluster->capacity);
            }
            node_cpus[cluster->node] |= 1U << cpu;
        }
        put(root, "node", cluster->node, "cpumap", "%08x\n", node_cpus[cluster->node]);
        put(root, "node", cluster->node, "meminfo", "Node %u MemTotal: 1048576 kB\n",
            cluster->node);
    }
    assert_int_equal(setenv("HWLOC_FSROOT", root, 1), 0);
}

typedef struct Answer {
    uint32_t cores;
    OsSeat seats[MOST_SEATS];
} Answer;

/* `seats` has a letter for each seat's node, from a, and then its slowdown. A process reads the
 * topology only once, so a child does it. */
static void expect(uint32_t cpus, uint32_t cores, const char *seats) {
    Answer *answer =
        mmap(NULL, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const uint32_t count = (uint32_t)(strlen(seats) + 1) / 3;
    const pid_t child = fork();
    if (child == 0) {
        CpuMask mask = {0};
        memcpy(&mask, &cpus, sizeof cpus);
        answer->cores = cpu_mask_count_cores(&mask);
        cpu_mask_choose_seats(&mask, answer->seats, count);
        _exit(0);
    }
    assert_int_equal(waitpid(child, NULL, 0), child);
    char found[3 * MOST_SEATS] = "";
    for (uint32_t i = 0; i < count; i++) {
        found[3 * i] = (char)('a' + answer->seats[i].node);
        found[3 * i + 1] = (char)('0' + answer->seats[i].slowdown);
        found[3 * i + 2] = i + 1 < count ? ' ' : '\0';
    }
    assert_string_equal(found, seats);
    assert_int_equal(answer->cores, cores);
    assert_int_equal(munmap(answer, sizeof *answer), 0);
}

static void need_kinds(void) {
    if (HWLOC_API_VERSION < 0x00020400) {
        skip();
    }
}

static void favoured_cores_are_no_kind_of_their_own(void **state) {
    describe(*state, (Cluster[]){{1, 2, 0, 5300, 0}, {3, 2, 0, 5000, 0}}, 2);
    expect(0xff, 4, "a1 a1 a1 a1 a1 a1 a1 a1 a1");
}

static void efficiency_cores_come_before_siblings(void **state) {
    need_kinds();
    describe(*state, (Cluster[]){{2, 2, 0, 5200, 0}, {4, 1, 0, 3900, 0}}, 2);
    expect(0xff, 6, "a1 a1 a3 a3 a3 a3 a1 a1 a1 a1 a3");
    expect(0x13, 2, "a1 a3 a1");
    expect(0xf0, 4, "a1 a1 a1 a1");
}

static void little_cores_get_no_thread_unasked(void **state) {
    need_kinds();
    describe(*state, (Cluster[]){{3, 1, 0, 0, 280}, {2, 1, 0, 0, 800}, {1, 1, 0, 0, 1024}}, 3);
    expect(0x3f, 3, "a1 a3 a3 a6 a6 a6");
    expect(0x1f, 5, "a1 a1 a2 a2 a2");
    expect(0x07, 3, "a1 a1 a1");
}

static void threads_alternate_between_sockets(void **state) {
    describe(*state, (Cluster[]){{3, 2, 0, 0, 0}, {3, 2, 2, 0, 0}}, 2);
    expect(0xfff, 6, "a1 c1 a1 c1 a1 c1 a1 c1");
    expect(0x0ff, 4, "a1 c1 a1 a1");
    expect(0xfc0, 3, "c1 c1 c1 c1");
}

static void a_synthetic_machine_has_nodes_within_packages(void **state) {
    (void)state;
    assert_int_equal(setenv("HWLOC_SYNTHETIC", "package:2 numa:2 core:2 pu:2", 1), 0);
    expect(0xffff, 8, "a1 b1 c1 d1 a1 b1 c1 d1");
}

static int make_root(void **state) {
    *state = strdup("/tmp/snug-topology-XXXXXX");
    assert_non_null(mkdtemp(*state));
    return unsetenv("HWLOC_FSROOT") | unsetenv("HWLOC_SYNTHETIC");
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_root(void **state) {
    const int result = nftw(*state, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

#define ON_MACHINE(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MACHINE(favoured_cores_are_no_kind_of_their_own),
        ON_MACHINE(efficiency_cores_come_before_siblings),
        ON_MACHINE(little_cores_get_no_thread_unasked),
        ON_MACHINE(threads_alternate_between_sockets),
        ON_MACHINE(a_synthetic_machine_has_nodes_within_packages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
