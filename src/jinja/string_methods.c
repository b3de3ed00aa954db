/* The methods of Python's str that search, cut and join. */
#include "jinja/runtime.h"

static bool is_stripped(Renderer *renderer, Datum characters, Datum character) {
    render_spend(renderer, 1);
    return datum_is_given(characters)
               ? str_find(renderer, datum_need_string(renderer, characters), character, 0) >= 0
               : char_is_space(str_char_at(character, 0).code);
}

/* Where the run of characters that are `wanted` ends, counted from one side of the string. */
static size_t span(Renderer *renderer, Datum string, Datum characters, bool wanted, int side) {
    size_t length = 0;
    while (length < string.length) {
        const size_t rest = string.length - length;
        const size_t size = side == SIDE_LEFT
                                ? str_char_at(string, length).length
                                : utf8_read_last(text_slice(str_view(string), 0, rest)).length;
        const size_t start = side == SIDE_LEFT ? length : rest - size;
        if (is_stripped(renderer, characters, str_slice(string, start, start + size)) != wanted) {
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

static Datum method_strip(Renderer *renderer, const Invocation *call) {
    return str_strip(renderer, call->self, call->given[0], call->variant);
}

/* How many bytes lie between one side of the string and the nearest `part`, or -1. */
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
    Datum pieces = EMPTY_LIST;
    while ((rest = str_strip(renderer, rest, NO_DATUM, side)).length > 0) {
        const size_t length =
            pieces.length == limit ? rest.length : span(renderer, rest, NO_DATUM, false, side);
        list_append(renderer, &pieces, take_from(rest, length, side));
        rest = drop_from(rest, length, side);
    }
    return pieces;
}

static Datum split_at(Renderer *renderer, Datum rest, Datum separator, int64_t limit, int side) {
    Datum pieces = EMPTY_LIST;
    for (int64_t length;
         pieces.length != limit && (length = distance_to(renderer, rest, separator, side)) >= 0;) {
        list_append(renderer, &pieces, take_from(rest, (size_t)length, side));
        rest = drop_from(rest, (size_t)length + separator.length, side);
    }
    list_append(renderer, &pieces, rest);
    return pieces;
}

static Datum method_split(Renderer *renderer, const Invocation *call) {
    const int64_t limit = datum_integer_or(renderer, call->given[1], -1);
    const Datum pieces =
        datum_is_given(call->given[0])
            ? split_at(renderer, call->self, need_separator(renderer, call->given[0]), limit,
                       call->variant)
            : split_at_space(renderer, call->self, limit, call->variant);
    return call->variant == SIDE_LEFT ? pieces : list_reversed(renderer, pieces);
}

static Datum method_partition(Renderer *renderer, const Invocation *call) {
    const Datum separator = need_separator(renderer, call->given[0]);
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
    return str_lines(renderer, call->self, datum_truth(call->given[0]));
}

/* The next `part` after one at `at`, where an empty one lies before each character. */
static int64_t find_next(Renderer *renderer, Datum string, Datum part, size_t at) {
    if (part.length > 0) {
        return str_find(renderer, string, part, at + part.length);
    }
    return at < string.length ? (int64_t)(at + str_char_at(string, at).length) : -1;
}

Datum str_replace(Renderer *renderer, Datum string, Datum old, Datum fresh, int64_t limit) {
    Datum out = EMPTY_STRING;
    size_t done = 0;
    for (int64_t at = str_find(renderer, string, old, 0), count = 0; at >= 0 && count != limit;
         at = find_next(renderer, string, old, (size_t)at), count++) {
        render_spend(renderer, 1);
        str_append(renderer, &out, str_slice(string, done, (size_t)at));
        str_append(renderer, &out, fresh);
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
    const Datum old = datum_need_string(renderer, call->given[0]);
    const Datum fresh = datum_need_string(renderer, call->given[1]);
    return str_replace(renderer, call->self, old,
                       call->self.is_safe ? datum_escape(renderer, fresh) : fresh,
                       datum_integer_or(renderer, call->given[2], -1));
}

/* The part between a method's second and third arguments, or NO_DATUM if they cross. */
static Datum searched_part(Renderer *renderer, const Invocation *call, int64_t *first) {
    *first = datum_integer_or(renderer, call->given[1], 0);
    if (!datum_is_given(call->given[1]) && !datum_is_given(call->given[2])) {
        return call->self;
    }
    const int64_t length = datum_length(renderer, call->self);
    int64_t end = datum_integer_or(renderer, call->given[2], length);
    end = end > length ? length : end >= 0 ? end : end < -length ? 0 : end + length;
    *first = *first >= 0 ? *first : *first < -length ? 0 : *first + length;
    return *first > end ? NO_DATUM
                        : access_slice(renderer, call->self, datum_integer(*first),
                                       datum_integer(end), NO_DATUM);
}

static Datum method_find(Renderer *renderer, const Invocation *call) {
    int64_t first;
    const Datum within = searched_part(renderer, call, &first);
    const Datum part = datum_need_string(renderer, call->given[0]);
    const int64_t at = within.kind == DATUM_ABSENT  ? -1
                       : call->variant == SIDE_LEFT ? str_find(renderer, within, part, 0)
                                                    : str_find_last(renderer, within, part);
    return datum_integer(at < 0 ? -1
                                : first + datum_length(renderer, str_slice(within, 0, (size_t)at)));
}

static Datum method_index(Renderer *renderer, const Invocation *call) {
    const Datum index = method_find(renderer, call);
    if (index.integer < 0) {
        render_fail(renderer, "the string does not hold '%.*s'", SHOWN(call->given[0]));
    }
    return index;
}

static Datum method_count(Renderer *renderer, const Invocation *call) {
    int64_t first, count = 0;
    const Datum within = searched_part(renderer, call, &first);
    const Datum part = datum_need_string(renderer, call->given[0]);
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
    const Datum within = searched_part(renderer, call, &first), affixes = call->given[0];
    const bool is_tuple = affixes.kind == DATUM_TUPLE;
    for (size_t i = 0; i < (is_tuple ? affixes.length : 1); i++) {
        if (has_affix(renderer, within, is_tuple ? list_at(affixes, i) : affixes, call->variant)) {
            return datum_bool(true);
        }
    }
    return datum_bool(false);
}

static Datum method_remove_affix(Renderer *renderer, const Invocation *call) {
    return has_affix(renderer, call->self, call->given[0], call->variant)
               ? drop_from(call->self, call->given[0].length, call->variant)
               : call->self;
}

static Datum method_join(Renderer *renderer, const Invocation *call) {
    const Datum items = datum_items(renderer, call->given[0]);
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
    /* An odd width gets its spare character on the left. */
    const int64_t extra = width > length ? (width - length) & width & 1 : 0;
    Datum centered = format_pad(renderer, format_pad(renderer, string, length + extra, fill, '>'),
                                width, fill, '^');
    centered.is_safe = string.is_safe;
    return centered;
}

static Datum method_pad(Renderer *renderer, const Invocation *call) {
    const int64_t width = datum_need_integer(renderer, call->given[0]);
    const Datum fill = call->given[1].kind != DATUM_ABSENT ? call->given[1] : str_of(" ");
    if (datum_length(renderer, datum_need_string(renderer, fill)) != 1) {
        render_fail(renderer, "the fill must be one character");
    }
    return call->variant == '^'
               ? str_center(renderer, call->self, width, fill)
               : format_pad(renderer, call->self, width, fill, (char)call->variant);
}

static Datum method_zfill(Renderer *renderer, const Invocation *call) {
    const int64_t width = datum_need_integer(renderer, call->given[0]);
    const char first = str_view(call->self).data[0];
    const int sign = first == '+' || first == '-';
    const Datum digits = format_pad(renderer, drop_from(call->self, sign, SIDE_LEFT),
                                    width > 0 ? width - sign : 0, str_of("0"), '>');
    Datum out = take_from(call->self, sign, SIDE_LEFT);
    str_append(renderer, &out, digits);
    return out;
}

static Datum method_format(Renderer *renderer, const Invocation *call) {
    return format_with_braces(renderer, call->self, call->rest.positional, call->rest.named);
}

static Datum method_format_map(Renderer *renderer, const Invocation *call) {
    if (call->given[0].kind != DATUM_DICT) {
        datum_reject(renderer, call->given[0], "is not a dict");
    }
    return format_with_braces(renderer, call->self, EMPTY_LIST, call->given[0]);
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
    {"format", method_format, "*", 0},
    {"format_map", method_format_map, "mapping", 0},
    {0},
};
