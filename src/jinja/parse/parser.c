/* Errors, allocation and stepping through lexemes, for the lexer and the parser. */
#include <stdarg.h>
#include <stdio.h>

#include "jinja/parse/syntax.h"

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

void parser_reject(Parser *parser, const char *expected) {
    const Lexeme *found = parser_peek(parser, 0);
    if (found->kind == LEXEME_LITERAL) {
        parser_fail(parser, found->line, "expected %s, not a literal", expected);
    }
    parser_fail(parser, found->line, "expected %s, not '%.*s'", expected, SHOWN(found->content));
}

void *parser_alloc(Parser *parser, size_t bytes) {
    void *memory = arena_alloc(parser->arena, bytes);
    if (memory == NULL) {
        parser_run_out(parser);
    }
    return memory;
}

Node *parser_node(Parser *parser, NodeKind kind, Node *first, Node *second) {
    Node *node = parser_alloc(parser, sizeof *node);
    const Lexeme *last = parser_peek(parser, 0) - (parser->at > 0);
    *node = (Node){.kind = (uint8_t)kind, .line = last->line, .first = first, .second = second};
    return node;
}

Node *parser_leaf(Parser *parser, NodeKind kind, Datum constant) {
    Node *node = parser_node(parser, kind, NULL, NULL);
    node->constant = constant;
    return node;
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
        char expected[32];
        (void)snprintf(expected, sizeof expected, "'%s'", spelling);
        parser_reject(parser, expected);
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
