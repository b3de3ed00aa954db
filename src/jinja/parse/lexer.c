/* Splits a template's source into lexemes, with Jinja's trim_blocks and lstrip_blocks on. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/text_view.h"
#include "jinja/parse/syntax.h"
#include "tokenizer/unicode.h"

typedef struct Lexer {
    Parser *parser;
    const char *start, *at, *end;
    const char *counted; /* newlines have been counted into `line` up to here */
    uint32_t line;
} Lexer;

static uint32_t current_line(Lexer *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++) {
        lexer->line += *lexer->counted == '\n';
    }
    return lexer->line;
}

static void emit(Lexer *lexer, LexemeKind kind, Datum content) {
    const Lexeme found = {kind, current_line(lexer), content};
    if (!buffer_append(&lexer->parser->lexemes, &found, sizeof found)) {
        parser_run_out(lexer->parser);
    }
}

static Datum between(const char *start, const char *end) {
    return str_borrow((TextView){start, (size_t)(end - start)}, 0);
}

static bool take(Lexer *lexer, const char *text) {
    const bool found = starts_with(lexer->at, text);
    lexer->at += found ? strlen(text) : 0;
    return found;
}

static void skip_space(Lexer *lexer) {
    lexer->at += unicode_leading(str_view(between(lexer->at, lexer->end)), char_is_space);
}

/* Consumes `close`, such as "%}", with any - or + before it and the white space that it strips. */
static bool take_tag_end(Lexer *lexer, const char *close) {
    const bool is_block = close[0] != '}';
    const char *before = lexer->at;
    const bool strips = take(lexer, "-");
    const bool keeps = !strips && is_block && take(lexer, "+");
    if (!take(lexer, close)) {
        lexer->at = before;
        return false;
    }
    if (strips) {
        skip_space(lexer);
    } else if (is_block && !keeps) {
        (void)take(lexer, "\n");
    }
    return true;
}

static bool is_indent(int32_t code) {
    return code != '\n' && char_is_space(code);
}

/* Emits the text from `start` up to the tag at `tag`, less the space that the tag removes. */
static void emit_text(Lexer *lexer, const char *start, const char *tag) {
    const bool strips = tag < lexer->end && tag[2] == '-';
    const bool strips_indent = tag < lexer->end && tag[1] != '{' && tag[2] != '+';
    const char *end = tag;
    if (strips || strips_indent) {
        end -= unicode_trailing(str_view(between(start, tag)), strips ? char_is_space : is_indent);
    }
    if (!strips && end > lexer->start && end[-1] != '\n') {
        end = tag;
    }
    if (end > start) {
        emit(lexer, LEXEME_TEXT, between(start, end));
    }
}

static int digit_value(char c) {
    const int letter = (c | 0x20) - 'a';
    return c >= '0' && c <= '9' ? c - '0' : letter >= 0 && letter < 26 ? letter + 10 : 36;
}

static bool take_digits(Lexer *lexer, int base) {
    const char *start = lexer->at;
    while (digit_value(lexer->at[lexer->at[0] == '_' && lexer->at > start]) < base) {
        lexer->at++;
    }
    return lexer->at > start;
}

/* Consumes a number's fraction and exponent, both optional. Returns whether there was either. */
static bool take_real_tail(Lexer *lexer) {
    const char *whole_end = lexer->at;
    if (take(lexer, ".") && !take_digits(lexer, 10)) {
        lexer->at = whole_end;
    }
    const char *fraction_end = lexer->at;
    if (take(lexer, "e") || take(lexer, "E")) {
        (void)(take(lexer, "+") || take(lexer, "-"));
        lexer->at = take_digits(lexer, 10) ? lexer->at : fraction_end;
    }
    return lexer->at > whole_end;
}

static Datum read_number(Lexer *lexer) {
    /* A number after a dot is an index: `rows.0.1` has two integers, not a float. */
    const bool follows_dot = lexer->at[-1] == '.';
    const int prefix = lexer->at[0] == '0' ? lexer->at[1] | 0x20 : 0;
    const int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    lexer->at += base != 10 ? 2 : 0;
    const char *start = lexer->at;
    const bool has_digits = take_digits(lexer, base);
    const bool is_real = base == 10 && !follows_dot && take_real_tail(lexer);
    char *digits = parser_alloc(lexer->parser, (size_t)(lexer->at - start) + 1);
    for (char *out = digits; start < lexer->at; start++) {
        if (*start != '_') {
            *out++ = *start;
        }
    }
    if (is_real) {
        return datum_real(strtod(digits, NULL));
    }
    errno = 0;
    const int64_t integer = strtoll(digits, NULL, base);
    if (!has_digits || errno != 0) {
        parser_fail(lexer->parser, current_line(lexer), "'%.40s' is not an integer of 64 bits",
                    digits);
    }
    return datum_integer(integer);
}

static int32_t read_code(Lexer *lexer, int base, int least_digits, int most_digits) {
    int64_t code = 0;
    int count = 0;
    for (; count < most_digits && digit_value(*lexer->at) < base; count++) {
        code = code * base + digit_value(*lexer->at++);
    }
    if (count < least_digits || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff)) {
        parser_fail(lexer->parser, current_line(lexer),
                    "a string has an escape that is no character");
    }
    return (int32_t)code;
}

/* Decodes the escape after a backslash into `out`, and returns the bytes written. */
static size_t read_escape(Lexer *lexer, char *out) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = *lexer->at != '\0' ? strchr(letters, *lexer->at) : NULL;
    if (letter != NULL) {
        lexer->at++;
        return utf8_write(meanings[letter - letters], out);
    }
    if (take(lexer, "\n")) {
        return 0;
    }
    if (take(lexer, "N")) {
        parser_fail(lexer->parser, current_line(lexer), "\\N{...} is not supported; write \\uXXXX");
    }
    const int digits = take(lexer, "x") ? 2 : take(lexer, "u") ? 4 : take(lexer, "U") ? 8 : 0;
    if (digits > 0) {
        return utf8_write(read_code(lexer, 16, digits, digits), out);
    }
    return utf8_write(digit_value(*lexer->at) < 8 ? read_code(lexer, 8, 1, 3) : '\\', out);
}

static Datum read_string(Lexer *lexer) {
    const char quote = *lexer->at++;
    const char *close = lexer->at;
    while (close < lexer->end && *close != quote) {
        close += *close == '\\' ? 2 : 1;
    }
    if (close >= lexer->end) {
        parser_fail(lexer->parser, current_line(lexer), "a string does not end");
    }
    char *text = parser_alloc(lexer->parser, (size_t)(close - lexer->at)), *out = text;
    while (lexer->at < close) {
        if (take(lexer, "\\")) {
            out += read_escape(lexer, out);
        } else {
            *out++ = *lexer->at++;
        }
    }
    lexer->at++;
    return between(text, out);
}

static bool is_name_byte(char c) {
    return digit_value(c) < 36 || c == '_' || (uint8_t)c >= 0x80;
}

static void lex_symbol(Lexer *lexer, int *open_brackets) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    const char *start = lexer->at;
    for (size_t i = 0; i < COUNT_OF(pairs) && lexer->at == start; i++) {
        (void)take(lexer, pairs[i]);
    }
    if (lexer->at == start) {
        if (*start == '\0' || strchr("+-*/%~[](){}<>=.:|,", *start) == NULL) {
            parser_fail(lexer->parser, current_line(lexer), "unexpected character '%c'", *start);
        }
        lexer->at++;
    }
    *open_brackets += (strchr("([{", *start) != NULL) - (strchr(")]}", *start) != NULL);
    emit(lexer, LEXEME_SYMBOL, between(start, lexer->at));
}

static void lex_tag(Lexer *lexer, LexemeKind kind, const char *close) {
    const uint32_t line = current_line(lexer);
    emit(lexer, kind, EMPTY_STRING);
    for (int open_brackets = 0;;) {
        skip_space(lexer);
        const char *start = lexer->at;
        if (start == lexer->end) {
            parser_fail(lexer->parser, line, "a tag has no '%s', or a bracket in it stays open",
                        close);
        }
        if (open_brackets <= 0 && take_tag_end(lexer, close)) {
            const char *after = lexer->at;
            lexer->at = start;
            emit(lexer, LEXEME_TAG_END, str_of(close));
            lexer->at = after;
            return;
        }
        if (digit_value(*start) < 10) {
            emit(lexer, LEXEME_LITERAL, read_number(lexer));
        } else if (*start == '"' || *start == '\'') {
            emit(lexer, LEXEME_LITERAL, read_string(lexer));
        } else if (is_name_byte(*start)) {
            while (is_name_byte(*lexer->at)) {
                lexer->at++;
            }
            emit(lexer, LEXEME_NAME, between(start, lexer->at));
        } else {
            lex_symbol(lexer, &open_brackets);
        }
    }
}

/* Finds the next tag whose second character is one of `kinds`, or else the end of the source. */
static const char *find_tag(const Lexer *lexer, const char *kinds) {
    const char *at = lexer->at;
    while (at < lexer->end && !(at[0] == '{' && at[1] != '\0' && strchr(kinds, at[1]) != NULL)) {
        at++;
    }
    return at;
}

static void enter_tag(Lexer *lexer, const char *tag) {
    lexer->at = tag + (tag[2] == '-' || tag[2] == '+' ? 3 : 2);
}

/* Consumes the rest of a block tag if it holds only `word`. */
static bool take_bare_tag(Lexer *lexer, const char *word) {
    const char *before = lexer->at;
    skip_space(lexer);
    if (take(lexer, word)) {
        skip_space(lexer);
        if (take_tag_end(lexer, "%}")) {
            return true;
        }
    }
    lexer->at = before;
    return false;
}

static void lex_raw(Lexer *lexer) {
    /* Give back the newline after {% raw %}, since trim_blocks does not apply to that tag. */
    lexer->at -= lexer->at[-1] == '\n' && lexer->at[-2] == '}' && lexer->at[-4] != '-';
    const uint32_t line = current_line(lexer);
    const char *start = lexer->at, *tag;
    do {
        tag = find_tag(lexer, "%");
        if (tag == lexer->end) {
            parser_fail(lexer->parser, line, "'raw' has no 'endraw'");
        }
        enter_tag(lexer, tag);
    } while (!take_bare_tag(lexer, "endraw"));
    emit_text(lexer, start, tag);
}

static void skip_comment(Lexer *lexer) {
    const uint32_t line = current_line(lexer);
    for (; !take_tag_end(lexer, "#}"); lexer->at++) {
        if (lexer->at == lexer->end) {
            parser_fail(lexer->parser, line, "a comment does not end");
        }
    }
}

void lexer_run(Parser *parser, TextView source) {
    Lexer lexer = {parser, source.data, source.data, source.data + source.length, source.data, 1};
    for (;;) {
        const char *tag = find_tag(&lexer, "{%#");
        emit_text(&lexer, lexer.at, tag);
        if (tag == lexer.end) {
            lexer.at = tag;
            emit(&lexer, LEXEME_END, EMPTY_STRING);
            return;
        }
        enter_tag(&lexer, tag);
        if (tag[1] == '#') {
            skip_comment(&lexer);
        } else if (tag[1] == '{') {
            lex_tag(&lexer, LEXEME_PRINT_START, "}}");
        } else if (take_bare_tag(&lexer, "raw")) {
            lex_raw(&lexer);
        } else {
            lex_tag(&lexer, LEXEME_BLOCK_START, "%}");
        }
    }
}
