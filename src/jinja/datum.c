/* What every value can be asked: its truth, order, length and items. */
#include "jinja/runtime.h"

#include <string.h>

Datum datum_undefined(Datum name) {
    return datum_as(name.kind == DATUM_STRING ? name : EMPTY_STRING, DATUM_UNDEFINED);
}

const char *datum_type_name(Datum item) {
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

void datum_reject(Renderer *renderer, Datum item, const char *complaint) {
    if (item.kind != DATUM_UNDEFINED) {
        render_fail(renderer, "a value of type %s %s", datum_type_name(item), complaint);
    }
    if (item.length == 0) {
        render_fail(renderer, "a value is undefined");
    }
    render_fail(renderer, "'%.*s' is undefined", SHOWN(item));
}

bool datum_truth(Datum item) {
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

double datum_need_real(Renderer *renderer, Datum item) {
    if (!datum_is_number(item)) {
        datum_reject(renderer, item, "is not a number");
    }
    return item.kind == DATUM_REAL ? item.real : (double)item.integer;
}

int64_t datum_need_integer(Renderer *renderer, Datum item) {
    if (!datum_is_whole(item)) {
        datum_reject(renderer, item, "is not an integer");
    }
    return item.integer;
}

Datum datum_need_string(Renderer *renderer, Datum item) {
    if (item.kind != DATUM_STRING) {
        datum_reject(renderer, item, "is not a string");
    }
    return item;
}

Datum datum_need_pair(Renderer *renderer, Datum item) {
    const Datum pair = datum_items(renderer, item);
    if (pair.length != 2) {
        datum_reject(renderer, item, "is not a pair");
    }
    return pair;
}

int64_t datum_integer_or(Renderer *renderer, Datum item, int64_t if_not_given) {
    return datum_is_given(item) ? datum_need_integer(renderer, item) : if_not_given;
}

/* Wide enough to hold either kind of number exactly. */
static long double exact(Datum number) {
    return number.kind == DATUM_REAL ? (long double)number.real : (long double)number.integer;
}

/* The first place where two lists differ, or the length of the shorter. */
static size_t first_difference(Renderer *renderer, Datum left, Datum right) {
    size_t i = 0;
    render_enter(renderer);
    while (i < left.length && i < right.length &&
           datum_equals(renderer, list_at(left, i), list_at(right, i))) {
        i++;
    }
    render_leave(renderer);
    return i;
}

static bool dicts_equal(Renderer *renderer, Datum left, Datum right) {
    bool equal = dict_size(left) == dict_size(right);
    render_enter(renderer);
    for (size_t i = 0; equal && i < dict_size(left); i++) {
        equal = datum_equals(renderer, dict_value(left, i),
                             dict_get(renderer, right, dict_key(left, i)));
    }
    render_leave(renderer);
    return equal;
}

static bool sets_equal(Renderer *renderer, Datum left, Datum right) {
    bool equal = left.length == right.length;
    render_enter(renderer);
    for (size_t i = 0; equal && i < left.length; i++) {
        equal = datum_contains(renderer, right, list_at(left, i));
    }
    render_leave(renderer);
    return equal;
}

bool datum_equals(Renderer *renderer, Datum left, Datum right) {
    render_spend(renderer, 1);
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
            render_spend_bytes(renderer, left.length);
        }
        return text_equals(str_view(left), str_view(right));
    case DATUM_LIST:
    case DATUM_TUPLE:
    case DATUM_RANGE:
        return left.length == right.length &&
               first_difference(renderer, left, right) == left.length;
    case DATUM_KEYS:
    case DATUM_ITEMS:
        return sets_equal(renderer, left, right);
    case DATUM_DICT:
        return dicts_equal(renderer, left, right);
    default:
        return left.owner == right.owner && left.start == right.start;
    }
}

bool datum_less(Renderer *renderer, Datum left, Datum right, bool or_equal) {
    render_spend(renderer, 1);
    if (datum_is_number(left) && datum_is_number(right)) {
        return or_equal ? exact(left) <= exact(right) : exact(left) < exact(right);
    }
    left = list_unbox(left);
    right = list_unbox(right);
    const size_t shorter = size_min(left.length, right.length);
    if (left.kind == DATUM_STRING && right.kind == DATUM_STRING) {
        render_spend_bytes(renderer, shorter);
        const int order = memcmp(str_view(left).data, str_view(right).data, shorter);
        if (order != 0) {
            return order < 0;
        }
    } else if (left.kind == right.kind && (left.kind == DATUM_LIST || left.kind == DATUM_TUPLE)) {
        const size_t at = first_difference(renderer, left, right);
        if (at < shorter) {
            render_enter(renderer);
            const bool less = datum_less(renderer, list_at(left, at), list_at(right, at), or_equal);
            render_leave(renderer);
            return less;
        }
    } else if (left.kind == DATUM_UNDEFINED || right.kind == DATUM_UNDEFINED) {
        datum_reject(renderer, left.kind == DATUM_UNDEFINED ? left : right, "has no order");
    } else {
        render_fail(renderer, "values of types %s and %s have no order", datum_type_name(left),
                    datum_type_name(right));
    }
    return left.length < right.length || (or_equal && left.length == right.length);
}

bool datum_contains(Renderer *renderer, Datum container, Datum item) {
    if (container.kind == DATUM_STRING) {
        return str_find(renderer, container, datum_need_string(renderer, item), 0) >= 0;
    }
    if (container.kind == DATUM_DICT) {
        dict_need_key(renderer, item);
        return dict_get(renderer, container, item).kind != DATUM_ABSENT;
    }
    const Datum items = datum_items(renderer, container);
    for (size_t i = 0; i < items.length; i++) {
        if (datum_equals(renderer, list_at(items, i), item)) {
            return true;
        }
    }
    return false;
}

int64_t datum_length(Renderer *renderer, Datum item) {
    item = list_unbox(item);
    switch (item.kind) {
    case DATUM_UNDEFINED:
        return 0;
    case DATUM_STRING:
        return (int64_t)str_count_chars(renderer, item);
    case DATUM_DICT:
        return (int64_t)dict_size(item);
    case DATUM_LOOP:
        return loop_attribute(renderer, item, str_of("length")).integer;
    default:
        return datum_is_listed(item) && item.kind != DATUM_GENERATOR ? (int64_t)item.length : -1;
    }
}

bool datum_is_iterable(Datum item) {
    return item.kind == DATUM_UNDEFINED || (item.kind >= DATUM_STRING && item.kind <= DATUM_DICT);
}

static Datum list_characters(Renderer *renderer, Datum string) {
    Datum list = EMPTY_LIST;
    for (size_t at = 0, end; at < string.length; at = end) {
        end = at + str_char_at(string, at).length;
        Datum character = str_slice(string, at, end);
        character.is_safe = false;
        list_append(renderer, &list, character);
    }
    return list;
}

Datum datum_items(Renderer *renderer, Datum iterable) {
    if (!datum_is_iterable(iterable)) {
        datum_reject(renderer, iterable, "cannot be looped over");
    }
    if (iterable.kind == DATUM_STRING) {
        return list_characters(renderer, iterable);
    }
    iterable = list_unbox(iterable);
    if (iterable.kind == DATUM_UNDEFINED || iterable.owner == NULL) {
        return EMPTY_LIST;
    }
    if (iterable.kind == DATUM_DICT) {
        return datum_as(dict_view(renderer, iterable, DATUM_KEYS), DATUM_LIST);
    }
    size_t used = 0;
    if (iterable.kind == DATUM_GENERATOR) {
        used = iterable.owner->cursor;
        iterable.owner->cursor = iterable.length;
    }
    return list_slice(datum_as(iterable, DATUM_LIST), used, iterable.length);
}
