/* Jinja's tests, such as `x is defined`. */
#include "jinja/runtime.h"

#define KIND(name) (1 << DATUM_##name)
#define NUMBERS (KIND(BOOL) | KIND(INTEGER) | KIND(REAL))
#define SEQUENCES                                                                                  \
    (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT))
#define ITERABLES                                                                                  \
    (SEQUENCES | KIND(KEYS) | KIND(VALUES) | KIND(ITEMS) | KIND(GENERATOR) | KIND(LOOP))
#define CALLABLES (KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN))

static Datum test_kind(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    return datum_bool(call->variant & (1 << call->self.kind));
}

static Datum test_boolean(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    return datum_bool(call->self.kind == DATUM_BOOL && call->self.integer == call->variant);
}

static Datum test_escaped(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    return datum_bool(call->self.kind == DATUM_STRING && call->self.is_safe);
}

static Datum test_remainder(Renderer *renderer, const Invocation *call) {
    const Datum divisor = datum_or(call->args[0], datum_integer(2));
    const Datum remainder = operator_apply(renderer, OPERATOR_REMAINDER, call->self, divisor);
    return datum_bool(datum_equals(renderer, remainder, datum_integer(call->variant)));
}

static Datum test_operator(Renderer *renderer, const Invocation *call) {
    return operator_apply(renderer, call->variant, call->self, call->args[0]);
}

static Datum test_sameas(Renderer *renderer, const Invocation *call) {
    const Datum left = call->self, right = call->args[0];
    const bool is_simple = left.kind >= DATUM_NONE && left.kind <= DATUM_STRING;
    return datum_bool(left.kind == right.kind && left.kind != DATUM_UNDEFINED &&
                      (is_simple || left.owner == right.owner) &&
                      datum_equals(renderer, left, right));
}

static Datum test_is_builtin(Renderer *renderer, const Invocation *call) {
    const TextView name = str_view(datum_str(renderer, call->self));
    return datum_bool(call->variant ? builtin_find_filter(name)
                                    : builtin_find(builtin_tests, name));
}

const Builtin builtin_tests[] = {
    {"defined", test_kind, "", ~KIND(UNDEFINED)},
    {"undefined", test_kind, "", KIND(UNDEFINED)},
    {"none", test_kind, "", KIND(NONE)},
    {"boolean", test_kind, "", KIND(BOOL)},
    {"integer", test_kind, "", KIND(INTEGER)},
    {"float", test_kind, "", KIND(REAL)},
    {"number", test_kind, "", NUMBERS},
    {"string", test_kind, "", KIND(STRING)},
    {"mapping", test_kind, "", KIND(DICT)},
    {"sequence", test_kind, "", SEQUENCES},
    {"iterable", test_kind, "", ITERABLES},
    {"callable", test_kind, "", CALLABLES},
    {"true", test_boolean, "", true},
    {"false", test_boolean, "", false},
    {"escaped", test_escaped, "", 0},
    {"odd", test_remainder, "", 1},
    {"even", test_remainder, "", 0},
    {"divisibleby", test_remainder, "num", 0},
    {"lower", method_has_case, "", CASE_LOWER},
    {"upper", method_has_case, "", CASE_UPPER},
    {"sameas", test_sameas, "other", 0},
    {"filter", test_is_builtin, "", true},
    {"test", test_is_builtin, "", false},
    {"in", test_operator, "seq", OPERATOR_IN},
    {"==", test_operator, "b", OPERATOR_EQUAL},
    {"eq", test_operator, "b", OPERATOR_EQUAL},
    {"equalto", test_operator, "b", OPERATOR_EQUAL},
    {"!=", test_operator, "b", OPERATOR_UNEQUAL},
    {"ne", test_operator, "b", OPERATOR_UNEQUAL},
    {"<", test_operator, "b", OPERATOR_LESS},
    {"lt", test_operator, "b", OPERATOR_LESS},
    {"lessthan", test_operator, "b", OPERATOR_LESS},
    {"<=", test_operator, "b", OPERATOR_AT_MOST},
    {"le", test_operator, "b", OPERATOR_AT_MOST},
    {">", test_operator, "b", OPERATOR_GREATER},
    {"gt", test_operator, "b", OPERATOR_GREATER},
    {"greaterthan", test_operator, "b", OPERATOR_GREATER},
    {">=", test_operator, "b", OPERATOR_AT_LEAST},
    {"ge", test_operator, "b", OPERATOR_AT_LEAST},
    {0},
};
