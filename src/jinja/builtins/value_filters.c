/* The filters of text, of numbers and of other single values. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jinja/runtime.h"
#include "jinja/value/format.h"

static Datum plain_str(Renderer *renderer, Datum item) {
    Datum text = datum_str(renderer, item);
    text.is_safe = false;
    return text;
}

static Datum filter_string(Renderer *renderer, const Invocation *call) {
    Datum text = datum_str(renderer, call->self);
    text.is_safe |= call->variant;
    return text;
}

static Datum filter_escape(Renderer *renderer, const Invocation *call) {
    return datum_escape(renderer, call->variant ? plain_str(renderer, call->self) : call->self);
}

/* Unlike in str.title, a new word starts only after white space or one of - ( { [ <. */
static Datum filter_title(Renderer *renderer, const Invocation *call) {
    const Datum text = datum_str(renderer, call->self);
    Datum out = EMPTY_STRING;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        for (bool ended = false; !ended && end < text.length;) {
            const Utf8Char next = str_char_at(text, end);
            ended = char_is_space(next.code) ||
                    (next.code > 0 && next.code < 0x80 && strchr("-({[<", next.code) != NULL);
            end += next.length;
        }
        const size_t second = start + str_char_at(text, start).length;
        str_append(renderer, &out,
                   str_change_case(renderer, str_slice(text, start, second), CASE_UPPER));
        str_append(renderer, &out,
                   str_change_case(renderer, str_slice(text, second, end), CASE_LOWER));
    }
    return out;
}

static Datum filter_center(Renderer *renderer, const Invocation *call) {
    return str_center(renderer, datum_str(renderer, call->self),
                      datum_integer_or(renderer, call->args[0], 80), str_of(" "));
}

static Datum filter_replace(Renderer *renderer, const Invocation *call) {
    const Datum text = plain_str(renderer, call->self), old = datum_str(renderer, call->args[0]);
    return str_replace(renderer, text, old, datum_str(renderer, call->args[1]),
                       datum_integer_or(renderer, call->args[2], -1));
}

static Datum filter_format(Renderer *renderer, const Invocation *call) {
    const Arguments arguments = call->rest;
    return format_with_percent(renderer, datum_str(renderer, call->self),
                               dict_size(arguments.named) > 0
                                   ? arguments.named
                                   : datum_as(arguments.positional, DATUM_TUPLE));
}

/* `width` is the indentation itself, or a number of spaces. */
static Datum indentation(Renderer *renderer, Datum width) {
    if (width.kind == DATUM_STRING) {
        return width;
    }
    Datum spaces = EMPTY_STRING;
    str_append_times(renderer, &spaces, str_of(" "), datum_integer_or(renderer, width, 4));
    return spaces;
}

static Datum filter_indent(Renderer *renderer, const Invocation *call) {
    const Datum indent = indentation(renderer, call->args[0]);
    const bool indents_first = datum_truth(call->args[1]);
    const bool indents_blank = datum_truth(call->args[2]);
    Datum text = datum_need_string(renderer, call->self), out = EMPTY_STRING;
    str_append_text(renderer, &text, "\n");
    const Datum lines = str_lines(renderer, text, false);
    for (size_t i = 0; i < lines.length; i++) {
        const Datum line = list_at(lines, i);
        str_append_text(renderer, &out, i > 0 ? "\n" : "");
        if (i == 0 ? indents_first : indents_blank || line.length > 0) {
            str_append(renderer, &out, indent);
        }
        str_append(renderer, &out, line);
    }
    out.is_safe = text.is_safe;
    return out;
}

static Datum filter_truncate(Renderer *renderer, const Invocation *call) {
    const int64_t length = datum_integer_or(renderer, call->args[0], 255);
    const Datum end =
        datum_is_given(call->args[2]) ? datum_need_string(renderer, call->args[2]) : str_of("...");
    const int64_t leeway = datum_integer_or(renderer, call->args[3], 5);
    if (length < datum_length(renderer, end) || leeway < 0) {
        render_fail(renderer,
                    "'truncate' needs a length that holds its end, and no negative leeway");
    }
    const int64_t actual = access_length(renderer, call->self);
    if (actual >= 0 && actual - length <= leeway) {
        return call->self;
    }
    Datum kept = operator_slice(renderer, datum_need_string(renderer, call->self), NO_DATUM,
                                datum_integer(length - datum_length(renderer, end)), NO_DATUM);
    const int64_t space =
        datum_truth(call->args[1]) ? -1 : str_find_last(renderer, kept, str_of(" "));
    kept = space >= 0 ? str_slice(kept, 0, (size_t)space) : kept;
    return operator_apply(renderer, OPERATOR_ADD, kept, end);
}

static Datum filter_wordcount(Renderer *renderer, const Invocation *call) {
    const Datum text = datum_str(renderer, call->self);
    int64_t count = 0;
    bool in_word = false;
    render_spend(renderer, text.length);
    for (size_t at = 0; at < text.length; at += str_char_at(text, at).length) {
        const int32_t code = str_char_at(text, at).code;
        const bool is_word = code == '_' || char_is_alphanumeric(code);
        count += is_word && !in_word;
        in_word = is_word;
    }
    return datum_integer(count);
}

static void append_for_url(Renderer *renderer, Datum *out, Datum item, bool in_query) {
    const Datum text = datum_str(renderer, item);
    for (size_t i = 0; i < text.length; i++) {
        const uint8_t byte = (uint8_t)str_view(text).data[i];
        const bool is_plain =
            byte > 0 && byte < 0x80 &&
            (char_is_alphanumeric(byte) || strchr(in_query ? "_.-~ " : "_.-~/", byte) != NULL);
        str_append_format(renderer, out, str_mark_at(text, i), is_plain ? "%c" : "%%%02X",
                          is_plain && byte == ' ' ? '+' : byte);
    }
}

static Datum filter_urlencode(Renderer *renderer, const Invocation *call) {
    Datum out = EMPTY_STRING;
    if (call->self.kind == DATUM_STRING || !datum_is_iterable(call->self)) {
        append_for_url(renderer, &out, call->self, false);
        return out;
    }
    const Datum pairs = call->self.kind == DATUM_DICT ? dict_view(renderer, call->self, DATUM_ITEMS)
                                                      : datum_items(renderer, call->self);
    for (size_t i = 0; i < pairs.length; i++) {
        const Datum pair = datum_need_pair(renderer, list_at(pairs, i));
        str_append_text(renderer, &out, i > 0 ? "&" : "");
        append_for_url(renderer, &out, list_at(pair, 0), true);
        str_append_text(renderer, &out, "=");
        append_for_url(renderer, &out, list_at(pair, 1), true);
    }
    return out;
}

/* transformers replaces Jinja's tojson with json.dumps, which escapes nothing for HTML. */
static Datum filter_tojson(Renderer *renderer, const Invocation *call) {
    const bool indents = datum_is_given(call->args[1]);
    JsonStyle style = {.only_ascii = datum_truth(call->args[0]),
                       .sorts_keys = datum_truth(call->args[3]),
                       .indent = indents ? indentation(renderer, call->args[1]) : NO_DATUM,
                       .comma = str_of(indents ? "," : ", "),
                       .colon = str_of(": ")};
    if (datum_is_given(call->args[2])) {
        const Datum separators = datum_need_pair(renderer, call->args[2]);
        style.comma = datum_need_string(renderer, list_at(separators, 0));
        style.colon = datum_need_string(renderer, list_at(separators, 1));
    }
    Datum out = EMPTY_STRING;
    datum_append_json(renderer, &out, call->self, &style, 0);
    return out;
}

#define NUMERAL_BYTES 400

static Datum filter_default(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    const bool is_missing = call->self.kind == DATUM_UNDEFINED ||
                            (datum_truth(call->args[1]) && !datum_truth(call->self));
    return is_missing ? datum_or(call->args[0], EMPTY_STRING) : call->self;
}

static Datum filter_attr(Renderer *renderer, const Invocation *call) {
    const Datum name = datum_need_string(renderer, call->args[0]);
    return datum_or(access_own_attribute(renderer, call->self, name), datum_undefined(name));
}

static Datum filter_abs(Renderer *renderer, const Invocation *call) {
    const double real = datum_need_real(renderer, call->self);
    if (call->self.kind == DATUM_REAL) {
        return datum_real(fabs(real));
    }
    return real < 0 ? operator_negate(renderer, call->self) : datum_integer(call->self.integer);
}

/* Copies a number's text without outer white space or underscores between letters or digits.
 * Returns false if the text is empty, is too long or contains a NUL. */
static bool copy_numeral(Renderer *renderer, Datum string, char numeral[NUMERAL_BYTES]) {
    const TextView text = str_view(str_strip(renderer, string, NO_DATUM, SIDE_BOTH));
    if (text.length == 0 || text.length >= NUMERAL_BYTES || memchr(text.data, 0, text.length)) {
        return false;
    }
    render_spend(renderer, text.length);
    for (size_t i = 0; i < text.length; i++) {
        if (text.data[i] != '_' || i == 0 || i + 1 == text.length ||
            !char_is_alphanumeric((uint8_t)text.data[i - 1]) ||
            !char_is_alphanumeric((uint8_t)text.data[i + 1])) {
            *numeral++ = text.data[i];
        }
    }
    *numeral = '\0';
    return true;
}

/* Converts as Python's float() does. Returns NO_DATUM for a value that is no number. */
static Datum to_real(Renderer *renderer, Datum item) {
    char numeral[NUMERAL_BYTES], *end;
    if (datum_is_number(item) || item.kind == DATUM_UNDEFINED) {
        return datum_real(datum_need_real(renderer, item));
    }
    if (item.kind != DATUM_STRING || !copy_numeral(renderer, item, numeral) ||
        strpbrk(numeral, "xX(")) {
        return NO_DATUM;
    }
    const double real = strtod(numeral, &end);
    return *end == '\0' ? datum_real(real) : NO_DATUM;
}

static Datum filter_float(Renderer *renderer, const Invocation *call) {
    return datum_or(to_real(renderer, call->self), datum_or(call->args[0], datum_real(0)));
}

static Datum read_integer(Renderer *renderer, Datum string, int64_t base) {
    char numeral[NUMERAL_BYTES], *end;
    if (base < 2 || base > 36 || !copy_numeral(renderer, string, numeral)) {
        return NO_DATUM;
    }
    char *digits = numeral + (numeral[0] == '-' || numeral[0] == '+');
    if (digits[0] == '0' && (digits[1] | 0x20) == (base == 2 ? 'b' : base == 8 ? 'o' : 0)) {
        digits[1] = '0';
    }
    errno = 0;
    const int64_t integer = strtoll(numeral, &end, (int)base);
    return *end == '\0' && errno == 0 ? datum_integer(integer) : NO_DATUM;
}

static Datum whole_part(Renderer *renderer, double real) {
    if (!(fabs(real) < 0x1p63)) {
        render_fail(renderer, "%g is not an integer of 64 bits", real);
    }
    return datum_integer((int64_t)real);
}

static Datum filter_int(Renderer *renderer, const Invocation *call) {
    const Datum item = call->self;
    const Datum whole =
        item.kind == DATUM_STRING
            ? read_integer(renderer, item, datum_integer_or(renderer, call->args[1], 10))
            : item;
    if (datum_is_whole(whole)) {
        return datum_integer(whole.integer);
    }
    const Datum real = to_real(renderer, item);
    return real.kind == DATUM_REAL && isfinite(real.real)
               ? whole_part(renderer, real.real)
               : datum_or(call->args[0], datum_integer(0));
}

/* Rounds `real` to `decimals` places, with ties going to the even digit, as in Python. */
static double round_to(double real, int decimals) {
    if (decimals < 0) {
        const double unit = pow(10, -decimals);
        return nearbyint(real / unit) * unit;
    }
    char numeral[2 * NUMERAL_BYTES];
    (void)snprintf(numeral, sizeof numeral, "%.*f", decimals, real);
    return strtod(numeral, NULL);
}

static Datum filter_round(Renderer *renderer, const Invocation *call) {
    const double real = datum_need_real(renderer, call->self);
    const int64_t asked = datum_integer_or(renderer, call->args[0], 0);
    const int decimals = asked > 300 ? 300 : asked < -300 ? -300 : (int)asked;
    const Datum method = datum_or(call->args[1], str_of("common"));
    render_spend(renderer, 32);
    if (str_is(method, "ceil") || str_is(method, "floor")) {
        const double scale = pow(10, decimals);
        /* Adding 0 removes a negative zero, as Python's detour through an integer does. */
        const double whole = (str_is(method, "ceil") ? ceil : floor)(real * scale) + 0.0;
        return datum_real(whole / scale);
    }
    if (!str_is(method, "common")) {
        render_fail(renderer, "'round' takes the method 'common', 'ceil' or 'floor'");
    }
    if (call->self.kind == DATUM_REAL) {
        return datum_real(round_to(real, decimals));
    }
    return decimals >= 0 ? datum_integer(call->self.integer)
                         : whole_part(renderer, round_to(real, decimals));
}

const Builtin value_filters[] = {
    {"string", filter_string, "", false},
    {"safe", filter_string, "", true},
    {"escape", filter_escape, "", false},
    {"e", filter_escape, "", false},
    {"forceescape", filter_escape, "", true},
    {"trim", method_strip, "chars?", SIDE_BOTH},
    {"lower", method_change_case, "", CASE_LOWER},
    {"upper", method_change_case, "", CASE_UPPER},
    {"capitalize", method_change_case, "", CASE_CAPITALIZED},
    {"title", filter_title, "", 0},
    {"center", filter_center, "width?", 0},
    {"replace", filter_replace, "old new count?", 0},
    {"format", filter_format, "*", 0},
    {"indent", filter_indent, "width? first? blank?", 0},
    {"truncate", filter_truncate, "length? killwords? end? leeway?", 0},
    {"wordcount", filter_wordcount, "", 0},
    {"urlencode", filter_urlencode, "", 0},
    {"tojson", filter_tojson, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"default", filter_default, "default_value? boolean?", 0},
    {"d", filter_default, "default_value? boolean?", 0},
    {"attr", filter_attr, "name", 0},
    {"abs", filter_abs, "", 0},
    {"float", filter_float, "default?", 0},
    {"int", filter_int, "default? base?", 0},
    {"round", filter_round, "precision? method?", 0},
    {0},
};
