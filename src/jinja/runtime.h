/* The evaluator of a template's tree, and the builtins that a template can call. */
#ifndef SNUG_JINJA_RUNTIME_H
#define SNUG_JINJA_RUNTIME_H

#include "jinja/parse/syntax.h"

/* ---- evaluate.c ---- */

/* Executes the statements, and returns their output as a string. */
Datum execute_captured(Renderer *renderer, const Node *statements);
/* An attribute of the `loop` variable, or NO_DATUM. */
Datum loop_attribute(Renderer *renderer, Datum loop, Datum name);

/* ---- access.c ---- */

/* Python's getattr alone, without the fallback to items. NO_DATUM if there is no such attribute. */
Datum access_own_attribute(Renderer *renderer, Datum item, Datum name);
/* `item.name` in a call, which may also be a method that changes `item`. */
Datum access_callee(Renderer *renderer, Datum item, Datum name);
/* `item.name` and `item[key]`. As in Jinja, each falls back on the other. */
Datum access_attribute(Renderer *renderer, Datum item, Datum name);
Datum access_item(Renderer *renderer, Datum item, Datum key);
/* Like datum_length, but also takes the `loop` variable. */
int64_t access_length(Renderer *renderer, Datum item);

/* ---- builtins/ ---- */

#define MAX_PARAMETERS 4

typedef struct Arguments {
    Datum positional, named; /* a list and a dict */
} Arguments;
#define NO_ARGUMENTS ((Arguments){EMPTY_LIST, {.kind = DATUM_DICT}})

typedef struct Invocation {
    Datum self;                 /* the value filtered or tested, or the method's object */
    Datum args[MAX_PARAMETERS]; /* by parameter; NO_DATUM for one that is left out */
    Arguments rest;
    int variant;
} Invocation;

/* A filter, test, method or global function. Tables of them end in a row of zeros. */
typedef struct Builtin {
    const char *name;
    Datum (*call)(Renderer *renderer, const Invocation *call);
    /* Names separated by spaces. A '?' follows an optional one, and a final '*' takes the rest. */
    const char *parameters;
    int variant; /* tells apart the rows that share a function */
} Builtin;

extern const Builtin builtin_tests[], builtin_globals[], value_filters[];
extern const Builtin string_methods[], format_methods[], list_methods[], dict_methods[],
    loop_methods[], cycler_methods[];
extern const Builtin list_mutators[], dict_mutators[]; /* the methods that change `self` */

/* Both return NULL if there is no such builtin. */
const Builtin *builtin_find(const Builtin *table, TextView name);
const Builtin *builtin_find_filter(TextView name);
/* Fails if `function` is NULL. */
const Builtin *builtin_need(Renderer *renderer, const Builtin *function, Datum name);
Datum builtin_bind(Renderer *renderer, const Builtin *method, Datum self);
Datum builtin_call(Renderer *renderer, const Builtin *function, Datum self, Arguments arguments);

/* Takes the arguments of one call, parameter by parameter. */
typedef struct Matching {
    Datum callee_name;
    Arguments left;
    size_t named_count; /* how many named arguments have been taken */
} Matching;

/* The argument for the next parameter, which is called `name`, or NO_DATUM. */
Datum matching_take(Renderer *renderer, Matching *match, Datum name);
/* Fails if arguments are left, unless `allowed` has USES_VARARGS or USES_KWARGS for them. */
void matching_finish(Renderer *renderer, const Matching *match, unsigned allowed);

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
/* If `characters` is not given, white space is stripped. */
Datum str_strip(Renderer *renderer, Datum string, Datum characters, int sides);
/* A negative `limit` replaces every occurrence. */
Datum str_replace(Renderer *renderer, Datum string, Datum old, Datum replacement, int64_t limit);
Datum str_lines(Renderer *renderer, Datum string, bool keeps_ends);
Datum str_center(Renderer *renderer, Datum string, int64_t width, Datum fill);
Datum str_change_case(Renderer *renderer, Datum string, LetterCase target);
/* Splits at most `limit` times, starting at one side, and lists the parts in that order. */
Datum str_split(Renderer *renderer, Datum rest, Datum separator, int64_t limit, int side);
bool char_is_alphanumeric(int32_t code);

/* String methods that also serve as filters and tests. They take any value, as its text. */
Datum method_strip(Renderer *renderer, const Invocation *call);
Datum method_change_case(Renderer *renderer, const Invocation *call);
Datum method_has_case(Renderer *renderer, const Invocation *call);

#endif
