/* Python's binary operators. Integers have 64 bits, and to pass them is an error. */
#include "jinja/datum.h"

#include <math.h>

static _Noreturn void overflow(rendering *run) {
    render_fail(run, "a number is too large");
}

static int64_t integer_power(rendering *run, int64_t base, int64_t exponent) {
    int64_t power = 1;
    for (; exponent > 0; exponent >>= 1) {
        if (((exponent & 1) && __builtin_mul_overflow(power, base, &power)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
            overflow(run);
        }
    }
    return power;
}

static int64_t integer_result(rendering *run, operator_kind kind, int64_t left, int64_t right) {
    int64_t result;
    bool overflows;
    if (kind == OPERATOR_POWER) {
        return integer_power(run, left, right);
    }
    if (kind == OPERATOR_ADD) {
        overflows = __builtin_add_overflow(left, right, &result);
    } else if (kind == OPERATOR_SUBTRACT) {
        overflows = __builtin_sub_overflow(left, right, &result);
    } else if (kind == OPERATOR_MULTIPLY) {
        overflows = __builtin_mul_overflow(left, right, &result);
    } else if (right == -1) {
        overflows = __builtin_sub_overflow(0, kind == OPERATOR_REMAINDER ? 0 : left, &result);
    } else {
        const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        return kind == OPERATOR_REMAINDER ? left % right + (rounded_up ? right : 0)
                                          : left / right - rounded_up;
    }
    if (overflows) {
        overflow(run);
    }
    return result;
}

static double real_division(operator_kind kind, double left, double right) {
    const double rest = fmod(left, right);
    const bool rounded_up = rest != 0 && (rest < 0) != (right < 0);
    if (kind == OPERATOR_REMAINDER) {
        return rest == 0 ? copysign(0, right) : rounded_up ? rest + right : rest;
    }
    const double quotient = round((left - rest) / right - rounded_up);
    return quotient == 0 ? copysign(0, left / right) : quotient;
}

static double real_result(rendering *run, operator_kind kind, double left, double right) {
    switch (kind) {
    case OPERATOR_ADD:
        return left + right;
    case OPERATOR_SUBTRACT:
        return left - right;
    case OPERATOR_MULTIPLY:
        return left * right;
    case OPERATOR_DIVIDE:
        return left / right;
    case OPERATOR_POWER:
        if (isfinite(left) && isfinite(right) && !isfinite(pow(left, right))) {
            render_fail(run, "%g to the power of %g is not a finite real number", left, right);
        }
        return pow(left, right);
    default:
        return real_division(kind, left, right);
    }
}

static datum calculate(rendering *run, operator_kind kind, datum left, datum right) {
    if (kind >= OPERATOR_DIVIDE && kind <= OPERATOR_REMAINDER && !datum_truth(right)) {
        render_fail(run, "division by zero");
    }
    if (datum_is_whole(left) && datum_is_whole(right) && kind != OPERATOR_DIVIDE &&
        (kind != OPERATOR_POWER || right.integer >= 0)) {
        return datum_integer(integer_result(run, kind, left.integer, right.integer));
    }
    return datum_real(
        real_result(run, kind, datum_need_real(run, left), datum_need_real(run, right)));
}

static bool is_sequence(datum item) {
    return item.kind >= DATUM_STRING && item.kind <= DATUM_TUPLE;
}

static datum concatenate(rendering *run, datum left, datum right) {
    if (left.kind != DATUM_STRING) {
        left.is_group = false;
        list_extend(run, &left, right);
        return left;
    }
    /* Markup escapes whatever is added to it, even where nothing else is escaped. */
    if (left.is_safe || right.is_safe) {
        left = datum_escape(run, left);
        right = datum_escape(run, right);
    }
    str_append(run, &left, right);
    return left;
}

static datum repeat(rendering *run, datum sequence, int64_t times) {
    if (sequence.kind == DATUM_STRING) {
        datum text = EMPTY_STRING;
        text.is_safe = sequence.is_safe;
        str_append_times(run, &text, sequence, times);
        return text;
    }
    datum list = {.kind = sequence.kind};
    if (sequence.length > 0 && times > 0) {
        render_spend(run, size_mul(sequence.length, (uint64_t)times));
        for (int64_t i = 0; i < times; i++) {
            list_extend(run, &list, sequence);
        }
    }
    return list;
}

static datum apply_arithmetic(rendering *run, operator_kind kind, datum left, datum right) {
    static const char *const spellings[] = {"+", "-", "*", "/", "//", "%", "**"};
    if (datum_is_number(left) && datum_is_number(right)) {
        return calculate(run, kind, left, right);
    }
    if (kind == OPERATOR_ADD && is_sequence(left) && left.kind == right.kind) {
        return concatenate(run, list_unbox(left), list_unbox(right));
    }
    if (kind == OPERATOR_MULTIPLY && is_sequence(left) && datum_is_whole(right)) {
        return repeat(run, list_unbox(left), right.integer);
    }
    if (kind == OPERATOR_MULTIPLY && datum_is_whole(left) && is_sequence(right)) {
        return repeat(run, list_unbox(right), left.integer);
    }
    if (kind == OPERATOR_REMAINDER && left.kind == DATUM_STRING) {
        return format_with_percent(run, left, right);
    }
    if (left.kind == DATUM_UNDEFINED || right.kind == DATUM_UNDEFINED) {
        datum_reject(run, left.kind == DATUM_UNDEFINED ? left : right, "is no operand");
    }
    render_fail(run, "'%s' does not apply to values of types %s and %s", spellings[kind],
                datum_type_name(left), datum_type_name(right));
}

static datum join(rendering *run, datum left, datum right) {
    datum joined = datum_str(run, left);
    joined.is_safe = false;
    str_append(run, &joined, datum_str(run, right));
    return joined;
}

datum operator_apply(rendering *run, operator_kind kind, datum left, datum right) {
    switch (kind) {
    case OPERATOR_JOIN:
        return join(run, left, right);
    case OPERATOR_EQUAL:
    case OPERATOR_UNEQUAL:
        return datum_bool(datum_equals(run, left, right) == (kind == OPERATOR_EQUAL));
    case OPERATOR_LESS:
    case OPERATOR_AT_MOST:
        return datum_bool(datum_less(run, left, right, kind == OPERATOR_AT_MOST));
    case OPERATOR_GREATER:
    case OPERATOR_AT_LEAST:
        return datum_bool(datum_less(run, right, left, kind == OPERATOR_AT_LEAST));
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return datum_bool(datum_contains(run, right, left) == (kind == OPERATOR_IN));
    default:
        return apply_arithmetic(run, kind, left, right);
    }
}

datum operator_negate(rendering *run, datum item) {
    return datum_is_whole(item) ? calculate(run, OPERATOR_SUBTRACT, datum_integer(0), item)
                                : datum_real(-datum_need_real(run, item));
}
