/* What the kernel tests share. They use no test library, so that they can be cross-built and run
 * under an emulator. Each checks every set that the CPU runs. */
#ifndef SNUG_TESTS_CPU_CHECK_H
#define SNUG_TESTS_CPU_CHECK_H

#include "backend/cpu/kernels.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_GUARDED 64

typedef struct Checker {
    const CpuKernels *kernels;
    Ledger ledger;
    Pool *one_thread, *many_threads;
    uint64_t random;
    char subject[128]; /* what is being checked, for the message of a failure */
    struct {
        void *start;
        size_t bytes;
    } guarded[MAX_GUARDED];
    uint32_t guarded_count;
} Checker;

#define CHECK(test, condition)                                                                     \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: %s, %s: %s\n", __FILE__, __LINE__,                       \
                          (test)->kernels->name, (test)->subject, #condition);                     \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline uint32_t random_bits(Checker *test) {
    test->random = test->random * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(test->random >> 32);
}

/* Allocates memory that ends at a guard page. Read as f32 or f16, its initial contents are NaN. */
static inline void *guarded_bytes(Checker *test, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t usable = size_round_up(bytes, page);
    uint8_t *start =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(test, start != MAP_FAILED && test->guarded_count < MAX_GUARDED);
    CHECK(test, mprotect(start + usable, page, PROT_NONE) == 0);
    test->guarded[test->guarded_count].start = start;
    test->guarded[test->guarded_count++].bytes = usable + page;
    memset(start, 0xFF, usable);
    return start + usable - bytes;
}

static inline void guarded_release(Checker *test) {
    for (; test->guarded_count > 0; test->guarded_count--) {
        munmap(test->guarded[test->guarded_count - 1].start,
               test->guarded[test->guarded_count - 1].bytes);
    }
}

static inline float *guarded_floats(Checker *test, size_t count) {
    return guarded_bytes(test, count * sizeof(float));
}

static inline float *random_floats(Checker *test, size_t count, float largest) {
    float *floats = guarded_floats(test, count);
    for (size_t i = 0; i < count; i++) {
        floats[i] = ((float)random_bits(test) * 0x1p-31F - 1) * largest;
    }
    return floats;
}

/* Random bytes reach every code. A block is drawn again until its scales are of a sane size. */
static inline void random_block(Checker *test, const RowFormat *format, uint8_t *block) {
    float unpacked[PANEL_COLUMNS];
    for (bool sane = false; !sane;) {
        for (uint64_t i = 0; i < format->bytes; i++) {
            block[i] = (uint8_t)(random_bits(test) >> 24);
        }
        row_unpack(format, block, unpacked);
        float total = 0;
        for (uint32_t i = 0; i < format->columns; i++) {
            total += fabsf(unpacked[i]);
        }
        sane = total > 0.2F * (float)format->columns && total < 4.0F * (float)format->columns;
    }
}

static inline const uint8_t *random_rows(Checker *test, const RowFormat *format, uint32_t rows) {
    enum { KINDS = 61 };
    const uint32_t columns = format->group ? format->group : type_find(format->type)->block_values;
    RowFormat block;
    CHECK(test, row_format_make(format->type, columns, format->group, &block));
    uint8_t *kinds = guarded_bytes(test, KINDS * block.bytes);
    for (uint32_t i = 0; i < KINDS; i++) {
        random_block(test, &block, kinds + i * block.bytes);
    }
    /* An odd count of rows starts at an odd address, and an even one ends at the guard page. */
    uint8_t *stored = guarded_bytes(test, rows * format->bytes + rows % 2);
    for (uint64_t at = 0; at < rows * format->bytes; at += block.bytes) {
        memcpy(stored + at, kinds + random_bits(test) % KINDS * block.bytes, block.bytes);
    }
    return stored;
}

static inline double activate(Activation function, double x) {
    switch (function) {
    case ACTIVATION_SIGMOID:
        return 1 / (1 + exp(-x));
    case ACTIVATION_CLAMPED_SWIGLU:
        return fmin(x, 7) / (1 + exp(-1.702 * fmin(x, 7)));
    case ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case ACTIVATION_GELU:
        return x / 2 * (1 + erf(x / sqrt(2)));
    case ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_RELU:
        break;
    }
    return fmax(x, 0);
}

static inline double activate_gated(Activation function, double x, double gate) {
    return activate(function, x) *
           (function == ACTIVATION_CLAMPED_SWIGLU ? fmax(fmin(gate, 7), -7) + 1 : gate);
}

static inline bool is_close(float got, double expected, double tolerance) {
    return fabs(got - expected) <= tolerance * (1 + fabs(expected));
}

static inline bool same_bits(const void *a, const void *b, size_t floats) {
    return memcmp(a, b, floats * sizeof(float)) == 0;
}

/* Makes a back end with exactly `size` of scratch, so that any overrun hits a guard page. */
static inline CpuBackend guarded_cpu(Checker *test, const CpuKernels *kernels, Pool *pool,
                                     CpuScratchSize size) {
    CHECK(test, size.shared_bytes % CACHE_LINE == 0 && size.thread_bytes % CACHE_LINE == 0);
    return (CpuBackend){kernels, pool, guarded_bytes(test, size.shared_bytes),
                        guarded_bytes(test, size.thread_bytes * pool_threads(pool)),
                        size.thread_bytes};
}

/* The sets to check in turn, and then NULL. tests/cross links one in that this CPU may lack. */
static inline const CpuKernels *set_to_check(uint32_t index) {
#ifdef EMULATED_SET
    return index == 0 ? &EMULATED_SET : NULL;
#else
    const bool is_wanted = index == 0 || !getenv("SNUG_BEST_SET_ONLY"); /* emulators are slow */
    return is_wanted ? cpu_kernels_at(index) : NULL;
#endif
}

static inline int check_every_set(void (*check)(Checker *test)) {
    Checker test = {.kernels = set_to_check(0)};
    ledger_init(&test.ledger, SIZE_HUGE);
    CHECK(&test, pool_create(&test.ledger, 1, &test.one_thread, NULL) == SNUG_OK);
    CHECK(&test, pool_create(&test.ledger, 3, &test.many_threads, NULL) == SNUG_OK);
    for (uint32_t i = 0; set_to_check(i); i++) {
        test.kernels = set_to_check(i);
        test.random = 1;
        check(&test);
        printf("%s passed\n", test.kernels->name);
    }
    pool_destroy(test.one_thread);
    pool_destroy(test.many_threads);
    return 0;
}

#endif
