/* A template's tokens and tree. A function that takes a parser may jump out with an error. */
#ifndef SNUG_JINJA_SYNTAX_H
#define SNUG_JINJA_SYNTAX_H

#include "base/arena.h"
#include "jinja/datum.h"

typedef enum LexemeKind {
    LEXEME_END, /* of the template */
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

/* The comments name what a kind has of the fields below. Lists are linked by `next`. */
typedef enum NodeKind {
    NODE_CONSTANT,  /* constant; as a statement, text */
    NODE_NAME,      /* constant */
    NODE_LIST,      /* first: the items */
    NODE_TUPLE,     /* the same */
    NODE_DICT,      /* first: keys and values in turn */
    NODE_ATTRIBUTE, /* first.constant */
    NODE_ITEM,      /* first[second] */
    NODE_SLICE,     /* first[second:third:fourth] */
    NODE_CALL,      /* first(second), with third as the macro of a call block */
    NODE_FILTER,    /* first|constant(second), or a test; function, if there is one of that name */
    NODE_NOT,       /* first */
    NODE_NEGATIVE,  /* first */
    NODE_POSITIVE,  /* first */
    NODE_AND,       /* first, second */
    NODE_OR,        /* first, second */
    NODE_BINARY,    /* first, operation, second */
    NODE_COMPARE,   /* first, then second: a list of NODE_BINARY without their own first */
    NODE_CHOICE,    /* second if first else third */
    NODE_CAPTURE,   /* first: statements, whose output is the value */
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

/* Names that a macro is given only if its body has them. */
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
    uint32_t loops; /* around this place, inside the nearest macro */
    uint8_t uses;
    jmp_buf failure;
    snug_status status;
    snug_error *error;
} Parser;

/* ---- lexer.c ---- */

/* `source` is valid UTF-8 with "\n" for line ends and a NUL after it. It outlives the tree. */
void lexer_run(Parser *parser, TextView source);

/* ---- parser.c ---- */

_Noreturn void parser_fail(Parser *parser, uint32_t line, const char *format, ...) PRINTF_LIKE(3);
_Noreturn void parser_run_out(Parser *parser);
/* "expected <wanted>, not" what comes next. */
_Noreturn void parser_reject(Parser *parser, const char *wanted);
void *parser_alloc(Parser *parser, size_t bytes);
Node *parser_node(Parser *parser, NodeKind kind, Node *first, Node *second);
void parser_enter(Parser *parser);
void parser_leave(Parser *parser);

const Lexeme *parser_peek(const Parser *parser, size_t ahead);
/* `spelling` is a name or a symbol. */
bool parser_sees(const Parser *parser, size_t ahead, const char *spelling);
bool parser_accept(Parser *parser, const char *spelling);
void parser_expect(Parser *parser, const char *spelling);
Datum parser_take_name(Parser *parser);
/* Before each item of a list that ends in `close`, which it takes. A last comma is allowed. */
bool parser_has_item(Parser *parser, bool is_first, const char *close);

/* ---- parse_expression.c ---- */

Node *parse_expression(Parser *parser);
/* Expressions with commas between them make a tuple. */
Node *parse_tuple(Parser *parser, bool with_choice);
/* What is assigned to. */
Node *parse_target(Parser *parser);
/* From the name of the first of a chain of filters. */
Node *parse_filters(Parser *parser, Node *subject);

/* ---- parse_statement.c ---- */

Node *parse_template(Parser *parser);

#endif
