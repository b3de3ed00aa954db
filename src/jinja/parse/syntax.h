/* A template's lexemes and syntax tree. A function that takes a Parser may longjmp on an error. */
#ifndef SNUG_JINJA_PARSE_SYNTAX_H
#define SNUG_JINJA_PARSE_SYNTAX_H

#include "base/arena.h"
#include "jinja/value/datum.h"

typedef enum LexemeKind {
    LEXEME_END, /* the end of the template */
    LEXEME_TEXT,
    LEXEME_PRINT_START,
    LEXEME_BLOCK_START,
    LEXEME_TAG_END,
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_LITERAL
} LexemeKind;

typedef struct Lexeme {
    LexemeKind kind;
    uint32_t line;
    Datum content; /* a literal's value, or else its spelling */
} Lexeme;

/* Each comment shows how the kind uses the fields of Node. Lists are linked by `next`. */
typedef enum NodeKind {
    NODE_CONSTANT,  /* constant; as a statement, it is literal text */
    NODE_NAME,      /* constant */
    NODE_LIST,      /* first: the items */
    NODE_TUPLE,     /* first: the items */
    NODE_DICT,      /* first: keys and values in turn */
    NODE_ATTRIBUTE, /* first.constant */
    NODE_ITEM,      /* first[second] */
    NODE_SLICE,     /* first[second:third:fourth] */
    NODE_CALL,      /* first(second), with third as the macro of a call block */
    NODE_FILTER,    /* first|constant(second), or a test; function is NULL if unknown */
    NODE_NOT,       /* first */
    NODE_NEGATIVE,  /* first */
    NODE_POSITIVE,  /* first */
    NODE_AND,       /* first, second */
    NODE_OR,        /* first, second */
    NODE_BINARY,    /* first, operation, second */
    NODE_COMPARE,   /* first, then second: a list of NODE_BINARY without their own first */
    NODE_CHOICE,    /* second if first else third */
    NODE_CAPTURE,   /* second: statements, whose output is the value */
    NODE_MACRO,     /* constant(first: NODE_KEYWORD), second: the body, uses */
    NODE_KEYWORD,   /* constant=first */
    NODE_SPREAD,    /* *first */
    NODE_SPREAD_KEYWORDS,

    NODE_PRINT,  /* first */
    NODE_IF,     /* first, second: the body, third: else; next_branch for elif */
    NODE_FOR,    /* first in second if fourth; third: NODE_BODIES; is_recursive */
    NODE_BODIES, /* first: a loop's body, second: else */
    NODE_SET,    /* first = second */
    NODE_WITH,   /* first: NODE_SET for each variable, second: the body */
    NODE_BREAK,
    NODE_CONTINUE
} NodeKind;

/* The special variables that a macro receives only if its body mentions them. */
enum { USES_CALLER = 1, USES_VARARGS = 2, USES_KWARGS = 4 };

typedef struct Node Node;
struct Node {
    uint8_t kind, operation, uses;
    bool is_recursive;
    uint32_t line;
    Datum constant;
    Node *first, *second, *third;
    union {
        Node *fourth, *next_branch;
        const struct Builtin *function;
    };
    Node *next;
};

struct JinjaTemplate {
    Arena arena;
    const Node *body;
};

typedef struct Parser {
    Arena *arena;
    Buffer lexemes;
    size_t at;
    uint32_t nesting;
    uint32_t loops; /* enclosing loops that a `break` here could leave */
    uint8_t uses;
    jmp_buf failure;
    snug_status status;
    snug_error *error;
} Parser;

/* ---- lexer.c ---- */

/* `source` is valid UTF-8 with "\n" line endings and a NUL after it. It must outlive the tree. */
void lexer_run(Parser *parser, TextView source);

/* ---- parser.c ---- */

_Noreturn void parser_fail(Parser *parser, uint32_t line, const char *format, ...) PRINTF_LIKE(3);
_Noreturn void parser_run_out(Parser *parser);
/* Fails with "expected <expected>, not <the next lexeme>". */
_Noreturn void parser_reject(Parser *parser, const char *expected);
void *parser_alloc(Parser *parser, size_t bytes);
Node *parser_node(Parser *parser, NodeKind kind, Node *first, Node *second);
Node *parser_leaf(Parser *parser, NodeKind kind, Datum constant);
void parser_enter(Parser *parser);
void parser_leave(Parser *parser);

const Lexeme *parser_peek(const Parser *parser, size_t ahead);
/* `spelling` is a name or a symbol. */
bool parser_sees(const Parser *parser, size_t ahead, const char *spelling);
bool parser_accept(Parser *parser, const char *spelling);
void parser_expect(Parser *parser, const char *spelling);
Datum parser_take_name(Parser *parser);

/* ---- template.c ---- */

/* Returns the statements of a template, whose source may have any bytes. */
Node *parse_template(Parser *parser, TextView source);

/* ---- expression.c ---- */

Node *parse_expression(Parser *parser);
/* Parses items separated by commas, and consumes `close`. A trailing comma is allowed. */
Node *parse_list(Parser *parser, Node *(*parse_item)(Parser *), const char *close);
/* One expression, or a tuple of several. `with_choice` allows `a if b else c`. */
Node *parse_tuple(Parser *parser, bool with_choice);
/* The target of an assignment or of a for loop. */
Node *parse_target(Parser *parser);
/* Parses a chain of filters, starting at the first filter's name. */
Node *parse_filters(Parser *parser, Node *subject);

#endif
