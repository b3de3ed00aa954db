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
    Datum content; /* the value of a literal, or the text of any other lexeme */
} Lexeme;

/* Names in backquotes are fields of Node. A field with several nodes links them by `next`. */
typedef enum NodeKind {
    NODE_CONSTANT,        /* a literal, or text outside tags, whose value is `constant` */
    NODE_NAME,            /* a variable whose name is `constant` */
    NODE_LIST,            /* a list whose items start at `first` */
    NODE_TUPLE,           /* a tuple whose items start at `first` */
    NODE_DICT,            /* a dict whose keys and values alternate, starting at `first` */
    NODE_ATTRIBUTE,       /* reads the attribute named `constant` from `first` */
    NODE_ITEM,            /* reads the item with the key `second` from `first` */
    NODE_SLICE,           /* slices `first` from `second` to `third`, in steps of `fourth` */
    NODE_CALL,            /* calls `first` with the arguments `second` */
    NODE_FILTER,          /* applies a filter or test to `first`, with the arguments `second` */
    NODE_NOT,             /* is true if `first` is false */
    NODE_NEGATIVE,        /* applies unary minus to `first` */
    NODE_POSITIVE,        /* applies unary plus to `first` */
    NODE_AND,             /* gives `first` if that is false, and otherwise `second` */
    NODE_OR,              /* gives `first` if that is true, and otherwise `second` */
    NODE_BINARY,          /* applies the operator `operation` to `first` and `second` */
    NODE_COMPARE,         /* a chain a < b < c: `first` is a; `second` lists "< b", "< c" */
    NODE_CHOICE,          /* gives `second` if `first` is true, and otherwise `third` */
    NODE_CAPTURE,         /* gives the output of the statements `second` as a string */
    NODE_MACRO,           /* a macro named `constant`, with parameters `first`, body `second` */
    NODE_KEYWORD,         /* an argument or parameter named `constant`, with the value `first` */
    NODE_SPREAD,          /* passes the items of `first` as arguments, like Python's *args */
    NODE_SPREAD_KEYWORDS, /* passes the dict `first` as keywords, like Python's **kwargs */

    NODE_PRINT,  /* outputs the value of `first` */
    NODE_IF,     /* runs `second` if `first` is true, else `next_branch` (elif) or `third` (else) */
    NODE_FOR,    /* runs `third` with `first` set to each item of `second` that passes `fourth` */
    NODE_BODIES, /* holds a NODE_FOR's body in `first`, and its else block in `second` */
    NODE_SET,    /* assigns the value of `second` to the target `first` */
    NODE_WITH,   /* runs the assignments `first` and then the body `second` in a new scope */
    NODE_BREAK,
    NODE_CONTINUE
} NodeKind;

/* Flags for the variables caller, varargs and kwargs, which a macro gets only if it names them. */
enum { USES_CALLER = 1, USES_VARARGS = 2, USES_KWARGS = 4 };

typedef struct Node Node;
struct Node {
    uint8_t kind, operation, uses;
    bool is_recursive;
    uint32_t line;
    Datum constant;
    Node *first, *second, *third; /* the `third` of a NODE_CALL is its {% call %} block, if any */
    union {
        Node *fourth, *next_branch;
        const struct Builtin *function; /* a NODE_FILTER's builtin; NULL for an unknown name */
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
    uint32_t loops; /* the number of enclosing loops that a `break` could leave */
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
/* Whether the lexeme `ahead` places after the next one is the name or symbol `spelling`. */
bool parser_sees(const Parser *parser, size_t ahead, const char *spelling);
bool parser_accept(Parser *parser, const char *spelling);
void parser_expect(Parser *parser, const char *spelling);
Datum parser_take_name(Parser *parser);

/* ---- template.c ---- */

/* Lexes and parses a whole template, and returns its statements. Invalid UTF-8 is an error. */
Node *parse_template(Parser *parser, TextView source);

/* ---- expression.c ---- */

Node *parse_expression(Parser *parser);
/* Parses items separated by commas, and consumes `close`. A trailing comma is allowed. */
Node *parse_list(Parser *parser, Node *(*parse_item)(Parser *), const char *close);
/* Parses one expression, or a tuple of several. `with_choice` allows `a if b else c`. */
Node *parse_tuple(Parser *parser, bool with_choice);
/* Parses what a `set`, `with` or `for` assigns to: a name, an attribute or a tuple of those. */
Node *parse_target(Parser *parser);
/* Parses a chain of filters, starting at the first filter's name. */
Node *parse_filters(Parser *parser, Node *subject);

#endif
