/* Expressions. */
#include "jinja/runtime.h"

static datum evaluate_list(rendering *run, const node *expression) {
    datum list = {.kind = expression->kind == NODE_LIST ? DATUM_LIST : DATUM_TUPLE};
    for (const node *item = expression->first; item != NULL; item = item->next) {
        list_append(run, &list, evaluate(run, item));
    }
    return list;
}

static datum evaluate_dict(rendering *run, const node *expression) {
    const datum dict = dict_new(run);
    for (const node *entry = expression->first; entry != NULL; entry = entry->next->next) {
        const datum key = evaluate(run, entry);
        dict_set(run, dict, key, evaluate(run, entry->next));
    }
    return dict;
}

static void add_keyword(rendering *run, arguments *given, datum name, datum item) {
    if (given->named.owner == NULL) {
        given->named = dict_new(run);
    }
    dict_set(run, given->named, datum_need_string(run, name), item);
}

static void add_keywords(rendering *run, arguments *given, datum dict) {
    if (dict.kind != DATUM_DICT) {
        datum_reject(run, dict, "cannot follow **");
    }
    for (size_t i = 0; i < dict_size(dict); i++) {
        add_keyword(run, given, dict_key(dict, i), dict_value(dict, i));
    }
}

static arguments evaluate_arguments(rendering *run, const node *first) {
    arguments given = NO_ARGUMENTS;
    for (const node *argument = first; argument != NULL; argument = argument->next) {
        if (argument->kind == NODE_KEYWORD) {
            add_keyword(run, &given, argument->constant, evaluate(run, argument->first));
        } else if (argument->kind == NODE_SPREAD_KEYWORDS) {
            add_keywords(run, &given, evaluate(run, argument->first));
        } else if (argument->kind == NODE_SPREAD) {
            list_extend(run, &given.positional, datum_items(run, evaluate(run, argument->first)));
        } else {
            list_append(run, &given.positional, evaluate(run, argument));
        }
    }
    return given;
}

static datum evaluate_call(rendering *run, const node *call, datum subject) {
    arguments given = evaluate_arguments(run, call->second);
    if (call->third != NULL) {
        add_keyword(run, &given, str_of("caller"), evaluate(run, call->third));
    }
    run->line = call->line;
    if (call->kind == NODE_CALL) {
        return call_datum(run, subject, given);
    }
    return builtin_call(run, builtin_need(run, call->function, call->constant), subject, given);
}

static datum evaluate_callee(rendering *run, const node *callee) {
    if (callee->kind != NODE_ATTRIBUTE) {
        return evaluate(run, callee);
    }
    const datum subject = evaluate(run, callee->first);
    run->line = callee->line;
    return access_callee(run, subject, callee->constant);
}

static datum evaluate_operator(rendering *run, const node *expression, datum left, datum *right) {
    *right = evaluate(run, expression->second);
    run->line = expression->line;
    return operator_apply(run, expression->operation, left, *right);
}

static datum evaluate_comparisons(rendering *run, const node *first, datum left) {
    bool holds = true;
    for (const node *comparison = first; holds && comparison; comparison = comparison->next) {
        holds = evaluate_operator(run, comparison, left, &left).integer != 0;
    }
    return datum_bool(holds);
}

static datum evaluate_slice(rendering *run, const node *slice, datum subject) {
    const datum start = evaluate(run, slice->second);
    const datum stop = evaluate(run, slice->third);
    return access_slice(run, subject, start, stop, evaluate(run, slice->fourth));
}

static datum evaluate_choice(rendering *run, const node *choice, datum condition) {
    const node *chosen = datum_truth(condition) ? choice->second : choice->third;
    return chosen != NULL ? evaluate(run, chosen) : datum_undefined(NO_DATUM);
}

/* The kinds that start from the value of their `first`. */
static datum evaluate_on(rendering *run, const node *expression, datum subject) {
    run->line = expression->line;
    switch (expression->kind) {
    case NODE_ATTRIBUTE:
        return access_attribute(run, subject, expression->constant);
    case NODE_ITEM:
        return access_item(run, subject, evaluate(run, expression->second));
    case NODE_SLICE:
        return evaluate_slice(run, expression, subject);
    case NODE_NOT:
        return datum_bool(!datum_truth(subject));
    case NODE_NEGATIVE:
        return operator_negate(run, subject);
    case NODE_POSITIVE:
        return datum_is_whole(subject) ? datum_integer(subject.integer)
                                       : datum_real(datum_need_real(run, subject));
    case NODE_AND:
        return datum_truth(subject) ? evaluate(run, expression->second) : subject;
    case NODE_OR:
        return datum_truth(subject) ? subject : evaluate(run, expression->second);
    case NODE_BINARY:
        return evaluate_operator(run, expression, subject, &subject);
    case NODE_COMPARE:
        return evaluate_comparisons(run, expression->second, subject);
    case NODE_CHOICE:
        return evaluate_choice(run, expression, subject);
    default:
        return evaluate_call(run, expression, subject);
    }
}

static datum evaluate_capture(rendering *run, const node *capture) {
    cell *outer = scope_open(run, run->scope);
    const datum text = execute_captured(run, capture->first);
    run->scope = outer;
    return text;
}

static datum evaluate_macro(rendering *run, const node *definition) {
    cell *closure = heap_new(run);
    closure->definition = definition;
    closure->scope = run->scope;
    return (datum){.kind = DATUM_MACRO, .owner = closure};
}

static datum evaluate_kind(rendering *run, const node *expression) {
    switch (expression->kind) {
    case NODE_CONSTANT:
        return expression->constant;
    case NODE_NAME:
        return scope_get(run, expression->constant);
    case NODE_LIST:
    case NODE_TUPLE:
        return evaluate_list(run, expression);
    case NODE_DICT:
        return evaluate_dict(run, expression);
    case NODE_CAPTURE:
        return evaluate_capture(run, expression);
    case NODE_MACRO:
        return evaluate_macro(run, expression);
    case NODE_CALL:
        return evaluate_call(run, expression, evaluate_callee(run, expression->first));
    default:
        return evaluate_on(run, expression, evaluate(run, expression->first));
    }
}

datum evaluate(rendering *run, const node *expression) {
    if (expression == NULL) {
        return NO_DATUM;
    }
    const size_t height = heap_height(run);
    render_enter(run);
    datum result = evaluate_kind(run, expression);
    if (result.kind == DATUM_LIST) {
        result = list_box(run, heap_pin(run, result));
    }
    render_leave(run);
    heap_unpin(run, height);
    return heap_pin(run, result);
}
