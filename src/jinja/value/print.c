/* Values as text: Python's str(), repr() and json.dumps(), and markupsafe's escape(). */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jinja/value/datum.h"

/* Appends the fewest digits that read back as `real`, as Python's repr() does. */
static void append_real(Renderer *renderer, Datum *out, double real) {
    if (!isfinite(real)) {
        str_append_text(renderer, out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char text[32];
    int decimals = -1;
    do {
        render_spend(renderer, 8);
        (void)snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (strtod(text, NULL) != real);
    const int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        str_append_text(renderer, out, text);
    } else {
        str_append_format(renderer, out, 0, "%.*f", decimals > exponent ? decimals - exponent : 1,
                          real);
    }
}

/* Writes the escape for a character that needs one, and otherwise leaves `spelling` empty. */
typedef void Escaper(int32_t code, int option, char spelling[16]);

static void append_escaped(Renderer *renderer, Datum *out, Datum string, Escaper *escape,
                           int option) {
    size_t plain = 0;
    render_spend(renderer, string.length / 4);
    for (size_t at = 0; at < string.length;) {
        const Utf8Char next = str_char_at(string, at);
        char spelling[16] = "";
        escape(next.code, option, spelling);
        if (spelling[0] != '\0') {
            str_append(renderer, out, str_slice(string, plain, at));
            str_append(renderer, out, str_borrow(text_of(spelling), str_mark_at(string, at)));
            plain = at + next.length;
        }
        at += next.length;
    }
    str_append(renderer, out, str_slice(string, plain, string.length));
}

/* If `code` is one of `codes`, writes a backslash and the corresponding one of `letters`. */
static bool escape_with_letter(int32_t code, const char *codes, const char *letters,
                               char spelling[16]) {
    const char *found = code > 0 && code < 0x80 ? strchr(codes, code) : NULL;
    if (found != NULL) {
        spelling[0] = '\\';
        spelling[1] = letters[found - codes];
    }
    return found != NULL;
}

static void escape_for_python(int32_t code, int quote, char spelling[16]) {
    if (code == quote) {
        (void)snprintf(spelling, 16, "\\%c", quote);
    } else if (!escape_with_letter(code, "\\\n\r\t", "\\nrt", spelling) &&
               !char_is_printable(code)) {
        (void)snprintf(spelling, 16,
                       code < 0x100     ? "\\x%02x"
                       : code < 0x10000 ? "\\u%04x"
                                        : "\\U%08x",
                       (unsigned)code);
    }
}

static void escape_for_json(int32_t code, int only_ascii, char spelling[16]) {
    if (escape_with_letter(code, "\"\\\n\r\t\b\f", "\"\\nrtbf", spelling)) {
        return;
    }
    if (only_ascii && code > 0xffff) {
        (void)snprintf(spelling, 16, "\\u%04x\\u%04x", (uint16_t)(0xd7c0 + (code >> 10)),
                       (uint16_t)(0xdc00 + (code & 0x3ff)));
    } else if (code < ' ' || (only_ascii && code > '~')) {
        (void)snprintf(spelling, 16, "\\u%04x", (uint16_t)code);
    }
}

static void escape_for_html(int32_t code, int unused, char spelling[16]) {
    (void)unused;
    if (code == '"' || code == '\'') {
        (void)snprintf(spelling, 16, "&#%d;", (int)code);
    } else if (code == '&' || code == '<' || code == '>') {
        (void)snprintf(spelling, 16, "&%s;", code == '&' ? "amp" : code == '<' ? "lt" : "gt");
    }
}

Datum datum_escape(Renderer *renderer, Datum item) {
    if (item.kind == DATUM_STRING && item.is_safe) {
        return item;
    }
    Datum escaped = EMPTY_STRING;
    append_escaped(renderer, &escaped, datum_str(renderer, item), escape_for_html, 0);
    escaped.is_safe = true;
    return escaped;
}

static void append_quoted(Renderer *renderer, Datum *out, Datum string) {
    const TextView text = str_view(string);
    const bool takes_double =
        memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length);
    const char *quote = takes_double ? "\"" : "'";
    str_append_text(renderer, out, string.is_safe ? "Markup(" : "");
    str_append_text(renderer, out, quote);
    append_escaped(renderer, out, string, escape_for_python, quote[0]);
    str_append_text(renderer, out, quote);
    str_append_text(renderer, out, string.is_safe ? ")" : "");
}

static void append_items(Renderer *renderer, Datum *out, const char *open, Datum container,
                         const char *close) {
    const bool has_keys = !datum_is_listed(container);
    str_append_text(renderer, out, open);
    for (size_t i = 0; i < (has_keys ? dict_size(container) : container.length); i++) {
        str_append_text(renderer, out, i > 0 ? ", " : "");
        if (has_keys) {
            datum_append_repr(renderer, out, dict_key(container, i));
            str_append_text(renderer, out, ": ");
        }
        datum_append_repr(renderer, out,
                          has_keys ? dict_value(container, i) : list_at(container, i));
    }
    str_append_text(renderer, out, close);
}

void datum_append_repr(Renderer *renderer, Datum *out, Datum item) {
    static const struct {
        const char *open, *close;
    } brackets[DATUM_BUILTIN + 1] = {
        [DATUM_LIST] = {"[", "]"},
        [DATUM_TUPLE] = {"(", ")"},
        [DATUM_KEYS] = {"dict_keys([", "])"},
        [DATUM_VALUES] = {"dict_values([", "])"},
        [DATUM_ITEMS] = {"dict_items([", "])"},
        [DATUM_DICT] = {"{", "}"},
        [DATUM_NAMESPACE] = {"<Namespace {", "}>"},
    };
    render_enter(renderer);
    if (item.kind == DATUM_UNDEFINED || item.kind == DATUM_NONE) {
        str_append_text(renderer, out, item.kind == DATUM_NONE ? "None" : "Undefined");
    } else if (item.kind == DATUM_BOOL) {
        str_append_text(renderer, out, item.integer ? "True" : "False");
    } else if (item.kind == DATUM_INTEGER) {
        str_append_format(renderer, out, 0, "%" PRId64, item.integer);
    } else if (item.kind == DATUM_REAL) {
        append_real(renderer, out, item.real);
    } else if (item.kind == DATUM_STRING) {
        append_quoted(renderer, out, item);
    } else if (item.kind == DATUM_RANGE) {
        const Datum arguments = range_arguments(item);
        const size_t shown = list_at(arguments, 2).integer == 1 ? 2 : 3;
        append_items(renderer, out, "range(", list_slice(arguments, 0, shown), ")");
    } else if (brackets[item.kind].open != NULL) {
        const char *close =
            item.kind == DATUM_TUPLE && item.length == 1 ? ",)" : brackets[item.kind].close;
        append_items(renderer, out, brackets[item.kind].open, list_unbox(item), close);
    } else { /* Python would also print the object's address */
        str_append_format(renderer, out, 0, "<%s object>", datum_type_name(item));
    }
    render_leave(renderer);
}

Datum datum_str(Renderer *renderer, Datum item) {
    if (item.kind == DATUM_STRING) {
        return item;
    }
    Datum text = EMPTY_STRING;
    if (item.kind != DATUM_UNDEFINED) {
        datum_append_repr(renderer, &text, item);
    }
    return text;
}

static void break_line(Renderer *renderer, Datum *out, const JsonStyle *style, int level) {
    if (style->indent.kind == DATUM_STRING) {
        str_append_text(renderer, out, "\n");
        str_append_times(renderer, out, style->indent, level);
    }
}

static void write_key(Renderer *renderer, Datum *out, Datum key, const JsonStyle *style) {
    if (key.kind < DATUM_NONE || key.kind > DATUM_STRING) {
        datum_reject(renderer, key, "cannot be a key in JSON");
    }
    const char *quote = key.kind == DATUM_STRING ? "" : "\"";
    str_append_text(renderer, out, quote);
    datum_append_json(renderer, out, key, style, 0);
    str_append_text(renderer, out, quote);
    str_append(renderer, out, style->colon);
}

static void write_container(Renderer *renderer, Datum *out, Datum container, const JsonStyle *style,
                            int level) {
    const bool has_keys = container.kind == DATUM_DICT;
    str_append_text(renderer, out, has_keys ? "{" : "[");
    /* `out` was allocated above, so dropping the GC roots added after this point cannot free it. */
    const size_t height = heap_height(renderer);
    Datum items = has_keys ? dict_view(renderer, container, DATUM_ITEMS) : container;
    if (has_keys && style->sorts_keys) {
        items = list_sorted(renderer, items, items, false);
    }
    for (size_t i = 0; i < items.length; i++) {
        const Datum item = list_at(items, i);
        str_append(renderer, out, i > 0 ? style->comma : EMPTY_STRING);
        break_line(renderer, out, style, level + 1);
        if (has_keys) {
            write_key(renderer, out, list_at(item, 0), style);
        }
        datum_append_json(renderer, out, has_keys ? list_at(item, 1) : item, style, level + 1);
    }
    if (items.length > 0) {
        break_line(renderer, out, style, level);
    }
    str_append_text(renderer, out, has_keys ? "}" : "]");
    heap_unpin(renderer, height);
}

void datum_append_json(Renderer *renderer, Datum *out, Datum item, const JsonStyle *style,
                       int level) {
    render_enter(renderer);
    if (item.kind == DATUM_NONE) {
        str_append_text(renderer, out, "null");
    } else if (item.kind == DATUM_BOOL) {
        str_append_text(renderer, out, item.integer ? "true" : "false");
    } else if (item.kind == DATUM_REAL && !isfinite(item.real)) {
        str_append_text(renderer, out, item.real < 0 ? "-" : "");
        str_append_text(renderer, out, isnan(item.real) ? "NaN" : "Infinity");
    } else if (datum_is_number(item)) {
        datum_append_repr(renderer, out, item);
    } else if (item.kind == DATUM_STRING) {
        str_append_text(renderer, out, "\"");
        append_escaped(renderer, out, item, escape_for_json, style->only_ascii);
        str_append_text(renderer, out, "\"");
    } else if (item.kind == DATUM_LIST || item.kind == DATUM_TUPLE || item.kind == DATUM_DICT) {
        write_container(renderer, out, list_unbox(item), style, level);
    } else {
        datum_reject(renderer, item, "cannot be written as JSON");
    }
    render_leave(renderer);
}
