/* What the CPU ops share: choosing a kernel set, laying out scratch and splitting work. */
#include "backend/cpu/kernels.h"

#include "os/host.h"

#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

/* Register state that the operating system saves, as bits of XCR0. */
#define SAVES_YMM 0x06U
#define SAVES_ZMM 0xE6U
#define SAVES_TILES 0x60000U
/* Bits of CPUID's leaf 7 that compilers name differently. */
#define AVX_VNNI 0x10U
#define AMX_TILE_AND_INT8 0x3000000U

static bool has_all(uint32_t bits, uint32_t required) {
    return (bits & required) == required;
}

static bool has_leaf7_bits(uint32_t in_ebx, uint32_t in_ecx) {
    uint32_t eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && has_all(ebx, in_ebx) &&
           has_all(ecx, in_ecx);
}

static bool x86_supports(uint32_t saved_state, uint32_t leaf7_ebx) {
    uint32_t eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return false;
    }
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return has_all(eax, saved_state) && has_leaf7_bits(leaf7_ebx, 0);
}

static bool runs_avx2(void) {
    return x86_supports(SAVES_YMM, bit_AVX2);
}

static bool runs_avx512bw(void) {
    return x86_supports(SAVES_ZMM,
                        bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

static bool runs_avx512(void) {
    return runs_avx512bw() && has_leaf7_bits(0, bit_AVX512VNNI);
}

static bool runs_avx512vbmi(void) {
    return runs_avx512() && has_leaf7_bits(0, bit_AVX512VBMI | bit_GFNI);
}

static bool runs_avxvnni(void) {
    uint32_t eax, ebx, ecx, edx;
    return runs_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has_all(eax, AVX_VNNI);
}

static bool runs_amx(void) {
    uint32_t eax, ebx, ecx, edx;
    return runs_avx512vbmi() && x86_supports(SAVES_TILES, 0) &&
           __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && has_all(edx, AMX_TILE_AND_INT8) &&
           os_cpu_permit_tiles();
}
#endif

static const struct {
    const CpuKernels *kernels;
    bool (*runs)(void);
} sets[] = {
#if defined(__x86_64__)
    {&cpu_kernels_avx512vbmi, runs_avx512vbmi},
    {&cpu_kernels_amx, runs_amx}, /* not the default, since its speed is unknown */
    {&cpu_kernels_avx512, runs_avx512},
    {&cpu_kernels_avx512bw, runs_avx512bw},
    {&cpu_kernels_avxvnni, runs_avxvnni},
    {&cpu_kernels_avx2, runs_avx2},
#elif defined(__aarch64__)
    {&cpu_kernels_i8mm, os_cpu_has_int8_matrices},
    {&cpu_kernels_neon, os_cpu_has_dot_product},
#endif
    {&cpu_kernels_scalar, NULL},
};

const CpuKernels *cpu_kernels_at(uint32_t index) {
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        if ((!sets[i].runs || sets[i].runs()) && index-- == 0) {
            return sets[i].kernels;
        }
    }
    return NULL;
}

const CpuKernels *cpu_kernels_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        /* The name comes first, since trying AMX enlarges the whole process's signal frames. */
        if ((!name || strcasecmp(name, sets[i].kernels->name) == 0) &&
            (!sets[i].runs || sets[i].runs())) {
            return sets[i].kernels;
        }
    }
    return NULL;
}

const char *cpu_kernels_name(const CpuKernels *kernels) {
    return kernels->name;
}

/* ---- Scratch and tasks ---- */

void *bump_alloc(Bump *bump, uint64_t bytes) {
    const uint64_t start = scratch_reserve(&bump->bytes, bytes);
    return bump->base != NULL ? bump->base + start : NULL;
}

typedef struct Ranges {
    uint64_t count, step;
    RangeTask *task;
    void *context;
} Ranges;

static void range_task(void *argument, uint32_t task, uint32_t thread) {
    const Ranges *ranges = argument;
    const uint64_t first = task * ranges->step;
    ranges->task(ranges->context, first, size_min(first + ranges->step, ranges->count), thread);
}

void cpu_run_ranges(Pool *pool, uint64_t count, uint64_t step, RangeTask *task, void *context) {
    Ranges ranges = {count, step, task, context};
    pool_run(pool, (uint32_t)size_div_up(count, step), range_task, &ranges);
}

void cpu_flush_caches(const void *memory, uint64_t bytes) {
#if defined(__x86_64__)
    /* Intel's CPUs serialise plain CLFLUSH, which is many times slower than CLFLUSHOPT. */
    const bool unordered = has_leaf7_bits(bit_CLFLUSHOPT, 0);
    for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
        const uint8_t *line = (const uint8_t *)memory + at;
        if (unordered) {
            __asm__ volatile("clflushopt %0" : : "m"(*line) : "memory");
        } else {
            _mm_clflush(line);
        }
    }
    _mm_mfence();
#elif defined(__aarch64__)
    for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
        __asm__ volatile("dc civac, %0" : : "r"((const uint8_t *)memory + at) : "memory");
    }
    atomic_thread_fence(memory_order_seq_cst);
#else
    (void)memory;
    (void)bytes;
#endif
}
