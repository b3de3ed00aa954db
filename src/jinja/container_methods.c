/* The methods of lists and dicts. */
#include "jinja/runtime.h"

static datum list_count(rendering *run, const invocation *call) {
    const datum items = list_unbox(call->self);
    int64_t count = 0;
    for (size_t i = 0; i < items.length; i++) {
        count += datum_equals(run, list_at(items, i), call->given[0]);
    }
    return datum_integer(count);
}

static datum list_index(rendering *run, const invocation *call) {
    const datum items = list_unbox(call->self);
    for (size_t i = 0; i < items.length; i++) {
        if (datum_equals(run, list_at(items, i), call->given[0])) {
            return datum_integer((int64_t)i);
        }
    }
    render_fail(run, "the list does not hold the item");
}

static datum list_copy(rendering *run, const invocation *call) {
    if (call->self.kind != DATUM_LIST) {
        datum_reject(run, call->self, "has no method 'copy'");
    }
    return list_unbox(call->self);
}

static datum refill(datum box, datum items) {
    *(datum *)box.owner->contents.data = items;
    return NONE_DATUM;
}

/* Puts `added` in the place of the items from `start` to `end`. It copies nothing to remove items
 * at either end. */
static datum splice(rendering *run, datum box, size_t start, size_t end, datum added) {
    const datum old = list_unbox(box), tail = list_slice(old, end, old.length);
    datum items = list_slice(old, 0, start);
    if (added.length > 0) {
        list_extend(run, &items, added);
    }
    if (items.length > 0 && tail.length > 0) {
        list_extend(run, &items, tail);
    }
    return refill(box, items.length > 0 ? items : tail);
}

static datum list_method_append(rendering *run, const invocation *call) {
    datum items = list_unbox(call->self);
    list_append(run, &items, call->given[0]);
    return refill(call->self, items);
}

static datum list_method_extend(rendering *run, const invocation *call) {
    const size_t end = list_unbox(call->self).length;
    return splice(run, call->self, end, end, datum_items(run, call->given[0]));
}

static datum list_insert(rendering *run, const invocation *call) {
    const int64_t length = list_unbox(call->self).length;
    const int64_t given = datum_need_integer(run, call->given[0]);
    const int64_t index = given < 0 ? given + length : given;
    const size_t at = index < 0 ? 0 : size_min((uint64_t)index, (uint64_t)length);
    datum added = EMPTY_LIST;
    list_append(run, &added, call->given[1]);
    return splice(run, call->self, at, at, added);
}

static datum take_out(rendering *run, datum box, int64_t index) {
    const datum items = list_unbox(box);
    if (index < 0 || index >= items.length) {
        render_fail(run, "a list of %u items has none to pop at that index", items.length);
    }
    const datum item = heap_pin(run, list_at(items, (size_t)index));
    (void)splice(run, box, (size_t)index, (size_t)index + 1, EMPTY_LIST);
    return item;
}

static datum list_pop(rendering *run, const invocation *call) {
    const int64_t index = datum_integer_or(run, call->given[0], -1);
    return take_out(run, call->self, index < 0 ? index + list_unbox(call->self).length : index);
}

static datum list_remove(rendering *run, const invocation *call) {
    (void)take_out(run, call->self, list_index(run, call).integer);
    return NONE_DATUM;
}

static datum list_clear(rendering *run, const invocation *call) {
    (void)run;
    return refill(call->self, EMPTY_LIST);
}

static datum list_reverse(rendering *run, const invocation *call) {
    return refill(call->self, list_reversed(run, list_unbox(call->self)));
}

static datum list_sort(rendering *run, const invocation *call) {
    const datum items = list_unbox(call->self);
    return refill(call->self, list_sorted(run, items, items, datum_truth(call->given[0])));
}

static datum default_of(const invocation *call) {
    return call->given[1].kind != DATUM_ABSENT ? call->given[1] : NONE_DATUM;
}

static datum dict_method_get(rendering *run, const invocation *call) {
    dict_need_key(run, call->given[0]);
    const datum found = dict_get(run, call->self, call->given[0]);
    return found.kind != DATUM_ABSENT ? found : default_of(call);
}

static datum dict_method_view(rendering *run, const invocation *call) {
    return dict_view(run, call->self, call->variant);
}

static datum dict_copy(rendering *run, const invocation *call) {
    const datum copy = dict_new(run);
    dict_update(run, copy, call->self);
    return copy;
}

static datum dict_clear(rendering *run, const invocation *call) {
    (void)run;
    call->self.owner->contents.size = 0;
    return NONE_DATUM;
}

static datum dict_pop(rendering *run, const invocation *call) {
    const datum found = dict_remove(run, call->self, call->given[0]);
    if (found.kind == DATUM_ABSENT && call->given[1].kind == DATUM_ABSENT) {
        render_fail(run, "the dict does not hold the key");
    }
    return found.kind != DATUM_ABSENT ? found : call->given[1];
}

static datum dict_popitem(rendering *run, const invocation *call) {
    const size_t size = dict_size(call->self);
    if (size == 0) {
        render_fail(run, "the dict is empty");
    }
    const datum last =
        list_pair(run, dict_key(call->self, size - 1), dict_value(call->self, size - 1));
    call->self.owner->contents.size -= 2 * sizeof last;
    return last;
}

static datum dict_setdefault(rendering *run, const invocation *call) {
    const datum item = dict_method_get(run, call);
    dict_set(run, call->self, call->given[0], item);
    return item;
}

static datum dict_method_update(rendering *run, const invocation *call) {
    dict_update_from(run, call->self, call->rest);
    return NONE_DATUM;
}

void dict_update_from(rendering *run, datum dict, arguments given) {
    if (given.positional.length > 1) {
        render_fail(run, "a dict or a namespace is made of one value, and of keywords");
    }
    if (given.positional.length == 1) {
        dict_update(run, dict, list_at(given.positional, 0));
    }
    dict_update(run, dict, given.named);
}

const builtin list_methods[] = {
    {"count", list_count, "value", 0},
    {"index", list_index, "value", 0},
    {"copy", list_copy, "", 0},
    {0},
};

const builtin list_mutators[] = {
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

const builtin dict_methods[] = {
    {"get", dict_method_get, "key default?", 0},
    {"items", dict_method_view, "", DATUM_ITEMS},
    {"keys", dict_method_view, "", DATUM_KEYS},
    {"values", dict_method_view, "", DATUM_VALUES},
    {"copy", dict_copy, "", 0},
    {0},
};

const builtin dict_mutators[] = {
    {"clear", dict_clear, "", 0},           {"pop", dict_pop, "key default?", 0},
    {"popitem", dict_popitem, "", 0},       {"setdefault", dict_setdefault, "key default?", 0},
    {"update", dict_method_update, "*", 0}, {0},
};
