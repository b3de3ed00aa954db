/* Formats strings and numbers to a width and precision, and implements Python's `%` formatting. */
#include "jinja/value/format.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define MAX_PRECISION 60 /* the largest precision allowed in a number's format */

static char peek(const Scanner *scanner) {
    return scanner->at < scanner->pattern.length ? str_view(scanner->pattern).data[scanner->at]
                                                 : '\0';
}

char scan_one_of(Scanner *scanner, const char *choices) {
    const char next = peek(scanner);
    if (next == '\0' || strchr(choices, next) == NULL) {
        return '\0';
    }
    scanner->at++;
    return next;
}

Datum scan_until(Scanner *scanner, const char *ends) {
    const size_t start = scanner->at;
    while (scanner->at < scanner->pattern.length &&
           (peek(scanner) == '\0' || !strchr(ends, peek(scanner)))) {
        scanner->at++;
    }
    render_spend(scanner->renderer, 1 + (scanner->at - start) / 4);
    return str_slice(scanner->pattern, start, scanner->at);
}

int64_t scan_number(Scanner *scanner) {
    int64_t number = -1;
    for (char digit; (digit = scan_one_of(scanner, "0123456789")) != '\0';) {
        render_spend(scanner->renderer, 1);
        number = (number < 0 ? 0 : number > INT32_MAX ? INT32_MAX : number) * 10 + (digit - '0');
    }
    return number;
}

Datum format_pad(Renderer *renderer, Datum string, int64_t width, Datum fill, char alignment) {
    const int64_t length = datum_length(renderer, string);
    const int64_t missing = width > length ? width - length : 0;
    const int64_t before = alignment == '<' ? 0 : alignment == '^' ? missing / 2 : missing;
    Datum padded = EMPTY_STRING;
    str_append_times(renderer, &padded, fill, before);
    str_append(renderer, &padded, string);
    str_append_times(renderer, &padded, fill, missing - before);
    return padded;
}

static Datum integer_digits(Renderer *renderer, int64_t integer, char type) {
    const uint64_t size = integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
    Datum digits = EMPTY_STRING;
    if (type == 'b') {
        for (int bit = 63 - __builtin_clzll(size | 1); bit >= 0; bit--) {
            str_append_text(renderer, &digits, size >> bit & 1 ? "1" : "0");
        }
    } else {
        str_append_format(renderer, &digits, 0,
                          type == 'x'   ? "%" PRIx64
                          : type == 'X' ? "%" PRIX64
                          : type == 'o' ? "%" PRIo64
                                        : "%" PRIu64,
                          size);
    }
    return digits;
}

static Datum real_digits(Renderer *renderer, double size, const FieldStyle *style) {
    if (style->type == '\0' && style->precision < 0) {
        return datum_str(renderer, datum_real(size));
    }
    if (style->precision > MAX_PRECISION) {
        render_fail(renderer, "a number cannot be formatted with over %d decimals", MAX_PRECISION);
    }
    const bool is_percent = style->type == '%';
    const char type = is_percent ? 'f' : style->type != '\0' ? style->type : 'g';
    const char format[] = {'%', style->alternate ? '#' : '-', '.', '*', type, '\0'};
    Datum digits = EMPTY_STRING;
    str_append_format(renderer, &digits, 0, format,
                      style->precision < 0 ? 6 : (int)style->precision,
                      is_percent ? size * 100 : size);
    str_append_text(renderer, &digits, is_percent ? "%" : "");
    if (style->type == '\0' && isfinite(size) && str_find(renderer, digits, str_of("."), 0) < 0 &&
        str_find(renderer, digits, str_of("e"), 0) < 0) {
        str_append_text(renderer, &digits, ".0");
    }
    return digits;
}

static Datum group_thousands(Renderer *renderer, Datum digits, char separator) {
    Scanner scanner = {renderer, digits, 0};
    (void)scan_number(&scanner);
    Datum grouped = EMPTY_STRING;
    for (size_t i = 0; i < digits.length; i++) {
        if (i > 0 && i < scanner.at && (scanner.at - i) % 3 == 0) {
            str_append_char(renderer, &grouped, separator, 0);
        }
        str_append(renderer, &grouped, str_slice(digits, i, i + 1));
    }
    return grouped;
}

Datum format_number(Renderer *renderer, Datum number, const FieldStyle *style) {
    const bool is_whole =
        style->type == '\0' ? datum_is_whole(number) : strchr("bdoxX", style->type) != NULL;
    const double real = datum_need_real(renderer, number);
    Datum digits = is_whole
                       ? integer_digits(renderer, datum_need_integer(renderer, number), style->type)
                       : real_digits(renderer, fabs(real), style);
    if (is_whole) {
        digits = format_pad(renderer, digits, style->precision, str_of("0"), '>');
    }
    if (style->grouping != '\0') {
        digits = group_thousands(renderer, digits, style->grouping);
    }
    Datum text = str_of(signbit(real) && !isnan(real) ? "-"
                        : style->sign == '+'          ? "+"
                        : style->sign == ' '          ? " "
                                                      : "");
    if (style->alternate && is_whole && style->type != '\0' && style->type != 'd') {
        str_append_format(renderer, &text, 0, "0%c", style->type);
    }
    if (style->alignment == '=') {
        digits = format_pad(renderer, digits, style->width - text.length, style->fill, '>');
    }
    str_append(renderer, &text, digits);
    return format_pad(renderer, text, style->width, style->fill, style->alignment);
}

Datum format_string(Renderer *renderer, Datum string, const FieldStyle *style) {
    if (style->precision >= 0) {
        string =
            str_slice(string, 0, str_char_offset(renderer, string, (uint64_t)style->precision));
    }
    return format_pad(renderer, string, style->width, style->fill, style->alignment);
}

Datum format_convert(Renderer *renderer, Datum item, char conversion) {
    if (conversion == 's') {
        return datum_str(renderer, item);
    }
    Datum text = EMPTY_STRING;
    datum_append_repr(renderer, &text, item);
    return text;
}

static FieldStyle take_percent_style(Scanner *scanner) {
    FieldStyle style = {.fill = str_of(" "), .alignment = '>', .precision = -1};
    for (char flag; (flag = scan_one_of(scanner, "-+ #0")) != '\0';) {
        render_spend(scanner->renderer, 1);
        style.alignment = flag == '-' || style.alignment == '<' ? '<'
                          : flag == '0'                         ? '='
                                                                : style.alignment;
        style.sign = flag == '+' || (flag == ' ' && style.sign != '+') ? flag : style.sign;
        style.alternate |= flag == '#';
    }
    style.width = scan_number(scanner);
    if (scan_one_of(scanner, ".")) {
        const int64_t precision = scan_number(scanner);
        style.precision = precision < 0 ? 0 : precision;
    }
    style.type = scan_one_of(scanner, "srdiuoxXeEfFgG");
    if (style.type == '\0') {
        render_fail(scanner->renderer, "'%.*s' has an unsupported format", SHOWN(scanner->pattern));
    }
    return style;
}

static Datum format_percent_field(Scanner *scanner, Datum item) {
    Renderer *renderer = scanner->renderer;
    FieldStyle style = take_percent_style(scanner);
    if (style.type == 's' || style.type == 'r') {
        item = format_convert(renderer, item, style.type);
        return format_string(
            renderer, scanner->pattern.is_safe ? datum_escape(renderer, item) : item, &style);
    }
    if (strchr("diu", style.type) != NULL) {
        style.type = 'd';
        if (item.kind == DATUM_REAL && fabs(item.real) < 0x1p63) {
            item = datum_integer((int64_t)item.real);
        }
    }
    style.fill = str_of(style.alignment == '=' ? "0" : " ");
    return format_number(renderer, item, &style);
}

Datum format_with_percent(Renderer *renderer, Datum pattern, Datum arguments) {
    const bool is_tuple = arguments.kind == DATUM_TUPLE;
    const size_t count = is_tuple ? arguments.length : 1;
    Scanner scanner = {renderer, pattern, 0};
    Datum out = EMPTY_STRING;
    size_t used = 0;
    for (;;) {
        str_append(renderer, &out, scan_until(&scanner, "%"));
        if (!scan_one_of(&scanner, "%")) {
            break;
        }
        if (scan_one_of(&scanner, "%")) {
            str_append(renderer, &out, str_slice(pattern, scanner.at - 1, scanner.at));
            continue;
        }
        Datum item = used >= count ? NO_DATUM : is_tuple ? list_at(arguments, used) : arguments;
        used++;
        if (scan_one_of(&scanner, "(")) {
            const Datum key = scan_until(&scanner, ")");
            (void)scan_one_of(&scanner, ")");
            item = arguments.kind == DATUM_DICT ? dict_get(renderer, arguments, key) : NO_DATUM;
        }
        if (item.kind == DATUM_ABSENT) {
            render_fail(renderer, "'%.*s' is given too few values", SHOWN(pattern));
        }
        str_append(renderer, &out, format_percent_field(&scanner, item));
    }
    /* As in Python, a dict, list, range or undefined value on the right of % may go unused. */
    if (used < count && arguments.kind != DATUM_DICT && arguments.kind != DATUM_LIST &&
        arguments.kind != DATUM_RANGE && arguments.kind != DATUM_UNDEFINED) {
        render_fail(renderer, "'%.*s' is given too many values", SHOWN(pattern));
    }
    out.is_safe = pattern.is_safe;
    return out;
}
