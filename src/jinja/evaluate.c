/* Walks a template's tree: evaluates expressions, calls macros and executes statements. */
#include "jinja/runtime.h"

typedef enum Flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

static Datum evaluate(Renderer *renderer, const Node *expression);
static Flow execute_all(Renderer *renderer, const Node *statements);
static Flow run_loop(Renderer *renderer, const Node *statement, Cell *outer, Datum iterable,
                     int64_t depth);
static Datum loop_recurse(Renderer *renderer, Datum loop, Datum iterable);

static Datum as_dict(Cell *scope) {
    return (Datum){.kind = DATUM_DICT, .owner = scope};
}

/* Makes a new scope inside `outer` the current one, and returns the previous current scope. */
static Cell *scope_open(Renderer *renderer, Cell *outer) {
    Cell *earlier = renderer->scope;
    renderer->scope = heap_new(renderer);
    renderer->scope->scope = outer;
    return earlier;
}

static void scope_set(Renderer *renderer, Datum name, Datum item) {
    dict_set(renderer, as_dict(renderer->scope), name, item);
}

static Datum scope_get(Renderer *renderer, Datum name) {
    size_t distance = 0;
    for (Cell *scope = renderer->scope; scope != NULL; scope = scope->scope) {
        const Datum found = dict_get(renderer, as_dict(scope), name);
        render_spend(renderer, ++distance % 2 == 0);
        if (found.kind != DATUM_ABSENT) {
            return found;
        }
    }
    const Builtin *global = builtin_find(builtin_globals, str_view(name));
    return global != NULL ? (Datum){.kind = DATUM_BUILTIN, .function = global}
                          : datum_undefined(name);
}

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
    const Datum scope = as_dict(renderer->scope), others = dict_new(renderer);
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

static Datum call_macro(Renderer *renderer, const Node *macro, Cell *outer, Arguments arguments) {
    Cell *earlier = scope_open(renderer, outer);
    bind_parameters(renderer, macro, arguments);
    const Datum text = execute_captured(renderer, macro->second);
    renderer->scope = earlier;
    return text;
}

static Datum call_datum(Renderer *renderer, Datum callee, Arguments arguments) {
    if (callee.kind == DATUM_MACRO) {
        return call_macro(renderer, callee.owner->definition, callee.owner->scope, arguments);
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
        expression = datum_truth(subject) ? expression->second : expression->third;
        return expression != NULL ? evaluate(renderer, expression) : datum_undefined(NO_DATUM);
    default:
        return evaluate_call(renderer, expression, subject);
    }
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
        return call_macro(renderer, expression, renderer->scope, NO_ARGUMENTS);
    case NODE_MACRO:
        return evaluate_macro(renderer, expression);
    case NODE_CALL:
        return evaluate_call(renderer, expression, evaluate_callee(renderer, expression->first));
    default:
        return evaluate_on(renderer, expression, evaluate(renderer, expression->first));
    }
}

/* Returns the expression's value, pinned against garbage collection. NULL gives NO_DATUM. */
static Datum evaluate(Renderer *renderer, const Node *expression) {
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

static void execute_assignment(Renderer *renderer, const Node *target, Datum item) {
    if (target->kind == NODE_NAME) {
        scope_set(renderer, target->constant, item);
    } else if (target->kind == NODE_TUPLE) {
        const Datum items = datum_items(renderer, item);
        size_t count = 0, i = 0;
        for (const Node *part = target->first; part != NULL; part = part->next) {
            count++;
        }
        if (count != items.length) {
            render_fail(renderer, "%u values cannot be unpacked into %zu names", items.length,
                        count);
        }
        for (const Node *part = target->first; part != NULL; part = part->next) {
            execute_assignment(renderer, part, list_at(items, i++));
        }
    } else {
        const Datum holder = evaluate(renderer, target->first);
        if (holder.kind != DATUM_NAMESPACE) {
            datum_reject(renderer, holder, "is no namespace, so its attributes cannot be set");
        }
        dict_set(renderer, holder, target->constant, item);
    }
}

static Flow execute_if(Renderer *renderer, const Node *branch) {
    while (!datum_truth(evaluate(renderer, branch->first))) {
        if (branch->next_branch == NULL) {
            return execute_all(renderer, branch->third);
        }
        branch = branch->next_branch;
    }
    return execute_all(renderer, branch->second);
}

/* Runs a `with` block. The values that it assigns are evaluated in the enclosing scope. */
static Flow execute_with(Renderer *renderer, const Node *with) {
    Cell *outer = scope_open(renderer, renderer->scope), *inner = renderer->scope;
    for (const Node *set = with->first; set != NULL; set = set->next) {
        renderer->scope = outer;
        const Datum item = evaluate(renderer, set->second);
        renderer->scope = inner;
        execute_assignment(renderer, set->first, item);
    }
    const Flow ending = execute_all(renderer, with->second);
    renderer->scope = outer;
    return ending;
}

static Flow execute(Renderer *renderer, const Node *statement) {
    switch (statement->kind) {
    case NODE_CONSTANT:
        str_append(renderer, renderer->output, statement->constant);
        return FLOW_ON;
    case NODE_PRINT:
        str_append(renderer, renderer->output,
                   datum_str(renderer, evaluate(renderer, statement->first)));
        return FLOW_ON;
    case NODE_SET:
        execute_assignment(renderer, statement->first, evaluate(renderer, statement->second));
        return FLOW_ON;
    case NODE_IF:
        return execute_if(renderer, statement);
    case NODE_FOR:
        return run_loop(renderer, statement, renderer->scope, evaluate(renderer, statement->second),
                        1);
    case NODE_WITH:
        return execute_with(renderer, statement);
    default:
        return statement->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static Flow execute_all(Renderer *renderer, const Node *statements) {
    const size_t height = heap_height(renderer);
    Flow ending = FLOW_ON;
    render_enter(renderer);
    for (const Node *next = statements; next != NULL && ending == FLOW_ON; next = next->next) {
        renderer->line = next->line;
        ending = execute(renderer, next);
        heap_unpin(renderer, height);
    }
    render_leave(renderer);
    return ending;
}

/* Redirects the renderer's output to the empty string `text`. Returns the previous destination. */
static Datum *output_redirect(Renderer *renderer, Datum *text) {
    Datum *earlier = renderer->output;
    /* Allocate the storage of `text` now: if a statement did, it could be collected afterwards. */
    str_append_text(renderer, text, "");
    renderer->output = text;
    return earlier;
}

Datum execute_captured(Renderer *renderer, const Node *statements) {
    Datum text = EMPTY_STRING;
    Datum *earlier = output_redirect(renderer, &text);
    (void)execute_all(renderer, statements);
    renderer->output = earlier;
    return text;
}

/* ---- For loops, and their variable `loop` ---- */

/* A running for loop. The index of its current item is kept separately, in Cell.cursor. */
typedef struct LoopState {
    Datum unseen;   /* items not yet tested by the `if` of `for x in items if ...` */
    Datum accepted; /* items that passed that test, or all items if there is no `if` */
    Datum depth;
    Datum last_changed;
} LoopState;

static LoopState *state_of(Datum loop) {
    return loop.owner->contents.data;
}

/* Whether the loop has an item at `index`. As in Jinja, the `if` of `for x in items if ...` is
 * evaluated as late as possible, since the body may change a namespace that the `if` reads. */
static bool has_item(Renderer *renderer, Datum loop, size_t index) {
    LoopState *state = state_of(loop);
    const Node *statement = loop.owner->definition;
    while (state->accepted.length <= index && state->unseen.length > 0) {
        const size_t height = heap_height(renderer);
        const Datum item = list_at(state->unseen, 0);
        state->unseen = list_slice(state->unseen, 1, state->unseen.length);
        Cell *earlier = scope_open(renderer, loop.owner->scope);
        execute_assignment(renderer, statement->first, item);
        if (datum_truth(evaluate(renderer, statement->fourth))) {
            list_append(renderer, &state->accepted, item);
        }
        renderer->scope = earlier;
        heap_unpin(renderer, height);
    }
    return index < state->accepted.length;
}

static Flow run_loop(Renderer *renderer, const Node *statement, Cell *outer, Datum iterable,
                     int64_t depth) {
    const Datum items = datum_items(renderer, iterable);
    const Datum loop = {.kind = DATUM_LOOP, .owner = heap_new(renderer)};
    const bool has_condition = statement->fourth != NULL;
    const LoopState state = {has_condition ? items : EMPTY_LIST, has_condition ? EMPTY_LIST : items,
                             datum_integer(depth), NO_DATUM};
    *(LoopState *)heap_extend(renderer, &loop.owner->contents, sizeof state) = state;
    loop.owner->definition = statement;
    loop.owner->scope = outer;
    Cell *earlier = scope_open(renderer, outer);
    const size_t height = heap_height(renderer);
    bool finished_one = false;
    Flow ending = FLOW_ON;
    for (uint32_t i = 0; ending != FLOW_BREAK && has_item(renderer, loop, i); i++) {
        loop.owner->cursor = i;
        renderer->scope->contents.size = 0;
        renderer->line = statement->line;
        scope_set(renderer, str_of("loop"), loop);
        execute_assignment(renderer, statement->first, list_at(state_of(loop)->accepted, i));
        ending = execute_all(renderer, statement->third->first);
        finished_one |= ending == FLOW_ON;
        heap_unpin(renderer, height);
    }
    renderer->scope->contents.size = 0;
    ending = finished_one ? FLOW_ON : execute_all(renderer, statement->third->second);
    renderer->scope = earlier;
    return ending;
}

/* Runs a recursive loop over `iterable` for the call `loop(iterable)`, and returns its output. */
static Datum loop_recurse(Renderer *renderer, Datum loop, Datum iterable) {
    if (!loop.owner->definition->is_recursive) {
        render_fail(renderer, "only a loop that is marked 'recursive' can be called");
    }
    Datum text = EMPTY_STRING;
    Datum *earlier = output_redirect(renderer, &text);
    (void)run_loop(renderer, loop.owner->definition, loop.owner->scope, iterable,
                   state_of(loop)->depth.integer + 1);
    renderer->output = earlier;
    return text;
}

Datum loop_attribute(Renderer *renderer, Datum loop, Datum name) {
    const LoopState *state = state_of(loop);
    const uint32_t index = loop.owner->cursor;
    if (str_is(name, "index") || str_is(name, "index0")) {
        return datum_integer(index + str_is(name, "index"));
    }
    if (str_is(name, "first") || str_is(name, "last")) {
        return datum_bool(str_is(name, "first") ? index == 0
                                                : !has_item(renderer, loop, index + 1));
    }
    if (str_is(name, "previtem") || str_is(name, "nextitem")) {
        const int64_t other = (int64_t)index + (str_is(name, "nextitem") ? 1 : -1);
        return other >= 0 && has_item(renderer, loop, (size_t)other)
                   ? list_at(state->accepted, (size_t)other)
                   : NO_DATUM;
    }
    if (str_is(name, "depth") || str_is(name, "depth0")) {
        return datum_integer(state->depth.integer - str_is(name, "depth0"));
    }
    if (str_is(name, "length") || str_is(name, "revindex") || str_is(name, "revindex0")) {
        (void)has_item(renderer, loop, SIZE_MAX);
        const int64_t passed = str_is(name, "length") ? 0 : index + str_is(name, "revindex0");
        return datum_integer(state->accepted.length - passed);
    }
    return NO_DATUM;
}

static Datum loop_cycle(Renderer *renderer, const Invocation *call) {
    const Datum choices = call->rest.positional;
    if (choices.length == 0) {
        render_fail(renderer, "loop.cycle needs items");
    }
    return list_at(choices, call->self.owner->cursor % choices.length);
}

static Datum loop_changed(Renderer *renderer, const Invocation *call) {
    Datum *last = &state_of(call->self)->last_changed;
    const bool changed = !datum_equals(renderer, *last, call->rest.positional);
    *last = call->rest.positional;
    return datum_bool(changed);
}

const Builtin loop_methods[] = {
    {"cycle", loop_cycle, "*", 0},
    {"changed", loop_changed, "*", 0},
    {0},
};
