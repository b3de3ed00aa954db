/* The methods of Python's str that change case or classify characters. */
#include "jinja/runtime.h"
#include "tokenizer/unicode.h"

#include <utf8proc.h>

enum {
    CAPITAL_DOTTED_I = 0x130,
    COMBINING_DOT = 0x307,
    CAPITAL_SIGMA = 0x3a3,
    FINAL_SIGMA = 0x3c2
};

static bool is_lower(int32_t code) {
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LL;
}

static bool is_upper(int32_t code) {
    return utf8proc_category(code) == UTF8PROC_CATEGORY_LU;
}

static bool is_cased(int32_t code) {
    return is_lower(code) || is_upper(code) || utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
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

/* Some letters, such as the sharp s, become several. Their folded form tells which. */
static void append_raised(Renderer *renderer, Datum *out, int32_t code, LetterCase wanted,
                          uint8_t mark) {
    int32_t folded[4];
    int boundary = 0;
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(code, folded, 4, UTF8PROC_CASEFOLD, &boundary);
    if (wanted != CASE_FOLDED && (count < 2 || !is_lower(code))) {
        str_append_char(renderer, out,
                        wanted == CASE_UPPER ? utf8proc_toupper(code) : utf8proc_totitle(code),
                        mark);
        return;
    }
    for (utf8proc_ssize_t i = 0; i < count && i < 4; i++) {
        const bool raises = wanted == CASE_UPPER || (wanted == CASE_TITLE && i == 0);
        str_append_char(renderer, out, raises ? utf8proc_toupper(folded[i]) : folded[i], mark);
    }
}

/* The case of one character: lower, upper, title or folded. */
static LetterCase case_for(LetterCase wanted, int32_t code, bool is_first, bool follows_cased) {
    switch (wanted) {
    case CASE_CAPITALIZED:
        return is_first ? CASE_TITLE : CASE_LOWER;
    case CASE_TITLE:
        return follows_cased ? CASE_LOWER : CASE_TITLE;
    case CASE_SWAPPED:
        return is_lower(code) ? CASE_UPPER : CASE_LOWER;
    default:
        return wanted;
    }
}

Datum str_change_case(Renderer *renderer, Datum string, LetterCase wanted) {
    Datum out = EMPTY_STRING;
    bool follows_cased = false;
    for (size_t at = 0, end; at < string.length; at = end) {
        const Utf8Char next = str_char_at(string, at);
        const uint8_t mark = str_mark_at(string, at);
        const LetterCase chosen = case_for(wanted, next.code, at == 0, follows_cased);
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

bool str_has_case(Renderer *renderer, Datum string, LetterCase wanted) {
    bool any_cased = false, follows_cased = false;
    render_spend(renderer, string.length);
    for (size_t at = 0; at < string.length; at += str_char_at(string, at).length) {
        const int32_t code = str_char_at(string, at).code;
        if (is_cased(code) &&
            is_lower(code) != (case_for(wanted, code, false, follows_cased) == CASE_LOWER)) {
            return false;
        }
        follows_cased = is_cased(code);
        any_cased |= follows_cased;
    }
    return any_cased;
}

static Datum method_change_case(Renderer *renderer, const Invocation *call) {
    return str_change_case(renderer, call->self, call->variant);
}

static Datum method_has_case(Renderer *renderer, const Invocation *call) {
    return datum_bool(str_has_case(renderer, call->self, call->variant));
}

static bool is_ascii(int32_t code) {
    return code < 0x80;
}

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
    const Datum string = call->self;
    for (size_t at = 0; at < string.length; at += str_char_at(string, at).length) {
        render_spend(renderer, 1);
        if (!classes[call->variant](str_char_at(string, at).code)) {
            return datum_bool(false);
        }
    }
    return datum_bool(string.length > 0 || call->variant >= CLASS_ASCII);
}

const Builtin case_methods[] = {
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
