/* Compiles a template, and steps through its lexemes for the two halves of the grammar. */
#include "jinja/plain_locale.h"
#include "jinja/syntax.h"

#include <stdarg.h>
#include <stdio.h>

void parser_fail(Parser *parser, uint32_t line, const char *format, ...) {
    char message[400];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    parser->status = FAIL(parser->error, SNUG_BAD_MODEL, "line %u: %s", line, message);
    longjmp(parser->failure, 1);
}

void parser_run_out(Parser *parser) {
    parser->status = FAIL_MEMORY(parser->arena->ledger, "the template", parser->error);
    longjmp(parser->failure, 1);
}

void parser_reject(Parser *parser, const char *wanted) {
    const Lexeme *found = parser_peek(parser, 0);
    if (found->kind == LEXEME_LITERAL) {
        parser_fail(parser, found->line, "expected %s, not a literal", wanted);
    }
    parser_fail(parser, found->line, "expected %s, not '%.*s'", wanted, SHOWN(found->content));
}

void *parser_alloc(Parser *parser, size_t bytes) {
    void *memory = arena_alloc(parser->arena, bytes);
    if (memory == NULL) {
        parser_run_out(parser);
    }
    return memory;
}

Node *parser_node(Parser *parser, NodeKind kind, Node *first, Node *second) {
    Node *made = parser_alloc(parser, sizeof *made);
    const Lexeme *last = parser_peek(parser, 0) - (parser->at > 0);
    *made = (Node){.kind = (uint8_t)kind, .line = last->line, .first = first, .second = second};
    return made;
}

void parser_enter(Parser *parser) {
    if (++parser->nesting > JINJA_MAX_NESTING) {
        parser_fail(parser, parser_peek(parser, 0)->line, "it nests deeper than %d levels",
                    JINJA_MAX_NESTING);
    }
}

void parser_leave(Parser *parser) {
    parser->nesting--;
}

const Lexeme *parser_peek(const Parser *parser, size_t ahead) {
    const Lexeme *lexemes = parser->lexemes.data;
    return &lexemes[size_min(parser->at + ahead, parser->lexemes.size / sizeof *lexemes - 1)];
}

bool parser_sees(const Parser *parser, size_t ahead, const char *spelling) {
    const Lexeme *next = parser_peek(parser, ahead);
    return (next->kind == LEXEME_NAME || next->kind == LEXEME_SYMBOL) &&
           str_is(next->content, spelling);
}

bool parser_accept(Parser *parser, const char *spelling) {
    const bool found = parser_sees(parser, 0, spelling);
    parser->at += found;
    return found;
}

void parser_expect(Parser *parser, const char *spelling) {
    if (!parser_accept(parser, spelling)) {
        char wanted[32];
        (void)snprintf(wanted, sizeof wanted, "'%s'", spelling);
        parser_reject(parser, wanted);
    }
}

Datum parser_take_name(Parser *parser) {
    const Lexeme *name = parser_peek(parser, 0);
    if (name->kind != LEXEME_NAME) {
        parser_reject(parser, "a name");
    }
    parser->at++;
    return name->content;
}

bool parser_has_item(Parser *parser, bool is_first, const char *close) {
    if (!is_first && !parser_accept(parser, ",")) {
        parser_expect(parser, close);
        return false;
    }
    return !parser_accept(parser, close);
}

/* Jinja makes every line end "\n", and drops the last. */
static TextView normalize_source(Parser *parser, TextView source) {
    char *text = parser_alloc(parser, source.length + 1);
    const size_t valid = utf8_valid_length(source);
    size_t length = 0;
    uint32_t line = 1;
    for (size_t i = 0; i < valid; i++) {
        if (source.data[i] != '\n' || i == 0 || source.data[i - 1] != '\r') {
            text[length] = source.data[i] == '\r' ? '\n' : source.data[i];
            line += text[length++] == '\n';
        }
    }
    if (valid < source.length) {
        parser_fail(parser, line, "the text is not UTF-8; save it as that");
    }
    if (length > 0 && text[length - 1] == '\n') {
        text[--length] = '\0';
    }
    return (TextView){text, length};
}

static void compile(Parser *parser, TextView source, JinjaTemplate *compiled) {
    if (setjmp(parser->failure) == 0) {
        lexer_run(parser, normalize_source(parser, source));
        compiled->body = parse_template(parser);
    }
}

snug_status jinja_compile(Ledger *ledger, TextView source, JinjaTemplate **compiled,
                          snug_error *error) {
    *compiled = NULL;
    if (source.length > JINJA_MAX_SOURCE_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "it has %s, and the limit is %s",
                    size_format(source.length).text, size_format(JINJA_MAX_SOURCE_BYTES).text);
    }
    JinjaTemplate *made = ledger_alloc(ledger, sizeof *made);
    if (made == NULL) {
        return FAIL_MEMORY(ledger, "the template", error);
    }
    made->arena.ledger = ledger;
    Parser parser = {.arena = &made->arena, .lexemes = {.ledger = ledger}, .error = error};
    const locale_t host_locale = plain_locale_enter();
    compile(&parser, source, made);
    plain_locale_leave(host_locale);
    buffer_release(&parser.lexemes);
    if (parser.status == SNUG_OK) {
        *compiled = made;
    } else {
        jinja_free(made);
    }
    return parser.status;
}

void jinja_free(JinjaTemplate *compiled) {
    if (compiled != NULL) {
        arena_release(&compiled->arena);
        ledger_free(compiled);
    }
}
