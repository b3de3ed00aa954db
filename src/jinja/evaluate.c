/* Evaluates expressions, and calls macros. */
#include "jinja/runtime.h"

static Datum evaluate_list(Renderer *renderer, const Node *expression) {
    Datum list = {.kind = expression->kind == NODE_LIST ? DATUM_LIST : DATUM_TUPLE};
    for (const Node *item = expression->first; item != NULL; item = item->next) {
        list_append(renderer, &list, evaluate(renderer, item));
    }
    return list;
}

static Datum evaluate_dict(Renderer *renderer, const Node *expression) {
    const Datum dict = dict_new(renderer);
    for (const Node *entry = expression->first; entry != NULL; entry = entry->next->next) {
        const Datum key = evaluate(renderer, entry);
        dict_set(renderer, dict, key, evaluate(renderer, entry->next));
    }
    return dict;
}

static void add_keyword(Renderer *renderer, Arguments *arguments, Datum name, Datum item) {
    if (arguments->named.owner == NULL) {
        arguments->named = dict_new(renderer);
    }
    dict_set(renderer, arguments->named, datum_need_string(renderer, name), item);
}

static void add_keywords(Renderer *renderer, Arguments *arguments, Datum dict) {
    if (dict.kind != DATUM_DICT) {
        datum_reject(renderer, dict, "cannot follow **");
    }
    for (size_t i = 0; i < dict_size(dict); i++) {
        add_keyword(renderer, arguments, dict_key(dict, i), dict_value(dict, i));
    }
}

static Arguments evaluate_arguments(Renderer *renderer, const Node *first) {
    Arguments arguments = NO_ARGUMENTS;
    for (const Node *argument = first; argument != NULL; argument = argument->next) {
        if (argument->kind == NODE_KEYWORD) {
            add_keyword(renderer, &arguments, argument->constant,
                        evaluate(renderer, argument->first));
        } else if (argument->kind == NODE_SPREAD_KEYWORDS) {
            add_keywords(renderer, &arguments, evaluate(renderer, argument->first));
        } else if (argument->kind == NODE_SPREAD) {
            list_extend(renderer, &arguments.positional,
                        datum_items(renderer, evaluate(renderer, argument->first)));
        } else {
            list_append(renderer, &arguments.positional, evaluate(renderer, argument));
        }
    }
    return arguments;
}

/* Returns the keyword arguments that no parameter of the macro took, which become its `kwargs`. */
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
        Datum item = matching_take(renderer, &match, parameter->constant);
        if (item.kind == DATUM_ABSENT) {
            item = parameter->first != NULL ? evaluate(renderer, parameter->first)
                                            : datum_undefined(parameter->constant);
        }
        scope_set(renderer, parameter->constant, item);
    }
    if (macro->uses & USES_CALLER) {
        const Datum name = str_of("caller"), caller = dict_get(renderer, arguments.named, name);
        match.named_count += caller.kind != DATUM_ABSENT;
        scope_set(renderer, name, datum_or(caller, datum_undefined(name)));
    }
    matching_finish(renderer, &match, macro->uses);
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

static Datum call_datum(Renderer *renderer, Datum callee, Arguments arguments) {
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

static Datum evaluate_call(Renderer *renderer, const Node *call, Datum subject) {
    Arguments arguments = evaluate_arguments(renderer, call->second);
    if (call->third != NULL) {
        add_keyword(renderer, &arguments, str_of("caller"), evaluate(renderer, call->third));
    }
    renderer->line = call->line;
    if (call->kind == NODE_CALL) {
        return call_datum(renderer, subject, arguments);
    }
    return builtin_call(renderer, builtin_need(renderer, call->function, call->constant), subject,
                        arguments);
}

static Datum evaluate_callee(Renderer *renderer, const Node *callee) {
    if (callee->kind != NODE_ATTRIBUTE) {
        return evaluate(renderer, callee);
    }
    const Datum subject = evaluate(renderer, callee->first);
    renderer->line = callee->line;
    return access_callee(renderer, subject, callee->constant);
}

static Datum evaluate_operator(Renderer *renderer, const Node *expression, Datum left,
                               Datum *right) {
    *right = evaluate(renderer, expression->second);
    renderer->line = expression->line;
    return operator_apply(renderer, expression->operation, left, *right);
}

static Datum evaluate_comparisons(Renderer *renderer, const Node *first, Datum left) {
    bool holds = true;
    for (const Node *comparison = first; holds && comparison; comparison = comparison->next) {
        holds = evaluate_operator(renderer, comparison, left, &left).integer != 0;
    }
    return datum_bool(holds);
}

static Datum evaluate_slice(Renderer *renderer, const Node *slice, Datum subject) {
    const Datum start = evaluate(renderer, slice->second);
    const Datum stop = evaluate(renderer, slice->third);
    return operator_slice(renderer, subject, start, stop, evaluate(renderer, slice->fourth));
}

static Datum evaluate_choice(Renderer *renderer, const Node *choice, Datum condition) {
    const Node *chosen = datum_truth(condition) ? choice->second : choice->third;
    return chosen != NULL ? evaluate(renderer, chosen) : datum_undefined(NO_DATUM);
}

/* Evaluates a node whose `first` child has already been evaluated to `subject`. */
static Datum evaluate_on(Renderer *renderer, const Node *expression, Datum subject) {
    renderer->line = expression->line;
    switch (expression->kind) {
    case NODE_ATTRIBUTE:
        return access_attribute(renderer, subject, expression->constant);
    case NODE_ITEM:
        return access_item(renderer, subject, evaluate(renderer, expression->second));
    case NODE_SLICE:
        return evaluate_slice(renderer, expression, subject);
    case NODE_NOT:
        return datum_bool(!datum_truth(subject));
    case NODE_NEGATIVE:
        return operator_negate(renderer, subject);
    case NODE_POSITIVE:
        return datum_is_whole(subject) ? datum_integer(subject.integer)
                                       : datum_real(datum_need_real(renderer, subject));
    case NODE_AND:
        return datum_truth(subject) ? evaluate(renderer, expression->second) : subject;
    case NODE_OR:
        return datum_truth(subject) ? subject : evaluate(renderer, expression->second);
    case NODE_BINARY:
        return evaluate_operator(renderer, expression, subject, &subject);
    case NODE_COMPARE:
        return evaluate_comparisons(renderer, expression->second, subject);
    case NODE_CHOICE:
        return evaluate_choice(renderer, expression, subject);
    default:
        return evaluate_call(renderer, expression, subject);
    }
}

static Datum evaluate_capture(Renderer *renderer, const Node *capture) {
    Cell *outer = scope_open(renderer, renderer->scope);
    const Datum text = execute_captured(renderer, capture->first);
    renderer->scope = outer;
    return text;
}

static Datum evaluate_macro(Renderer *renderer, const Node *definition) {
    Cell *closure = heap_new(renderer);
    closure->definition = definition;
    closure->scope = renderer->scope;
    return (Datum){.kind = DATUM_MACRO, .owner = closure};
}

static Datum evaluate_kind(Renderer *renderer, const Node *expression) {
    switch (expression->kind) {
    case NODE_CONSTANT:
        return expression->constant;
    case NODE_NAME:
        return scope_get(renderer, expression->constant);
    case NODE_LIST:
    case NODE_TUPLE:
        return evaluate_list(renderer, expression);
    case NODE_DICT:
        return evaluate_dict(renderer, expression);
    case NODE_CAPTURE:
        return evaluate_capture(renderer, expression);
    case NODE_MACRO:
        return evaluate_macro(renderer, expression);
    case NODE_CALL:
        return evaluate_call(renderer, expression, evaluate_callee(renderer, expression->first));
    default:
        return evaluate_on(renderer, expression, evaluate(renderer, expression->first));
    }
}

Datum evaluate(Renderer *renderer, const Node *expression) {
    if (expression == NULL) {
        return NO_DATUM;
    }
    const size_t height = heap_height(renderer);
    render_enter(renderer);
    Datum result = evaluate_kind(renderer, expression);
    if (result.kind == DATUM_LIST) {
        result = list_box(renderer, heap_pin(renderer, result));
    }
    render_leave(renderer);
    heap_unpin(renderer, height);
    return heap_pin(renderer, result);
}
