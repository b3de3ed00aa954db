/* Lists, ranges and dicts. */
#include "jinja/datum.h"

#include <string.h>

#define KEYS_A_STEP 4
#define MAX_RANGE 100000 /* as in Jinja's sandbox */

Datum list_box(Renderer *renderer, Datum item) {
    if (item.kind != DATUM_LIST || item.is_boxed) {
        return item;
    }
    Datum box = EMPTY_LIST;
    list_append(renderer, &box, item);
    return (Datum){.kind = DATUM_LIST, .is_boxed = true, .owner = box.owner};
}

Datum list_slice(Datum list, size_t start, size_t end) {
    list.start += start;
    list.length = (uint32_t)(end - start);
    list.is_group = false;
    return list;
}

/* Lengthens the list by `count` items, which the caller sets before anything is allocated. */
static Datum *lengthen(Renderer *renderer, Datum *list, size_t count) {
    const Datum old = *list;
    const bool ends_owner =
        old.owner != NULL && (old.start + old.length) * sizeof old == old.owner->contents.size;
    const size_t copied = ends_owner ? 0 : old.length;
    render_spend(renderer, copied + count); /* which keeps a length within 32 bits */
    if (!ends_owner) {
        list->owner = heap_new(renderer);
        list->start = 0;
    }
    Datum *added = heap_extend(renderer, &list->owner->contents, (copied + count) * sizeof old);
    for (size_t i = 0; old.owner != NULL && i < copied; i++) {
        added[i] = list_at(old, i);
    }
    list->length += (uint32_t)count;
    return added + copied;
}

void list_append(Renderer *renderer, Datum *list, Datum item) {
    *lengthen(renderer, list, 1) = item;
}

void list_extend(Renderer *renderer, Datum *list, Datum more) {
    Datum *added = lengthen(renderer, list, more.length);
    for (size_t i = 0; i < more.length; i++) {
        added[i] = list_at(more, i);
    }
}

Datum list_pair(Renderer *renderer, Datum first, Datum second) {
    Datum pair = {.kind = DATUM_TUPLE};
    Datum *items = lengthen(renderer, &pair, 2);
    items[0] = first;
    items[1] = second;
    return pair;
}

Datum list_reversed(Renderer *renderer, Datum list) {
    Datum reversed = EMPTY_LIST;
    for (size_t i = list.length; i > 0; i--) {
        list_append(renderer, &reversed, list_at(list, i - 1));
    }
    return reversed;
}

/* The cell starts with the three arguments. */
Datum range_new(Renderer *renderer, int64_t start, int64_t stop, int64_t step) {
    if (step == 0) {
        render_fail(renderer, "a range's step cannot be zero");
    }
    const uint64_t low = (uint64_t)(step > 0 ? start : stop),
                   high = (uint64_t)(step > 0 ? stop : start);
    const uint64_t count =
        (int64_t)low < (int64_t)high
            ? size_div_up(high - low, step > 0 ? (uint64_t)step : -(uint64_t)step)
            : 0;
    if (count > MAX_RANGE) {
        render_exceed(renderer, "100000 items in a range");
    }
    Datum list = list_pair(renderer, datum_integer(start), datum_integer(stop));
    list_append(renderer, &list, datum_integer(step));
    for (uint64_t i = 0; i < count; i++) {
        list_append(renderer, &list,
                    datum_integer((int64_t)((uint64_t)start + i * (uint64_t)step)));
    }
    return datum_as(list_slice(list, 3, list.length), DATUM_RANGE);
}

Datum range_arguments(Datum range) {
    return (Datum){.kind = DATUM_TUPLE, .length = 3, .owner = range.owner};
}

typedef struct Sorting {
    Renderer *renderer;
    Datum keys;
    bool descending;
} Sorting;

static bool goes_before(const Sorting *order, uint32_t first, uint32_t second) {
    const Datum a = list_at(order->keys, first), b = list_at(order->keys, second);
    return datum_less(order->renderer, order->descending ? b : a, order->descending ? a : b, false);
}

static void merge_sort(const Sorting *order, uint32_t *indices, uint32_t *spare, size_t count) {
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

Datum list_sorted(Renderer *renderer, Datum list, Datum keys, bool descending) {
    Cell *scratch = heap_new(renderer);
    scratch->is_text = true;
    uint32_t *indices =
        heap_extend(renderer, &scratch->contents, sizeof *indices * 2 * list.length);
    for (uint32_t i = 0; i < list.length; i++) {
        indices[i] = i;
    }
    merge_sort(&(Sorting){renderer, keys, descending}, indices, indices + list.length, list.length);
    Datum sorted = EMPTY_LIST;
    for (uint32_t i = 0; i < list.length; i++) {
        list_append(renderer, &sorted, list_at(list, indices[i]));
    }
    return sorted;
}

Datum dict_new(Renderer *renderer) {
    return (Datum){.kind = DATUM_DICT, .owner = heap_new(renderer)};
}

size_t dict_size(Datum dict) {
    return dict.owner != NULL ? dict.owner->contents.size / (2 * sizeof dict) : 0;
}

Datum dict_key(Datum dict, size_t index) {
    return list_at(dict, 2 * index);
}

Datum dict_value(Datum dict, size_t index) {
    return list_at(dict, 2 * index + 1);
}

static bool is_key(Renderer *renderer, const Datum *stored, Datum key) {
    if (key.kind != DATUM_STRING || stored->kind != DATUM_STRING) {
        return datum_equals(renderer, *stored, key);
    }
    if (stored->length != key.length) {
        return false;
    }
    renderer->steps += key.length / 32;
    return memcmp(str_view(*stored).data, str_view(key).data, key.length) == 0;
}

static Datum *find_value(Renderer *renderer, Datum dict, Datum key) {
    const size_t size = dict_size(dict);
    render_spend(renderer, size / KEYS_A_STEP);
    for (size_t i = 0; i < size; i++) {
        Datum *entry = (Datum *)dict.owner->contents.data + 2 * i;
        if (is_key(renderer, entry, key)) {
            return entry + 1;
        }
    }
    return NULL;
}

Datum dict_get(Renderer *renderer, Datum dict, Datum key) {
    const Datum *found = find_value(renderer, dict, key);
    return found != NULL ? *found : NO_DATUM;
}

void dict_need_key(Renderer *renderer, Datum key) {
    if (key.kind == DATUM_LIST || key.kind == DATUM_DICT || key.kind == DATUM_KEYS ||
        key.kind == DATUM_ITEMS) {
        datum_reject(renderer, key, "cannot be a key");
    }
}

void dict_set(Renderer *renderer, Datum dict, Datum key, Datum item) {
    dict_need_key(renderer, key);
    Datum *place = find_value(renderer, dict, key);
    if (place == NULL) {
        Datum *entry = heap_extend(renderer, &dict.owner->contents, 2 * sizeof *entry);
        entry[0] = key;
        place = entry + 1;
    }
    *place = item;
}

void dict_update(Renderer *renderer, Datum dict, Datum source) {
    if (source.kind == DATUM_DICT) {
        for (size_t i = 0; i < dict_size(source); i++) {
            dict_set(renderer, dict, dict_key(source, i), dict_value(source, i));
        }
        return;
    }
    const Datum pairs = datum_items(renderer, source);
    for (size_t i = 0; i < pairs.length; i++) {
        const Datum pair = datum_need_pair(renderer, list_at(pairs, i));
        dict_set(renderer, dict, list_at(pair, 0), list_at(pair, 1));
    }
}

Datum dict_remove(Renderer *renderer, Datum dict, Datum key) {
    dict_need_key(renderer, key);
    Datum *found = find_value(renderer, dict, key);
    if (found == NULL) {
        return NO_DATUM;
    }
    const Datum item = heap_pin(renderer, *found);
    Buffer *entries = &dict.owner->contents;
    const Datum *end = (const Datum *)entries->data + 2 * dict_size(dict);
    memmove(found - 1, found + 1, (size_t)(end - (found + 1)) * sizeof item);
    entries->size -= 2 * sizeof item;
    return item;
}

Datum dict_view(Renderer *renderer, Datum dict, DatumKind kind) {
    Datum view = {.kind = (uint8_t)kind};
    for (size_t i = 0; i < dict_size(dict); i++) {
        const Datum key = dict_key(dict, i), item = dict_value(dict, i);
        list_append(renderer, &view,
                    kind == DATUM_KEYS     ? key
                    : kind == DATUM_VALUES ? item
                                           : list_pair(renderer, key, item));
    }
    return view;
}
