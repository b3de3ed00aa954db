/* The evaluator of a template's tree, and the builtins that a template can call. */
#ifndef SNUG_JINJA_RUNTIME_H
#define SNUG_JINJA_RUNTIME_H

#include "jinja/parse/syntax.h"

/* ---- evaluate.c ---- */

/* Executes the statements, and returns their output as a string. */
Datum execute_captured(Renderer *renderer, const Node *statements);
/* Returns an attribute of a for loop's `loop` variable, such as loop.index, or NO_DATUM. */
Datum loop_attribute(Renderer *renderer, Datum loop, Datum name);

/* ---- access.c ---- */

/* Looks up `item.name` without falling back on `item[name]`. Returns NO_DATUM if absent. */
Datum access_own_attribute(Renderer *renderer, Datum item, Datum name);
/* Looks up `item.name` for a call. It also finds methods that change `item`, like list.append. */
Datum access_callee(Renderer *renderer, Datum item, Datum name);
/* The next two evaluate `item.name` and `item[key]`. As in Jinja, each falls back on the other. */
Datum access_attribute(Renderer *renderer, Datum item, Datum name);
Datum access_item(Renderer *renderer, Datum item, Datum key);
/* Python's len(), or -1 if `item` has no length. Also accepts a for loop's `loop` variable. */
int64_t access_length(Renderer *renderer, Datum item);

/* ---- builtins/ ---- */

#define MAX_PARAMETERS 4

typedef struct Arguments {
    Datum positional, named; /* `positional` is a list, and `named` is a dict */
} Arguments;
#define NO_ARGUMENTS ((Arguments){EMPTY_LIST, {.kind = DATUM_DICT}})

typedef struct Invocation {
    Datum self;                 /* the value filtered or tested, or the method's object */
    Datum args[MAX_PARAMETERS]; /* one for each parameter; NO_DATUM if it was not passed */
    Arguments rest;
    int variant;
} Invocation;

/* A filter, test, method or global function. Tables of them end in a row of zeros. */
typedef struct Builtin {
    const char *name;
    Datum (*call)(Renderer *renderer, const Invocation *call);
    /* Parameter names, separated by spaces. '?' marks an optional one; '*' takes any others. */
    const char *parameters;
    int variant; /* passed to `call`, to tell apart the builtins that share that function */
} Builtin;

extern const Builtin builtin_tests[], builtin_globals[], value_filters[];
extern const Builtin string_methods[], format_methods[], list_methods[], dict_methods[],
    loop_methods[], cycler_methods[];
extern const Builtin list_mutators[], dict_mutators[]; /* methods that change their object */

/* Both return NULL if there is no such builtin. */
const Builtin *builtin_find(const Builtin *table, TextView name);
const Builtin *builtin_find_filter(TextView name);
/* Returns `function`. If that is NULL, fails because no filter or test is called `name`. */
const Builtin *builtin_need(Renderer *renderer, const Builtin *function, Datum name);
Datum builtin_bind(Renderer *renderer, const Builtin *method, Datum self);
Datum builtin_call(Renderer *renderer, const Builtin *function, Datum self, Arguments arguments);

/* The state of matching one call's arguments to the callee's parameters, in order. */
typedef struct Matching {
    Datum callee_name;
    Arguments left;
    size_t named_count; /* how many named arguments have been taken */
} Matching;

/* Takes the argument for the next parameter, `name`. Returns NO_DATUM if none was passed. */
Datum matching_take(Renderer *renderer, Matching *match, Datum name);
/* Fails on unused arguments, unless `allowed` permits their kind: USES_VARARGS or USES_KWARGS. */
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

/* Updates `dict` from the arguments of a call, as Python's dict.update does. */
void dict_update_from(Renderer *renderer, Datum dict, Arguments arguments);
/* If `characters` is not given, white space is stripped. */
Datum str_strip(Renderer *renderer, Datum string, Datum characters, int sides);
/* A negative `limit` replaces every occurrence. */
Datum str_replace(Renderer *renderer, Datum string, Datum old, Datum replacement, int64_t limit);
Datum str_lines(Renderer *renderer, Datum string, bool keeps_ends);
Datum str_center(Renderer *renderer, Datum string, int64_t width, Datum fill);
Datum str_change_case(Renderer *renderer, Datum string, LetterCase target);
/* Splits at most `limit` times (negative: no limit). The part nearest to `side` comes first. */
Datum str_split(Renderer *renderer, Datum rest, Datum separator, int64_t limit, int side);
bool char_is_alphanumeric(int32_t code);

/* The next three also serve as filters or tests, so they convert `call->self` with str(). */
Datum method_strip(Renderer *renderer, const Invocation *call);
Datum method_change_case(Renderer *renderer, const Invocation *call);
Datum method_has_case(Renderer *renderer, const Invocation *call);

#endif
