/* Python's str.format and str.format_map, including fields such as {0.name} and {0[key]}. */
#include "jinja/runtime.h"
#include "jinja/value/format.h"

static FieldStyle read_brace_style(Renderer *renderer, Datum text, bool is_number) {
    Scanner scanner = {renderer, text, str_char_at(text, 0).length};
    FieldStyle style = {.fill = str_slice(text, 0, scanner.at)};
    style.alignment = scan_one_of(&scanner, "<>^=");
    const bool has_fill = style.alignment != '\0';
    if (!has_fill) {
        scanner.at = 0;
        style.alignment = scan_one_of(&scanner, "<>^=");
    }
    style.sign = scan_one_of(&scanner, "+- ");
    style.alternate = scan_one_of(&scanner, "#");
    const bool has_zero = scan_one_of(&scanner, "0");
    style.fill = has_fill ? style.fill : str_of(has_zero ? "0" : " ");
    if (style.alignment == '\0') {
        style.alignment = !is_number ? '<' : has_zero ? '=' : '>';
    }
    style.width = scan_number(&scanner);
    style.grouping = scan_one_of(&scanner, ",_");
    style.precision = scan_one_of(&scanner, ".") ? scan_number(&scanner) : -1;
    style.type = scan_one_of(&scanner, is_number ? "bdoxXeEfFgG%" : "s");
    if (scanner.at < text.length) {
        render_fail(renderer, "the format '%.*s' does not suit its value", SHOWN(text));
    }
    return style;
}

typedef struct BraceArguments {
    Datum positional, named;
    size_t used;
} BraceArguments;

static Datum take_key(Scanner *scanner, const char *ends) {
    const int64_t number = scan_number(scanner);
    return number >= 0 ? datum_integer(number) : scan_until(scanner, ends);
}

static Datum take_argument(Scanner *scanner, BraceArguments *arguments) {
    Renderer *renderer = scanner->renderer;
    const Datum key = take_key(scanner, ".[!:}");
    Datum item = key.length > 0 ? dict_get(renderer, arguments->named, key) : NO_DATUM;
    if (key.length == 0) {
        const size_t index = key.kind == DATUM_INTEGER ? (size_t)key.integer : arguments->used++;
        item = index < arguments->positional.length ? list_at(arguments->positional, index) : item;
    }
    if (item.kind == DATUM_ABSENT) {
        render_fail(renderer, "'%.*s' is given too few values", SHOWN(scanner->pattern));
    }
    for (char step; (step = scan_one_of(scanner, ".[")) != '\0'; (void)scan_one_of(scanner, "]")) {
        item = step == '.' ? access_attribute(renderer, item, scan_until(scanner, ".[!:}"))
                           : access_item(renderer, item, take_key(scanner, "]"));
    }
    return item;
}

static Datum format_braces(Scanner *scanner, BraceArguments *arguments, bool is_nested);

static Datum format_brace_field(Scanner *scanner, BraceArguments *arguments) {
    Renderer *renderer = scanner->renderer;
    Datum item = take_argument(scanner, arguments);
    if (scan_one_of(scanner, "!")) {
        item = format_convert(renderer, item, scan_one_of(scanner, "sr"));
    }
    const Datum text =
        scan_one_of(scanner, ":") ? format_braces(scanner, arguments, true) : EMPTY_STRING;
    if (!scan_one_of(scanner, "}")) {
        render_fail(renderer, "'%.*s' has a field that does not end", SHOWN(scanner->pattern));
    }
    if (text.length == 0) {
        return datum_str(renderer, item);
    }
    const FieldStyle style = read_brace_style(renderer, text, datum_is_number(item));
    return datum_is_number(item)
               ? format_number(renderer, item, &style)
               : format_string(renderer, datum_need_string(renderer, item), &style);
}

/* Fills in the {} fields of the scanner's text. With `is_nested`, that text is the format spec
 * after a field's ':', and scanning stops before the field's closing '}'. */
static Datum format_braces(Scanner *scanner, BraceArguments *arguments, bool is_nested) {
    Renderer *renderer = scanner->renderer;
    Datum out = EMPTY_STRING;
    render_enter(renderer);
    for (;;) {
        str_append(renderer, &out, scan_until(scanner, "{}"));
        const char brace[] = {scan_one_of(scanner, is_nested ? "{" : "{}"), '\0'};
        if (brace[0] == '\0') {
            break;
        }
        if (scan_one_of(scanner, brace)) {
            str_append(renderer, &out, str_slice(scanner->pattern, scanner->at - 1, scanner->at));
        } else if (brace[0] == '{') {
            str_append(renderer, &out, format_brace_field(scanner, arguments));
        } else {
            render_fail(renderer, "'%.*s' has a single '}'", SHOWN(scanner->pattern));
        }
    }
    render_leave(renderer);
    return out;
}

static Datum method_format(Renderer *renderer, const Invocation *call) {
    const Datum named = call->variant ? datum_need_dict(renderer, call->args[0]) : call->rest.named;
    BraceArguments arguments = {call->rest.positional, named, 0};
    return format_braces(&(Scanner){renderer, call->self, 0}, &arguments, false);
}

const Builtin format_methods[] = {
    {"format", method_format, "*", false},
    {"format_map", method_format, "mapping", true},
    {0},
};
