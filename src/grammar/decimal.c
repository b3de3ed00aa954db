#include "grammar/decimal.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ONE ((Decimal)INT64_C(1000000000000000000))
#define TOO_LARGE (ONE * ONE * 10) /* the first magnitude with too many digits */
#define ALL_DIGITS (DECIMAL_WHOLE_DIGITS + DECIMAL_PLACES)
#define EXACT_IN_DOUBLE (ONE << 53)
#define COARSEST_DOUBLE (ONE << 11) /* the gap between doubles below 2^64 */
#define FINEST_STEP 1024            /* a step must be a multiple of 1 / FINEST_STEP */
/* These limits keep a number that has no bounds within a double or a 128-bit integer. */
#define MAX_DIGITS 39
#define MAX_PLACES 24
#define MAX_POWER 308

enum { AT_START, AFTER_SIGN, IN_WHOLE, AFTER_POINT, IN_FRACTION, AFTER_E, IN_EXPONENT, BROKEN };

static Decimal power_of_ten(int exponent) {
    Decimal power = 1;
    while (exponent-- > 0) {
        power *= 10;
    }
    return power;
}

static Decimal round_to(Decimal number, Decimal unit, bool down) {
    const Decimal rest = (number % unit + unit) % unit;
    return number - rest + (down || rest == 0 ? 0 : unit);
}

/* Prints the fewest digits that read back as `real`, with the locale's decimal point. */
static void print_shortest(double real, bool scientific, char out[DECIMAL_TEXT_BYTES]) {
    for (int digits = 1; digits <= 17; digits++) {
        (void)snprintf(out, DECIMAL_TEXT_BYTES, scientific ? "%.*e" : "%.*g", digits, real);
        if (strtod(out, NULL) == real) {
            return;
        }
    }
}

TextView number_spell(const Value *number, char out[DECIMAL_TEXT_BYTES]) {
    int64_t integer;
    if (value_as_integer(number, &integer)) {
        return (TextView){out, snprintf(out, DECIMAL_TEXT_BYTES, "%" PRId64, integer)};
    }
    print_shortest(number->real, false, out);
    char *point = out + strspn(out, "0123456789+-e");
    if (*point != '\0') {
        const char *rest = point + strcspn(point, "0123456789");
        *point = '.';
        memmove(point + 1, rest, strlen(rest) + 1);
    }
    return text_of(out);
}

/* Converts by the shortest spelling, so that 0.1 is exactly one tenth. Rounding to a double
 * preserves order, so a text that meets the result as a bound also meets `real`. */
static Decimal from_real(double real, bool down) {
    if (fabs(real) >= 0x1p53) {
        return (Decimal)fmax(-2e19, fmin(real, 2e19)) * ONE;
    }
    char text[DECIMAL_TEXT_BYTES];
    print_shortest(real, true, text);
    Decimal digits = 0;
    int shift = DECIMAL_PLACES + 1;
    const char *at = text;
    for (; *at != 'e'; at++) {
        if (*at >= '0' && *at <= '9') {
            digits = digits * 10 + (real < 0 ? '0' - *at : *at - '0');
            shift--;
        }
    }
    shift += (int)strtol(at + 1, NULL, 10);
    if (shift >= 0) {
        return digits * power_of_ten(shift);
    }
    const Decimal unit = power_of_ten(-shift < ALL_DIGITS ? -shift : ALL_DIGITS);
    return round_to(digits, unit, down) / unit;
}

static Decimal from_value(const Value *number, bool down) {
    return number->kind == VALUE_INTEGER ? number->integer * ONE : from_real(number->real, down);
}

NumberRange number_range_all(bool is_integer) {
    return (NumberRange){1 - TOO_LARGE, TOO_LARGE - 1, is_integer ? ONE : 1, is_integer, false};
}

void number_range_bound(NumberRange *range, const Value *number, bool is_upper, bool exclusive) {
    Decimal edge = from_value(number, is_upper);
    const bool is_huge = edge >= EXACT_IN_DOUBLE || edge <= -EXACT_IN_DOUBLE;
    double real = 0;
    if (exclusive && is_huge) {
        edge += is_upper ? -1 : 1;
    } else if (exclusive && value_as_real(number, &real)) {
        edge = from_real(nextafter(real, is_upper ? -INFINITY : INFINITY), is_upper);
    }
    if (is_huge && !range->is_integer) {
        edge = round_to(edge, COARSEST_DOUBLE, is_upper);
    }
    range->is_bounded = true;
    if (is_upper && edge < range->high) {
        range->high = edge;
    } else if (!is_upper && edge > range->low) {
        range->low = edge;
    }
}

bool number_range_step(NumberRange *range, const Value *number) {
    double real = 0;
    if (!value_as_real(number, &real) || real <= 0 || real >= 0x1p43 ||
        real * FINEST_STEP != floor(real * FINEST_STEP)) {
        return false;
    }
    const Decimal step = (Decimal)(real * FINEST_STEP) * (ONE / FINEST_STEP);
    Decimal divisor = step;
    Decimal other = range->step;
    do {
        const Decimal rest = divisor % other;
        divisor = other;
        other = rest;
    } while (other != 0);
    const Decimal factor = step / divisor;
    range->step = factor > TOO_LARGE / range->step ? TOO_LARGE : range->step * factor;
    range->is_bounded = true;
    /* Beyond 2^43, a validator that reads the text as a double could round it off the multiple. */
    if (!range->is_integer || number->kind == VALUE_REAL) {
        const Decimal limit = ONE << 43;
        range->low = range->low > -limit ? range->low : -limit;
        range->high = range->high < limit ? range->high : limit;
    }
    return true;
}

static bool meets(const NumberRange *range, bool negative, Decimal min, Decimal max) {
    Decimal low = negative ? -max : min, high = negative ? -min : max;
    low = low > range->low ? low : range->low;
    high = high < range->high ? high : range->high;
    return low <= high && (!range->is_bounded || round_to(low, range->step, false) <= high);
}

bool number_range_is_empty(const NumberRange *range) {
    return !meets(range, false, -TOO_LARGE, TOO_LARGE);
}

bool number_range_holds(const NumberRange *range, const Value *number) {
    const Decimal exact = from_value(number, true);
    if (exact != from_value(number, false)) {
        return range->step == 1 && exact >= range->low && exact < range->high;
    }
    return exact % range->step == 0 && (!range->is_bounded || meets(range, false, exact, exact));
}

static uint8_t push_digit(NumberPrefix *prefix, uint8_t digit) {
    if (prefix->stage <= IN_WHOLE) {
        const bool has_room =
            prefix->digits == 0 || (prefix->whole != 0 && prefix->digits < MAX_DIGITS);
        if (prefix->digits++ < DECIMAL_WHOLE_DIGITS) {
            prefix->whole = prefix->whole * 10 + digit;
        }
        return has_room ? IN_WHOLE : BROKEN;
    }
    if (prefix->stage <= IN_FRACTION) {
        prefix->fraction = prefix->fraction * 10 + digit;
        return prefix->places++ < MAX_PLACES ? IN_FRACTION : BROKEN;
    }
    prefix->exponent = prefix->exponent * 10 + digit;
    const bool is_finite =
        prefix->negative_exponent || prefix->digits + prefix->exponent <= MAX_POWER;
    return prefix->exponent_digits++ < 3 && is_finite ? IN_EXPONENT : BROKEN;
}

void number_prefix_push(NumberPrefix *prefix, uint8_t byte) {
    const uint8_t stage = prefix->stage;
    if (byte >= '0' && byte <= '9' && stage != BROKEN) {
        prefix->stage = push_digit(prefix, byte - '0');
    } else if (byte == '-' && stage == AT_START) {
        prefix->negative = true;
        prefix->stage = AFTER_SIGN;
    } else if (byte == '.' && stage == IN_WHOLE) {
        prefix->stage = AFTER_POINT;
    } else if ((byte == 'e' || byte == 'E') && (stage == IN_WHOLE || stage == IN_FRACTION)) {
        prefix->stage = AFTER_E;
    } else if ((byte == '-' || byte == '+') && stage == AFTER_E) {
        prefix->negative_exponent = byte == '-';
        prefix->stage = IN_EXPONENT;
    } else {
        prefix->stage = BROKEN;
    }
}

static Decimal last_place(const NumberPrefix *prefix) {
    return power_of_ten(DECIMAL_PLACES - prefix->places);
}

static Decimal magnitude(const NumberPrefix *prefix) {
    return prefix->whole * ONE + prefix->fraction * last_place(prefix);
}

static bool is_in_when_scaled(const NumberPrefix *prefix, const NumberRange *range, bool down,
                              int exponent) {
    if (!range->is_bounded || exponent > ALL_DIGITS) {
        return !range->is_bounded;
    }
    const Decimal size = magnitude(prefix), scale = power_of_ten(exponent);
    if (down ? size % scale != 0 : size > TOO_LARGE / scale) {
        return false;
    }
    const Decimal scaled = down ? size / scale : size * scale;
    return meets(range, prefix->negative, scaled, scaled);
}

static bool some_exponent_fits(const NumberPrefix *prefix, const NumberRange *range) {
    const int typed = prefix->exponent, digits = prefix->exponent_digits;
    for (int exponent = 0; exponent < 100; exponent++) {
        const bool is_next =
            digits == 0 || exponent == typed || (digits == 1 && exponent / 10 == typed);
        if (is_next &&
            (is_in_when_scaled(prefix, range, prefix->negative_exponent, exponent) ||
             (prefix->stage == AFTER_E && is_in_when_scaled(prefix, range, true, exponent)))) {
            return true;
        }
    }
    return false;
}

bool number_prefix_may_reach(const NumberPrefix *prefix, const NumberRange *range) {
    if (prefix->stage == BROKEN || (range->is_integer && prefix->stage > IN_WHOLE)) {
        return false;
    }
    const bool fits_decimal = prefix->digits <= DECIMAL_WHOLE_DIGITS &&
                              prefix->places <= DECIMAL_PLACES && prefix->exponent_digits <= 2;
    if (!fits_decimal) {
        return !range->is_bounded;
    }
    if (prefix->stage == AFTER_SIGN) {
        return meets(range, true, 1, TOO_LARGE);
    }
    if (prefix->stage >= AFTER_E) {
        return some_exponent_fits(prefix, range);
    }
    const bool may_grow = prefix->stage == IN_WHOLE && prefix->whole != 0;
    Decimal min = magnitude(prefix), width = last_place(prefix);
    for (int more = may_grow ? DECIMAL_WHOLE_DIGITS - prefix->digits : 0; more >= 0; more--) {
        if (meets(range, prefix->negative, min, min + width - 1)) {
            return true;
        }
        min *= 10;
        width *= 10;
    }
    return false;
}

bool number_prefix_is_in(const NumberPrefix *prefix, const NumberRange *range) {
    const bool is_whole = prefix->stage == IN_WHOLE || prefix->stage == IN_FRACTION ||
                          (prefix->stage == IN_EXPONENT && prefix->exponent_digits > 0);
    return is_whole &&
           is_in_when_scaled(prefix, range, prefix->negative_exponent, prefix->exponent);
}
