/* JSON numbers in exact fixed point, so that bounds can be checked on a number's first digits. */
#ifndef SNUG_GRAMMAR_DECIMAL_H
#define SNUG_GRAMMAR_DECIMAL_H

#include "base/value.h"

#define DECIMAL_WHOLE_DIGITS 19
#define DECIMAL_PLACES 18
#define DECIMAL_TEXT_BYTES 32

typedef __int128 Decimal; /* in units of 10^-DECIMAL_PLACES */

/* The multiples of `step` from `low` to `high`. */
typedef struct NumberRange {
    Decimal low, high, step;
    bool is_integer; /* written without a point or an exponent */
    bool is_bounded; /* the schema gave a bound or a step */
} NumberRange;

/* Each `number` below must be a finite VALUE_INTEGER or VALUE_REAL. */
NumberRange number_range_all(bool is_integer);
void number_range_bound(NumberRange *range, const Value *number, bool is_upper, bool exclusive);
/* Applies multipleOf. Returns false for a step that validators, using doubles, could round. */
bool number_range_step(NumberRange *range, const Value *number);
bool number_range_is_empty(const NumberRange *range);
bool number_range_holds(const NumberRange *range, const Value *number);

/* The shortest text that reads back as `number`. The result points into `out`. */
TextView number_spell(const Value *number, char out[DECIMAL_TEXT_BYTES]);

/* The part of a number that has been read so far. Start one zeroed. */
typedef struct NumberPrefix {
    uint64_t whole, fraction;
    uint16_t exponent;
    uint8_t stage, digits, places, exponent_digits;
    bool negative, negative_exponent;
} NumberPrefix;

void number_prefix_push(NumberPrefix *prefix, uint8_t byte);
bool number_prefix_may_reach(const NumberPrefix *prefix, const NumberRange *range);
bool number_prefix_is_in(const NumberPrefix *prefix, const NumberRange *range);

#endif
