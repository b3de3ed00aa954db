/* Python's values, as far as templates see them. */
#ifndef SNUG_JINJA_DATUM_H
#define SNUG_JINJA_DATUM_H

#include "jinja/heap.h"

#define NO_DATUM ((Datum){.kind = DATUM_ABSENT})
#define NONE_DATUM ((Datum){.kind = DATUM_NONE})
#define EMPTY_STRING ((Datum){.kind = DATUM_STRING, .bytes = ""})
#define EMPTY_LIST ((Datum){.kind = DATUM_LIST})

/* For printf's "%.*s". */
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

/* The same contents as another kind that is stored alike. */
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

static inline bool datum_is_listed(Datum item) {
    return item.kind >= DATUM_LIST && item.kind <= DATUM_GENERATOR;
}

/* Neither left out nor None. */
static inline bool datum_is_given(Datum item) {
    return item.kind != DATUM_ABSENT && item.kind != DATUM_NONE;
}

/* ---- datum.c ---- */

Datum datum_undefined(Datum name);
const char *datum_type_name(Datum item);
/* "`item` <complaint>", or that it is undefined. */
_Noreturn void datum_reject(Renderer *renderer, Datum item, const char *complaint);
bool datum_truth(Datum item);
/* These fail for another kind. */
double datum_need_real(Renderer *renderer, Datum item);
int64_t datum_need_integer(Renderer *renderer, Datum item);
Datum datum_need_string(Renderer *renderer, Datum item);
Datum datum_need_pair(Renderer *renderer, Datum item);
int64_t datum_integer_or(Renderer *renderer, Datum item, int64_t if_not_given);

bool datum_equals(Renderer *renderer, Datum left, Datum right);
bool datum_less(Renderer *renderer, Datum left, Datum right, bool or_equal);
bool datum_contains(Renderer *renderer, Datum container, Datum item);
/* -1 if it has none. */
int64_t datum_length(Renderer *renderer, Datum item);
bool datum_is_iterable(Datum item);
/* What a loop over it sees, as a list. This uses a generator up. */
Datum datum_items(Renderer *renderer, Datum iterable);

/* ---- containers.c ---- */

static inline Datum list_at(Datum list, size_t index) {
    return ((const Datum *)list.owner->contents.data)[list.start + index];
}

/* A range never changes. A list that a template holds is a box around one, so that a method can
 * change it under all its names. Both functions leave any other value as it is. */
Datum list_box(Renderer *renderer, Datum item);
static inline Datum list_unbox(Datum item) {
    return item.kind == DATUM_LIST && item.is_boxed ? list_at(item, 0) : item;
}

/* These take ranges. */
Datum list_slice(Datum list, size_t start, size_t end);
void list_append(Renderer *renderer, Datum *list, Datum item);
void list_extend(Renderer *renderer, Datum *list, Datum more);
Datum list_pair(Renderer *renderer, Datum first, Datum second);
Datum list_reversed(Renderer *renderer, Datum list);
/* Stable. `keys` has one for each item. */
Datum list_sorted(Renderer *renderer, Datum list, Datum keys, bool descending);

Datum range_new(Renderer *renderer, int64_t start, int64_t stop, int64_t step);
/* Its start, stop and step. */
Datum range_arguments(Datum range);

/* A dict without an owner is empty. Namespaces and scopes are dicts too. */
Datum dict_new(Renderer *renderer);
size_t dict_size(Datum dict);
Datum dict_key(Datum dict, size_t index);
Datum dict_value(Datum dict, size_t index);
/* NO_DATUM if it is not there. */
Datum dict_get(Renderer *renderer, Datum dict, Datum key);
void dict_set(Renderer *renderer, Datum dict, Datum key, Datum item);
/* Sets the entries of a dict, or the pairs of anything else. */
void dict_update(Renderer *renderer, Datum dict, Datum source);
/* Returns the value, pinned, or NO_DATUM if it is not there. */
Datum dict_remove(Renderer *renderer, Datum dict, Datum key);
/* `kind` is DATUM_KEYS, DATUM_VALUES or DATUM_ITEMS. */
Datum dict_view(Renderer *renderer, Datum dict, DatumKind kind);
void dict_need_key(Renderer *renderer, Datum key);

/* ---- string.c: offsets are in bytes, and strings are valid UTF-8 ---- */

/* Valid until the string is appended to. */
static inline TextView str_view(Datum string) {
    const Cell *owner = string.owner;
    return string.length == 0 ? TEXT_LITERAL("")
           : owner == NULL
               ? (TextView){string.bytes, string.length}
               : (TextView){(const char *)owner->contents.data + string.start, string.length};
}

/* Both borrow the text. */
Datum str_of(const char *text);
Datum str_borrow(TextView text, uint8_t mark);
bool str_is(Datum item, const char *text);
Datum str_slice(Datum string, size_t start, size_t end);
uint8_t str_mark_at(Datum string, size_t offset);
Utf8Char str_char_at(Datum string, size_t offset);
/* Fills `string.length` marks. */
void str_copy_marks(Datum string, uint8_t *marks);

void str_append(Renderer *renderer, Datum *string, Datum piece);
void str_append_text(Renderer *renderer, Datum *string, const char *text);
void str_append_char(Renderer *renderer, Datum *string, int32_t code, uint8_t mark);
void str_append_times(Renderer *renderer, Datum *string, Datum piece, int64_t times);
/* Up to 400 bytes. */
void str_append_format(Renderer *renderer, Datum *string, uint8_t mark, const char *format, ...)
    PRINTF_LIKE(4);

size_t str_count_chars(Renderer *renderer, Datum string);
/* Where character `index` starts, or the end. */
size_t str_char_offset(Renderer *renderer, Datum string, uint64_t index);
/* -1 if it is not there. */
int64_t str_find(Renderer *renderer, Datum string, Datum part, size_t from);
int64_t str_find_last(Renderer *renderer, Datum string, Datum part);
/* As Python has them. */
bool char_is_space(int32_t code);
bool char_is_printable(int32_t code);

/* ---- print.c ---- */

/* Python's str() and repr(), and markupsafe's escape(). */
Datum datum_str(Renderer *renderer, Datum item);
void datum_append_repr(Renderer *renderer, Datum *out, Datum item);
Datum datum_escape(Renderer *renderer, Datum item);

typedef struct JsonStyle {
    bool only_ascii, sorts_keys;
    Datum indent; /* a string, or NO_DATUM for one line */
    Datum comma, colon;
} JsonStyle;

void datum_append_json(Renderer *renderer, Datum *out, Datum item, const JsonStyle *style);

/* ---- format.c ---- */

Datum format_with_percent(Renderer *renderer, Datum pattern, Datum arguments);
Datum format_with_braces(Renderer *renderer, Datum pattern, Datum positional, Datum named);
/* `alignment` is '<', '>' or '^'. */
Datum format_pad(Renderer *renderer, Datum string, int64_t width, Datum fill, char alignment);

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

/* ---- access.c ---- */

/* Python's attribute alone, or NO_DATUM. */
Datum access_own_attribute(Renderer *renderer, Datum item, Datum name);
/* `item.name` where it is called at once, which may also be a method that changes `item`. */
Datum access_callee(Renderer *renderer, Datum item, Datum name);
/* `item.name` and `item[key]`: each falls back on the other. */
Datum access_attribute(Renderer *renderer, Datum item, Datum name);
Datum access_item(Renderer *renderer, Datum item, Datum key);
Datum access_slice(Renderer *renderer, Datum item, Datum start, Datum stop, Datum step);

#endif
