/* Python's `%` formatting, and the parts of it that str.format shares. */
#ifndef SNUG_JINJA_VALUE_FORMAT_H
#define SNUG_JINJA_VALUE_FORMAT_H

#include "jinja/value/datum.h"

typedef struct FieldStyle {
    Datum fill;
    char alignment, sign, grouping, type;
    bool alternate;
    int64_t width, precision; /* `precision` is -1 if there is none */
} FieldStyle;

typedef struct Scanner {
    Renderer *renderer;
    Datum pattern;
    size_t at;
} Scanner;

/* Consumes and returns the next character if it is one of `choices`, and otherwise returns 0. */
char scan_one_of(Scanner *scanner, const char *choices);
Datum scan_until(Scanner *scanner, const char *ends);
/* Returns -1 if no digit is next. */
int64_t scan_number(Scanner *scanner);

/* Returns Python's str(item) if `conversion` is 's', and otherwise repr(item). */
Datum format_convert(Renderer *renderer, Datum item, char conversion);
Datum format_number(Renderer *renderer, Datum number, const FieldStyle *style);
Datum format_string(Renderer *renderer, Datum string, const FieldStyle *style);
/* Pads to `width` characters. `alignment` is '<' (left), '>' (right) or '^' (centred). */
Datum format_pad(Renderer *renderer, Datum string, int64_t width, Datum fill, char alignment);
Datum format_with_percent(Renderer *renderer, Datum pattern, Datum arguments);

#endif
