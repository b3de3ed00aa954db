/* Executes statements, and keeps the scopes of variables. */
#include "jinja/runtime.h"

typedef enum Flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

static Datum as_dict(Cell *scope) {
    return (Datum){.kind = DATUM_DICT, .owner = scope};
}

Cell *scope_open(Renderer *renderer, Cell *outer) {
    Cell *earlier = renderer->scope;
    renderer->scope = heap_new(renderer);
    renderer->scope->scope = outer;
    return earlier;
}

void scope_set(Renderer *renderer, Datum name, Datum item) {
    dict_set(renderer, as_dict(renderer->scope), name, item);
}

Datum scope_get(Renderer *renderer, Datum name) {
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

static void execute_assignment(Renderer *renderer, const Node *target, Datum item);

static void unpack(Renderer *renderer, const Node *targets, Datum items) {
    size_t count = 0;
    for (const Node *target = targets; target != NULL; target = target->next) {
        count++;
    }
    if (count != items.length) {
        render_fail(renderer, "%u values cannot be unpacked into %zu names", items.length, count);
    }
    for (size_t i = 0; targets != NULL; targets = targets->next) {
        execute_assignment(renderer, targets, list_at(items, i++));
    }
}

static void execute_assignment(Renderer *renderer, const Node *target, Datum item) {
    if (target->kind == NODE_NAME) {
        scope_set(renderer, target->constant, item);
    } else if (target->kind == NODE_TUPLE) {
        unpack(renderer, target->first, datum_items(renderer, item));
    } else {
        const Datum holder = evaluate(renderer, target->first);
        if (holder.kind != DATUM_NAMESPACE) {
            datum_reject(renderer, holder, "is no namespace, so its attributes cannot be set");
        }
        dict_set(renderer, holder, target->constant, item);
    }
}

static Flow execute_all(Renderer *renderer, const Node *statements);
static Flow loop_execute(Renderer *renderer, const Node *statement);

static Flow execute_if(Renderer *renderer, const Node *branch) {
    while (!datum_truth(evaluate(renderer, branch->first))) {
        if (branch->next_branch == NULL) {
            return execute_all(renderer, branch->third);
        }
        branch = branch->next_branch;
    }
    return execute_all(renderer, branch->second);
}

/* The assigned expressions are evaluated in the outer scope. */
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
        return loop_execute(renderer, statement);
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

/* Sends output to the empty string `text`, and returns where it went before. */
static Datum *output_redirect(Renderer *renderer, Datum *text) {
    Datum *earlier = renderer->output;
    /* Allocate its cell now, so that the statements cannot unpin it. */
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

/* The contents of a loop's cell. The cell's `cursor` is the index of the current item. */
typedef struct LoopState {
    Datum unseen;   /* items not yet tested by the loop's condition */
    Datum accepted; /* items that passed the condition */
    Datum depth;
    Datum last_changed;
} LoopState;

static LoopState *state_of(Datum loop) {
    return loop.owner->contents.data;
}

/* Whether the loop has an item at `index`. As in Jinja, the condition is evaluated as late as
 * possible, since the body may change a namespace that it reads. */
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

static Flow run_loop(Renderer *renderer, const Node *statement, Cell *outer, Datum items,
                     int64_t depth) {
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

static Flow loop_execute(Renderer *renderer, const Node *statement) {
    const Datum items = datum_items(renderer, evaluate(renderer, statement->second));
    return run_loop(renderer, statement, renderer->scope, items, 1);
}

Datum loop_recurse(Renderer *renderer, Datum loop, Datum items) {
    if (!loop.owner->definition->is_recursive) {
        render_fail(renderer, "only a loop that is marked 'recursive' can be called");
    }
    Datum text = EMPTY_STRING;
    Datum *earlier = output_redirect(renderer, &text);
    (void)run_loop(renderer, loop.owner->definition, loop.owner->scope,
                   datum_items(renderer, items), state_of(loop)->depth.integer + 1);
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
