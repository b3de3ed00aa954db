/* The filters of sequences and dicts. Those that are lazy in Jinja give a generator, which is true
 * even when empty, has no length, and can be read once. */
#include "jinja/runtime.h"

static datum generator_of(datum fresh_list) {
    return datum_as(fresh_list, DATUM_GENERATOR);
}

static datum split(rendering *run, datum string, const char *separator) {
    arguments given = NO_ARGUMENTS;
    list_append(run, &given.positional, str_of(separator));
    return builtin_call(run, builtin_find(string_methods, text_of("split")), string, given);
}

/* The keys that an `attribute` argument such as "function.arguments.0" stands for. */
static datum path_of(rendering *run, datum attribute) {
    datum path = EMPTY_LIST;
    if (attribute.kind != DATUM_STRING) {
        if (datum_is_given(attribute)) {
            list_append(run, &path, attribute);
        }
        return path;
    }
    const datum names = split(run, attribute, ".");
    for (size_t i = 0; i < names.length; i++) {
        const text_view name = str_view(list_at(names, i));
        int64_t index = name.length > 0 && name.length < 10 ? 0 : -1;
        for (size_t at = 0; index >= 0 && at < name.length; at++) {
            const int digit = name.data[at] - '0';
            index = digit >= 0 && digit <= 9 ? index * 10 + digit : -1;
        }
        list_append(run, &path, index >= 0 ? datum_integer(index) : list_at(names, i));
    }
    return path;
}

typedef struct key_rule {
    datum attribute, fallback;
    bool ignores_case;
} key_rule;

static datum keys_of(rendering *run, datum items, key_rule rule) {
    const datum path = path_of(run, rule.attribute);
    datum keys = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        datum key = list_at(items, i);
        for (size_t step = 0; step < path.length; step++) {
            render_spend(run, 1);
            key = access_item(run, key, list_at(path, step));
            key =
                key.kind == DATUM_UNDEFINED && datum_is_given(rule.fallback) ? rule.fallback : key;
        }
        const bool lowers = rule.ignores_case && key.kind == DATUM_STRING;
        list_append(run, &keys, lowers ? str_change_case(run, key, CASE_LOWER) : key);
    }
    return keys;
}

/* For the filters whose arguments are case_sensitive and attribute. */
static datum compared_keys(rendering *run, datum items, const invocation *call) {
    return keys_of(run, items, (key_rule){call->given[1], NO_DATUM, !datum_truth(call->given[0])});
}

static datum filter_list(rendering *run, const invocation *call) {
    return datum_items(run, call->self);
}

static datum filter_length(rendering *run, const invocation *call) {
    const int64_t length = datum_length(run, call->self);
    if (length < 0) {
        datum_reject(run, call->self, "has no length");
    }
    return datum_integer(length);
}

static datum filter_first(rendering *run, const invocation *call) {
    const datum items = datum_items(run, call->self);
    if (items.length == 0) {
        return datum_undefined(NO_DATUM);
    }
    if (call->self.kind == DATUM_GENERATOR) {
        call->self.owner->cursor -= items.length - 1;
    }
    return list_at(items, 0);
}

static datum filter_last(rendering *run, const invocation *call) {
    if (call->self.kind == DATUM_GENERATOR) {
        datum_reject(run, call->self, "has no last item; add '| list' before");
    }
    const datum items = datum_items(run, call->self);
    return items.length > 0 ? list_at(items, items.length - 1) : datum_undefined(NO_DATUM);
}

static datum filter_reverse(rendering *run, const invocation *call) {
    if (call->self.kind == DATUM_STRING) {
        return access_slice(run, call->self, NO_DATUM, NO_DATUM, datum_integer(-1));
    }
    const datum reversed = list_reversed(run, datum_items(run, call->self));
    return call->self.kind == DATUM_GENERATOR ? reversed : generator_of(reversed);
}

static datum filter_join(rendering *run, const invocation *call) {
    const datum items =
        keys_of(run, datum_items(run, call->self), (key_rule){.attribute = call->given[1]});
    const datum separator =
        call->given[0].kind != DATUM_ABSENT ? datum_str(run, call->given[0]) : EMPTY_STRING;
    datum out = EMPTY_STRING;
    for (size_t i = 0; i < items.length; i++) {
        str_append(run, &out, i > 0 ? separator : EMPTY_STRING);
        str_append(run, &out, datum_str(run, list_at(items, i)));
    }
    return out;
}

static datum filter_sum(rendering *run, const invocation *call) {
    const datum items =
        keys_of(run, datum_items(run, call->self), (key_rule){.attribute = call->given[0]});
    datum sum = call->given[1].kind != DATUM_ABSENT ? call->given[1] : datum_integer(0);
    for (size_t i = 0; i < items.length; i++) {
        sum = operator_apply(run, OPERATOR_ADD, sum, list_at(items, i));
    }
    return sum;
}

static datum filter_extreme(rendering *run, const invocation *call) {
    const datum items = datum_items(run, call->self), keys = compared_keys(run, items, call);
    size_t best = 0;
    for (size_t i = 1; i < items.length; i++) {
        if (operator_apply(run, call->variant, list_at(keys, i), list_at(keys, best)).integer) {
            best = i;
        }
    }
    return items.length > 0 ? list_at(items, best) : datum_undefined(NO_DATUM);
}

static datum filter_unique(rendering *run, const invocation *call) {
    const datum items = datum_items(run, call->self), keys = compared_keys(run, items, call);
    const datum seen = dict_new(run);
    datum kept = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        dict_set(run, seen, list_at(keys, i), NONE_DATUM);
        if (dict_size(seen) > kept.length) {
            list_append(run, &kept, list_at(items, i));
        }
    }
    return generator_of(kept);
}

/* Its attribute may be several, with commas between. */
static datum filter_sort(rendering *run, const invocation *call) {
    const datum items = datum_items(run, call->self);
    datum attributes = EMPTY_LIST, columns = EMPTY_LIST, keys = EMPTY_LIST;
    if (call->given[2].kind == DATUM_STRING) {
        attributes = split(run, call->given[2], ",");
    } else {
        list_append(run, &attributes, call->given[2]);
    }
    for (size_t i = 0; i < attributes.length; i++) {
        const key_rule rule = {list_at(attributes, i), NO_DATUM, !datum_truth(call->given[1])};
        list_append(run, &columns, keys_of(run, items, rule));
    }
    for (size_t i = 0; i < items.length; i++) {
        datum key = EMPTY_LIST;
        for (size_t column = 0; column < columns.length; column++) {
            list_append(run, &key, list_at(list_at(columns, column), i));
        }
        list_append(run, &keys, key);
    }
    return list_sorted(run, items, keys, datum_truth(call->given[0]));
}

static datum need_entries(rendering *run, datum dict) {
    if (dict.kind != DATUM_DICT) {
        datum_reject(run, dict, "is not a dict");
    }
    return dict_view(run, dict, DATUM_ITEMS);
}

static datum filter_items(rendering *run, const invocation *call) {
    return generator_of(call->self.kind == DATUM_UNDEFINED ? EMPTY_LIST
                                                           : need_entries(run, call->self));
}

static datum filter_dictsort(rendering *run, const invocation *call) {
    const datum by = call->given[1], entries = need_entries(run, call->self);
    if (by.kind != DATUM_ABSENT && !str_is(by, "key") && !str_is(by, "value")) {
        render_fail(run, "'dictsort' sorts by 'key' or by 'value'");
    }
    const key_rule rule = {datum_integer(str_is(by, "value")), NO_DATUM,
                           !datum_truth(call->given[0])};
    return list_sorted(run, entries, keys_of(run, entries, rule), datum_truth(call->given[2]));
}

static datum filter_groupby(rendering *run, const invocation *call) {
    const key_rule rule = {call->given[0], call->given[1], !datum_truth(call->given[2])};
    datum items = datum_items(run, call->self), groups = EMPTY_LIST;
    items = list_sorted(run, items, keys_of(run, items, rule), false);
    const datum keys = keys_of(run, items, rule);
    const datum names = keys_of(run, items, (key_rule){rule.attribute, rule.fallback, false});
    for (size_t start = 0, end = 1; start < items.length; start = end++) {
        while (end < items.length && datum_equals(run, list_at(keys, start), list_at(keys, end))) {
            end++;
        }
        const datum members = list_box(run, list_slice(items, start, end));
        datum group = list_pair(run, list_at(names, start), members);
        group.is_group = true;
        list_append(run, &groups, group);
    }
    return groups;
}

static size_t need_count(rendering *run, datum count) {
    if (datum_need_integer(run, count) <= 0) {
        render_fail(run, "a count must be positive");
    }
    return (size_t)count.integer;
}

static datum filter_batch(rendering *run, const invocation *call) {
    const datum items = datum_items(run, call->self);
    const size_t size = need_count(run, call->given[0]);
    datum batches = EMPTY_LIST;
    for (size_t start = 0; start < items.length; start += size) {
        datum batch = list_slice(items, start, size_min(start + size, items.length));
        while (batch.length < size && datum_is_given(call->given[1])) {
            list_append(run, &batch, call->given[1]);
        }
        list_append(run, &batches, list_box(run, batch));
    }
    return generator_of(batches);
}

static datum filter_slice(rendering *run, const invocation *call) {
    const datum items = datum_items(run, call->self);
    const size_t count = need_count(run, call->given[0]);
    datum slices = EMPTY_LIST;
    for (size_t i = 0, start = 0; i < count; i++) {
        const bool is_long = i < items.length % count;
        datum slice = list_slice(items, start, start + items.length / count + is_long);
        start += slice.length;
        if (!is_long && datum_is_given(call->given[1])) {
            list_append(run, &slice, call->given[1]);
        }
        list_append(run, &slices, list_box(run, slice));
    }
    return generator_of(slices);
}

static datum take_first(rendering *run, arguments *given) {
    const datum all = given->positional;
    if (all.length == 0) {
        render_fail(run, "a filter lacks the name of an attribute or of a filter");
    }
    given->positional = list_slice(all, 1, all.length);
    return list_at(all, 0);
}

static datum filter_map(rendering *run, const invocation *call) {
    if (!datum_truth(call->self)) {
        return generator_of(EMPTY_LIST);
    }
    const datum items = datum_items(run, call->self);
    arguments given = call->rest;
    const datum attribute = dict_get(run, given.named, str_of("attribute"));
    if (given.positional.length == 0 && attribute.kind != DATUM_ABSENT) {
        const datum fallback = dict_get(run, given.named, str_of("default"));
        return generator_of(keys_of(run, items, (key_rule){attribute, fallback, false}));
    }
    const datum name = datum_need_string(run, take_first(run, &given));
    const builtin *filter = builtin_need(run, builtin_find_filter(str_view(name)), name);
    datum results = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        list_append(run, &results, builtin_call(run, filter, list_at(items, i), given));
    }
    return generator_of(results);
}

enum { KEEPS_PASSING = 1, BY_ATTRIBUTE = 2 };

static datum filter_select(rendering *run, const invocation *call) {
    if (!datum_truth(call->self)) {
        return generator_of(EMPTY_LIST);
    }
    arguments given = call->rest;
    const datum attribute = call->variant & BY_ATTRIBUTE ? take_first(run, &given) : NO_DATUM;
    const datum items = datum_items(run, call->self);
    const datum keys = keys_of(run, items, (key_rule){.attribute = attribute});
    const builtin *test = NULL;
    if (given.positional.length > 0) {
        const datum name = datum_need_string(run, take_first(run, &given));
        test = builtin_need(run, builtin_find(builtin_tests, str_view(name)), name);
    }
    datum kept = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        const datum key = list_at(keys, i);
        const bool passes = datum_truth(test != NULL ? builtin_call(run, test, key, given) : key);
        if (passes == (call->variant & KEEPS_PASSING)) {
            list_append(run, &kept, list_at(items, i));
        }
    }
    return generator_of(kept);
}

const builtin list_filters[] = {
    {"list", filter_list, "", 0},
    {"length", filter_length, "", 0},
    {"count", filter_length, "", 0},
    {"first", filter_first, "", 0},
    {"last", filter_last, "", 0},
    {"reverse", filter_reverse, "", 0},
    {"join", filter_join, "d? attribute?", 0},
    {"sum", filter_sum, "attribute? start?", 0},
    {"min", filter_extreme, "case_sensitive? attribute?", OPERATOR_LESS},
    {"max", filter_extreme, "case_sensitive? attribute?", OPERATOR_GREATER},
    {"unique", filter_unique, "case_sensitive? attribute?", 0},
    {"sort", filter_sort, "reverse? case_sensitive? attribute?", 0},
    {"items", filter_items, "", 0},
    {"dictsort", filter_dictsort, "case_sensitive? by? reverse?", 0},
    {"groupby", filter_groupby, "attribute default? case_sensitive?", 0},
    {"batch", filter_batch, "linecount fill_with?", 0},
    {"slice", filter_slice, "slices fill_with?", 0},
    {"map", filter_map, "*", 0},
    {"select", filter_select, "*", KEEPS_PASSING},
    {"reject", filter_select, "*", 0},
    {"selectattr", filter_select, "*", KEEPS_PASSING | BY_ATTRIBUTE},
    {"rejectattr", filter_select, "*", BY_ATTRIBUTE},
    {0},
};
