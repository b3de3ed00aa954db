/* Python's values, as far as templates see them. */
#ifndef SNUG_JINJA_DATUM_H
#define SNUG_JINJA_DATUM_H

#include "jinja/heap.h"

#define NO_DATUM ((datum){.kind = DATUM_ABSENT})
#define NONE_DATUM ((datum){.kind = DATUM_NONE})
#define EMPTY_STRING ((datum){.kind = DATUM_STRING, .bytes = ""})
#define EMPTY_LIST ((datum){.kind = DATUM_LIST})

/* For printf's "%.*s". */
#define SHOWN(string) (int)size_min((string).length, 700), str_view(string).data

static inline datum datum_bool(bool truth) {
    return (datum){.kind = DATUM_BOOL, .integer = truth};
}

static inline datum datum_integer(int64_t integer) {
    return (datum){.kind = DATUM_INTEGER, .integer = integer};
}

static inline datum datum_real(double real) {
    return (datum){.kind = DATUM_REAL, .real = real};
}

/* The same contents as another kind that is stored alike. */
static inline datum datum_as(datum item, datum_kind kind) {
    item.kind = (uint8_t)kind;
    return item;
}

static inline bool datum_is_whole(datum item) {
    return item.kind == DATUM_BOOL || item.kind == DATUM_INTEGER;
}

static inline bool datum_is_number(datum item) {
    return datum_is_whole(item) || item.kind == DATUM_REAL;
}

static inline bool datum_is_listed(datum item) {
    return item.kind >= DATUM_LIST && item.kind <= DATUM_GENERATOR;
}

/* Neither left out nor None. */
static inline bool datum_is_given(datum item) {
    return item.kind != DATUM_ABSENT && item.kind != DATUM_NONE;
}

/* ---- datum.c ---- */

datum datum_undefined(datum name);
const char *datum_type_name(datum item);
/* "`item` <complaint>", or that it is undefined. */
_Noreturn void datum_reject(rendering *run, datum item, const char *complaint);
bool datum_truth(datum item);
/* These fail for another kind. */
double datum_need_real(rendering *run, datum item);
int64_t datum_need_integer(rendering *run, datum item);
datum datum_need_string(rendering *run, datum item);
datum datum_need_pair(rendering *run, datum item);
int64_t datum_integer_or(rendering *run, datum item, int64_t if_not_given);

bool datum_equals(rendering *run, datum left, datum right);
bool datum_less(rendering *run, datum left, datum right, bool or_equal);
bool datum_contains(rendering *run, datum container, datum item);
/* -1 if it has none. */
int64_t datum_length(rendering *run, datum item);
bool datum_is_iterable(datum item);
/* What a loop over it sees, as a list. This uses a generator up. */
datum datum_items(rendering *run, datum iterable);

/* ---- containers.c ---- */

static inline datum list_at(datum list, size_t index) {
    return ((const datum *)list.owner->contents.data)[list.start + index];
}

/* A range never changes. A list that a template holds is a box around one, so that a method can
 * change it under all its names. Both functions leave any other value as it is. */
datum list_box(rendering *run, datum item);
static inline datum list_unbox(datum item) {
    return item.kind == DATUM_LIST && item.is_boxed ? list_at(item, 0) : item;
}

/* These take ranges. */
datum list_slice(datum list, size_t start, size_t end);
void list_append(rendering *run, datum *list, datum item);
void list_extend(rendering *run, datum *list, datum more);
datum list_pair(rendering *run, datum first, datum second);
datum list_reversed(rendering *run, datum list);
/* Stable. `keys` has one for each item. */
datum list_sorted(rendering *run, datum list, datum keys, bool descending);

datum range_new(rendering *run, int64_t start, int64_t stop, int64_t step);
/* Its start, stop and step. */
datum range_arguments(datum range);

/* A dict without an owner is empty. Namespaces and scopes are dicts too. */
datum dict_new(rendering *run);
size_t dict_size(datum dict);
datum dict_key(datum dict, size_t index);
datum dict_value(datum dict, size_t index);
/* NO_DATUM if it is not there. */
datum dict_get(rendering *run, datum dict, datum key);
void dict_set(rendering *run, datum dict, datum key, datum item);
/* Sets the entries of a dict, or the pairs of anything else. */
void dict_update(rendering *run, datum dict, datum source);
/* Returns the value, pinned, or NO_DATUM if it is not there. */
datum dict_remove(rendering *run, datum dict, datum key);
/* `kind` is DATUM_KEYS, DATUM_VALUES or DATUM_ITEMS. */
datum dict_view(rendering *run, datum dict, datum_kind kind);
void dict_need_key(rendering *run, datum key);

/* ---- string.c: offsets are in bytes, and strings are valid UTF-8 ---- */

/* Valid until the string is appended to. */
static inline text_view str_view(datum string) {
    const cell *owner = string.owner;
    return string.length == 0 ? TEXT_LITERAL("")
           : owner == NULL
               ? (text_view){string.bytes, string.length}
               : (text_view){(const char *)owner->contents.data + string.start, string.length};
}

/* Both borrow the text. */
datum str_of(const char *text);
datum str_borrow(text_view text, uint8_t mark);
bool str_is(datum item, const char *text);
datum str_slice(datum string, size_t start, size_t end);
uint8_t str_mark_at(datum string, size_t offset);
utf8_char str_char_at(datum string, size_t offset);
/* Fills `string.length` marks. */
void str_copy_marks(datum string, uint8_t *marks);

void str_append(rendering *run, datum *string, datum piece);
void str_append_text(rendering *run, datum *string, const char *text);
void str_append_char(rendering *run, datum *string, int32_t code, uint8_t mark);
void str_append_times(rendering *run, datum *string, datum piece, int64_t times);
/* Up to 400 bytes. */
void str_append_format(rendering *run, datum *string, uint8_t mark, const char *format, ...)
    PRINTF_LIKE(4);

size_t str_count_chars(rendering *run, datum string);
/* Where character `index` starts, or the end. */
size_t str_char_offset(rendering *run, datum string, uint64_t index);
/* -1 if it is not there. */
int64_t str_find(rendering *run, datum string, datum part, size_t from);
int64_t str_find_last(rendering *run, datum string, datum part);
/* As Python has them. */
bool char_is_space(int32_t code);
bool char_is_printable(int32_t code);

/* ---- print.c ---- */

/* Python's str() and repr(), and markupsafe's escape(). */
datum datum_str(rendering *run, datum item);
void datum_append_repr(rendering *run, datum *out, datum item);
datum datum_escape(rendering *run, datum item);

typedef struct json_style {
    bool only_ascii, sorts_keys;
    datum indent; /* a string, or NO_DATUM for one line */
    datum comma, colon;
} json_style;

void datum_append_json(rendering *run, datum *out, datum item, const json_style *style);

/* ---- format.c ---- */

datum format_with_percent(rendering *run, datum pattern, datum arguments);
datum format_with_braces(rendering *run, datum pattern, datum positional, datum named);
/* `alignment` is '<', '>' or '^'. */
datum format_pad(rendering *run, datum string, int64_t width, datum fill, char alignment);

/* ---- operators.c ---- */

typedef enum operator_kind {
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
} operator_kind;

datum operator_apply(rendering *run, operator_kind kind, datum left, datum right);
datum operator_negate(rendering *run, datum item);

/* ---- access.c ---- */

/* Python's attribute alone, or NO_DATUM. */
datum access_own_attribute(rendering *run, datum item, datum name);
/* `item.name` where it is called at once, which may also be a method that changes `item`. */
datum access_callee(rendering *run, datum item, datum name);
/* `item.name` and `item[key]`: each falls back on the other. */
datum access_attribute(rendering *run, datum item, datum name);
datum access_item(rendering *run, datum item, datum key);
datum access_slice(rendering *run, datum item, datum start, datum stop, datum step);

#endif
