/* The filters of numbers and of single values. */
#include "jinja/runtime.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NUMERAL_BYTES 400

static Datum given_or(Datum item, Datum otherwise) {
    return item.kind != DATUM_ABSENT ? item : otherwise;
}

static Datum filter_default(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    const bool is_missing = call->self.kind == DATUM_UNDEFINED ||
                            (datum_truth(call->given[1]) && !datum_truth(call->self));
    return is_missing ? given_or(call->given[0], EMPTY_STRING) : call->self;
}

static Datum filter_attr(Renderer *renderer, const Invocation *call) {
    const Datum name = datum_need_string(renderer, call->given[0]);
    return given_or(access_own_attribute(renderer, call->self, name), datum_undefined(name));
}

static Datum filter_abs(Renderer *renderer, const Invocation *call) {
    const double real = datum_need_real(renderer, call->self);
    if (call->self.kind == DATUM_REAL) {
        return datum_real(fabs(real));
    }
    return real < 0 ? operator_negate(renderer, call->self) : datum_integer(call->self.integer);
}

/* Without the space around it and the underscores inside it. False if it cannot be a number. */
static bool copy_numeral(Renderer *renderer, Datum string, char numeral[NUMERAL_BYTES]) {
    const TextView text = str_view(str_strip(renderer, string, NO_DATUM, SIDE_BOTH));
    if (text.length == 0 || text.length >= NUMERAL_BYTES || memchr(text.data, 0, text.length)) {
        return false;
    }
    render_spend(renderer, text.length);
    for (size_t i = 0; i < text.length; i++) {
        if (text.data[i] != '_' || i == 0 || i + 1 == text.length ||
            !char_is_alphanumeric((uint8_t)text.data[i - 1]) ||
            !char_is_alphanumeric((uint8_t)text.data[i + 1])) {
            *numeral++ = text.data[i];
        }
    }
    *numeral = '\0';
    return true;
}

/* NO_DATUM where Python's float() would refuse it. */
static Datum to_real(Renderer *renderer, Datum item) {
    char numeral[NUMERAL_BYTES], *end;
    if (datum_is_number(item) || item.kind == DATUM_UNDEFINED) {
        return datum_real(datum_need_real(renderer, item));
    }
    if (item.kind != DATUM_STRING || !copy_numeral(renderer, item, numeral) ||
        strpbrk(numeral, "xX(")) {
        return NO_DATUM;
    }
    const double real = strtod(numeral, &end);
    return *end == '\0' ? datum_real(real) : NO_DATUM;
}

static Datum filter_float(Renderer *renderer, const Invocation *call) {
    return given_or(to_real(renderer, call->self), given_or(call->given[0], datum_real(0)));
}

static Datum read_integer(Renderer *renderer, Datum string, int64_t base) {
    char numeral[NUMERAL_BYTES], *end;
    if (base < 2 || base > 36 || !copy_numeral(renderer, string, numeral)) {
        return NO_DATUM;
    }
    char *digits = numeral + (numeral[0] == '-' || numeral[0] == '+');
    if (digits[0] == '0' && (digits[1] | 0x20) == (base == 2 ? 'b' : base == 8 ? 'o' : 0)) {
        digits[1] = '0';
    }
    errno = 0;
    const int64_t integer = strtoll(numeral, &end, (int)base);
    return *end == '\0' && errno == 0 ? datum_integer(integer) : NO_DATUM;
}

static Datum whole_part(Renderer *renderer, double real) {
    if (!(fabs(real) < 0x1p63)) {
        render_fail(renderer, "%g is not an integer of 64 bits", real);
    }
    return datum_integer((int64_t)real);
}

static Datum filter_int(Renderer *renderer, const Invocation *call) {
    const Datum item = call->self;
    const Datum whole =
        item.kind == DATUM_STRING
            ? read_integer(renderer, item, datum_integer_or(renderer, call->given[1], 10))
            : item;
    if (datum_is_whole(whole)) {
        return datum_integer(whole.integer);
    }
    const Datum real = to_real(renderer, item);
    return real.kind == DATUM_REAL && isfinite(real.real)
               ? whole_part(renderer, real.real)
               : given_or(call->given[0], datum_integer(0));
}

/* To the nearest, and a tie to the even digit. */
static double round_to(double real, int decimals) {
    if (decimals < 0) {
        const double unit = pow(10, -decimals);
        return nearbyint(real / unit) * unit;
    }
    char numeral[2 * NUMERAL_BYTES];
    (void)snprintf(numeral, sizeof numeral, "%.*f", decimals, real);
    return strtod(numeral, NULL);
}

static Datum filter_round(Renderer *renderer, const Invocation *call) {
    const double real = datum_need_real(renderer, call->self);
    const int64_t asked = datum_integer_or(renderer, call->given[0], 0);
    const int decimals = asked > 300 ? 300 : asked < -300 ? -300 : (int)asked;
    const Datum method = given_or(call->given[1], str_of("common"));
    render_spend(renderer, 32);
    if (str_is(method, "ceil") || str_is(method, "floor")) {
        const double scale = pow(10, decimals);
        /* Python goes through an integer, which has no negative zero. */
        const double whole = (str_is(method, "ceil") ? ceil : floor)(real * scale) + 0.0;
        return datum_real(whole / scale);
    }
    if (!str_is(method, "common")) {
        render_fail(renderer, "'round' takes the method 'common', 'ceil' or 'floor'");
    }
    if (call->self.kind == DATUM_REAL) {
        return datum_real(round_to(real, decimals));
    }
    return decimals >= 0 ? datum_integer(call->self.integer)
                         : whole_part(renderer, round_to(real, decimals));
}

const Builtin value_filters[] = {
    {"default", filter_default, "default_value? boolean?", 0},
    {"d", filter_default, "default_value? boolean?", 0},
    {"attr", filter_attr, "name", 0},
    {"abs", filter_abs, "", 0},
    {"float", filter_float, "default?", 0},
    {"int", filter_int, "default? base?", 0},
    {"round", filter_round, "precision? method?", 0},
    {0},
};
