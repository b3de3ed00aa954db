#include "chat/prompt/past_calls.h"

#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "chat/prompt/request.h"

#define MAX_UNFINISHED_BYTES 5 /* the longest unfinished escape or literal, such as \u00e */
#define MAX_CLOSING_BYTES (sizeof "\":null" + JSON_MAX_DEPTH)

/* Sets `object` to NULL if the text is not a JSON object. False if memory runs out. */
static bool parse_object(Arena *arena, TextView text, const Value **object) {
    const Value *root;
    const snug_status status = json_parse(arena, "arguments", text.data, text.length, &root, NULL);
    *object = status == SNUG_OK && root->kind == VALUE_OBJECT ? root : NULL;
    return status != SNUG_NO_FIT;
}

/* Completes the truncated JSON in `text` with a quote if a string is open, then `missing`, then the
 * closing brackets. Returns the end of what it wrote, or NULL if no container is open. */
static char *write_closing(TextView text, const char *missing, char *out) {
    char closers[JSON_MAX_DEPTH];
    size_t depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < text.length; at++) {
        const char next = text.data[at];
        if (next == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += next == '\\';
        } else if (next == '{' || next == '[') {
            if (depth == JSON_MAX_DEPTH) {
                return NULL;
            }
            closers[depth++] = next == '{' ? '}' : ']';
        } else if ((next == '}' || next == ']') && depth > 0) {
            depth--;
        }
    }
    if (depth == 0) {
        return NULL;
    }
    out = stpcpy(stpcpy(out, in_string ? "\"" : ""), missing);
    while (depth > 0) {
        *out++ = closers[--depth];
    }
    return out;
}

/* Completes truncated JSON by trying each ending on the parser, starting with those that drop the
 * fewest bytes. False if memory runs out. */
static bool close_object(Arena *arena, TextView text, const Value **object) {
    static const char *const missing[] = {"", "null", ":null"};
    char *copy = ledger_alloc(arena->ledger, text.length + MAX_CLOSING_BYTES);
    bool fits = copy != NULL;
    const size_t attempts = (size_min(text.length, MAX_UNFINISHED_BYTES) + 1) * COUNT_OF(missing);
    for (size_t attempt = 0; fits && *object == NULL && attempt < attempts; attempt++) {
        const TextView kept = text_slice(text, 0, text.length - attempt / COUNT_OF(missing));
        const char *end = write_closing(kept, missing[attempt % COUNT_OF(missing)],
                                        mempcpy(copy, kept.data, kept.length));
        if (end == NULL) {
            break;
        }
        const TextView closed = {copy, (size_t)(end - copy)};
        Arena trial = {.ledger = arena->ledger};
        fits = parse_object(&trial, closed, object);
        arena_release(&trial);
        fits = fits && (*object == NULL || parse_object(arena, closed, object));
    }
    ledger_free(copy);
    return fits;
}

/* Returns a call's `arguments` as an object, or NULL if memory runs out. NULL, blank text and
 * "null" give {}. Truncated JSON is completed, and any other non-object becomes the member
 * "arguments" of a new object. `*is_repaired` is false only for an object, its JSON, NULL or "". */
static const Value *arguments_read(Arena *arena, const Value *arguments, bool *is_repaired) {
    static const Value empty = {.kind = VALUE_OBJECT};
    const TextView text = value_text(arguments);
    const Value *object = NULL;
    *is_repaired = false;
    if (arguments == NULL || value_is_string(arguments, "")) {
        return &empty;
    }
    if (arguments->kind == VALUE_OBJECT) {
        return arguments;
    }
    if (!parse_object(arena, text, &object) || object != NULL) {
        return object;
    }
    *is_repaired = true;
    if (arguments->kind == VALUE_STRING &&
        (strspn(text.data, " \n\r\t") == text.length || value_is_string(arguments, "null"))) {
        return &empty;
    }
    if (!close_object(arena, text, &object) || object != NULL) {
        return object;
    }
    Value *wrapper = arena_alloc(arena, 2 * sizeof *wrapper);
    if (wrapper != NULL) {
        wrapper[0] = (Value){.kind = VALUE_OBJECT, .count = 1, .items = &wrapper[1]};
        wrapper[1] = *arguments;
        wrapper[1].key = "arguments";
    }
    return wrapper;
}

#define ID_BITS 53 /* the bits that nine letters and digits can encode */
#define MAX_ADDED_MEMBERS 3

static const char id_alphabet[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

typedef struct Matcher {
    PastCall *tree;
    PastCall *end;        /* one past the last call read so far */
    PastCall *batch;      /* the first call of the latest run of consecutive messages with calls */
    PastCall *unanswered; /* every earlier call of the batch has a result */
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

/* Returns the tree's link for `id`. The bits of an FNV-1a hash choose the path. The hash is seeded
 * with an address, so that a request cannot choose ids that make the tree deep. */
static PastCall **find_id(Matcher *matcher, TextView id) {
    uint64_t hash = (uintptr_t)matcher;
    for (size_t i = 0; i < id.length; i++) {
        hash = (hash ^ (uint8_t)id.data[i]) * UINT64_C(0x100000001b3);
    }
    PastCall **link = &matcher->tree;
    for (; *link != NULL && !text_equals(id_of(*link), id); hash <<= 1) {
        link = &(*link)->children[hash >> 63];
    }
    return link;
}

/* Queues a call under its id. Some servers reuse ids, so the latest calls are answered first. */
static void add_call(Matcher *matcher, PastCall *call) {
    PastCall **link = find_id(matcher, id_of(call));
    if (*link == NULL) {
        *link = call->last_with_id = call->waiting = call;
        return;
    }
    PastCall *first = *link;
    if (first->waiting == NULL || first->waiting < matcher->batch) {
        first->waiting = call;
    }
    first->last_with_id->next_with_id = call;
    first->last_with_id = call;
}

/* The call that a tool result answers, or NULL. If ids are missing, calls are taken in order. */
static PastCall *find_answered(Matcher *matcher, TextView id) {
    PastCall *first = id.length > 0 ? *find_id(matcher, id) : NULL;
    if (first != NULL) {
        PastCall *found = first->waiting != NULL ? first->waiting : first->last_with_id;
        first->waiting = found->next_with_id;
        return found;
    }
    while (matcher->unanswered < matcher->end && matcher->unanswered->first_result != 0) {
        matcher->unanswered++;
    }
    return matcher->unanswered < matcher->end &&
                   (id.length == 0 || id_of(matcher->unanswered).length == 0)
               ? matcher->unanswered
               : NULL;
}

static void add_result(Matcher *matcher, const Value *message, uint32_t index) {
    PastCall *call = find_answered(matcher, value_text(value_get(message, "tool_call_id")));
    matcher->links[index].answered = call;
    if (call != NULL) {
        *(call->first_result == 0 ? &call->first_result
                                  : &matcher->links[call->last_result].next_result) = index;
        call->last_result = index;
    }
}

/* A new id depends only on the call's position, so it stays the same as the conversation grows.
 * Multiplying by an odd number keeps the ids distinct, and makes them look random like those that
 * the model was trained on. */
static void choose_id(Matcher *matcher, PastCall *call, uint64_t position) {
    const TextView id = id_of(call);
    if (id.length == CALL_ID_LENGTH && strspn(id.data, id_alphabet) == id.length &&
        call->last_with_id != NULL) {
        return;
    }
    do {
        uint64_t number = (position + 1) * UINT64_C(0x9e3779b97f4a7c15) % (UINT64_C(1) << ID_BITS);
        for (size_t i = 0; i < CALL_ID_LENGTH; i++, number /= sizeof id_alphabet - 1) {
            call->new_id[i] = id_alphabet[number % (sizeof id_alphabet - 1)];
        }
        position += UINT64_C(1) << 32;
    } while (*find_id(matcher, text_of(call->new_id)) != NULL);
}

static bool add_calls(Arena *arena, Matcher *matcher, const Value *calls, uint32_t index) {
    if (matcher->end == matcher->batch || matcher->end[-1].message + 1 != index) {
        matcher->batch = matcher->unanswered = matcher->end;
    }
    matcher->links[index].calls = matcher->end;
    for (uint32_t i = 0; i < calls->count; i++) {
        PastCall *call = matcher->end++;
        call->source = &calls->items[i];
        call->message = index;
        call->object = arguments_read(arena, value_get(function_of(call->source), "arguments"),
                                      &call->needs_object);
        if (call->object == NULL) {
            return false;
        }
        add_call(matcher, call);
    }
    return true;
}

snug_status past_calls_read(Arena *arena, ChatRequest *request, snug_error *error) {
    const Value *messages = request->messages;
    size_t count = 0;
    for (uint32_t i = 0; i < messages->count; i++) {
        count += request_call_count(&messages->items[i]);
    }
    PastCall *all = arena_alloc(arena, count * sizeof *all);
    Matcher matcher = {NULL, all, all, all,
                       arena_alloc(arena, messages->count * sizeof(CallLinks))};
    bool fits = all != NULL && matcher.links != NULL;
    for (uint32_t i = 0; fits && i < messages->count; i++) {
        const Value *message = &messages->items[i], *calls = value_get(message, "tool_calls");
        if (request_role(message) == ROLE_TOOL) {
            add_result(&matcher, message, i);
        }
        fits = value_array_length(calls) == 0 || add_calls(arena, &matcher, calls, i);
    }
    for (size_t i = 0; fits && i < count; i++) {
        choose_id(&matcher, &all[i], i);
    }
    request->links = matcher.links;
    return fits ? SNUG_OK : FAIL_MEMORY(arena->ledger, "the request", error);
}

/* OpenAI's clients send arguments as JSON in a string, but most templates expect an object. */
static JinjaInput arguments_of(Composer *composer, const PastCall *call, const Value *arguments) {
    const bool is_text = value_as_string(arguments) != NULL;
    if (compose_use_repair(composer, REPAIR_TEXT_ARGUMENTS)) {
        return is_text ? compose_foreign(arguments)
                       : compose_json(composer, compose_foreign(call->object));
    }
    const bool as_object =
        !call->needs_object || compose_use_repair(composer, REPAIR_OBJECT_ARGUMENTS);
    return compose_foreign(as_object ? call->object : arguments);
}

static JinjaInput members_of(Composer *composer, const Value *object) {
    JinjaInput composed =
        compose_container(composer, VALUE_OBJECT, object->count + MAX_ADDED_MEMBERS);
    for (const Value *member = object->items; member < object->items + object->count; member++) {
        compose_add(&composed, member->key, compose_foreign(member));
    }
    return composed;
}

JinjaInput past_call_compose(Composer *composer, const PastCall *call) {
    const Value *function = function_of(call->source),
                *arguments = value_get(function, "arguments");
    const bool is_flat = function == call->source;
    const bool completes =
        (is_flat || arguments == NULL || value_get(call->source, "type") == NULL) &&
        compose_use_repair(composer, REPAIR_FULL_CALLS);
    JinjaInput composed = members_of(composer, function);
    if (arguments != NULL || completes) {
        compose_add(&composed, "arguments", arguments_of(composer, call, arguments));
    }
    if (!is_flat || completes) {
        const JinjaInput inner = composed;
        composed = members_of(composer, call->source);
        compose_add(&composed, "function", inner);
    }
    if (completes) {
        compose_add(&composed, "type", compose_literal("function"));
    }
    if (call->new_id[0] != '\0' && compose_use_repair(composer, REPAIR_CALL_IDS)) {
        compose_add(&composed, "id", compose_literal(call->new_id));
    }
    return composed;
}

JinjaInput past_call_as_text(Composer *composer, const PastCall *call) {
    JinjaInput composed = compose_container(composer, VALUE_OBJECT, 2);
    compose_add(&composed, "name", compose_foreign(past_call_name(call)));
    compose_add(&composed, "arguments", compose_foreign(call->object));
    return compose_json(composer, composed);
}
