/* What the kernel tests share. They use no test library, so that they can be cross-built and run
 * under an emulator. Each checks every set that the CPU runs. */
#ifndef SNUG_TESTS_CPU_CHECK_H
#define SNUG_TESTS_CPU_CHECK_H

#include "cpu/kernels.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_FENCED 64

typedef struct checker {
    const cpu_kernels *kernels;
    ledger book;
    pool *one_thread, *many_threads;
    uint64_t random;
    char subject[128]; /* what is being checked, for the message of a failure */
    struct {
        void *start;
        size_t bytes;
    } fenced[MAX_FENCED];
    uint32_t fenced_count;
} checker;

#define CHECK(test, condition)                                                                     \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: %s, %s: %s\n", __FILE__, __LINE__,                       \
                          (test)->kernels->name, (test)->subject, #condition);                     \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline uint32_t random_bits(checker *test) {
    test->random = test->random * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(test->random >> 32);
}

/* Memory that ends where an unreadable page starts. Read as floats or halves, it is full of NaN. */
static inline void *fenced_bytes(checker *test, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t usable = size_round_up(bytes, page);
    uint8_t *start =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(test, start != MAP_FAILED && test->fenced_count < MAX_FENCED);
    CHECK(test, mprotect(start + usable, page, PROT_NONE) == 0);
    test->fenced[test->fenced_count].start = start;
    test->fenced[test->fenced_count++].bytes = usable + page;
    memset(start, 0xFF, usable);
    return start + usable - bytes;
}

static inline void fenced_release(checker *test) {
    for (; test->fenced_count > 0; test->fenced_count--) {
        munmap(test->fenced[test->fenced_count - 1].start,
               test->fenced[test->fenced_count - 1].bytes);
    }
}

static inline float *fenced_floats(checker *test, size_t count) {
    return fenced_bytes(test, count * sizeof(float));
}

static inline float *random_floats(checker *test, size_t count, float largest) {
    float *floats = fenced_floats(test, count);
    for (size_t i = 0; i < count; i++) {
        floats[i] = ((float)random_bits(test) * 0x1p-31F - 1) * largest;
    }
    return floats;
}

static inline bool same_bits(const void *a, const void *b, size_t floats) {
    return memcmp(a, b, floats * sizeof(float)) == 0;
}

/* With exactly the scratch that was asked for. */
static inline cpu fenced_cpu(checker *test, const cpu_kernels *kernels, pool *workers,
                             cpu_scratch_size size) {
    CHECK(test, size.shared_bytes % CACHE_LINE == 0 && size.thread_bytes % CACHE_LINE == 0);
    return (cpu){kernels, workers, fenced_bytes(test, size.shared_bytes),
                 fenced_bytes(test, size.thread_bytes * pool_threads(workers)), size.thread_bytes};
}

static inline int check_every_set(void (*check)(checker *test)) {
    checker test = {.kernels = cpu_kernels_at(0)};
    ledger_init(&test.book, SIZE_HUGE);
    CHECK(&test, pool_create(&test.book, 1, &test.one_thread, NULL) == SNUG_OK);
    CHECK(&test, pool_create(&test.book, 3, &test.many_threads, NULL) == SNUG_OK);
    const uint32_t most = getenv("SNUG_BEST_SET_ONLY") ? 1 : UINT32_MAX; /* emulators are slow */
    for (uint32_t i = 0; i < most && cpu_kernels_at(i); i++) {
        test.kernels = cpu_kernels_at(i);
        test.random = 1;
        CHECK(&test, cpu_kernels_find(test.kernels->name) == test.kernels);
        check(&test);
        printf("%s passed\n", test.kernels->name);
    }
    pool_destroy(test.one_thread);
    pool_destroy(test.many_threads);
    return 0;
}

#endif
