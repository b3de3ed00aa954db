/* Carrying out a template's tree, and the functions that it can call. */
#ifndef SNUG_JINJA_RUNTIME_H
#define SNUG_JINJA_RUNTIME_H

#include "jinja/syntax.h"

/* ---- evaluate.c ---- */

/* The value is pinned. NULL gives NO_DATUM. */
datum evaluate(rendering *run, const node *expression);

/* ---- execute.c ---- */

typedef enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

flow execute_all(rendering *run, const node *statements);
/* Returns their output. */
datum execute_captured(rendering *run, const node *statements);
void execute_assignment(rendering *run, const node *target, datum item);
/* Sends output to the empty string `text`, and returns where it went before. */
datum *output_redirect(rendering *run, datum *text);

/* Makes a new scope inside `outer` the current one, and returns the one that was. */
cell *scope_open(rendering *run, cell *outer);
void scope_set(rendering *run, datum name, datum item);
datum scope_get(rendering *run, datum name);

/* ---- loop.c ---- */

flow loop_execute(rendering *run, const node *statement);
/* `loop(items)`, in a recursive one. */
datum loop_recurse(rendering *run, datum loop, datum items);
/* NO_DATUM if there is none. */
datum loop_attribute(rendering *run, datum loop, datum name);

/* ---- call.c ---- */

#define MAX_PARAMETERS 4

typedef struct arguments {
    datum positional, named; /* a list and a dict */
} arguments;
#define NO_ARGUMENTS ((arguments){EMPTY_LIST, {.kind = DATUM_DICT}})

typedef struct invocation {
    datum self; /* what is filtered or tested, or whose method this is */
    datum given[MAX_PARAMETERS];
    arguments rest;
    int variant;
} invocation;

/* A filter, test, method or global function. Tables of them end in a row of zeros. */
typedef struct builtin {
    const char *name;
    datum (*call)(rendering *run, const invocation *call);
    /* Names with spaces between. A '?' follows an optional one, and a last '*' takes the rest. */
    const char *parameters;
    int variant; /* for rows that share a function */
} builtin;

extern const builtin builtin_tests[], builtin_globals[];
extern const builtin text_filters[], list_filters[], value_filters[];
extern const builtin string_methods[], case_methods[], list_methods[], dict_methods[],
    loop_methods[], cycler_methods[];
extern const builtin list_mutators[], dict_mutators[]; /* the methods that change `self` */

/* Both give NULL if there is none. */
const builtin *builtin_find(const builtin *table, text_view name);
const builtin *builtin_find_filter(text_view name);
/* Fails if `function` is NULL. */
const builtin *builtin_need(rendering *run, const builtin *function, datum name);
datum builtin_bind(rendering *run, const builtin *method, datum self);
datum builtin_call(rendering *run, const builtin *function, datum self, arguments given);
datum call_datum(rendering *run, datum callee, arguments given);

/* ---- What filters share with methods ---- */

enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };
typedef enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
    CASE_TITLE,
    CASE_SWAPPED,
    CASE_FOLDED
} letter_case;

/* As Python's dict.update. */
void dict_update_from(rendering *run, datum dict, arguments given);
/* `characters` may be left out, for white space. */
datum str_strip(rendering *run, datum string, datum characters, int sides);
/* A negative `limit` is none. */
datum str_replace(rendering *run, datum string, datum old, datum fresh, int64_t limit);
datum str_lines(rendering *run, datum string, bool keeps_ends);
datum str_center(rendering *run, datum string, int64_t width, datum fill);
datum str_change_case(rendering *run, datum string, letter_case wanted);
/* For CASE_LOWER, CASE_UPPER and CASE_TITLE. */
bool str_has_case(rendering *run, datum string, letter_case wanted);
bool char_is_alphanumeric(int32_t code);

#endif
