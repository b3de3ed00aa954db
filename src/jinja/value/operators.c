/* Python's operators and slices. Integers have 64 bits, and an overflow is an error. */
#include <math.h>

#include "jinja/value/format.h"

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
    /* If one string is marked HTML-safe, the other is escaped, even with autoescape off. */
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

static int64_t clamp_bound(Renderer *renderer, Datum bound, int64_t length, int64_t step,
                           bool is_end) {
    const int64_t lowest = step > 0 ? 0 : -1, highest = length + lowest;
    if (!datum_is_given(bound)) {
        return is_end == (step > 0) ? highest : lowest;
    }
    const int64_t position = datum_need_integer(renderer, bound);
    const int64_t index = position < 0 ? position + length : position;
    return index < lowest ? lowest : index > highest ? highest : index;
}

static Datum take_every(Renderer *renderer, Datum item, int64_t first, int64_t end, int64_t step) {
    const Datum items = datum_items(renderer, item);
    Datum taken = item.kind == DATUM_STRING ? str_slice(item, 0, 0) : list_slice(item, 0, 0);
    for (int64_t i = first; step > 0 ? i < end : i > end; i += step) {
        if (item.kind == DATUM_STRING) {
            str_append(renderer, &taken, list_at(items, (size_t)i));
        } else {
            list_append(renderer, &taken, list_at(items, (size_t)i));
        }
    }
    return taken;
}

static int64_t advance(Renderer *renderer, Datum origin, Datum unit, int64_t times) {
    const Datum distance = operator_apply(renderer, OPERATOR_MULTIPLY, unit, datum_integer(times));
    return operator_apply(renderer, OPERATOR_ADD, origin, distance).integer;
}

Datum operator_slice(Renderer *renderer, Datum item, Datum start, Datum stop, Datum step) {
    if (!datum_is_indexed(item)) {
        datum_reject(renderer, item, "cannot be sliced");
    }
    item = list_unbox(item);
    int64_t stride = datum_integer_or(renderer, step, 1);
    if (stride == 0) {
        render_fail(renderer, "a slice's step cannot be zero");
    }
    stride = stride > INT32_MAX ? INT32_MAX : stride < -INT32_MAX ? -INT32_MAX : stride;
    const int64_t length = datum_length(renderer, item);
    const int64_t first = clamp_bound(renderer, start, length, stride, false);
    const int64_t end = clamp_bound(renderer, stop, length, stride, true);
    if (item.kind == DATUM_RANGE) {
        const Datum origin = list_at(range_arguments(item), 0);
        const Datum unit = list_at(range_arguments(item), 2);
        return range_new(renderer, advance(renderer, origin, unit, first),
                         advance(renderer, origin, unit, end),
                         advance(renderer, datum_integer(0), unit, stride));
    }
    if (stride != 1) {
        return take_every(renderer, item, first, end, stride);
    }
    const size_t from = (size_t)first, to = (size_t)(end > first ? end : first);
    return item.kind == DATUM_STRING ? str_slice(item, str_char_offset(renderer, item, from),
                                                 str_char_offset(renderer, item, to))
                                     : list_slice(item, from, to);
}
