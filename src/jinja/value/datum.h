/* Python's values, as far as templates use them. */
#ifndef SNUG_JINJA_VALUE_DATUM_H
#define SNUG_JINJA_VALUE_DATUM_H

#include "jinja/value/heap.h"

#define NO_DATUM ((Datum){.kind = DATUM_ABSENT})
#define NONE_DATUM ((Datum){.kind = DATUM_NONE})
#define EMPTY_STRING ((Datum){.kind = DATUM_STRING, .bytes = ""})
#define EMPTY_LIST ((Datum){.kind = DATUM_LIST})

/* The two arguments of printf's "%.*s" for a string, cut to a length that suits a message. */
#define SHOWN(string) (int)size_min((string).length, 700), str_view(string).data

static inline Datum datum_bool(bool truth) {
    return (Datum){.kind = DATUM_BOOL, .integer = truth};
}

static inline Datum datum_integer(int64_t integer) {
    return (Datum){.kind = DATUM_INTEGER, .integer = integer};
}

static inline Datum datum_real(double real) {
    return (Datum){.kind = DATUM_REAL, .real = real};
}

/* Relabels a value as another kind that has the same storage. */
static inline Datum datum_as(Datum item, DatumKind kind) {
    item.kind = (uint8_t)kind;
    return item;
}

static inline bool datum_is_whole(Datum item) {
    return item.kind == DATUM_BOOL || item.kind == DATUM_INTEGER;
}

static inline bool datum_is_number(Datum item) {
    return datum_is_whole(item) || item.kind == DATUM_REAL;
}

static inline bool datum_is_indexed(Datum item) {
    return item.kind >= DATUM_STRING && item.kind <= DATUM_RANGE;
}

static inline bool datum_is_listed(Datum item) {
    return item.kind >= DATUM_LIST && item.kind <= DATUM_GENERATOR;
}

/* Whether an argument was passed and is not None. */
static inline bool datum_is_given(Datum item) {
    return item.kind != DATUM_ABSENT && item.kind != DATUM_NONE;
}

static inline Datum datum_or(Datum item, Datum if_absent) {
    return item.kind != DATUM_ABSENT ? item : if_absent;
}

/* ---- datum.c ---- */

Datum datum_undefined(Datum name);
const char *datum_type_name(Datum item);
/* Fails with "a value of type T <complaint>", or with a message that `item` is undefined. */
_Noreturn void datum_reject(Renderer *renderer, Datum item, const char *complaint);
bool datum_truth(Datum item);
/* Each datum_need function fails unless `item` can serve as the named type. A bool is a number. */
double datum_need_real(Renderer *renderer, Datum item);
int64_t datum_need_integer(Renderer *renderer, Datum item);
Datum datum_need_string(Renderer *renderer, Datum item);
Datum datum_need_dict(Renderer *renderer, Datum item);
Datum datum_need_pair(Renderer *renderer, Datum item);
int64_t datum_integer_or(Renderer *renderer, Datum item, int64_t if_not_given);

bool datum_equals(Renderer *renderer, Datum left, Datum right);
bool datum_less(Renderer *renderer, Datum left, Datum right, bool or_equal);
bool datum_contains(Renderer *renderer, Datum container, Datum item);
/* Python's len(), or -1 if the item has no length. For the `loop` variable, use access_length. */
int64_t datum_length(Renderer *renderer, Datum item);
bool datum_is_iterable(Datum item);
/* The items that a for loop would see, as a list. This exhausts a generator. */
Datum datum_items(Renderer *renderer, Datum iterable);

/* ---- datum.c: lists, ranges and dicts ---- */

static inline Datum list_at(Datum list, size_t index) {
    return ((const Datum *)list.owner->contents.data)[list.start + index];
}

/* An unboxed list is an immutable view of items on the heap. Templates hold boxed lists, which
 * point to a shared slot with such a view, so append() is seen by every variable that has the list.
 * list_box and list_unbox return values that are not lists unchanged. */
Datum list_box(Renderer *renderer, Datum item);
static inline Datum list_unbox(Datum item) {
    return item.kind == DATUM_LIST && item.is_boxed ? list_at(item, 0) : item;
}

/* Every list passed to or returned by the functions from here to list_sorted is unboxed. */
Datum list_slice(Datum list, size_t start, size_t end);
void list_append(Renderer *renderer, Datum *list, Datum item);
void list_extend(Renderer *renderer, Datum *list, Datum more);
Datum list_pair(Renderer *renderer, Datum first, Datum second);
Datum list_reversed(Renderer *renderer, Datum list);
/* A stable sort. `keys` has one key for each item. */
Datum list_sorted(Renderer *renderer, Datum list, Datum keys, bool descending);

Datum range_new(Renderer *renderer, int64_t start, int64_t stop, int64_t step);
/* The range's start, stop and step, as a tuple. */
Datum range_arguments(Datum range);

/* Makes an empty dict. Jinja's namespaces and the scopes of variables are stored as dicts too. */
Datum dict_new(Renderer *renderer);
size_t dict_size(Datum dict);
Datum dict_key(Datum dict, size_t index);
Datum dict_value(Datum dict, size_t index);
/* NO_DATUM if the key is absent. */
Datum dict_get(Renderer *renderer, Datum dict, Datum key);
void dict_set(Renderer *renderer, Datum dict, Datum key, Datum item);
/* Adds the entries of `source`, which is a dict or an iterable of pairs. */
void dict_update(Renderer *renderer, Datum dict, Datum source);
/* Returns the removed value, safe from garbage collection, or NO_DATUM if the key is absent. */
Datum dict_remove(Renderer *renderer, Datum dict, Datum key);
/* `kind` is DATUM_KEYS, DATUM_VALUES or DATUM_ITEMS. */
Datum dict_view(Renderer *renderer, Datum dict, DatumKind kind);
void dict_need_key(Renderer *renderer, Datum key);

/* ---- string.c: offsets are in bytes, and strings are valid UTF-8 ---- */

/* The view is valid until the string is appended to. */
static inline TextView str_view(Datum string) {
    const Cell *owner = string.owner;
    return string.length == 0 ? TEXT_LITERAL("")
           : owner == NULL
               ? (TextView){string.bytes, string.length}
               : (TextView){(const char *)owner->contents.data + string.start, string.length};
}

/* These two make a string without copying, so `text` must outlive the result. */
Datum str_of(const char *text);
Datum str_borrow(TextView text, uint8_t mark);
bool str_is(Datum item, const char *text);
Datum str_slice(Datum string, size_t start, size_t end);
uint8_t str_mark_at(Datum string, size_t offset);
Utf8Char str_char_at(Datum string, size_t offset);
/* Fills `marks` with the mark of each byte of the string, which tells who wrote that byte. */
void str_copy_marks(Datum string, uint8_t *marks);

void str_append(Renderer *renderer, Datum *string, Datum more);
void str_append_text(Renderer *renderer, Datum *string, const char *text);
void str_append_char(Renderer *renderer, Datum *string, int32_t code, uint8_t mark);
void str_append_times(Renderer *renderer, Datum *string, Datum more, int64_t times);
/* Appends text formatted as by printf, cut to 400 bytes. */
void str_append_format(Renderer *renderer, Datum *string, uint8_t mark, const char *format, ...)
    PRINTF_LIKE(4);

/* The byte offset of character `index`, or the string's length if it has fewer. */
size_t str_char_offset(Renderer *renderer, Datum string, uint64_t index);
/* Both return the byte offset of `part`, or -1. */
int64_t str_find(Renderer *renderer, Datum string, Datum part, size_t from);
int64_t str_find_last(Renderer *renderer, Datum string, Datum part);
/* Python's str.isspace and str.isprintable. */
bool char_is_space(int32_t code);
bool char_is_printable(int32_t code);

/* ---- print.c ---- */

/* The next three are Python's str(), Python's repr() and markupsafe's escape(). */
Datum datum_str(Renderer *renderer, Datum item);
void datum_append_repr(Renderer *renderer, Datum *out, Datum item);
Datum datum_escape(Renderer *renderer, Datum item);

typedef struct JsonStyle {
    bool only_ascii, sorts_keys;
    Datum indent; /* one level's indentation, or NO_DATUM to write a single line */
    Datum comma, colon;
} JsonStyle;

/* Appends `item` as json.dumps would write it. `level` is the item's depth of indentation. */
void datum_append_json(Renderer *renderer, Datum *out, Datum item, const JsonStyle *style,
                       int level);

/* ---- operators.c ---- */

typedef enum OperatorKind {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_REMAINDER,
    OPERATOR_POWER,
    OPERATOR_JOIN,
    OPERATOR_EQUAL,
    OPERATOR_UNEQUAL,
    OPERATOR_LESS,
    OPERATOR_AT_MOST,
    OPERATOR_GREATER,
    OPERATOR_AT_LEAST,
    OPERATOR_IN,
    OPERATOR_NOT_IN
} OperatorKind;

Datum operator_apply(Renderer *renderer, OperatorKind kind, Datum left, Datum right);
Datum operator_negate(Renderer *renderer, Datum item);
Datum operator_slice(Renderer *renderer, Datum item, Datum start, Datum stop, Datum step);

#endif
