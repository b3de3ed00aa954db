/* Values as text: Python's str(), repr() and json.dumps(), and markupsafe's escape(). */
#include "jinja/datum.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The shortest digits that read back as `real`. */
static void append_real(rendering *run, datum *out, double real) {
    if (!isfinite(real)) {
        str_append_text(run, out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char text[32];
    int decimals = -1;
    do {
        render_spend(run, 8);
        (void)snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (strtod(text, NULL) != real);
    const int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        str_append_text(run, out, text);
    } else {
        str_append_format(run, out, 0, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
    }
}

/* Writes the spelling of a character that needs one, and otherwise leaves `spelling` empty. */
typedef void speller(int32_t code, int option, char spelling[16]);

static void append_spelled(rendering *run, datum *out, datum string, speller *spell, int option) {
    size_t plain = 0;
    render_spend(run, string.length / 4);
    for (size_t at = 0; at < string.length;) {
        const utf8_char next = str_char_at(string, at);
        char spelling[16] = "";
        spell(next.code, option, spelling);
        if (spelling[0] != '\0') {
            str_append(run, out, str_slice(string, plain, at));
            str_append(run, out, str_borrow(text_of(spelling), str_mark_at(string, at)));
            plain = at + next.length;
        }
        at += next.length;
    }
    str_append(run, out, str_slice(string, plain, string.length));
}

/* Spells `code` as a backslash and its letter, if it is one of `codes`. */
static bool spell_with_letter(int32_t code, const char *codes, const char *letters,
                              char spelling[16]) {
    const char *found = code > 0 && code < 0x80 ? strchr(codes, code) : NULL;
    if (found != NULL) {
        spelling[0] = '\\';
        spelling[1] = letters[found - codes];
    }
    return found != NULL;
}

static void spell_for_python(int32_t code, int quote, char spelling[16]) {
    if (code == quote) {
        (void)snprintf(spelling, 16, "\\%c", quote);
    } else if (!spell_with_letter(code, "\\\n\r\t", "\\nrt", spelling) &&
               !char_is_printable(code)) {
        (void)snprintf(spelling, 16,
                       code < 0x100     ? "\\x%02x"
                       : code < 0x10000 ? "\\u%04x"
                                        : "\\U%08x",
                       (unsigned)code);
    }
}

static void spell_for_json(int32_t code, int only_ascii, char spelling[16]) {
    if (spell_with_letter(code, "\"\\\n\r\t\b\f", "\"\\nrtbf", spelling)) {
        return;
    }
    if (only_ascii && code > 0xffff) {
        (void)snprintf(spelling, 16, "\\u%04x\\u%04x", (uint16_t)(0xd7c0 + (code >> 10)),
                       (uint16_t)(0xdc00 + (code & 0x3ff)));
    } else if (code < ' ' || (only_ascii && code > '~')) {
        (void)snprintf(spelling, 16, "\\u%04x", (uint16_t)code);
    }
}

static void spell_for_html(int32_t code, int unused, char spelling[16]) {
    (void)unused;
    if (code == '"' || code == '\'') {
        (void)snprintf(spelling, 16, "&#%d;", (int)code);
    } else if (code == '&' || code == '<' || code == '>') {
        (void)snprintf(spelling, 16, "&%s;", code == '&' ? "amp" : code == '<' ? "lt" : "gt");
    }
}

datum datum_escape(rendering *run, datum item) {
    if (item.kind == DATUM_STRING && item.is_safe) {
        return item;
    }
    datum escaped = EMPTY_STRING;
    append_spelled(run, &escaped, datum_str(run, item), spell_for_html, 0);
    escaped.is_safe = true;
    return escaped;
}

static void append_quoted(rendering *run, datum *out, datum string) {
    const text_view text = str_view(string);
    const bool takes_double =
        memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length);
    const char *quote = takes_double ? "\"" : "'";
    str_append_text(run, out, string.is_safe ? "Markup(" : "");
    str_append_text(run, out, quote);
    append_spelled(run, out, string, spell_for_python, quote[0]);
    str_append_text(run, out, quote);
    str_append_text(run, out, string.is_safe ? ")" : "");
}

static void append_items(rendering *run, datum *out, const char *open, datum container,
                         const char *close) {
    const bool has_keys = !datum_is_listed(container);
    str_append_text(run, out, open);
    for (size_t i = 0; i < (has_keys ? dict_size(container) : container.length); i++) {
        str_append_text(run, out, i > 0 ? ", " : "");
        if (has_keys) {
            datum_append_repr(run, out, dict_key(container, i));
            str_append_text(run, out, ": ");
        }
        datum_append_repr(run, out, has_keys ? dict_value(container, i) : list_at(container, i));
    }
    str_append_text(run, out, close);
}

static void append_range(rendering *run, datum *out, datum range) {
    const datum arguments = range_arguments(range);
    append_items(run, out, "range(",
                 list_slice(arguments, 0, list_at(arguments, 2).integer == 1 ? 2 : 3), ")");
}

void datum_append_repr(rendering *run, datum *out, datum item) {
    render_enter(run);
    switch (item.kind) {
    case DATUM_UNDEFINED:
        str_append_text(run, out, "Undefined");
        break;
    case DATUM_NONE:
        str_append_text(run, out, "None");
        break;
    case DATUM_BOOL:
        str_append_text(run, out, item.integer ? "True" : "False");
        break;
    case DATUM_INTEGER:
        str_append_format(run, out, 0, "%" PRId64, item.integer);
        break;
    case DATUM_REAL:
        append_real(run, out, item.real);
        break;
    case DATUM_STRING:
        append_quoted(run, out, item);
        break;
    case DATUM_LIST:
        append_items(run, out, "[", list_unbox(item), "]");
        break;
    case DATUM_TUPLE:
        append_items(run, out, "(", item, item.length == 1 ? ",)" : ")");
        break;
    case DATUM_RANGE:
        append_range(run, out, item);
        break;
    case DATUM_KEYS:
    case DATUM_VALUES:
    case DATUM_ITEMS:
        str_append_text(run, out, datum_type_name(item));
        append_items(run, out, "([", item, "])");
        break;
    case DATUM_DICT:
        append_items(run, out, "{", item, "}");
        break;
    case DATUM_NAMESPACE:
        append_items(run, out, "<Namespace {", item, "}>");
        break;
    default: /* Python would print an address */
        str_append_format(run, out, 0, "<%s object>", datum_type_name(item));
    }
    render_leave(run);
}

datum datum_str(rendering *run, datum item) {
    if (item.kind == DATUM_STRING) {
        return item;
    }
    datum text = EMPTY_STRING;
    if (item.kind != DATUM_UNDEFINED) {
        datum_append_repr(run, &text, item);
    }
    return text;
}

typedef struct json_writer {
    rendering *run;
    datum *out;
    const json_style *style;
    int64_t level;
} json_writer;

static void write_json(json_writer *writer, datum item);

static void break_line(const json_writer *writer) {
    if (writer->style->indent.kind == DATUM_STRING) {
        str_append_text(writer->run, writer->out, "\n");
        str_append_times(writer->run, writer->out, writer->style->indent, writer->level);
    }
}

static void write_key(json_writer *writer, datum key) {
    if (key.kind < DATUM_NONE || key.kind > DATUM_STRING) {
        datum_reject(writer->run, key, "cannot be a key in JSON");
    }
    const char *quote = key.kind == DATUM_STRING ? "" : "\"";
    str_append_text(writer->run, writer->out, quote);
    write_json(writer, key);
    str_append_text(writer->run, writer->out, quote);
    str_append(writer->run, writer->out, writer->style->colon);
}

static void write_container(json_writer *writer, datum container) {
    rendering *run = writer->run;
    const size_t height = heap_height(run);
    const bool has_keys = container.kind == DATUM_DICT;
    datum items = has_keys ? dict_view(run, container, DATUM_ITEMS) : container;
    if (has_keys && writer->style->sorts_keys) {
        items = list_sorted(run, items, items, false);
    }
    str_append_text(run, writer->out, has_keys ? "{" : "[");
    writer->level++;
    for (size_t i = 0; i < items.length; i++) {
        const datum item = list_at(items, i);
        str_append(run, writer->out, i > 0 ? writer->style->comma : EMPTY_STRING);
        break_line(writer);
        if (has_keys) {
            write_key(writer, list_at(item, 0));
        }
        write_json(writer, has_keys ? list_at(item, 1) : item);
    }
    writer->level--;
    if (items.length > 0) {
        break_line(writer);
    }
    str_append_text(run, writer->out, has_keys ? "}" : "]");
    heap_unpin(run, height);
}

static void write_json(json_writer *writer, datum item) {
    rendering *run = writer->run;
    datum *out = writer->out;
    render_enter(run);
    if (item.kind == DATUM_NONE) {
        str_append_text(run, out, "null");
    } else if (item.kind == DATUM_BOOL) {
        str_append_text(run, out, item.integer ? "true" : "false");
    } else if (item.kind == DATUM_REAL && !isfinite(item.real)) {
        str_append_text(run, out, item.real < 0 ? "-" : "");
        str_append_text(run, out, isnan(item.real) ? "NaN" : "Infinity");
    } else if (datum_is_number(item)) {
        datum_append_repr(run, out, item);
    } else if (item.kind == DATUM_STRING) {
        str_append_text(run, out, "\"");
        append_spelled(run, out, item, spell_for_json, writer->style->only_ascii);
        str_append_text(run, out, "\"");
    } else if (item.kind == DATUM_LIST || item.kind == DATUM_TUPLE || item.kind == DATUM_DICT) {
        write_container(writer, list_unbox(item));
    } else {
        datum_reject(run, item, "cannot be written as JSON");
    }
    render_leave(run);
}

void datum_append_json(rendering *run, datum *out, datum item, const json_style *style) {
    str_append_text(run, out, ""); /* gives it a cell before any pin is dropped */
    write_json(&(json_writer){run, out, style, 0}, item);
}
