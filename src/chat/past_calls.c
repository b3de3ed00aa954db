#include "chat/past_calls.h"

#include "chat/arguments.h"
#include "chat/request.h"

#include <string.h>

#define ID_BITS 53 /* that nine letters and digits can spell */
#define MOST_ADDED_MEMBERS 3

static const char id_alphabet[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

typedef struct Matcher {
    PastCall *tree;
    PastCall *end;        /* of the calls so far */
    PastCall *batch;      /* the first of the latest calls that no other message lies between */
    PastCall *unanswered; /* no call of the batch before it is */
    CallLinks *links;
} Matcher;

static TextView id_of(const PastCall *call) {
    return value_text(value_get(call->source, "id"));
}

static const Value *function_of(const Value *call) {
    const Value *function = value_get(call, "function");
    return function != NULL ? function : call;
}

const Value *past_call_name(const PastCall *call) {
    return value_get(function_of(call->source), "name");
}

/* The bits of a hash (FNV-1a) choose the path. An address seeds it, so that a request cannot choose
 * ids that make the tree deep. */
static PastCall **find_id(Matcher *match, TextView id) {
    uint64_t hash = (uintptr_t)match;
    for (size_t i = 0; i < id.length; i++) {
        hash = (hash ^ (uint8_t)id.data[i]) * UINT64_C(0x100000001b3);
    }
    PastCall **place = &match->tree;
    for (; *place != NULL && !text_equals(id_of(*place), id); hash <<= 1) {
        place = &(*place)->children[hash >> 63];
    }
    return place;
}

/* Some servers count their ids from 0 in each answer, so a result is for the latest batch. */
static void add_call(Matcher *match, PastCall *call) {
    PastCall **place = find_id(match, id_of(call));
    if (*place == NULL) {
        *place = call->last_with_id = call->waiting = call;
        return;
    }
    PastCall *first = *place;
    if (first->waiting == NULL || first->waiting < match->batch) {
        first->waiting = call;
    }
    first->last_with_id->next_with_id = call;
    first->last_with_id = call;
}

/* Where an id is missing on either side, results come in the order of their calls. */
static PastCall *find_answered(Matcher *match, TextView id) {
    PastCall *first = id.length > 0 ? *find_id(match, id) : NULL;
    if (first != NULL) {
        PastCall *found = first->waiting != NULL ? first->waiting : first->last_with_id;
        first->waiting = found->next_with_id;
        return found;
    }
    while (match->unanswered < match->end && match->unanswered->first_result != 0) {
        match->unanswered++;
    }
    return match->unanswered < match->end &&
                   (id.length == 0 || id_of(match->unanswered).length == 0)
               ? match->unanswered
               : NULL;
}

static void add_result(Matcher *match, const Value *message, uint32_t index) {
    PastCall *call = find_answered(match, value_text(value_get(message, "tool_call_id")));
    match->links[index].answered = call;
    if (call != NULL) {
        *(call->first_result == 0 ? &call->first_result
                                  : &match->links[call->last_result].next_result) = index;
        call->last_result = index;
    }
}

/* A new id depends on the call's place alone, so it stays as the conversation grows. Multiplying by
 * an odd number keeps the ids distinct, and makes them look as random as a model knows them. */
static void choose_id(Matcher *match, PastCall *call, uint64_t place) {
    const TextView id = id_of(call);
    if (id.length == CALL_ID_LENGTH && strspn(id.data, id_alphabet) == id.length &&
        call->last_with_id != NULL) {
        return;
    }
    do {
        uint64_t number = (place + 1) * UINT64_C(0x9e3779b97f4a7c15) % (UINT64_C(1) << ID_BITS);
        for (size_t i = 0; i < CALL_ID_LENGTH; i++, number /= sizeof id_alphabet - 1) {
            call->new_id[i] = id_alphabet[number % (sizeof id_alphabet - 1)];
        }
        place += UINT64_C(1) << 32;
    } while (*find_id(match, text_of(call->new_id)) != NULL);
}

static bool add_calls(Arena *arena, Matcher *match, const Value *calls, uint32_t index) {
    if (match->end == match->batch || match->end[-1].message + 1 != index) {
        match->batch = match->unanswered = match->end;
    }
    match->links[index].calls = match->end;
    for (uint32_t i = 0; i < calls->count; i++) {
        PastCall *call = match->end++;
        call->source = &calls->items[i];
        call->message = index;
        call->object = arguments_read(arena, value_get(function_of(call->source), "arguments"),
                                      &call->needs_object);
        if (call->object == NULL) {
            return false;
        }
        add_call(match, call);
    }
    return true;
}

snug_status past_calls_read(Arena *arena, const Value *messages, const CallLinks **links,
                            snug_error *error) {
    size_t count = 0;
    for (uint32_t i = 0; i < messages->count; i++) {
        count += value_array_length(value_get(&messages->items[i], "tool_calls"));
    }
    PastCall *all = arena_alloc(arena, count * sizeof *all);
    Matcher match = {NULL, all, all, all, arena_alloc(arena, messages->count * sizeof **links)};
    bool fits = all != NULL && match.links != NULL;
    for (uint32_t i = 0; fits && i < messages->count; i++) {
        const Value *message = &messages->items[i], *calls = value_get(message, "tool_calls");
        if (request_role(message) == ROLE_TOOL) {
            add_result(&match, message, i);
        }
        fits = value_array_length(calls) == 0 || add_calls(arena, &match, calls, i);
    }
    for (size_t i = 0; fits && i < count; i++) {
        choose_id(&match, &all[i], i);
    }
    *links = match.links;
    return fits ? SNUG_OK : FAIL_MEMORY(arena->ledger, "the request", error);
}

/* OpenAI sends them as JSON in a string, and most templates want an object. */
static JinjaInput arguments_of(Composer *composer, const PastCall *call, const Value *given) {
    const bool is_text = value_as_string(given) != NULL;
    if (compose_repairs(composer, REPAIR_TEXT_ARGUMENTS)) {
        return is_text ? compose_value(WRITER_FOREIGN, given)
                       : compose_json(composer, compose_value(WRITER_FOREIGN, call->object));
    }
    if (!call->needs_object || compose_repairs(composer, REPAIR_OBJECT_ARGUMENTS)) {
        return compose_value(WRITER_FOREIGN, call->object);
    }
    return compose_value(WRITER_FOREIGN, given);
}

static JinjaInput members_of(Composer *composer, const Value *object) {
    JinjaInput made = compose_container(composer, VALUE_OBJECT, object->count + MOST_ADDED_MEMBERS);
    for (const Value *member = object->items; member < object->items + object->count; member++) {
        compose_add(&made, member->key, compose_value(WRITER_FOREIGN, member));
    }
    return made;
}

JinjaInput past_call_compose(Composer *composer, const PastCall *call) {
    const Value *function = function_of(call->source), *given = value_get(function, "arguments");
    const bool is_flat = function == call->source;
    const bool completes = (is_flat || given == NULL || value_get(call->source, "type") == NULL) &&
                           compose_repairs(composer, REPAIR_FULL_CALLS);
    JinjaInput made = members_of(composer, function);
    if (given != NULL || completes) {
        compose_add(&made, "arguments", arguments_of(composer, call, given));
    }
    if (!is_flat || completes) {
        const JinjaInput inner = made;
        made = members_of(composer, call->source);
        compose_add(&made, "function", inner);
    }
    if (completes) {
        compose_add(&made, "type", compose_word("function"));
    }
    if (call->new_id[0] != '\0' && compose_repairs(composer, REPAIR_CALL_IDS)) {
        compose_add(&made, "id", compose_word(call->new_id));
    }
    return made;
}

JinjaInput past_call_as_text(Composer *composer, const PastCall *call) {
    JinjaInput made = compose_container(composer, VALUE_OBJECT, 2);
    compose_add(&made, "name", compose_value(WRITER_FOREIGN, past_call_name(call)));
    compose_add(&made, "arguments", compose_value(WRITER_FOREIGN, call->object));
    return compose_json(composer, made);
}
