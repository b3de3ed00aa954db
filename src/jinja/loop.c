/* For loops, and their variable `loop`. */
#include "jinja/runtime.h"

/* What a loop's cell holds. Its cursor is the index of the present item. */
typedef struct LoopState {
    Datum unseen;   /* items that its condition has not been asked about */
    Datum accepted; /* the others, that passed */
    Datum depth;
    Datum last_changed;
} LoopState;

static LoopState *state_of(Datum loop) {
    return loop.owner->contents.data;
}

/* Whether there is an item `index`. The condition is asked as late as possible, as in Jinja, since
 * the body may change a namespace that it reads. */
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

Flow loop_execute(Renderer *renderer, const Node *statement) {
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
