/* The methods of Python's list and dict. */
#include "jinja/runtime.h"

static Datum list_count(Renderer *renderer, const Invocation *call) {
    const Datum items = list_unbox(call->self);
    int64_t count = 0;
    for (size_t i = 0; i < items.length; i++) {
        count += datum_equals(renderer, list_at(items, i), call->args[0]);
    }
    return datum_integer(count);
}

static Datum list_index(Renderer *renderer, const Invocation *call) {
    const Datum items = list_unbox(call->self);
    for (size_t i = 0; i < items.length; i++) {
        if (datum_equals(renderer, list_at(items, i), call->args[0])) {
            return datum_integer((int64_t)i);
        }
    }
    render_fail(renderer, "the list does not hold the item");
}

static Datum list_copy(Renderer *renderer, const Invocation *call) {
    if (call->self.kind != DATUM_LIST) {
        datum_reject(renderer, call->self, "has no method 'copy'");
    }
    return list_unbox(call->self);
}

static Datum refill(Datum box, Datum items) {
    *(Datum *)box.owner->contents.data = items;
    return NONE_DATUM;
}

/* Replaces the items [start, end) of the list `box` with the items of `added`, in place. */
static Datum splice(Renderer *renderer, Datum box, size_t start, size_t end, Datum added) {
    const Datum old = list_unbox(box), tail = list_slice(old, end, old.length);
    Datum items = list_slice(old, 0, start);
    if (added.length > 0) {
        list_extend(renderer, &items, added);
    }
    if (items.length > 0 && tail.length > 0) {
        list_extend(renderer, &items, tail);
    }
    return refill(box, items.length > 0 ? items : tail);
}

static Datum list_method_append(Renderer *renderer, const Invocation *call) {
    Datum items = list_unbox(call->self);
    list_append(renderer, &items, call->args[0]);
    return refill(call->self, items);
}

static Datum list_method_extend(Renderer *renderer, const Invocation *call) {
    const size_t end = list_unbox(call->self).length;
    return splice(renderer, call->self, end, end, datum_items(renderer, call->args[0]));
}

static Datum list_insert(Renderer *renderer, const Invocation *call) {
    const int64_t length = list_unbox(call->self).length;
    const int64_t position = datum_need_integer(renderer, call->args[0]);
    const int64_t index = position < 0 ? position + length : position;
    const size_t at = index < 0 ? 0 : size_min((uint64_t)index, (uint64_t)length);
    Datum added = EMPTY_LIST;
    list_append(renderer, &added, call->args[1]);
    return splice(renderer, call->self, at, at, added);
}

static Datum take_out(Renderer *renderer, Datum box, int64_t index) {
    const Datum items = list_unbox(box);
    if (index < 0 || index >= items.length) {
        render_fail(renderer, "a list of %u items has none to pop at that index", items.length);
    }
    const Datum item = heap_pin(renderer, list_at(items, (size_t)index));
    (void)splice(renderer, box, (size_t)index, (size_t)index + 1, EMPTY_LIST);
    return item;
}

static Datum list_pop(Renderer *renderer, const Invocation *call) {
    const int64_t index = datum_integer_or(renderer, call->args[0], -1);
    return take_out(renderer, call->self,
                    index < 0 ? index + list_unbox(call->self).length : index);
}

static Datum list_remove(Renderer *renderer, const Invocation *call) {
    (void)take_out(renderer, call->self, list_index(renderer, call).integer);
    return NONE_DATUM;
}

static Datum list_clear(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    return refill(call->self, EMPTY_LIST);
}

static Datum list_reverse(Renderer *renderer, const Invocation *call) {
    return refill(call->self, list_reversed(renderer, list_unbox(call->self)));
}

static Datum list_sort(Renderer *renderer, const Invocation *call) {
    const Datum items = list_unbox(call->self);
    return refill(call->self, list_sorted(renderer, items, items, datum_truth(call->args[0])));
}

static Datum dict_method_get(Renderer *renderer, const Invocation *call) {
    dict_need_key(renderer, call->args[0]);
    const Datum found = dict_get(renderer, call->self, call->args[0]);
    return datum_or(found, datum_or(call->args[1], NONE_DATUM));
}

static Datum dict_method_view(Renderer *renderer, const Invocation *call) {
    return dict_view(renderer, call->self, call->variant);
}

static Datum dict_copy(Renderer *renderer, const Invocation *call) {
    const Datum copy = dict_new(renderer);
    dict_update(renderer, copy, call->self);
    return copy;
}

static Datum dict_clear(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    call->self.owner->contents.size = 0;
    return NONE_DATUM;
}

static Datum dict_pop(Renderer *renderer, const Invocation *call) {
    const Datum found = dict_remove(renderer, call->self, call->args[0]);
    if (found.kind == DATUM_ABSENT && call->args[1].kind == DATUM_ABSENT) {
        render_fail(renderer, "the dict does not hold the key");
    }
    return datum_or(found, call->args[1]);
}

static Datum dict_popitem(Renderer *renderer, const Invocation *call) {
    const size_t size = dict_size(call->self);
    if (size == 0) {
        render_fail(renderer, "the dict is empty");
    }
    const Datum last =
        list_pair(renderer, dict_key(call->self, size - 1), dict_value(call->self, size - 1));
    call->self.owner->contents.size -= 2 * sizeof last;
    return last;
}

static Datum dict_setdefault(Renderer *renderer, const Invocation *call) {
    const Datum item = dict_method_get(renderer, call);
    dict_set(renderer, call->self, call->args[0], item);
    return item;
}

static Datum dict_method_update(Renderer *renderer, const Invocation *call) {
    dict_update_from(renderer, call->self, call->rest);
    return NONE_DATUM;
}

void dict_update_from(Renderer *renderer, Datum dict, Arguments arguments) {
    if (arguments.positional.length > 1) {
        render_fail(renderer, "a dict or a namespace is made of one value, and of keywords");
    }
    if (arguments.positional.length == 1) {
        dict_update(renderer, dict, list_at(arguments.positional, 0));
    }
    dict_update(renderer, dict, arguments.named);
}

const Builtin list_methods[] = {
    {"count", list_count, "value", 0},
    {"index", list_index, "value", 0},
    {"copy", list_copy, "", 0},
    {0},
};

const Builtin list_mutators[] = {
    {"append", list_method_append, "object", 0},
    {"extend", list_method_extend, "iterable", 0},
    {"insert", list_insert, "index object", 0},
    {"pop", list_pop, "index?", 0},
    {"remove", list_remove, "value", 0},
    {"clear", list_clear, "", 0},
    {"reverse", list_reverse, "", 0},
    {"sort", list_sort, "reverse?", 0},
    {0},
};

const Builtin dict_methods[] = {
    {"get", dict_method_get, "key default?", 0},
    {"items", dict_method_view, "", DATUM_ITEMS},
    {"keys", dict_method_view, "", DATUM_KEYS},
    {"values", dict_method_view, "", DATUM_VALUES},
    {"copy", dict_copy, "", 0},
    {0},
};

const Builtin dict_mutators[] = {
    {"clear", dict_clear, "", 0},           {"pop", dict_pop, "key default?", 0},
    {"popitem", dict_popitem, "", 0},       {"setdefault", dict_setdefault, "key default?", 0},
    {"update", dict_method_update, "*", 0}, {0},
};
