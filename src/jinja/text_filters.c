/* The filters that make text. */
#include "jinja/runtime.h"

#include <string.h>

static Datum plain_str(Renderer *renderer, Datum item) {
    Datum text = datum_str(renderer, item);
    text.is_safe = false;
    return text;
}

static Datum filter_string(Renderer *renderer, const Invocation *call) {
    return datum_str(renderer, call->self);
}

static Datum filter_safe(Renderer *renderer, const Invocation *call) {
    Datum text = datum_str(renderer, call->self);
    text.is_safe = true;
    return text;
}

static Datum filter_escape(Renderer *renderer, const Invocation *call) {
    return datum_escape(renderer, call->variant ? plain_str(renderer, call->self) : call->self);
}

static Datum filter_trim(Renderer *renderer, const Invocation *call) {
    return str_strip(renderer, datum_str(renderer, call->self), call->given[0], SIDE_BOTH);
}

static Datum filter_case(Renderer *renderer, const Invocation *call) {
    return str_change_case(renderer, datum_str(renderer, call->self), call->variant);
}

/* Unlike str.title, it starts a word only after a space, a hyphen or an opening bracket. */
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
                      datum_integer_or(renderer, call->given[0], 80), str_of(" "));
}

static Datum filter_replace(Renderer *renderer, const Invocation *call) {
    const Datum text = plain_str(renderer, call->self), old = datum_str(renderer, call->given[0]);
    return str_replace(renderer, text, old, datum_str(renderer, call->given[1]),
                       datum_integer_or(renderer, call->given[2], -1));
}

static Datum filter_format(Renderer *renderer, const Invocation *call) {
    const Arguments arguments = call->rest;
    return format_with_percent(renderer, datum_str(renderer, call->self),
                               dict_size(arguments.named) > 0
                                   ? arguments.named
                                   : datum_as(arguments.positional, DATUM_TUPLE));
}

/* A string, or a number of spaces. */
static Datum indentation(Renderer *renderer, Datum width) {
    if (width.kind == DATUM_STRING) {
        return width;
    }
    Datum spaces = EMPTY_STRING;
    str_append_times(renderer, &spaces, str_of(" "), datum_integer_or(renderer, width, 4));
    return spaces;
}

static Datum filter_indent(Renderer *renderer, const Invocation *call) {
    const Datum indent = indentation(renderer, call->given[0]);
    const bool indents_first = datum_truth(call->given[1]);
    const bool indents_blank = datum_truth(call->given[2]);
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
    const int64_t length = datum_integer_or(renderer, call->given[0], 255);
    const Datum end = datum_is_given(call->given[2]) ? datum_need_string(renderer, call->given[2])
                                                     : str_of("...");
    const int64_t leeway = datum_integer_or(renderer, call->given[3], 5);
    if (length < datum_length(renderer, end) || leeway < 0) {
        render_fail(renderer,
                    "'truncate' needs a length that holds its end, and no negative leeway");
    }
    const int64_t actual = datum_length(renderer, call->self);
    if (actual >= 0 && actual - length <= leeway) {
        return call->self;
    }
    Datum kept = access_slice(renderer, datum_need_string(renderer, call->self), NO_DATUM,
                              datum_integer(length - datum_length(renderer, end)), NO_DATUM);
    const int64_t space =
        datum_truth(call->given[1]) ? -1 : str_find_last(renderer, kept, str_of(" "));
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

/* transformers' own, which is json.dumps and escapes nothing for HTML. */
static Datum filter_tojson(Renderer *renderer, const Invocation *call) {
    const bool indents = datum_is_given(call->given[1]);
    JsonStyle style = {.only_ascii = datum_truth(call->given[0]),
                       .sorts_keys = datum_truth(call->given[3]),
                       .indent = indents ? indentation(renderer, call->given[1]) : NO_DATUM,
                       .comma = str_of(indents ? "," : ", "),
                       .colon = str_of(": ")};
    if (datum_is_given(call->given[2])) {
        const Datum separators = datum_need_pair(renderer, call->given[2]);
        style.comma = datum_need_string(renderer, list_at(separators, 0));
        style.colon = datum_need_string(renderer, list_at(separators, 1));
    }
    Datum out = EMPTY_STRING;
    datum_append_json(renderer, &out, call->self, &style);
    return out;
}

const Builtin text_filters[] = {
    {"string", filter_string, "", 0},
    {"safe", filter_safe, "", 0},
    {"escape", filter_escape, "", false},
    {"e", filter_escape, "", false},
    {"forceescape", filter_escape, "", true},
    {"trim", filter_trim, "chars?", 0},
    {"lower", filter_case, "", CASE_LOWER},
    {"upper", filter_case, "", CASE_UPPER},
    {"capitalize", filter_case, "", CASE_CAPITALIZED},
    {"title", filter_title, "", 0},
    {"center", filter_center, "width?", 0},
    {"replace", filter_replace, "old new count?", 0},
    {"format", filter_format, "*", 0},
    {"indent", filter_indent, "width? first? blank?", 0},
    {"truncate", filter_truncate, "length? killwords? end? leeway?", 0},
    {"wordcount", filter_wordcount, "", 0},
    {"urlencode", filter_urlencode, "", 0},
    {"tojson", filter_tojson, "ensure_ascii? indent? separators? sort_keys?", 0},
    {0},
};
