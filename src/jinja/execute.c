/* Statements and scopes. */
#include "jinja/runtime.h"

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

void execute_assignment(Renderer *renderer, const Node *target, Datum item) {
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

static Flow execute_if(Renderer *renderer, const Node *branch) {
    while (!datum_truth(evaluate(renderer, branch->first))) {
        if (branch->next_branch == NULL) {
            return execute_all(renderer, branch->third);
        }
        branch = branch->next_branch;
    }
    return execute_all(renderer, branch->second);
}

/* Its values are those of the scope outside. */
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

Flow execute_all(Renderer *renderer, const Node *statements) {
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

Datum *output_redirect(Renderer *renderer, Datum *text) {
    Datum *earlier = renderer->output;
    str_append_text(renderer, text, ""); /* gives it a cell that is pinned outside the statements */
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
