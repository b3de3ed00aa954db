/* Python's binary operators. Integers have 64 bits, and to pass them is an error. */
#include "jinja/datum.h"

#include <math.h>

static _Noreturn void overflow(Renderer *renderer) {
    render_fail(renderer, "a number is too large");
}

static int64_t integer_power(Renderer *renderer, int64_t base, int64_t exponent) {
    int64_t power = 1;
    for (; exponent > 0; exponent >>= 1) {
        if (((exponent & 1) && __builtin_mul_overflow(power, base, &power)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
            overflow(renderer);
        }
    }
    return power;
}

static int64_t integer_result(Renderer *renderer, OperatorKind kind, int64_t left, int64_t right) {
    int64_t result;
    bool overflows;
    if (kind == OPERATOR_POWER) {
        return integer_power(renderer, left, right);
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
        overflow(renderer);
    }
    return result;
}

static double real_division(OperatorKind kind, double left, double right) {
    const double rest = fmod(left, right);
    const bool rounded_up = rest != 0 && (rest < 0) != (right < 0);
    if (kind == OPERATOR_REMAINDER) {
        return rest == 0 ? copysign(0, right) : rounded_up ? rest + right : rest;
    }
    const double quotient = round((left - rest) / right - rounded_up);
    return quotient == 0 ? copysign(0, left / right) : quotient;
}

static double real_result(Renderer *renderer, OperatorKind kind, double left, double right) {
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
            render_fail(renderer, "%g to the power of %g is not a finite real number", left, right);
        }
        return pow(left, right);
    default:
        return real_division(kind, left, right);
    }
}

static Datum calculate(Renderer *renderer, OperatorKind kind, Datum left, Datum right) {
    if (kind >= OPERATOR_DIVIDE && kind <= OPERATOR_REMAINDER && !datum_truth(right)) {
        render_fail(renderer, "division by zero");
    }
    if (datum_is_whole(left) && datum_is_whole(right) && kind != OPERATOR_DIVIDE &&
        (kind != OPERATOR_POWER || right.integer >= 0)) {
        return datum_integer(integer_result(renderer, kind, left.integer, right.integer));
    }
    return datum_real(real_result(renderer, kind, datum_need_real(renderer, left),
                                  datum_need_real(renderer, right)));
}

static bool is_sequence(Datum item) {
    return item.kind >= DATUM_STRING && item.kind <= DATUM_TUPLE;
}

static Datum concatenate(Renderer *renderer, Datum left, Datum right) {
    if (left.kind != DATUM_STRING) {
        left.is_group = false;
        list_extend(renderer, &left, right);
        return left;
    }
    /* Markup escapes whatever is added to it, even where nothing else is escaped. */
    if (left.is_safe || right.is_safe) {
        left = datum_escape(renderer, left);
        right = datum_escape(renderer, right);
    }
    str_append(renderer, &left, right);
    return left;
}

static Datum repeat(Renderer *renderer, Datum sequence, int64_t times) {
    if (sequence.kind == DATUM_STRING) {
        Datum text = EMPTY_STRING;
        text.is_safe = sequence.is_safe;
        str_append_times(renderer, &text, sequence, times);
        return text;
    }
    Datum list = {.kind = sequence.kind};
    if (sequence.length > 0 && times > 0) {
        render_spend(renderer, size_mul(sequence.length, (uint64_t)times));
        for (int64_t i = 0; i < times; i++) {
            list_extend(renderer, &list, sequence);
        }
    }
    return list;
}

static Datum apply_arithmetic(Renderer *renderer, OperatorKind kind, Datum left, Datum right) {
    static const char *const spellings[] = {"+", "-", "*", "/", "//", "%", "**"};
    if (datum_is_number(left) && datum_is_number(right)) {
        return calculate(renderer, kind, left, right);
    }
    if (kind == OPERATOR_ADD && is_sequence(left) && left.kind == right.kind) {
        return concatenate(renderer, list_unbox(left), list_unbox(right));
    }
    if (kind == OPERATOR_MULTIPLY && is_sequence(left) && datum_is_whole(right)) {
        return repeat(renderer, list_unbox(left), right.integer);
    }
    if (kind == OPERATOR_MULTIPLY && datum_is_whole(left) && is_sequence(right)) {
        return repeat(renderer, list_unbox(right), left.integer);
    }
    if (kind == OPERATOR_REMAINDER && left.kind == DATUM_STRING) {
        return format_with_percent(renderer, left, right);
    }
    if (left.kind == DATUM_UNDEFINED || right.kind == DATUM_UNDEFINED) {
        datum_reject(renderer, left.kind == DATUM_UNDEFINED ? left : right, "is no operand");
    }
    render_fail(renderer, "'%s' does not apply to values of types %s and %s", spellings[kind],
                datum_type_name(left), datum_type_name(right));
}

static Datum join(Renderer *renderer, Datum left, Datum right) {
    Datum joined = datum_str(renderer, left);
    joined.is_safe = false;
    str_append(renderer, &joined, datum_str(renderer, right));
    return joined;
}

Datum operator_apply(Renderer *renderer, OperatorKind kind, Datum left, Datum right) {
    switch (kind) {
    case OPERATOR_JOIN:
        return join(renderer, left, right);
    case OPERATOR_EQUAL:
    case OPERATOR_UNEQUAL:
        return datum_bool(datum_equals(renderer, left, right) == (kind == OPERATOR_EQUAL));
    case OPERATOR_LESS:
    case OPERATOR_AT_MOST:
        return datum_bool(datum_less(renderer, left, right, kind == OPERATOR_AT_MOST));
    case OPERATOR_GREATER:
    case OPERATOR_AT_LEAST:
        return datum_bool(datum_less(renderer, right, left, kind == OPERATOR_AT_LEAST));
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return datum_bool(datum_contains(renderer, right, left) == (kind == OPERATOR_IN));
    default:
        return apply_arithmetic(renderer, kind, left, right);
    }
}

Datum operator_negate(Renderer *renderer, Datum item) {
    return datum_is_whole(item) ? calculate(renderer, OPERATOR_SUBTRACT, datum_integer(0), item)
                                : datum_real(-datum_need_real(renderer, item));
}
