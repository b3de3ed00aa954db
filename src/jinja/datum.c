/* What every value can be asked: its truth, order, length and items. */
#include "jinja/runtime.h"

#include <string.h>

datum datum_undefined(datum name) {
    return datum_as(name.kind == DATUM_STRING ? name : EMPTY_STRING, DATUM_UNDEFINED);
}

const char *datum_type_name(datum item) {
    static const char *const names[] = {
        [DATUM_ABSENT] = "nothing",   [DATUM_UNDEFINED] = "Undefined",
        [DATUM_NONE] = "NoneType",    [DATUM_BOOL] = "bool",
        [DATUM_INTEGER] = "int",      [DATUM_REAL] = "float",
        [DATUM_STRING] = "str",       [DATUM_LIST] = "list",
        [DATUM_TUPLE] = "tuple",      [DATUM_RANGE] = "range",
        [DATUM_KEYS] = "dict_keys",   [DATUM_VALUES] = "dict_values",
        [DATUM_ITEMS] = "dict_items", [DATUM_GENERATOR] = "generator",
        [DATUM_DICT] = "dict",        [DATUM_NAMESPACE] = "Namespace",
        [DATUM_CYCLER] = "Cycler",    [DATUM_LOOP] = "LoopContext",
        [DATUM_MACRO] = "Macro",      [DATUM_BUILTIN] = "function"};
    return names[item.kind];
}

void datum_reject(rendering *run, datum item, const char *complaint) {
    if (item.kind != DATUM_UNDEFINED) {
        render_fail(run, "a value of type %s %s", datum_type_name(item), complaint);
    }
    if (item.length == 0) {
        render_fail(run, "a value is undefined");
    }
    render_fail(run, "'%.*s' is undefined", SHOWN(item));
}

bool datum_truth(datum item) {
    if (item.kind == DATUM_REAL) {
        return item.real != 0;
    }
    if (item.kind <= DATUM_INTEGER) {
        return datum_is_whole(item) && item.integer != 0;
    }
    if (item.kind < DATUM_GENERATOR) {
        return list_unbox(item).length > 0;
    }
    return item.kind != DATUM_DICT || dict_size(item) > 0;
}

double datum_need_real(rendering *run, datum item) {
    if (!datum_is_number(item)) {
        datum_reject(run, item, "is not a number");
    }
    return item.kind == DATUM_REAL ? item.real : (double)item.integer;
}

int64_t datum_need_integer(rendering *run, datum item) {
    if (!datum_is_whole(item)) {
        datum_reject(run, item, "is not an integer");
    }
    return item.integer;
}

datum datum_need_string(rendering *run, datum item) {
    if (item.kind != DATUM_STRING) {
        datum_reject(run, item, "is not a string");
    }
    return item;
}

datum datum_need_pair(rendering *run, datum item) {
    const datum pair = datum_items(run, item);
    if (pair.length != 2) {
        datum_reject(run, item, "is not a pair");
    }
    return pair;
}

int64_t datum_integer_or(rendering *run, datum item, int64_t if_not_given) {
    return datum_is_given(item) ? datum_need_integer(run, item) : if_not_given;
}

/* Wide enough to hold either kind of number exactly. */
static long double exact(datum number) {
    return number.kind == DATUM_REAL ? (long double)number.real : (long double)number.integer;
}

/* The first place where two lists differ, or the length of the shorter. */
static size_t first_difference(rendering *run, datum left, datum right) {
    size_t i = 0;
    render_enter(run);
    while (i < left.length && i < right.length &&
           datum_equals(run, list_at(left, i), list_at(right, i))) {
        i++;
    }
    render_leave(run);
    return i;
}

static bool dicts_equal(rendering *run, datum left, datum right) {
    bool equal = dict_size(left) == dict_size(right);
    render_enter(run);
    for (size_t i = 0; equal && i < dict_size(left); i++) {
        equal = datum_equals(run, dict_value(left, i), dict_get(run, right, dict_key(left, i)));
    }
    render_leave(run);
    return equal;
}

static bool sets_equal(rendering *run, datum left, datum right) {
    bool equal = left.length == right.length;
    render_enter(run);
    for (size_t i = 0; equal && i < left.length; i++) {
        equal = datum_contains(run, right, list_at(left, i));
    }
    render_leave(run);
    return equal;
}

bool datum_equals(rendering *run, datum left, datum right) {
    render_spend(run, 1);
    if (datum_is_number(left) && datum_is_number(right)) {
        return exact(left) == exact(right);
    }
    if (left.kind != right.kind) {
        return false;
    }
    left = list_unbox(left);
    right = list_unbox(right);
    switch (left.kind) {
    case DATUM_UNDEFINED:
    case DATUM_NONE:
        return true;
    case DATUM_STRING:
        if (left.length == right.length) {
            render_spend_bytes(run, left.length);
        }
        return text_equals(str_view(left), str_view(right));
    case DATUM_LIST:
    case DATUM_TUPLE:
    case DATUM_RANGE:
        return left.length == right.length && first_difference(run, left, right) == left.length;
    case DATUM_KEYS:
    case DATUM_ITEMS:
        return sets_equal(run, left, right);
    case DATUM_DICT:
        return dicts_equal(run, left, right);
    default:
        return left.owner == right.owner && left.start == right.start;
    }
}

bool datum_less(rendering *run, datum left, datum right, bool or_equal) {
    render_spend(run, 1);
    if (datum_is_number(left) && datum_is_number(right)) {
        return or_equal ? exact(left) <= exact(right) : exact(left) < exact(right);
    }
    left = list_unbox(left);
    right = list_unbox(right);
    const size_t shorter = size_min(left.length, right.length);
    if (left.kind == DATUM_STRING && right.kind == DATUM_STRING) {
        render_spend_bytes(run, shorter);
        const int order = memcmp(str_view(left).data, str_view(right).data, shorter);
        if (order != 0) {
            return order < 0;
        }
    } else if (left.kind == right.kind && (left.kind == DATUM_LIST || left.kind == DATUM_TUPLE)) {
        const size_t at = first_difference(run, left, right);
        if (at < shorter) {
            render_enter(run);
            const bool less = datum_less(run, list_at(left, at), list_at(right, at), or_equal);
            render_leave(run);
            return less;
        }
    } else if (left.kind == DATUM_UNDEFINED || right.kind == DATUM_UNDEFINED) {
        datum_reject(run, left.kind == DATUM_UNDEFINED ? left : right, "has no order");
    } else {
        render_fail(run, "values of types %s and %s have no order", datum_type_name(left),
                    datum_type_name(right));
    }
    return left.length < right.length || (or_equal && left.length == right.length);
}

bool datum_contains(rendering *run, datum container, datum item) {
    if (container.kind == DATUM_STRING) {
        return str_find(run, container, datum_need_string(run, item), 0) >= 0;
    }
    if (container.kind == DATUM_DICT) {
        dict_need_key(run, item);
        return dict_get(run, container, item).kind != DATUM_ABSENT;
    }
    const datum items = datum_items(run, container);
    for (size_t i = 0; i < items.length; i++) {
        if (datum_equals(run, list_at(items, i), item)) {
            return true;
        }
    }
    return false;
}

int64_t datum_length(rendering *run, datum item) {
    item = list_unbox(item);
    switch (item.kind) {
    case DATUM_UNDEFINED:
        return 0;
    case DATUM_STRING:
        return (int64_t)str_count_chars(run, item);
    case DATUM_DICT:
        return (int64_t)dict_size(item);
    case DATUM_LOOP:
        return loop_attribute(run, item, str_of("length")).integer;
    default:
        return datum_is_listed(item) && item.kind != DATUM_GENERATOR ? (int64_t)item.length : -1;
    }
}

bool datum_is_iterable(datum item) {
    return item.kind == DATUM_UNDEFINED || (item.kind >= DATUM_STRING && item.kind <= DATUM_DICT);
}

static datum list_characters(rendering *run, datum string) {
    datum list = EMPTY_LIST;
    for (size_t at = 0, end; at < string.length; at = end) {
        end = at + str_char_at(string, at).length;
        datum character = str_slice(string, at, end);
        character.is_safe = false;
        list_append(run, &list, character);
    }
    return list;
}

datum datum_items(rendering *run, datum iterable) {
    if (!datum_is_iterable(iterable)) {
        datum_reject(run, iterable, "cannot be looped over");
    }
    if (iterable.kind == DATUM_STRING) {
        return list_characters(run, iterable);
    }
    iterable = list_unbox(iterable);
    if (iterable.kind == DATUM_UNDEFINED || iterable.owner == NULL) {
        return EMPTY_LIST;
    }
    if (iterable.kind == DATUM_DICT) {
        return datum_as(dict_view(run, iterable, DATUM_KEYS), DATUM_LIST);
    }
    size_t used = 0;
    if (iterable.kind == DATUM_GENERATOR) {
        used = iterable.owner->cursor;
        iterable.owner->cursor = iterable.length;
    }
    return list_slice(datum_as(iterable, DATUM_LIST), used, iterable.length);
}
