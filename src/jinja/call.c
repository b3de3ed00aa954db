/* Matches arguments to the parameters of builtins and macros. */
#include "jinja/runtime.h"

#include <string.h>

const Builtin *builtin_find(const Builtin *table, TextView name) {
    for (const Builtin *row = table; name.length > 0 && row->name != NULL; row++) {
        if (row->name[0] == name.data[0] && text_equals(text_of(row->name), name)) {
            return row;
        }
    }
    return NULL;
}

const Builtin *builtin_find_filter(TextView name) {
    const Builtin *const tables[] = {text_filters, list_filters, value_filters};
    const Builtin *found = NULL;
    for (size_t i = 0; found == NULL && i < COUNT_OF(tables); i++) {
        found = builtin_find(tables[i], name);
    }
    return found;
}

const Builtin *builtin_need(Renderer *renderer, const Builtin *function, Datum name) {
    if (function == NULL) {
        render_fail(renderer, "there is no filter or test named '%.*s'", SHOWN(name));
    }
    return function;
}

Datum builtin_bind(Renderer *renderer, const Builtin *method, Datum self) {
    Datum holder = EMPTY_LIST;
    list_append(renderer, &holder, self);
    return (Datum){.kind = DATUM_BUILTIN, .owner = holder.owner, .function = method};
}

/* Hands out the arguments of one call, parameter by parameter. */
typedef struct Matching {
    Datum callee_name;
    Arguments left;
    size_t named_count; /* of those handed out */
} Matching;

static Datum take_argument(Renderer *renderer, Matching *match, Datum name) {
    const Datum named = dict_get(renderer, match->left.named, name);
    const Datum positional = match->left.positional;
    match->named_count += named.kind != DATUM_ABSENT;
    if (positional.length == 0) {
        return named;
    }
    if (named.kind != DATUM_ABSENT) {
        render_fail(renderer, "'%.*s' is given '%.*s' twice", SHOWN(match->callee_name),
                    SHOWN(name));
    }
    match->left.positional = list_slice(positional, 1, positional.length);
    return list_at(positional, 0);
}

static void check_rest(Renderer *renderer, const Matching *match, unsigned allowed) {
    if (match->left.positional.length > 0 && !(allowed & USES_VARARGS)) {
        render_fail(renderer, "'%.*s' is given too many arguments", SHOWN(match->callee_name));
    }
    if (match->named_count < dict_size(match->left.named) && !(allowed & USES_KWARGS)) {
        render_fail(renderer, "'%.*s' is given a keyword that it does not take",
                    SHOWN(match->callee_name));
    }
}

Datum builtin_call(Renderer *renderer, const Builtin *function, Datum self, Arguments arguments) {
    Invocation call = {.self = self, .variant = function->variant};
    Matching match = {str_of(function->name), arguments, 0};
    const char *at = function->parameters;
    for (size_t i = 0; *at != '\0' && *at != '*'; i++) {
        const Datum name = str_borrow((TextView){at, strcspn(at, "? ")}, 0);
        call.given[i] = take_argument(renderer, &match, name);
        at += name.length;
        if (call.given[i].kind == DATUM_ABSENT && *at != '?') {
            render_fail(renderer, "'%s' needs its argument '%.*s'", function->name, SHOWN(name));
        }
        at += strspn(at, "? ");
    }
    check_rest(renderer, &match, *at == '*' ? USES_VARARGS | USES_KWARGS : 0);
    call.rest = match.left;
    render_enter(renderer);
    const Datum result = function->call(renderer, &call);
    render_leave(renderer);
    return heap_pin(renderer, result);
}

/* The keywords that the macro's scope has no variable for. */
static Datum other_keywords(Renderer *renderer, Datum named) {
    const Datum scope = {.kind = DATUM_DICT, .owner = renderer->scope}, others = dict_new(renderer);
    for (size_t i = 0; i < dict_size(named); i++) {
        if (dict_get(renderer, scope, dict_key(named, i)).kind == DATUM_ABSENT) {
            dict_set(renderer, others, dict_key(named, i), dict_value(named, i));
        }
    }
    return others;
}

static void bind_parameters(Renderer *renderer, const Node *macro, Arguments arguments) {
    Matching match = {macro->constant, arguments, 0};
    for (const Node *parameter = macro->first; parameter != NULL; parameter = parameter->next) {
        Datum item = take_argument(renderer, &match, parameter->constant);
        if (item.kind == DATUM_ABSENT) {
            item = parameter->first != NULL ? evaluate(renderer, parameter->first)
                                            : datum_undefined(parameter->constant);
        }
        scope_set(renderer, parameter->constant, item);
    }
    if (macro->uses & USES_CALLER) {
        const Datum name = str_of("caller"), caller = dict_get(renderer, arguments.named, name);
        match.named_count += caller.kind != DATUM_ABSENT;
        scope_set(renderer, name, caller.kind != DATUM_ABSENT ? caller : datum_undefined(name));
    }
    check_rest(renderer, &match, macro->uses);
    if (macro->uses & USES_KWARGS) {
        scope_set(renderer, str_of("kwargs"), other_keywords(renderer, arguments.named));
    }
    if (macro->uses & USES_VARARGS) {
        scope_set(renderer, str_of("varargs"), datum_as(match.left.positional, DATUM_TUPLE));
    }
}

static Datum call_macro(Renderer *renderer, const Cell *closure, Arguments arguments) {
    Cell *earlier = scope_open(renderer, closure->scope);
    bind_parameters(renderer, closure->definition, arguments);
    const Datum text = execute_captured(renderer, closure->definition->second);
    renderer->scope = earlier;
    return text;
}

Datum call_datum(Renderer *renderer, Datum callee, Arguments arguments) {
    if (callee.kind == DATUM_MACRO) {
        return call_macro(renderer, callee.owner, arguments);
    }
    if (callee.kind == DATUM_BUILTIN) {
        const Datum *self = callee.owner != NULL ? callee.owner->contents.data : &NO_DATUM;
        return builtin_call(renderer, callee.function, *self, arguments);
    }
    if (callee.kind == DATUM_LOOP && arguments.positional.length == 1) {
        return loop_recurse(renderer, callee, list_at(arguments.positional, 0));
    }
    datum_reject(renderer, callee, "cannot be called");
}
