/* Which kernel sets this CPU and its operating system can run. */
#include "backend/cpu/kernels.h"

#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>

/* Register state that the operating system saves, as bits of XCR0. */
#define SAVES_YMM 0x06U
#define SAVES_ZMM 0xE6U

static bool has_all(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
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
#elif defined(__aarch64__)
#include <sys/auxv.h>

static bool runs_neon(void) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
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
    {&cpu_kernels_neon, runs_neon},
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
