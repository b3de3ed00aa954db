/* Lists, ranges and dicts. */
#include "jinja/datum.h"

#include <string.h>

#define KEYS_A_STEP 4
#define MAX_RANGE 100000 /* as in Jinja's sandbox */

datum list_box(rendering *run, datum item) {
    if (item.kind != DATUM_LIST || item.is_boxed) {
        return item;
    }
    datum box = EMPTY_LIST;
    list_append(run, &box, item);
    return (datum){.kind = DATUM_LIST, .is_boxed = true, .owner = box.owner};
}

datum list_slice(datum list, size_t start, size_t end) {
    list.start += start;
    list.length = (uint32_t)(end - start);
    list.is_group = false;
    return list;
}

/* Lengthens the list by `count` items, which the caller sets before anything is allocated. */
static datum *lengthen(rendering *run, datum *list, size_t count) {
    const datum old = *list;
    const bool ends_owner =
        old.owner != NULL && (old.start + old.length) * sizeof old == old.owner->contents.size;
    const size_t copied = ends_owner ? 0 : old.length;
    render_spend(run, copied + count); /* which keeps a length within 32 bits */
    if (!ends_owner) {
        list->owner = heap_new(run);
        list->start = 0;
    }
    datum *added = heap_extend(run, &list->owner->contents, (copied + count) * sizeof old);
    for (size_t i = 0; old.owner != NULL && i < copied; i++) {
        added[i] = list_at(old, i);
    }
    list->length += (uint32_t)count;
    return added + copied;
}

void list_append(rendering *run, datum *list, datum item) {
    *lengthen(run, list, 1) = item;
}

void list_extend(rendering *run, datum *list, datum more) {
    datum *added = lengthen(run, list, more.length);
    for (size_t i = 0; i < more.length; i++) {
        added[i] = list_at(more, i);
    }
}

datum list_pair(rendering *run, datum first, datum second) {
    datum pair = {.kind = DATUM_TUPLE};
    datum *items = lengthen(run, &pair, 2);
    items[0] = first;
    items[1] = second;
    return pair;
}

datum list_reversed(rendering *run, datum list) {
    datum reversed = EMPTY_LIST;
    for (size_t i = list.length; i > 0; i--) {
        list_append(run, &reversed, list_at(list, i - 1));
    }
    return reversed;
}

/* The cell starts with the three arguments. */
datum range_new(rendering *run, int64_t start, int64_t stop, int64_t step) {
    if (step == 0) {
        render_fail(run, "a range's step cannot be zero");
    }
    const uint64_t low = (uint64_t)(step > 0 ? start : stop),
                   high = (uint64_t)(step > 0 ? stop : start);
    const uint64_t count =
        (int64_t)low < (int64_t)high
            ? size_div_up(high - low, step > 0 ? (uint64_t)step : -(uint64_t)step)
            : 0;
    if (count > MAX_RANGE) {
        render_exceed(run, "100000 items in a range");
    }
    datum list = list_pair(run, datum_integer(start), datum_integer(stop));
    list_append(run, &list, datum_integer(step));
    for (uint64_t i = 0; i < count; i++) {
        list_append(run, &list, datum_integer((int64_t)((uint64_t)start + i * (uint64_t)step)));
    }
    return datum_as(list_slice(list, 3, list.length), DATUM_RANGE);
}

datum range_arguments(datum range) {
    return (datum){.kind = DATUM_TUPLE, .length = 3, .owner = range.owner};
}

typedef struct sorting {
    rendering *run;
    datum keys;
    bool descending;
} sorting;

static bool goes_before(const sorting *order, uint32_t first, uint32_t second) {
    const datum a = list_at(order->keys, first), b = list_at(order->keys, second);
    return datum_less(order->run, order->descending ? b : a, order->descending ? a : b, false);
}

static void merge_sort(const sorting *order, uint32_t *indices, uint32_t *spare, size_t count) {
    if (count < 2) {
        return;
    }
    const size_t half = count / 2;
    merge_sort(order, indices, spare, half);
    merge_sort(order, indices + half, spare, count - half);
    for (size_t left = 0, right = half, out = 0; out < count; out++) {
        const bool takes_right =
            left == half || (right < count && goes_before(order, indices[right], indices[left]));
        spare[out] = indices[takes_right ? right++ : left++];
    }
    memcpy(indices, spare, count * sizeof *indices);
}

datum list_sorted(rendering *run, datum list, datum keys, bool descending) {
    cell *scratch = heap_new(run);
    scratch->is_text = true;
    uint32_t *indices = heap_extend(run, &scratch->contents, sizeof *indices * 2 * list.length);
    for (uint32_t i = 0; i < list.length; i++) {
        indices[i] = i;
    }
    merge_sort(&(sorting){run, keys, descending}, indices, indices + list.length, list.length);
    datum sorted = EMPTY_LIST;
    for (uint32_t i = 0; i < list.length; i++) {
        list_append(run, &sorted, list_at(list, indices[i]));
    }
    return sorted;
}

datum dict_new(rendering *run) {
    return (datum){.kind = DATUM_DICT, .owner = heap_new(run)};
}

size_t dict_size(datum dict) {
    return dict.owner != NULL ? dict.owner->contents.size / (2 * sizeof dict) : 0;
}

datum dict_key(datum dict, size_t index) {
    return list_at(dict, 2 * index);
}

datum dict_value(datum dict, size_t index) {
    return list_at(dict, 2 * index + 1);
}

static bool is_key(rendering *run, const datum *stored, datum key) {
    if (key.kind != DATUM_STRING || stored->kind != DATUM_STRING) {
        return datum_equals(run, *stored, key);
    }
    if (stored->length != key.length) {
        return false;
    }
    run->steps += key.length / 32;
    return memcmp(str_view(*stored).data, str_view(key).data, key.length) == 0;
}

static datum *find_value(rendering *run, datum dict, datum key) {
    const size_t size = dict_size(dict);
    render_spend(run, size / KEYS_A_STEP);
    for (size_t i = 0; i < size; i++) {
        datum *entry = (datum *)dict.owner->contents.data + 2 * i;
        if (is_key(run, entry, key)) {
            return entry + 1;
        }
    }
    return NULL;
}

datum dict_get(rendering *run, datum dict, datum key) {
    const datum *found = find_value(run, dict, key);
    return found != NULL ? *found : NO_DATUM;
}

void dict_need_key(rendering *run, datum key) {
    if (key.kind == DATUM_LIST || key.kind == DATUM_DICT || key.kind == DATUM_KEYS ||
        key.kind == DATUM_ITEMS) {
        datum_reject(run, key, "cannot be a key");
    }
}

void dict_set(rendering *run, datum dict, datum key, datum item) {
    dict_need_key(run, key);
    datum *place = find_value(run, dict, key);
    if (place == NULL) {
        datum *entry = heap_extend(run, &dict.owner->contents, 2 * sizeof *entry);
        entry[0] = key;
        place = entry + 1;
    }
    *place = item;
}

void dict_update(rendering *run, datum dict, datum source) {
    if (source.kind == DATUM_DICT) {
        for (size_t i = 0; i < dict_size(source); i++) {
            dict_set(run, dict, dict_key(source, i), dict_value(source, i));
        }
        return;
    }
    const datum pairs = datum_items(run, source);
    for (size_t i = 0; i < pairs.length; i++) {
        const datum pair = datum_need_pair(run, list_at(pairs, i));
        dict_set(run, dict, list_at(pair, 0), list_at(pair, 1));
    }
}

datum dict_remove(rendering *run, datum dict, datum key) {
    dict_need_key(run, key);
    datum *found = find_value(run, dict, key);
    if (found == NULL) {
        return NO_DATUM;
    }
    const datum item = heap_pin(run, *found);
    buffer *entries = &dict.owner->contents;
    const datum *end = (const datum *)entries->data + 2 * dict_size(dict);
    memmove(found - 1, found + 1, (size_t)(end - (found + 1)) * sizeof item);
    entries->size -= 2 * sizeof item;
    return item;
}

datum dict_view(rendering *run, datum dict, datum_kind kind) {
    datum view = {.kind = (uint8_t)kind};
    for (size_t i = 0; i < dict_size(dict); i++) {
        const datum key = dict_key(dict, i), item = dict_value(dict, i);
        list_append(run, &view,
                    kind == DATUM_KEYS     ? key
                    : kind == DATUM_VALUES ? item
                                           : list_pair(run, key, item));
    }
    return view;
}
