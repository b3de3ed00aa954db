/* Looks up attributes, methods and subscripts of values. */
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
                                           : find_method(renderer, item, name, format_methods);
    }
    case DATUM_LIST:
    case DATUM_TUPLE:
    case DATUM_RANGE:
        if (item.kind == DATUM_TUPLE && item.is_group &&
            (str_is(name, "grouper") || str_is(name, "list"))) {
            return list_at(item, str_is(name, "list"));
        }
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

static Datum own_item(Renderer *renderer, Datum item, Datum key) {
    if (item.kind == DATUM_UNDEFINED) {
        datum_reject(renderer, item, "has no items");
    }
    if (item.kind == DATUM_DICT) {
        return dict_get(renderer, item, key);
    }
    if (!datum_is_indexed(item) || !datum_is_whole(key)) {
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

/* Calling a method such as list.append fails in transformers' sandbox, so allowing such calls here
 * changes no template that works there. */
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

int64_t access_length(Renderer *renderer, Datum item) {
    return item.kind == DATUM_LOOP ? loop_attribute(renderer, item, str_of("length")).integer
                                   : datum_length(renderer, item);
}
