/* The truth, equality, order, length and items of any value, and lists, ranges and dicts. */
#include "jinja/value/datum.h"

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

Datum datum_need_dict(Renderer *renderer, Datum item) {
    if (item.kind != DATUM_DICT) {
        datum_reject(renderer, item, "is not a dict");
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

/* A long double holds both a 64-bit integer and a double exactly. */
static long double exact(Datum number) {
    return number.kind == DATUM_REAL ? (long double)number.real : (long double)number.integer;
}

/* The index of the first items that differ, or the length of the shorter list. */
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

/* Compares two dicts, or two views of a dict's keys or items, in any order. */
static bool sets_equal(Renderer *renderer, Datum left, Datum right) {
    const int64_t count = datum_length(renderer, left);
    bool equal = count == datum_length(renderer, right);
    render_enter(renderer);
    for (size_t i = 0; equal && i < (size_t)count; i++) {
        equal = left.kind == DATUM_DICT ? datum_equals(renderer, dict_value(left, i),
                                                       dict_get(renderer, right, dict_key(left, i)))
                                        : datum_contains(renderer, right, list_at(left, i));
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
    case DATUM_DICT:
        return sets_equal(renderer, left, right);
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
        render_spend_bytes(renderer, item.length);
        return (int64_t)utf8_count(str_view(item));
    case DATUM_DICT:
        return (int64_t)dict_size(item);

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

#define KEYS_PER_STEP 4
#define MAX_RANGE 100000 /* the most items that Jinja's sandbox allows in a range */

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

/* Adds `count` uninitialised items to the list and returns the first. The caller must set them
 * before any allocation, since the garbage collector scans them. */
static Datum *lengthen(Renderer *renderer, Datum *list, size_t count) {
    const Datum old = *list;
    const bool ends_owner =
        old.owner != NULL && (old.start + old.length) * sizeof old == old.owner->contents.size;
    const size_t copied = ends_owner ? 0 : old.length;
    /* The limit on steps also keeps a length within 32 bits. */
    render_spend(renderer, copied + count);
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

/* A range is stored as a list of all its items. Its start, stop and step precede them in memory. */
Datum range_new(Renderer *renderer, int64_t start, int64_t stop, int64_t step) {
    if (step == 0) {
        render_fail(renderer, "a range's step cannot be zero");
    }
    const int64_t low = step > 0 ? start : stop, high = step > 0 ? stop : start;
    const uint64_t stride = step > 0 ? (uint64_t)step : -(uint64_t)step;
    const uint64_t count = low < high ? size_div_up((uint64_t)high - (uint64_t)low, stride) : 0;
    if (count > MAX_RANGE) {
        render_exceed(renderer, "%d items in a range", MAX_RANGE);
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
    render_spend(renderer, size / KEYS_PER_STEP);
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
