/* Attributes, subscripts and slices. */
#include "jinja/runtime.h"

static datum find_method(rendering *run, datum item, datum name, const builtin *methods) {
    render_spend(run, 1);
    const builtin *method = builtin_find(methods, str_view(name));
    return method != NULL ? builtin_bind(run, method, item) : NO_DATUM;
}

datum access_own_attribute(rendering *run, datum item, datum name) {
    switch (item.kind) {
    case DATUM_UNDEFINED:
        datum_reject(run, item, "has no attributes");
    case DATUM_STRING: {
        const datum method = find_method(run, item, name, string_methods);
        return method.kind != DATUM_ABSENT ? method : find_method(run, item, name, case_methods);
    }
    case DATUM_TUPLE:
        if (item.is_group && (str_is(name, "grouper") || str_is(name, "list"))) {
            return list_at(item, str_is(name, "list"));
        }
        return find_method(run, item, name, list_methods);
    case DATUM_LIST:
    case DATUM_RANGE:
        return find_method(run, item, name, list_methods);
    case DATUM_DICT:
        return builtin_find(dict_mutators, str_view(name)) != NULL
                   ? datum_undefined(name)
                   : find_method(run, item, name, dict_methods);
    case DATUM_NAMESPACE:
        return dict_get(run, item, name);
    case DATUM_CYCLER:
        return str_is(name, "current") ? list_at(item, item.owner->cursor)
                                       : find_method(run, item, name, cycler_methods);
    case DATUM_LOOP: {
        const datum attribute = loop_attribute(run, item, name);
        return attribute.kind != DATUM_ABSENT ? attribute
                                              : find_method(run, item, name, loop_methods);
    }
    case DATUM_MACRO:
        return str_is(name, "name") ? item.owner->definition->constant : NO_DATUM;
    default:
        return NO_DATUM;
    }
}

static bool is_indexed(datum item) {
    return item.kind >= DATUM_STRING && item.kind <= DATUM_RANGE;
}

static datum own_item(rendering *run, datum item, datum key) {
    if (item.kind == DATUM_UNDEFINED) {
        datum_reject(run, item, "has no items");
    }
    if (item.kind == DATUM_DICT) {
        return dict_get(run, item, key);
    }
    if (!is_indexed(item) || !datum_is_whole(key)) {
        return NO_DATUM;
    }
    item = list_unbox(item);
    const int64_t index = key.integer < 0 ? key.integer + datum_length(run, item) : key.integer;
    if (index < 0 || index >= item.length) {
        return NO_DATUM;
    }
    if (item.kind != DATUM_STRING) {
        return list_at(item, (size_t)index);
    }
    const size_t at = str_char_offset(run, item, (uint64_t)index);
    return at < item.length ? str_slice(item, at, at + str_char_at(item, at).length) : NO_DATUM;
}

datum access_attribute(rendering *run, datum item, datum name) {
    datum found = access_own_attribute(run, item, name);
    if (found.kind == DATUM_ABSENT) {
        found = own_item(run, item, name);
    }
    return found.kind != DATUM_ABSENT ? heap_pin(run, found) : datum_undefined(name);
}

/* In transformers' sandbox such a method is undefined, and calling it fails. Only the call differs
 * here, so whatever renders there renders the same. */
datum access_callee(rendering *run, datum item, datum name) {
    const datum mutator = item.kind == DATUM_LIST   ? find_method(run, item, name, list_mutators)
                          : item.kind == DATUM_DICT ? find_method(run, item, name, dict_mutators)
                                                    : NO_DATUM;
    return mutator.kind != DATUM_ABSENT ? mutator : access_attribute(run, item, name);
}

datum access_item(rendering *run, datum item, datum key) {
    datum found = own_item(run, item, key);
    if (found.kind == DATUM_ABSENT && key.kind == DATUM_STRING) {
        found = access_own_attribute(run, item, key);
    }
    return found.kind != DATUM_ABSENT ? heap_pin(run, found) : datum_undefined(key);
}

static int64_t clamp_bound(rendering *run, datum bound, int64_t length, int64_t step, bool is_end) {
    const int64_t lowest = step > 0 ? 0 : -1, highest = length + lowest;
    if (!datum_is_given(bound)) {
        return is_end == (step > 0) ? highest : lowest;
    }
    const int64_t given = datum_need_integer(run, bound);
    const int64_t index = given < 0 ? given + length : given;
    return index < lowest ? lowest : index > highest ? highest : index;
}

static datum take_every(rendering *run, datum item, int64_t first, int64_t end, int64_t step) {
    const datum items = datum_items(run, item);
    datum taken = item.kind == DATUM_STRING ? str_slice(item, 0, 0) : list_slice(item, 0, 0);
    for (int64_t i = first; step > 0 ? i < end : i > end; i += step) {
        if (item.kind == DATUM_STRING) {
            str_append(run, &taken, list_at(items, (size_t)i));
        } else {
            list_append(run, &taken, list_at(items, (size_t)i));
        }
    }
    return taken;
}

static int64_t advance(rendering *run, datum origin, datum unit, int64_t times) {
    const datum distance = operator_apply(run, OPERATOR_MULTIPLY, unit, datum_integer(times));
    return operator_apply(run, OPERATOR_ADD, origin, distance).integer;
}

datum access_slice(rendering *run, datum item, datum start, datum stop, datum step) {
    if (!is_indexed(item)) {
        datum_reject(run, item, "cannot be sliced");
    }
    item = list_unbox(item);
    int64_t stride = datum_integer_or(run, step, 1);
    if (stride == 0) {
        render_fail(run, "a slice's step cannot be zero");
    }
    stride = stride > INT32_MAX ? INT32_MAX : stride < -INT32_MAX ? -INT32_MAX : stride;
    const int64_t length = datum_length(run, item);
    const int64_t first = clamp_bound(run, start, length, stride, false);
    const int64_t end = clamp_bound(run, stop, length, stride, true);
    if (item.kind == DATUM_RANGE) {
        const datum origin = list_at(range_arguments(item), 0);
        const datum unit = list_at(range_arguments(item), 2);
        return range_new(run, advance(run, origin, unit, first), advance(run, origin, unit, end),
                         advance(run, datum_integer(0), unit, stride));
    }
    if (stride != 1) {
        return take_every(run, item, first, end, stride);
    }
    const size_t from = (size_t)first, to = (size_t)(end > first ? end : first);
    return item.kind == DATUM_STRING
               ? str_slice(item, str_char_offset(run, item, from), str_char_offset(run, item, to))
               : list_slice(item, from, to);
}
