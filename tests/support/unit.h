/* What the cmocka suites share: cmocka's includes, and seeded random numbers. */
#ifndef SNUG_TESTS_SUPPORT_UNIT_H
#define SNUG_TESTS_SUPPORT_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* SplitMix64's step, which also serves as a hash. */
static inline uint64_t unit_mix(uint64_t value) {
    value += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* A number from `low` to `high`, both included. */
static inline uint32_t unit_random(uint64_t *state, uint32_t low, uint32_t high) {
    *state = unit_mix(*state);
    return low + (uint32_t)(*state % ((uint64_t)high - low + 1));
}

#endif
