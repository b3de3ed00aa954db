/* 64-bit sizes that saturate: an overflow gives SIZE_HUGE, which no file or budget can hold. */
#ifndef SNUG_BASE_SIZE_H
#define SNUG_BASE_SIZE_H

#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (KIB * 1024)
#define GIB (MIB * 1024)
#define SIZE_HUGE UINT64_MAX

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t size_add(uint64_t a, uint64_t b) {
    uint64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? SIZE_HUGE : sum;
}

static inline uint64_t size_mul(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_HUGE : product;
}

/* Gives 0 if `b` is larger than `a`. */
static inline uint64_t size_sub(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t size_div_up(uint64_t a, uint64_t unit) {
    return a / unit + (a % unit != 0);
}

static inline uint64_t size_round_up(uint64_t a, uint64_t unit) {
    return size_mul(size_div_up(a, unit), unit);
}

static inline uint64_t size_round_down(uint64_t a, uint64_t unit) {
    return a - a % unit;
}

static inline uint64_t size_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t size_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

typedef struct SizeText {
    char text[24];
} SizeText;

/* Spells a size for a message, as in "1.50 GiB". The text lives to the end of the statement. */
SizeText size_format(uint64_t bytes);

#endif
