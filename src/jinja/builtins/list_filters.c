/* The filters of sequences and dicts. Those that are lazy in Jinja return a generator, which is
 * true even when empty, has no length, and can be read only once. */
#include "jinja/runtime.h"

static Datum generator_of(Datum fresh_list) {
    return datum_as(fresh_list, DATUM_GENERATOR);
}

/* Splits an `attribute` argument such as "function.arguments.0" into the keys to look up. */
static Datum path_of(Renderer *renderer, Datum attribute) {
    Datum path = EMPTY_LIST;
    if (attribute.kind != DATUM_STRING) {
        if (datum_is_given(attribute)) {
            list_append(renderer, &path, attribute);
        }
        return path;
    }
    const Datum names = str_split(renderer, attribute, str_of("."), -1, SIDE_LEFT);
    for (size_t i = 0; i < names.length; i++) {
        const TextView name = str_view(list_at(names, i));
        int64_t index = name.length > 0 && name.length < 10 ? 0 : -1;
        for (size_t at = 0; index >= 0 && at < name.length; at++) {
            const int digit = name.data[at] - '0';
            index = digit >= 0 && digit <= 9 ? index * 10 + digit : -1;
        }
        list_append(renderer, &path, index >= 0 ? datum_integer(index) : list_at(names, i));
    }
    return path;
}

typedef struct KeyRule {
    Datum attribute, fallback;
    bool ignores_case;
} KeyRule;

static Datum keys_of(Renderer *renderer, Datum items, KeyRule rule) {
    const Datum path = path_of(renderer, rule.attribute);
    Datum keys = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        Datum key = list_at(items, i);
        for (size_t step = 0; step < path.length; step++) {
            render_spend(renderer, 1);
            key = access_item(renderer, key, list_at(path, step));
            key =
                key.kind == DATUM_UNDEFINED && datum_is_given(rule.fallback) ? rule.fallback : key;
        }
        const bool lowers = rule.ignores_case && key.kind == DATUM_STRING;
        list_append(renderer, &keys, lowers ? str_change_case(renderer, key, CASE_LOWER) : key);
    }
    return keys;
}

/* Returns a comparison key for each item. `call->args` holds case_sensitive, then attribute. */
static Datum compared_keys(Renderer *renderer, Datum items, const Invocation *call) {
    return keys_of(renderer, items,
                   (KeyRule){call->args[1], NO_DATUM, !datum_truth(call->args[0])});
}

static Datum filter_list(Renderer *renderer, const Invocation *call) {
    return datum_items(renderer, call->self);
}

static Datum filter_length(Renderer *renderer, const Invocation *call) {
    const int64_t length = access_length(renderer, call->self);
    if (length < 0) {
        datum_reject(renderer, call->self, "has no length");
    }
    return datum_integer(length);
}

static Datum filter_first(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->self);
    if (items.length == 0) {
        return datum_undefined(NO_DATUM);
    }
    if (call->self.kind == DATUM_GENERATOR) {
        call->self.owner->cursor -= items.length - 1;
    }
    return list_at(items, 0);
}

static Datum filter_last(Renderer *renderer, const Invocation *call) {
    if (call->self.kind == DATUM_GENERATOR) {
        datum_reject(renderer, call->self, "has no last item; add '| list' before");
    }
    const Datum items = datum_items(renderer, call->self);
    return items.length > 0 ? list_at(items, items.length - 1) : datum_undefined(NO_DATUM);
}

static Datum filter_reverse(Renderer *renderer, const Invocation *call) {
    if (call->self.kind == DATUM_STRING) {
        return operator_slice(renderer, call->self, NO_DATUM, NO_DATUM, datum_integer(-1));
    }
    const Datum reversed = list_reversed(renderer, datum_items(renderer, call->self));
    return call->self.kind == DATUM_GENERATOR ? reversed : generator_of(reversed);
}

static Datum filter_join(Renderer *renderer, const Invocation *call) {
    const Datum items =
        keys_of(renderer, datum_items(renderer, call->self), (KeyRule){.attribute = call->args[1]});
    const Datum separator = datum_str(renderer, datum_or(call->args[0], EMPTY_STRING));
    Datum out = EMPTY_STRING;
    for (size_t i = 0; i < items.length; i++) {
        str_append(renderer, &out, i > 0 ? separator : EMPTY_STRING);
        str_append(renderer, &out, datum_str(renderer, list_at(items, i)));
    }
    return out;
}

static Datum filter_sum(Renderer *renderer, const Invocation *call) {
    const Datum items =
        keys_of(renderer, datum_items(renderer, call->self), (KeyRule){.attribute = call->args[0]});
    Datum sum = datum_or(call->args[1], datum_integer(0));
    for (size_t i = 0; i < items.length; i++) {
        sum = operator_apply(renderer, OPERATOR_ADD, sum, list_at(items, i));
    }
    return sum;
}

static Datum filter_extreme(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->self);
    const Datum keys = compared_keys(renderer, items, call);
    size_t best = 0;
    for (size_t i = 1; i < items.length; i++) {
        const Datum key = list_at(keys, i), best_key = list_at(keys, best);
        best = operator_apply(renderer, call->variant, key, best_key).integer ? i : best;
    }
    return items.length > 0 ? list_at(items, best) : datum_undefined(NO_DATUM);
}

static Datum filter_unique(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->self);
    const Datum keys = compared_keys(renderer, items, call);
    const Datum seen = dict_new(renderer);
    Datum kept = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        dict_set(renderer, seen, list_at(keys, i), NONE_DATUM);
        if (dict_size(seen) > kept.length) {
            list_append(renderer, &kept, list_at(items, i));
        }
    }
    return generator_of(kept);
}

/* The sort filter's `attribute` argument may name several attributes, separated by commas. */
static Datum filter_sort(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->self);
    Datum attributes = EMPTY_LIST, columns = EMPTY_LIST, keys = EMPTY_LIST;
    if (call->args[2].kind == DATUM_STRING) {
        attributes = str_split(renderer, call->args[2], str_of(","), -1, SIDE_LEFT);
    } else {
        list_append(renderer, &attributes, call->args[2]);
    }
    for (size_t i = 0; i < attributes.length; i++) {
        const KeyRule rule = {list_at(attributes, i), NO_DATUM, !datum_truth(call->args[1])};
        list_append(renderer, &columns, keys_of(renderer, items, rule));
    }
    for (size_t i = 0; i < items.length; i++) {
        Datum key = EMPTY_LIST;
        for (size_t column = 0; column < columns.length; column++) {
            list_append(renderer, &key, list_at(list_at(columns, column), i));
        }
        list_append(renderer, &keys, key);
    }
    return list_sorted(renderer, items, keys, datum_truth(call->args[0]));
}

static Datum need_entries(Renderer *renderer, Datum dict) {
    return dict_view(renderer, datum_need_dict(renderer, dict), DATUM_ITEMS);
}

static Datum filter_items(Renderer *renderer, const Invocation *call) {
    return generator_of(call->self.kind == DATUM_UNDEFINED ? EMPTY_LIST
                                                           : need_entries(renderer, call->self));
}

static Datum filter_dictsort(Renderer *renderer, const Invocation *call) {
    const Datum by = call->args[1], entries = need_entries(renderer, call->self);
    if (by.kind != DATUM_ABSENT && !str_is(by, "key") && !str_is(by, "value")) {
        render_fail(renderer, "'dictsort' sorts by 'key' or by 'value'");
    }
    const KeyRule rule = {datum_integer(str_is(by, "value")), NO_DATUM,
                          !datum_truth(call->args[0])};
    return list_sorted(renderer, entries, keys_of(renderer, entries, rule),
                       datum_truth(call->args[2]));
}

static Datum filter_groupby(Renderer *renderer, const Invocation *call) {
    const KeyRule rule = {call->args[0], call->args[1], !datum_truth(call->args[2])};
    Datum items = datum_items(renderer, call->self), groups = EMPTY_LIST;
    items = list_sorted(renderer, items, keys_of(renderer, items, rule), false);
    const Datum keys = keys_of(renderer, items, rule);
    const Datum names = keys_of(renderer, items, (KeyRule){rule.attribute, rule.fallback, false});
    for (size_t start = 0, end = 1; start < items.length; start = end++) {
        while (end < items.length &&
               datum_equals(renderer, list_at(keys, start), list_at(keys, end))) {
            end++;
        }
        const Datum members = list_box(renderer, list_slice(items, start, end));
        Datum group = list_pair(renderer, list_at(names, start), members);
        group.is_group = true;
        list_append(renderer, &groups, group);
    }
    return groups;
}

static size_t need_count(Renderer *renderer, Datum count) {
    if (datum_need_integer(renderer, count) <= 0) {
        render_fail(renderer, "a count must be positive");
    }
    return (size_t)count.integer;
}

static Datum filter_batch(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->self);
    const size_t size = need_count(renderer, call->args[0]);
    Datum batches = EMPTY_LIST;
    for (size_t start = 0; start < items.length; start += size) {
        Datum batch = list_slice(items, start, size_min(start + size, items.length));
        while (batch.length < size && datum_is_given(call->args[1])) {
            list_append(renderer, &batch, call->args[1]);
        }
        list_append(renderer, &batches, list_box(renderer, batch));
    }
    return generator_of(batches);
}

static Datum filter_slice(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->self);
    const size_t count = need_count(renderer, call->args[0]);
    Datum slices = EMPTY_LIST;
    for (size_t i = 0, start = 0; i < count; i++) {
        const bool is_long = i < items.length % count;
        Datum slice = list_slice(items, start, start + items.length / count + is_long);
        start += slice.length;
        if (!is_long && datum_is_given(call->args[1])) {
            list_append(renderer, &slice, call->args[1]);
        }
        list_append(renderer, &slices, list_box(renderer, slice));
    }
    return generator_of(slices);
}

static Datum take_first(Renderer *renderer, Arguments *arguments) {
    const Datum all = arguments->positional;
    if (all.length == 0) {
        render_fail(renderer, "a filter lacks the name of an attribute or of a filter");
    }
    arguments->positional = list_slice(all, 1, all.length);
    return list_at(all, 0);
}

static Datum filter_map(Renderer *renderer, const Invocation *call) {
    if (!datum_truth(call->self)) {
        return generator_of(EMPTY_LIST);
    }
    const Datum items = datum_items(renderer, call->self);
    Arguments arguments = call->rest;
    const Datum attribute = dict_get(renderer, arguments.named, str_of("attribute"));
    if (arguments.positional.length == 0 && attribute.kind != DATUM_ABSENT) {
        const Datum fallback = dict_get(renderer, arguments.named, str_of("default"));
        return generator_of(keys_of(renderer, items, (KeyRule){attribute, fallback, false}));
    }
    const Datum name = datum_need_string(renderer, take_first(renderer, &arguments));
    const Builtin *filter = builtin_need(renderer, builtin_find_filter(str_view(name)), name);
    Datum results = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        list_append(renderer, &results,
                    builtin_call(renderer, filter, list_at(items, i), arguments));
    }
    return generator_of(results);
}

enum { KEEPS_PASSING = 1, BY_ATTRIBUTE = 2 };

static Datum filter_select(Renderer *renderer, const Invocation *call) {
    if (!datum_truth(call->self)) {
        return generator_of(EMPTY_LIST);
    }
    Arguments arguments = call->rest;
    const Datum attribute =
        call->variant & BY_ATTRIBUTE ? take_first(renderer, &arguments) : NO_DATUM;
    const Datum items = datum_items(renderer, call->self);
    const Datum keys = keys_of(renderer, items, (KeyRule){.attribute = attribute});
    const Builtin *test = NULL;
    if (arguments.positional.length > 0) {
        const Datum name = datum_need_string(renderer, take_first(renderer, &arguments));
        test = builtin_need(renderer, builtin_find(builtin_tests, str_view(name)), name);
    }
    Datum kept = EMPTY_LIST;
    for (size_t i = 0; i < items.length; i++) {
        const Datum key = list_at(keys, i);
        const bool passes =
            datum_truth(test != NULL ? builtin_call(renderer, test, key, arguments) : key);
        if (passes == (call->variant & KEEPS_PASSING)) {
            list_append(renderer, &kept, list_at(items, i));
        }
    }
    return generator_of(kept);
}

static const Builtin list_filters[] = {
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

const Builtin *builtin_find_filter(TextView name) {
    const Builtin *found = builtin_find(value_filters, name);
    return found != NULL ? found : builtin_find(list_filters, name);
}
