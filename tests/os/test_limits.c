/* The limits, read from made-up /proc and /sys trees. */
#include "base/size.h"
#include "os/limits.h"
#include "os/linux/cores.h"

#include <dlfcn.h>
#include <ftw.h>
#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cmocka.h>

#define V1_UNLIMITED "9223372036854771712\n"
#define V2_MOUNT "30 25 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static void put(const char *root, const char *name, const char *text) {
    char path[OS_PATH_BYTES];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    assert_int_equal(os_path_write_file(path, text, strlen(text)), 0);
}

static void put_mib(const char *root, const char *name, uint64_t mib) {
    char text[32];
    (void)snprintf(text, sizeof text, "%" PRIu64 "\n", mib * MIB);
    put(root, name, text);
}

/* 16 GiB, of which 8 are available; this process holds 2 MiB of its own. */
static int make_machine(void **state) {
    char *root = strdup("/tmp/snug-limits-XXXXXX");
    assert_non_null(mkdtemp(root));
    put(root, "proc/meminfo",
        "MemTotal:       16777216 kB\nMemFree: 1024 kB\nMemAvailable:    8388608 kB\n"
        "SwapFree: 99999999 kB\nCommitLimit: 4194304 kB\nCommitted_AS: 3145728 kB\n");
    put(root, "proc/self/status", "VmRSS:\t    5120 kB\nRssAnon:\t    2048 kB\n");
    *state = root;
    return 0;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_machine(void **state) {
    const int result = nftw(*state, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void expect_mib(const char *root, uint64_t mib, const char *bound_by) {
    const OsMemoryLimits limits = os_read_memory_limits(root);
    assert_string_equal(limits.bound_by, bound_by);
    assert_int_equal(limits.available_bytes, mib * MIB);
    assert_int_equal(limits.total_bytes, 16 * GIB);
}

static void available_memory_has_no_swap(void **state) {
    expect_mib(*state, 8194, "available memory");
    put(*state, "proc/meminfo",
        "MemTotal: 16777216 kB\nMemFree: 1024 kB\nActive(file): 2048 kB\nInactive(file): 4096 kB");
    expect_mib(*state, 9, "available memory");
}

static void put_arc(const char *root, uint64_t mib) {
    char text[400];
    (void)snprintf(text, sizeof text,
                   "9 1 0x01 147 39984 1 2\nname                            type data\n"
                   "c_min                           4    536870912\n"
                   "size                            4    %" PRIu64 "\n"
                   "anon_size                       4    1048576\n",
                   mib * MIB);
    put(root, "proc/spl/kstat/zfs/arcstats", text);
}

static void zfs_gives_its_cache_back(void **state) {
    put_arc(*state, 6144);
    expect_mib(*state, 8194 + 6144 - 512 - 1, "available memory");
    put_arc(*state, 100);
    expect_mib(*state, 8194, "available memory");
    put_arc(*state, 65536); /* a container's host */
    expect_mib(*state, 8194, "available memory");
}

static void only_resident_tmpfs_pages_are_free_to_map(void **state) {
    put(*state, "proc/meminfo", "MemTotal: 16777216 kB\nMemAvailable: 1024 kB\nShmem: 10240 kB");
    assert_int_equal(os_read_memory_limits_mapping(*state, 4 * MIB).available_bytes, 7 * MIB);
    assert_int_equal(os_read_memory_limits_mapping(*state, GIB).available_bytes, 13 * MIB);
}

static void v2_takes_the_tightest_ancestor(void **state) {
    const char *root = *state;
    put(root, "proc/self/cgroup", "0::/a/b:c\n");
    put(root, "proc/self/mountinfo", V2_MOUNT);
    put(root, "cg/a/b:c/memory.max", "max\n");
    expect_mib(root, 8194, "available memory");
    put_mib(root, "cg/a/b:c/memory.max", 2048);
    put_mib(root, "cg/a/b:c/memory.current", 2);
    expect_mib(root, 2048, "the cgroup limit");

    /* Of 1 GiB of page cache, 3 MiB can be dropped: the rest is shared memory or locked. */
    put_mib(root, "cg/a/memory.max", 3072);
    put_mib(root, "cg/a/memory.current", 2048);
    put(root, "cg/a/memory.stat",
        "file 1073741824\nshmem 1069547520\ninactive_file 1048576\nactive_file 2097152\n"
        "unevictable 1048576\n");
    expect_mib(root, 1029, "the cgroup limit");
    put_mib(root, "cg/a/b:c/memory.high", 512);
    expect_mib(root, 512, "the cgroup's memory.high");
    put_mib(root, "cg/a/memory.current", 4096);
    expect_mib(root, 0, "the cgroup limit");
}

static void a_namespace_has_its_limit_at_the_mount(void **state) {
    put(*state, "proc/self/mountinfo", V2_MOUNT);
    put_mib(*state, "cg/memory.max", 256);
    put_mib(*state, "memory.max", 1);
    put(*state, "proc/self/cgroup", "0::/\n");
    expect_mib(*state, 256, "the cgroup limit");
    put(*state, "proc/self/cgroup", "0::/../outside\n");
    expect_mib(*state, 256, "the cgroup limit");
}

static void v1_wins_in_a_hybrid_container(void **state) {
    const char *root = *state;
    char mounts[20000];
    (void)snprintf(mounts, sizeof mounts,
                   "1 0 0:1 / / rw - overlay overlay lowerdir=%012000d\n" V2_MOUNT
                   "3 1 0:3 /docker/abc /my\\040memory rw - cgroup cgroup rw,memory\n"
                   "4 1 0:3 /docker/ab /other rw - cgroup cgroup rw,memory\n",
                   0);
    put(root, "proc/self/mountinfo", mounts);
    put(root, "proc/self/cgroup", "0::/\n5:name=memory:/x\n4:memory:/docker/abc/job\n");
    put(root, "my memory/memory.limit_in_bytes", V1_UNLIMITED);
    expect_mib(root, 8194, "available memory");
    put_mib(root, "my memory/job/memory.limit_in_bytes", 1024);
    put_mib(root, "my memory/job/memory.usage_in_bytes", 1024);
    put(root, "my memory/job/memory.stat",
        "active_file 1\ntotal_inactive_file 524288000\ntotal_active_file 10485760\n");
    expect_mib(root, 512, "the cgroup limit");
    put(root, "my memory/memory.stat", "hierarchical_memory_limit 104857600\n");
    expect_mib(root, 100, "the cgroup limit");
    put(root, "my memory/memory.use_hierarchy", "0\n");
    expect_mib(root, 512, "the cgroup limit");
}

static void put_pressure(const char *root, const char *name, uint32_t microseconds) {
    char text[200];
    (void)snprintf(text, sizeof text,
                   "some avg10=1.50 avg60=0.00 avg300=0.00 total=%u\n"
                   "full avg10=0.00 avg60=0.00 avg300=0.00 total=7\n",
                   microseconds);
    put(root, name, text);
}

static void expect_strain(const char *root, uint64_t others_mib, uint32_t stalled_ms) {
    const uint64_t faults = os_major_faults();
    const OsMemoryStrain strain = os_read_memory_strain(root);
    assert_int_equal(strain.others_mapped_bytes, others_mib * MIB);
    assert_int_equal((uint32_t)(strain.stalled_seconds * 1000 + 0.5), stalled_ms);
    assert_in_range(strain.major_faults, faults, os_major_faults());
}

/* 1,000 MiB of files are mapped, 100 of them by this process, and stalls have taken 9 seconds. */
static void put_strained_machine(const char *root) {
    put(root, "proc/meminfo", "MemTotal: 16777216 kB\nShmemPmdMapped: 5 kB\nMapped: 1024000 kB\n");
    put(root, "proc/self/status", "RssAnon:\t 2048 kB\nRssFile:\t 102400 kB\n");
    put_pressure(root, "proc/pressure/memory", 9000000);
}

static void strain_is_the_machines_unless_a_cgroup_is_tighter(void **state) {
    const char *root = *state;
    expect_strain(root, 0, 0); /* a kernel without pressure files */
    put_strained_machine(root);
    expect_strain(root, 900, 9000);

    put(root, "proc/self/cgroup", "0::/a/b\n");
    put(root, "proc/self/mountinfo", V2_MOUNT);
    put(root, "cg/a/b/memory.max", "max\n");
    put(root, "cg/a/b/memory.stat", "file 999999999\nfile_mapped 52428800\n");
    put_pressure(root, "cg/a/b/memory.pressure", 1000);
    put_mib(root, "cg/a/memory.max", 32768);
    put(root, "cg/a/memory.stat", "file 999999999\nfile_mapped 314572800\n");
    put_pressure(root, "cg/a/memory.pressure", 2500000);
    expect_strain(root, 900, 9000);
    put_mib(root, "cg/a/memory.max", 2048);
    expect_strain(root, 200, 2500);
    /* Of two equal limits, the outer one has more programs under it. */
    put_mib(root, "cg/a/b/memory.max", 2048);
    expect_strain(root, 200, 2500);
    /* Another cgroup was charged for half of the pages that this process maps. */
    put_mib(root, "cg/a/b/memory.max", 1024);
    expect_strain(root, 0, 1);
}

static void v1_has_mappings_of_its_own_and_the_machines_stalls(void **state) {
    const char *root = *state;
    put_strained_machine(root);
    put(root, "proc/self/mountinfo", V2_MOUNT "3 1 0:3 / /memory rw - cgroup cgroup rw,memory\n");
    put(root, "proc/self/cgroup", "0::/\n4:memory:/a/b\n");
    put(root, "memory/a/b/memory.limit_in_bytes", V1_UNLIMITED);
    put(root, "memory/a/memory.limit_in_bytes", V1_UNLIMITED);
    expect_strain(root, 900, 9000);
    put(root, "memory/a/b/memory.stat",
        "mapped_file 1\nhierarchical_memory_limit 1073741824\ntotal_mapped_file 115343360\n");
    expect_strain(root, 10, 9000);
    put_mib(root, "memory/a/memory.limit_in_bytes", 1024);
    put(root, "memory/a/memory.stat", "mapped_file 1\ntotal_mapped_file 524288000\n");
    expect_strain(root, 400, 9000);
}

/* The limit is real, so it is huge, and the process is made to look nearly as large. */
static void expect_rlimit(const char *root, int resource, const char *key, uint64_t mib,
                          const char *bound_by) {
    struct rlimit before;
    assert_int_equal(getrlimit(resource, &before), 0);
    const struct rlimit lowered = {UINT64_C(1) << 47, before.rlim_max};
    if (setrlimit(resource, &lowered) != 0) {
        skip();
    }
    char status[128];
    (void)snprintf(status, sizeof status, "%s\t%" PRIu64 " kB\nVmRSS: 5120 kB\nRssAnon: 2048 kB\n",
                   key, (uint64_t)(lowered.rlim_cur - GIB) / KIB);
    put(root, "proc/self/status", status);
    expect_mib(root, mib, bound_by);
    assert_int_equal(setrlimit(resource, &before), 0);
}

static void rlimits_lose_what_is_mapped_but_not_resident(void **state) {
    expect_rlimit(*state, RLIMIT_AS, "VmSize:", 1029, "ulimit -v");
    expect_rlimit(*state, RLIMIT_DATA, "VmData:", 1026, "ulimit -d");
}

static void only_strict_overcommit_binds(void **state) {
    put(*state, "proc/sys/vm/admin_reserve_kbytes", "8192\n");
    put(*state, "proc/sys/vm/user_reserve_kbytes", "131072\n");
    put(*state, "proc/sys/vm/overcommit_memory", "0\n");
    expect_mib(*state, 8194, "available memory");
    put(*state, "proc/sys/vm/overcommit_memory", "2\n");
    expect_mib(*state, 1024 - 8 - 128 + 2, "strict overcommit");
}

/* hwloc reads this machine from the environment. Real CPUs are not in it, so each is a core. */
#define THREE_CORES "core:3 pu:2(indexes=1000,1001,1002,1003,2000,4000)"

static void siblings_count_once(void **state) {
    (void)state;
    static const size_t cpus[] = {1000, 1001, 1003, 2000, 4000, 5000};
    CpuMask mask = {0};
    for (size_t i = 0; i < COUNT_OF(cpus); i++) {
        CPU_SET_S(cpus[i], sizeof mask, mask.sets);
    }
    assert_int_equal(cpu_mask_count_cores(&mask), 4);
    assert_null(dlopen("libhwloc.so.15", RTLD_LAZY | RTLD_NOLOAD));
    assert_null(getenv("HWLOC_PLUGINS_PATH"));
}

static void a_quota_in_any_ancestor_caps_threads(void **state) {
    const char *root = *state;
    const uint32_t all = os_usable_threads(root);
    if (all < 2) {
        skip();
    }
    put(root, "proc/self/mountinfo",
        "2 1 0:2 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "3 1 0:3 / /set rw - cgroup cgroup rw,cpuset\n" V2_MOUNT);
    put(root, "proc/self/cgroup", "0::/a/b\n");
    put(root, "cg/a/b/cpu.max", "max 100000\n");
    assert_int_equal(os_usable_threads(root), all);
    put(root, "cg/a/cpu.max", "150000 100000\n");
    assert_int_equal(os_usable_threads(root), 2);
    put(root, "cg/cpu.max", "10000 100000\n");
    assert_int_equal(os_usable_threads(root), 1);

    put(root, "proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/a/b\n0::/a/b\n");
    put(root, "cpu/a/cpu.cfs_period_us", "50000\n");
    put(root, "cpu/a/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(os_usable_threads(root), all);
    put(root, "cpu/a/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(os_usable_threads(root), 1);
}

static void the_peak_outlives_the_memory(void **state) {
    (void)state;
    const uint64_t bytes = os_peak_resident_bytes() + 16 * MIB;
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    assert_int_equal(munmap(pages, bytes), 0);
    assert_in_range(os_peak_resident_bytes(), bytes, 2 * bytes);
}

#define ON_MACHINE(test) cmocka_unit_test_setup_teardown(test, make_machine, remove_machine)

int main(void) {
    (void)setenv("HWLOC_SYNTHETIC", THREE_CORES, 1);
    (void)unsetenv("HWLOC_PLUGINS_PATH");
    const struct CMUnitTest tests[] = {
        ON_MACHINE(available_memory_has_no_swap),
        ON_MACHINE(zfs_gives_its_cache_back),
        ON_MACHINE(only_resident_tmpfs_pages_are_free_to_map),
        ON_MACHINE(v2_takes_the_tightest_ancestor),
        ON_MACHINE(a_namespace_has_its_limit_at_the_mount),
        ON_MACHINE(v1_wins_in_a_hybrid_container),
        ON_MACHINE(strain_is_the_machines_unless_a_cgroup_is_tighter),
        ON_MACHINE(v1_has_mappings_of_its_own_and_the_machines_stalls),
        ON_MACHINE(rlimits_lose_what_is_mapped_but_not_resident),
        ON_MACHINE(only_strict_overcommit_binds),
        cmocka_unit_test(siblings_count_once),
        ON_MACHINE(a_quota_in_any_ancestor_caps_threads),
        cmocka_unit_test(the_peak_outlives_the_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
