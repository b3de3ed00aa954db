/* Finds builtins by name, and matches a call's arguments to the callee's parameters. */
#include <string.h>

#include "jinja/runtime.h"

const Builtin *builtin_find(const Builtin *table, TextView name) {
    for (const Builtin *row = table; name.length > 0 && row->name != NULL; row++) {
        if (row->name[0] == name.data[0] && text_equals(text_of(row->name), name)) {
            return row;
        }
    }
    return NULL;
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

Datum matching_take(Renderer *renderer, Matching *match, Datum name) {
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

void matching_finish(Renderer *renderer, const Matching *match, unsigned allowed) {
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
        call.args[i] = matching_take(renderer, &match, name);
        at += name.length;
        if (call.args[i].kind == DATUM_ABSENT && *at != '?') {
            render_fail(renderer, "'%s' needs its argument '%.*s'", function->name, SHOWN(name));
        }
        at += strspn(at, "? ");
    }
    matching_finish(renderer, &match, *at == '*' ? USES_VARARGS | USES_KWARGS : 0);
    call.rest = match.left;
    render_enter(renderer);
    const Datum result = function->call(renderer, &call);
    render_leave(renderer);
    return heap_pin(renderer, result);
}
