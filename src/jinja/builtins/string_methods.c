/* The methods of Python's str. */
#include <utf8proc.h>

#include "jinja/runtime.h"
#include "jinja/value/format.h"
#include "tokenizer/unicode.h"

enum {
    CAPITAL_DOTTED_I = 0x130,
    COMBINING_DOT = 0x307,
    CAPITAL_SIGMA = 0x3a3,
    FINAL_SIGMA = 0x3c2
};

static bool is_lower(int32_t code) {
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LL;
}

static bool is_cased(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

static bool is_letter(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
}

static bool is_decimal(int32_t code) {
    return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
}

bool char_is_alphanumeric(int32_t code) {
    return is_letter(code) || unicode_is_digit(code);
}

/* Appends a character in upper, title or folded case. A letter that becomes several, as the sharp
 * s becomes SS, is recognised by its case folding having several characters. */
static void append_raised(Renderer *renderer, Datum *out, int32_t code, LetterCase target,
                          uint8_t mark) {
    int32_t folded[4];
    int boundary = 0;
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(code, folded, 4, UTF8PROC_CASEFOLD, &boundary);
    if (target != CASE_FOLDED && (count < 2 || !is_lower(code))) {
        str_append_char(renderer, out,
                        target == CASE_UPPER ? utf8proc_toupper(code) : utf8proc_totitle(code),
                        mark);
        return;
    }
    for (utf8proc_ssize_t i = 0; i < count && i < 4; i++) {
        const bool raises = target == CASE_UPPER || (target == CASE_TITLE && i == 0);
        str_append_char(renderer, out, raises ? utf8proc_toupper(folded[i]) : folded[i], mark);
    }
}

/* Returns the case for one character of a string that is being converted to the case `target`. */
static LetterCase case_for(LetterCase target, int32_t code, bool is_first, bool follows_cased) {
    switch (target) {
    case CASE_CAPITALIZED:
        return is_first ? CASE_TITLE : CASE_LOWER;
    case CASE_TITLE:
        return follows_cased ? CASE_LOWER : CASE_TITLE;
    case CASE_SWAPPED:
        return is_lower(code) ? CASE_UPPER : CASE_LOWER;
    default:
        return target;
    }
}

Datum str_change_case(Renderer *renderer, Datum string, LetterCase target) {
    Datum out = EMPTY_STRING;
    bool follows_cased = false;
    for (size_t at = 0, end; at < string.length; at = end) {
        const Utf8Char next = str_char_at(string, at);
        const uint8_t mark = str_mark_at(string, at);
        const LetterCase chosen = case_for(target, next.code, at == 0, follows_cased);
        end = at + next.length;
        if (chosen != CASE_LOWER) {
            append_raised(renderer, &out, next.code, chosen, mark);
        } else if (next.code == CAPITAL_SIGMA && follows_cased &&
                   (end == string.length || !is_cased(str_char_at(string, end).code))) {
            str_append_char(renderer, &out, FINAL_SIGMA, mark);
        } else {
            str_append_char(renderer, &out, utf8proc_tolower(next.code), mark);
            if (next.code == CAPITAL_DOTTED_I) {
                str_append_char(renderer, &out, COMBINING_DOT, mark);
            }
        }
        follows_cased = is_cased(next.code);
    }
    out.is_safe = string.is_safe;
    return out;
}

Datum method_has_case(Renderer *renderer, const Invocation *call) {
    const Datum string = datum_str(renderer, call->self);
    bool any_cased = false, follows_cased = false;
    render_spend(renderer, string.length);
    for (size_t at = 0; at < string.length; at += str_char_at(string, at).length) {
        const int32_t code = str_char_at(string, at).code;
        if (is_cased(code) &&
            is_lower(code) != (case_for(call->variant, code, false, follows_cased) == CASE_LOWER)) {
            return datum_bool(false);
        }
        follows_cased = is_cased(code);
        any_cased |= follows_cased;
    }
    return datum_bool(any_cased);
}

Datum method_change_case(Renderer *renderer, const Invocation *call) {
    return str_change_case(renderer, datum_str(renderer, call->self), call->variant);
}

static bool is_ascii(int32_t code) {
    return code < 0x80;
}

/* The empty string belongs to the classes from CLASS_ASCII on, and to no others. */
enum {
    CLASS_ALPHANUMERIC,
    CLASS_LETTER,
    CLASS_DECIMAL,
    CLASS_NUMERIC,
    CLASS_SPACE,
    CLASS_ASCII,
    CLASS_PRINTABLE
};

static Datum method_is_of_class(Renderer *renderer, const Invocation *call) {
    static bool (*const classes[])(int32_t) = {[CLASS_ALPHANUMERIC] = char_is_alphanumeric,
                                               [CLASS_LETTER] = is_letter,
                                               [CLASS_DECIMAL] = is_decimal,
                                               [CLASS_NUMERIC] = unicode_is_digit,
                                               [CLASS_SPACE] = char_is_space,
                                               [CLASS_ASCII] = is_ascii,
                                               [CLASS_PRINTABLE] = char_is_printable};
    const TextView text = str_view(call->self);
    const size_t run = unicode_leading(text, classes[call->variant]);
    render_spend(renderer, utf8_count(text_slice(text, 0, run)) + (run < text.length));
    return datum_bool(run == text.length && (run > 0 || call->variant >= CLASS_ASCII));
}

static bool is_stripped(Renderer *renderer, Datum characters, Datum character) {
    render_spend(renderer, 1);
    return datum_is_given(characters)
               ? str_find(renderer, datum_need_string(renderer, characters), character, 0) >= 0
               : char_is_space(str_char_at(character, 0).code);
}

/* Returns how many bytes at `side` of the string consist of `characters` (by default, white
 * space). With `inside` false, measures the run of all other characters instead. */
static size_t span(Renderer *renderer, Datum string, Datum characters, bool inside, int side) {
    size_t length = 0;
    while (length < string.length) {
        const size_t rest = string.length - length;
        const size_t size = side == SIDE_LEFT
                                ? str_char_at(string, length).length
                                : utf8_read_last(text_slice(str_view(string), 0, rest)).length;
        const size_t start = side == SIDE_LEFT ? length : rest - size;
        if (is_stripped(renderer, characters, str_slice(string, start, start + size)) != inside) {
            break;
        }
        length += size;
    }
    return length;
}

static Datum take_from(Datum string, size_t length, int side) {
    return side == SIDE_LEFT ? str_slice(string, 0, length)
                             : str_slice(string, string.length - length, string.length);
}

static Datum drop_from(Datum string, size_t length, int side) {
    return take_from(string, string.length - length, side ^ SIDE_BOTH);
}

Datum str_strip(Renderer *renderer, Datum string, Datum characters, int sides) {
    for (int side = SIDE_LEFT; side <= SIDE_RIGHT; side++) {
        if (sides & side) {
            string = drop_from(string, span(renderer, string, characters, true, side), side);
        }
    }
    return string;
}

Datum method_strip(Renderer *renderer, const Invocation *call) {
    return str_strip(renderer, datum_str(renderer, call->self), call->args[0], call->variant);
}

/* Returns the bytes between the string's end at `side` and the nearest `part`, or -1 if absent. */
static int64_t distance_to(Renderer *renderer, Datum string, Datum part, int side) {
    if (side == SIDE_LEFT) {
        return str_find(renderer, string, part, 0);
    }
    const int64_t at = str_find_last(renderer, string, part);
    return at < 0 ? at : string.length - part.length - at;
}

static Datum need_separator(Renderer *renderer, Datum separator) {
    if (datum_need_string(renderer, separator).length == 0) {
        render_fail(renderer, "a separator is empty");
    }
    return separator;
}

static Datum split_at_space(Renderer *renderer, Datum rest, int64_t limit, int side) {
    Datum parts = EMPTY_LIST;
    while ((rest = str_strip(renderer, rest, NO_DATUM, side)).length > 0) {
        const size_t length =
            parts.length == limit ? rest.length : span(renderer, rest, NO_DATUM, false, side);
        list_append(renderer, &parts, take_from(rest, length, side));
        rest = drop_from(rest, length, side);
    }
    return parts;
}

Datum str_split(Renderer *renderer, Datum rest, Datum separator, int64_t limit, int side) {
    Datum parts = EMPTY_LIST;
    for (int64_t length;
         parts.length != limit && (length = distance_to(renderer, rest, separator, side)) >= 0;) {
        list_append(renderer, &parts, take_from(rest, (size_t)length, side));
        rest = drop_from(rest, (size_t)length + separator.length, side);
    }
    list_append(renderer, &parts, rest);
    return parts;
}

static Datum method_split(Renderer *renderer, const Invocation *call) {
    const int64_t limit = datum_integer_or(renderer, call->args[1], -1);
    const Datum text = call->self, separator = call->args[0];
    const int side = call->variant;
    const Datum parts =
        datum_is_given(separator)
            ? str_split(renderer, text, need_separator(renderer, separator), limit, side)
            : split_at_space(renderer, text, limit, side);
    return side == SIDE_LEFT ? parts : list_reversed(renderer, parts);
}

static Datum method_partition(Renderer *renderer, const Invocation *call) {
    const Datum separator = need_separator(renderer, call->args[0]);
    const int side = call->variant;
    const int64_t distance = distance_to(renderer, call->self, separator, side);
    const size_t length = distance < 0 ? call->self.length : (size_t)distance;
    const size_t found = distance < 0 ? 0 : separator.length;
    const Datum rest = drop_from(call->self, length, side);
    Datum parts =
        list_pair(renderer, take_from(call->self, length, side), take_from(rest, found, side));
    list_append(renderer, &parts, drop_from(rest, found, side));
    return side == SIDE_LEFT ? parts : datum_as(list_reversed(renderer, parts), DATUM_TUPLE);
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

Datum str_lines(Renderer *renderer, Datum string, bool keeps_ends) {
    Datum lines = EMPTY_LIST;
    size_t start = 0;
    render_spend(renderer, string.length / 8);
    for (size_t at = 0, end; at < string.length; at = end) {
        const Utf8Char next = str_char_at(string, at);
        end = at + next.length;
        if (ends_line(next.code)) {
            end += next.code == '\r' && end < string.length && str_view(string).data[end] == '\n';
            list_append(renderer, &lines, str_slice(string, start, keeps_ends ? end : at));
            start = end;
        }
    }
    if (start < string.length) {
        list_append(renderer, &lines, str_slice(string, start, string.length));
    }
    return lines;
}

static Datum method_splitlines(Renderer *renderer, const Invocation *call) {
    return str_lines(renderer, call->self, datum_truth(call->args[0]));
}

/* Finds the next `part` after the one at `at`. An empty `part` occurs before each character. */
static int64_t find_next(Renderer *renderer, Datum string, Datum part, size_t at) {
    if (part.length > 0) {
        return str_find(renderer, string, part, at + part.length);
    }
    return at < string.length ? (int64_t)(at + str_char_at(string, at).length) : -1;
}

Datum str_replace(Renderer *renderer, Datum string, Datum old, Datum replacement, int64_t limit) {
    Datum out = EMPTY_STRING;
    size_t done = 0;
    for (int64_t at = str_find(renderer, string, old, 0), count = 0; at >= 0 && count != limit;
         at = find_next(renderer, string, old, (size_t)at), count++) {
        render_spend(renderer, 1);
        str_append(renderer, &out, str_slice(string, done, (size_t)at));
        str_append(renderer, &out, replacement);
        done = (size_t)at + old.length;
    }
    if (out.owner == NULL) {
        return string;
    }
    str_append(renderer, &out, str_slice(string, done, string.length));
    out.is_safe = string.is_safe;
    return out;
}

static Datum method_replace(Renderer *renderer, const Invocation *call) {
    const Datum old = datum_need_string(renderer, call->args[0]);
    const Datum replacement = datum_need_string(renderer, call->args[1]);
    return str_replace(renderer, call->self, old,
                       call->self.is_safe ? datum_escape(renderer, replacement) : replacement,
                       datum_integer_or(renderer, call->args[2], -1));
}

/* Applies the start and end arguments of a method such as str.find. NO_DATUM if start > end. */
static Datum searched_part(Renderer *renderer, const Invocation *call, int64_t *first) {
    *first = datum_integer_or(renderer, call->args[1], 0);
    if (!datum_is_given(call->args[1]) && !datum_is_given(call->args[2])) {
        return call->self;
    }
    const int64_t length = datum_length(renderer, call->self);
    int64_t end = datum_integer_or(renderer, call->args[2], length);
    end = end > length ? length : end >= 0 ? end : end < -length ? 0 : end + length;
    *first = *first >= 0 ? *first : *first < -length ? 0 : *first + length;
    return *first > end ? NO_DATUM
                        : operator_slice(renderer, call->self, datum_integer(*first),
                                         datum_integer(end), NO_DATUM);
}

static Datum method_find(Renderer *renderer, const Invocation *call) {
    int64_t first;
    const Datum within = searched_part(renderer, call, &first);
    const Datum part = datum_need_string(renderer, call->args[0]);
    const int64_t at = within.kind == DATUM_ABSENT  ? -1
                       : call->variant == SIDE_LEFT ? str_find(renderer, within, part, 0)
                                                    : str_find_last(renderer, within, part);
    return datum_integer(at < 0 ? -1
                                : first + datum_length(renderer, str_slice(within, 0, (size_t)at)));
}

static Datum method_index(Renderer *renderer, const Invocation *call) {
    const Datum index = method_find(renderer, call);
    if (index.integer < 0) {
        render_fail(renderer, "the string does not hold '%.*s'", SHOWN(call->args[0]));
    }
    return index;
}

static Datum method_count(Renderer *renderer, const Invocation *call) {
    int64_t first, count = 0;
    const Datum within = searched_part(renderer, call, &first);
    const Datum part = datum_need_string(renderer, call->args[0]);
    for (int64_t at = within.kind == DATUM_ABSENT ? -1 : str_find(renderer, within, part, 0);
         at >= 0; at = find_next(renderer, within, part, (size_t)at)) {
        render_spend(renderer, 1);
        count++;
    }
    return datum_integer(count);
}

static bool has_affix(Renderer *renderer, Datum string, Datum affix, int side) {
    return datum_need_string(renderer, affix).length <= string.length &&
           string.kind != DATUM_ABSENT &&
           datum_equals(renderer, take_from(string, affix.length, side), affix);
}

static Datum method_has_affix(Renderer *renderer, const Invocation *call) {
    int64_t first;
    const Datum within = searched_part(renderer, call, &first), affixes = call->args[0];
    const bool is_tuple = affixes.kind == DATUM_TUPLE;
    for (size_t i = 0; i < (is_tuple ? affixes.length : 1); i++) {
        if (has_affix(renderer, within, is_tuple ? list_at(affixes, i) : affixes, call->variant)) {
            return datum_bool(true);
        }
    }
    return datum_bool(false);
}

static Datum method_remove_affix(Renderer *renderer, const Invocation *call) {
    return has_affix(renderer, call->self, call->args[0], call->variant)
               ? drop_from(call->self, call->args[0].length, call->variant)
               : call->self;
}

static Datum method_join(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->args[0]);
    Datum out = EMPTY_STRING;
    for (size_t i = 0; i < items.length; i++) {
        const Datum item = list_at(items, i);
        render_spend(renderer, 1);
        str_append(renderer, &out, i > 0 ? call->self : EMPTY_STRING);
        str_append(renderer, &out,
                   call->self.is_safe ? datum_escape(renderer, item)
                                      : datum_need_string(renderer, item));
    }
    out.is_safe = call->self.is_safe;
    return out;
}

Datum str_center(Renderer *renderer, Datum string, int64_t width, Datum fill) {
    const int64_t length = datum_length(renderer, string);
    /* As in Python, uneven padding has its extra character on the left only if `width` is odd. */
    const int64_t extra = width > length ? (width - length) & width & 1 : 0;
    Datum centered = format_pad(renderer, format_pad(renderer, string, length + extra, fill, '>'),
                                width, fill, '^');
    centered.is_safe = string.is_safe;
    return centered;
}

static Datum method_pad(Renderer *renderer, const Invocation *call) {
    const int64_t width = datum_need_integer(renderer, call->args[0]);
    const Datum fill = datum_or(call->args[1], str_of(" "));
    if (datum_length(renderer, datum_need_string(renderer, fill)) != 1) {
        render_fail(renderer, "the fill must be one character");
    }
    return call->variant == '^'
               ? str_center(renderer, call->self, width, fill)
               : format_pad(renderer, call->self, width, fill, (char)call->variant);
}

static Datum method_zfill(Renderer *renderer, const Invocation *call) {
    const int64_t width = datum_need_integer(renderer, call->args[0]);
    const char first = str_view(call->self).data[0];
    const int sign = first == '+' || first == '-';
    const Datum digits = format_pad(renderer, drop_from(call->self, sign, SIDE_LEFT),
                                    width > 0 ? width - sign : 0, str_of("0"), '>');
    Datum out = take_from(call->self, sign, SIDE_LEFT);
    str_append(renderer, &out, digits);
    return out;
}

const Builtin string_methods[] = {
    {"strip", method_strip, "chars?", SIDE_BOTH},
    {"lstrip", method_strip, "chars?", SIDE_LEFT},
    {"rstrip", method_strip, "chars?", SIDE_RIGHT},
    {"split", method_split, "sep? maxsplit?", SIDE_LEFT},
    {"rsplit", method_split, "sep? maxsplit?", SIDE_RIGHT},
    {"splitlines", method_splitlines, "keepends?", 0},
    {"partition", method_partition, "sep", SIDE_LEFT},
    {"rpartition", method_partition, "sep", SIDE_RIGHT},
    {"startswith", method_has_affix, "prefix start? end?", SIDE_LEFT},
    {"endswith", method_has_affix, "suffix start? end?", SIDE_RIGHT},
    {"removeprefix", method_remove_affix, "prefix", SIDE_LEFT},
    {"removesuffix", method_remove_affix, "suffix", SIDE_RIGHT},
    {"find", method_find, "sub start? end?", SIDE_LEFT},
    {"rfind", method_find, "sub start? end?", SIDE_RIGHT},
    {"index", method_index, "sub start? end?", SIDE_LEFT},
    {"rindex", method_index, "sub start? end?", SIDE_RIGHT},
    {"count", method_count, "sub start? end?", 0},
    {"replace", method_replace, "old new count?", 0},
    {"join", method_join, "iterable", 0},
    {"ljust", method_pad, "width fillchar?", '<'},
    {"rjust", method_pad, "width fillchar?", '>'},
    {"center", method_pad, "width fillchar?", '^'},
    {"zfill", method_zfill, "width", 0},
    {"lower", method_change_case, "", CASE_LOWER},
    {"upper", method_change_case, "", CASE_UPPER},
    {"capitalize", method_change_case, "", CASE_CAPITALIZED},
    {"title", method_change_case, "", CASE_TITLE},
    {"swapcase", method_change_case, "", CASE_SWAPPED},
    {"casefold", method_change_case, "", CASE_FOLDED},
    {"islower", method_has_case, "", CASE_LOWER},
    {"isupper", method_has_case, "", CASE_UPPER},
    {"istitle", method_has_case, "", CASE_TITLE},
    {"isalnum", method_is_of_class, "", CLASS_ALPHANUMERIC},
    {"isalpha", method_is_of_class, "", CLASS_LETTER},
    {"isdecimal", method_is_of_class, "", CLASS_DECIMAL},
    {"isdigit", method_is_of_class, "", CLASS_DECIMAL},
    {"isnumeric", method_is_of_class, "", CLASS_NUMERIC},
    {"isspace", method_is_of_class, "", CLASS_SPACE},
    {"isascii", method_is_of_class, "", CLASS_ASCII},
    {"isprintable", method_is_of_class, "", CLASS_PRINTABLE},
    {0},
};
