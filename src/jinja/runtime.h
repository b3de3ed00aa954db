/* Carrying out a template's tree, and the functions that it can call. */
#ifndef SNUG_JINJA_RUNTIME_H
#define SNUG_JINJA_RUNTIME_H

#include "jinja/syntax.h"

/* ---- evaluate.c ---- */

/* The value is pinned. NULL gives NO_DATUM. */
Datum evaluate(Renderer *renderer, const Node *expression);

/* ---- execute.c ---- */

typedef enum Flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

Flow execute_all(Renderer *renderer, const Node *statements);
/* Returns their output. */
Datum execute_captured(Renderer *renderer, const Node *statements);
void execute_assignment(Renderer *renderer, const Node *target, Datum item);
/* Sends output to the empty string `text`, and returns where it went before. */
Datum *output_redirect(Renderer *renderer, Datum *text);

/* Makes a new scope inside `outer` the current one, and returns the one that was. */
Cell *scope_open(Renderer *renderer, Cell *outer);
void scope_set(Renderer *renderer, Datum name, Datum item);
Datum scope_get(Renderer *renderer, Datum name);

/* ---- loop.c ---- */

Flow loop_execute(Renderer *renderer, const Node *statement);
/* `loop(items)`, in a recursive one. */
Datum loop_recurse(Renderer *renderer, Datum loop, Datum items);
/* NO_DATUM if there is none. */
Datum loop_attribute(Renderer *renderer, Datum loop, Datum name);

/* ---- call.c ---- */

#define MAX_PARAMETERS 4

typedef struct Arguments {
    Datum positional, named; /* a list and a dict */
} Arguments;
#define NO_ARGUMENTS ((Arguments){EMPTY_LIST, {.kind = DATUM_DICT}})

typedef struct Invocation {
    Datum self; /* what is filtered or tested, or whose method this is */
    Datum given[MAX_PARAMETERS];
    Arguments rest;
    int variant;
} Invocation;

/* A filter, test, method or global function. Tables of them end in a row of zeros. */
typedef struct Builtin {
    const char *name;
    Datum (*call)(Renderer *renderer, const Invocation *call);
    /* Names with spaces between. A '?' follows an optional one, and a last '*' takes the rest. */
    const char *parameters;
    int variant; /* for rows that share a function */
} Builtin;

extern const Builtin builtin_tests[], builtin_globals[];
extern const Builtin text_filters[], list_filters[], value_filters[];
extern const Builtin string_methods[], case_methods[], list_methods[], dict_methods[],
    loop_methods[], cycler_methods[];
extern const Builtin list_mutators[], dict_mutators[]; /* the methods that change `self` */

/* Both give NULL if there is none. */
const Builtin *builtin_find(const Builtin *table, TextView name);
const Builtin *builtin_find_filter(TextView name);
/* Fails if `function` is NULL. */
const Builtin *builtin_need(Renderer *renderer, const Builtin *function, Datum name);
Datum builtin_bind(Renderer *renderer, const Builtin *method, Datum self);
Datum builtin_call(Renderer *renderer, const Builtin *function, Datum self, Arguments arguments);
Datum call_datum(Renderer *renderer, Datum callee, Arguments arguments);

/* ---- What filters share with methods ---- */

enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };
typedef enum LetterCase {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
    CASE_TITLE,
    CASE_SWAPPED,
    CASE_FOLDED
} LetterCase;

/* As Python's dict.update. */
void dict_update_from(Renderer *renderer, Datum dict, Arguments arguments);
/* `characters` may be left out, for white space. */
Datum str_strip(Renderer *renderer, Datum string, Datum characters, int sides);
/* A negative `limit` is none. */
Datum str_replace(Renderer *renderer, Datum string, Datum old, Datum fresh, int64_t limit);
Datum str_lines(Renderer *renderer, Datum string, bool keeps_ends);
Datum str_center(Renderer *renderer, Datum string, int64_t width, Datum fill);
Datum str_change_case(Renderer *renderer, Datum string, LetterCase wanted);
/* For CASE_LOWER, CASE_UPPER and CASE_TITLE. */
bool str_has_case(Renderer *renderer, Datum string, LetterCase wanted);
bool char_is_alphanumeric(int32_t code);

#endif
