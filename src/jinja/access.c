/* Attributes, subscripts and slices. */
#include "jinja/runtime.h"

static Datum find_method(Renderer *renderer, Datum item, Datum name, const Builtin *methods) {
    render_spend(renderer, 1);
    const Builtin *method = builtin_find(methods, str_view(name));
    return method != NULL ? builtin_bind(renderer, method, item) : NO_DATUM;
}

Datum access_own_attribute(Renderer *renderer, Datum item, Datum name) {
    switch (item.kind) {
    case DATUM_UNDEFINED:
        datum_reject(renderer, item, "has no attributes");
    case DATUM_STRING: {
        const Datum method = find_method(renderer, item, name, string_methods);
        return method.kind != DATUM_ABSENT ? method
                                           : find_method(renderer, item, name, case_methods);
    }
    case DATUM_TUPLE:
        if (item.is_group && (str_is(name, "grouper") || str_is(name, "list"))) {
            return list_at(item, str_is(name, "list"));
        }
        return find_method(renderer, item, name, list_methods);
    case DATUM_LIST:
    case DATUM_RANGE:
        return find_method(renderer, item, name, list_methods);
    case DATUM_DICT:
        return builtin_find(dict_mutators, str_view(name)) != NULL
                   ? datum_undefined(name)
                   : find_method(renderer, item, name, dict_methods);
    case DATUM_NAMESPACE:
        return dict_get(renderer, item, name);
    case DATUM_CYCLER:
        return str_is(name, "current") ? list_at(item, item.owner->cursor)
                                       : find_method(renderer, item, name, cycler_methods);
    case DATUM_LOOP: {
        const Datum attribute = loop_attribute(renderer, item, name);
        return attribute.kind != DATUM_ABSENT ? attribute
                                              : find_method(renderer, item, name, loop_methods);
    }
    case DATUM_MACRO:
        return str_is(name, "name") ? item.owner->definition->constant : NO_DATUM;
    default:
        return NO_DATUM;
    }
}

static bool is_indexed(Datum item) {
    return item.kind >= DATUM_STRING && item.kind <= DATUM_RANGE;
}

static Datum own_item(Renderer *renderer, Datum item, Datum key) {
    if (item.kind == DATUM_UNDEFINED) {
        datum_reject(renderer, item, "has no items");
    }
    if (item.kind == DATUM_DICT) {
        return dict_get(renderer, item, key);
    }
    if (!is_indexed(item) || !datum_is_whole(key)) {
        return NO_DATUM;
    }
    item = list_unbox(item);
    const int64_t index =
        key.integer < 0 ? key.integer + datum_length(renderer, item) : key.integer;
    if (index < 0 || index >= item.length) {
        return NO_DATUM;
    }
    if (item.kind != DATUM_STRING) {
        return list_at(item, (size_t)index);
    }
    const size_t at = str_char_offset(renderer, item, (uint64_t)index);
    return at < item.length ? str_slice(item, at, at + str_char_at(item, at).length) : NO_DATUM;
}

Datum access_attribute(Renderer *renderer, Datum item, Datum name) {
    Datum found = access_own_attribute(renderer, item, name);
    if (found.kind == DATUM_ABSENT) {
        found = own_item(renderer, item, name);
    }
    return found.kind != DATUM_ABSENT ? heap_pin(renderer, found) : datum_undefined(name);
}

/* In transformers' sandbox such a method is undefined, and calling it fails. Only the call differs
 * here, so whatever renders there renders the same. */
Datum access_callee(Renderer *renderer, Datum item, Datum name) {
    const Datum mutator = item.kind == DATUM_LIST ? find_method(renderer, item, name, list_mutators)
                          : item.kind == DATUM_DICT
                              ? find_method(renderer, item, name, dict_mutators)
                              : NO_DATUM;
    return mutator.kind != DATUM_ABSENT ? mutator : access_attribute(renderer, item, name);
}

Datum access_item(Renderer *renderer, Datum item, Datum key) {
    Datum found = own_item(renderer, item, key);
    if (found.kind == DATUM_ABSENT && key.kind == DATUM_STRING) {
        found = access_own_attribute(renderer, item, key);
    }
    return found.kind != DATUM_ABSENT ? heap_pin(renderer, found) : datum_undefined(key);
}

static int64_t clamp_bound(Renderer *renderer, Datum bound, int64_t length, int64_t step,
                           bool is_end) {
    const int64_t lowest = step > 0 ? 0 : -1, highest = length + lowest;
    if (!datum_is_given(bound)) {
        return is_end == (step > 0) ? highest : lowest;
    }
    const int64_t given = datum_need_integer(renderer, bound);
    const int64_t index = given < 0 ? given + length : given;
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

Datum access_slice(Renderer *renderer, Datum item, Datum start, Datum stop, Datum step) {
    if (!is_indexed(item)) {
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
