/* Measures the memory bandwidth and arithmetic rates that bound any engine on this machine, and
 * prints them as JSON:  limits THREADS
 * The arithmetic is that of AVX-512 or else AVX2; on other processors those rates are null. */
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    MAX_THREADS = 1024,
    TRIALS = 5,
    MEMORY_BYTES = 1 << 30, /* well past any cache */
    STREAMS = 4,            /* a core reads faster from several distant places than from one */
    CHAINS = 12,            /* independent sums, enough to hide each instruction's latency */
    STEPS = 1 << 24
};

typedef struct Share {
    const uint64_t *words;
    size_t count;
    double work; /* bytes or operations done */
    volatile uint64_t sink;
} Share;

typedef void *Workload(void *);

static void *read_memory(void *argument) {
    Share *mine = argument;
    size_t length = mine->count / STREAMS;
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i += 64 / sizeof sum) /* one word fetches its whole cache line */
#pragma GCC unroll STREAMS
        for (size_t stream = 0; stream < STREAMS; stream++)
            sum += mine->words[stream * length + i];
    mine->sink = sum;
    mine->work = (double)(length * STREAMS * sizeof sum);
    return NULL;
}

#if defined(__x86_64__)
#include <immintrin.h>

/* Keeps the compiler from knowing a register's value, so that it cannot drop or merge the work. */
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))

/* `step` gives the next `sum`, with a multiplication and an addition for each element. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it takes the pointer's star for a product. */
#define DEFINE_ARITHMETIC(name, features, vector, element, step)                                   \
    __attribute__((target(features))) static void *name(void *argument) {                          \
        vector sums[CHAINS] = {0};                                                                 \
        vector factor = (vector){0} + 3;                                                           \
        for (int i = 0; i < STEPS; i++)                                                            \
            _Pragma("GCC unroll CHAINS") for (int chain = 0; chain < CHAINS; chain++) {            \
                OPAQUE(factor);                                                                    \
                vector sum = sums[chain];                                                          \
                sum = (step);                                                                      \
                OPAQUE(sum);                                                                       \
                sums[chain] = sum;                                                                 \
            }                                                                                      \
        ((Share *)argument)->work = 2.0 * sizeof(vector) / sizeof(element) * CHAINS * STEPS;       \
        return NULL;                                                                               \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_ARITHMETIC(floats_256, "avx2,fma", __m256, float, _mm256_fmadd_ps(factor, factor, sum))
DEFINE_ARITHMETIC(floats_512, "avx512f", __m512, float, _mm512_fmadd_ps(factor, factor, sum))
/* Summed in 16 bits, the fastest form, which no kernel can keep up without widening at times. */
DEFINE_ARITHMETIC(bytes_256, "avx2", __m256i, int8_t,
                  _mm256_add_epi16(sum, _mm256_maddubs_epi16(factor, factor)))
DEFINE_ARITHMETIC(bytes_512, "avx512bw", __m512i, int8_t,
                  _mm512_add_epi16(sum, _mm512_maddubs_epi16(factor, factor)))
DEFINE_ARITHMETIC(bytes_vnni, "avx512vnni", __m512i, int8_t,
                  _mm512_dpbusd_epi32(sum, factor, factor))

static Workload *arithmetic(bool floats) {
    if (__builtin_cpu_supports("avx512vnni"))
        return floats ? floats_512 : bytes_vnni;
    if (__builtin_cpu_supports("avx512bw"))
        return floats ? floats_512 : bytes_512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return floats ? floats_256 : bytes_256;
    return NULL;
}
#else
static Workload *arithmetic(bool floats) {
    (void)floats;
    return NULL;
}
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Gives a thread a CPU of its own, since some systems let short runs share one. */
static void bind_thread(pthread_attr_t *attributes, size_t index) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    index %= (size_t)CPU_COUNT(&allowed);
    size_t cpu = 0;
    while (!CPU_ISSET(cpu, &allowed) || index-- > 0)
        cpu++;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    pthread_attr_setaffinity_np(attributes, sizeof own, &own);
}

static double rate_of(Workload *workload, Share *shares, size_t threads) {
    pthread_t workers[MAX_THREADS];
    double start = now(), done = 0;
    for (size_t i = 0; i < threads; i++) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        bind_thread(&attributes, i);
        if (pthread_create(&workers[i], &attributes, workload, &shares[i]) != 0) {
            fputs("limits: cannot start a thread\n", stderr);
            exit(1);
        }
        pthread_attr_destroy(&attributes);
    }
    for (size_t i = 0; i < threads; i++) {
        pthread_join(workers[i], NULL);
        done += shares[i].work;
    }
    return done / (now() - start);
}

static void print_best(const char *prefix, Workload *workload, Share *shares, size_t threads) {
    double best = 0;
    for (int trial = 0; workload && trial < TRIALS; trial++) {
        double rate = rate_of(workload, shares, threads);
        best = rate > best ? rate : best;
    }
    printf(workload ? "%s%.4g" : "%snull", prefix, best);
}

int main(int argc, char **argv) {
    static Share shares[MAX_THREADS];
    size_t threads = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    if (threads < 1 || threads > MAX_THREADS) {
        fputs("usage: limits THREADS\n", stderr);
        return 2;
    }
    uint64_t *words = malloc(MEMORY_BYTES);
    if (!words) {
        fputs("limits: cannot allocate 1 GiB\n", stderr);
        return 1;
    }
    memset(words, 1, MEMORY_BYTES);
    size_t each = MEMORY_BYTES / sizeof *words / threads;
    for (size_t i = 0; i < threads; i++)
        shares[i] = (Share){.words = words + i * each, .count = each};
    print_best("{\"bytes_per_second\": ", read_memory, shares, threads);
    print_best(", \"f32_operations_per_second\": ", arithmetic(true), shares, threads);
    print_best(", \"int8_operations_per_second\": ", arithmetic(false), shares, threads);
    puts("}");
    free(words);
    return 0;
}
