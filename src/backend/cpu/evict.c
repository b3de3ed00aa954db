/* Empties the caches of a range of memory, so that a timing reads it from main memory. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

/* Intel's CPUs finish each plain flush before they start the next, which is many times slower. */
static bool has_unordered_flush(void) {
    uint32_t eax = 0;
    uint32_t ebx = 0;
    uint32_t ecx = 0;
    uint32_t edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_CLFLUSHOPT) != 0;
}

void cpu_evict(const void *memory, uint64_t bytes) {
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
void cpu_evict(const void *memory, uint64_t bytes) {
    for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
        __asm__ volatile("dc civac, %0" : : "r"((const uint8_t *)memory + at) : "memory");
    }
    atomic_thread_fence(memory_order_seq_cst);
}
#else
void cpu_evict(const void *memory, uint64_t bytes) {
    (void)memory;
    (void)bytes;
}
#endif
