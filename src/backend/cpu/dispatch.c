/* Code that depends on the CPU's features: choosing a kernel set, and flushing the caches. */
#include "backend/cpu/kernels.h"

#include "os/host.h"

#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

/* Register state that the operating system saves, as bits of XCR0. */
#define SAVES_YMM 0x06U
#define SAVES_ZMM 0xE6U

static bool has_all(uint32_t bits, uint32_t required) {
    return (bits & required) == required;
}

static bool x86_supports(uint32_t saved_state, uint32_t leaf7_ebx, uint32_t leaf7_ecx) {
    uint32_t eax = 0;
    uint32_t ebx = 0;
    uint32_t ecx = 0;
    uint32_t edx = 0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return false;
    }
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return has_all(eax, saved_state) && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           has_all(ebx, leaf7_ebx) && has_all(ecx, leaf7_ecx);
}

static bool runs_avx2(void) {
    return x86_supports(SAVES_YMM, bit_AVX2, 0);
}

static bool runs_avx512bw(void) {
    return x86_supports(SAVES_ZMM,
                        bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, 0);
}

static bool runs_avx512(void) {
    return runs_avx512bw() && x86_supports(SAVES_ZMM, 0, bit_AVX512VNNI);
}
#endif

static const struct {
    const CpuKernels *kernels;
    bool (*runs)(void);
} sets[] = {
#if defined(__x86_64__)
    {&cpu_kernels_avx512, runs_avx512},
    {&cpu_kernels_avx512bw, runs_avx512bw},
    {&cpu_kernels_avx2, runs_avx2},
#elif defined(__aarch64__)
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
    for (uint32_t i = 0;; i++) {
        const CpuKernels *kernels = cpu_kernels_at(i);
        if (!kernels || !name || strcasecmp(name, kernels->name) == 0) {
            return kernels;
        }
    }
}

const char *cpu_kernels_name(const CpuKernels *kernels) {
    return kernels->name;
}

/* ---- Flushing the caches ---- */

#if defined(__x86_64__)
/* Detects CLFLUSHOPT. Intel's CPUs serialise plain CLFLUSH, which is many times slower. */
static bool has_unordered_flush(void) {
    uint32_t eax = 0;
    uint32_t ebx = 0;
    uint32_t ecx = 0;
    uint32_t edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_CLFLUSHOPT) != 0;
}

void cpu_flush_caches(const void *memory, uint64_t bytes) {
    const bool unordered = has_unordered_flush();
    for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
        const uint8_t *line = (const uint8_t *)memory + at;
        if (unordered) {
            __asm__ volatile("clflushopt %0" : : "m"(*line) : "memory");
        } else {
            _mm_clflush(line);
        }
    }
    _mm_mfence();
}
#elif defined(__aarch64__)
void cpu_flush_caches(const void *memory, uint64_t bytes) {
    for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
        __asm__ volatile("dc civac, %0" : : "r"((const uint8_t *)memory + at) : "memory");
    }
    atomic_thread_fence(memory_order_seq_cst);
}
#else
void cpu_flush_caches(const void *memory, uint64_t bytes) {
    (void)memory;
    (void)bytes;
}
#endif
