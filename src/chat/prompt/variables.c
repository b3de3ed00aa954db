/* Turns a request into the variables that its chat template sees: messages, tools and flags. */
#include "chat/prompt/compose.h"

#include <stdio.h>
#include <string.h>

#include "chat/prompt/conversation.h"

#define MAX_ADDED_KEYWORDS 6
#define TOOL_REPAIRS                                                                               \
    (REPAIR_BIT(REPAIR_ADDITIONAL_PROPERTIES + 1) - REPAIR_BIT(REPAIR_TOOL_DESCRIPTIONS))

static const Value empty_object = {.kind = VALUE_OBJECT}, empty_array = {.kind = VALUE_ARRAY};

static bool is_named(const Value *member, const char *key) {
    return strcmp(member->key, key) == 0;
}

static void add_if_missing(Composer *composer, JinjaInput *composed, const Value *object,
                           const char *key, Repair repair, JinjaInput item) {
    if (value_get(object, key) == NULL && compose_use_repair(composer, repair)) {
        compose_add(composed, key, item);
    }
}

/* Rewrites a list of types, or the type "null", with OpenAPI's `anyOf` and `nullable`. */
static void add_plain_type(Composer *composer, JinjaInput *composed, const Value *type) {
    const uint32_t count = value_array_length(type);
    JinjaInput choices = compose_container(composer, VALUE_ARRAY, count);
    const Value *last = NULL;
    for (uint32_t i = 0; i < count; i++) {
        if (!value_is_string(&type->items[i], "null")) {
            last = &type->items[i];
            compose_add(&choices, NULL, compose_single(composer, "type", compose_foreign(last)));
        }
    }
    if (last != NULL) {
        const bool is_single = choices.data.count == 1;
        compose_add(composed, is_single ? "type" : "anyOf",
                    is_single ? compose_foreign(last) : choices);
    }
    if (choices.data.count < count || count == 0) {
        compose_add(composed, "nullable", compose_flag(true));
    }
}

/* The first type that the schema or its alternatives name, or else a guess from its keywords. */
static const char *likely_type(const Value *schema) {
    const Value *type = value_get(schema, "type");
    const Value *choices =
        type != NULL ? type : value_get(schema, value_get(schema, "anyOf") ? "anyOf" : "oneOf");
    if (value_as_string(type) != NULL) {
        return value_as_string(type);
    }
    for (uint32_t i = 0; i < value_array_length(choices); i++) {
        const Value *choice = &choices->items[i];
        const char *name = value_as_string(type != NULL ? choice : value_get(choice, "type"));
        if (name != NULL && strcmp(name, "null") != 0) {
            return name;
        }
    }
    return value_get(schema, "properties") != NULL || value_get(schema, "$ref") != NULL ? "object"
           : value_get(schema, "items") != NULL                                         ? "array"
                                                                                        : "string";
}

typedef enum SchemaPlace { OF_FUNCTION, OF_PROPERTY, OF_ITEMS } SchemaPlace;

static JinjaInput schema_of(Composer *composer, const Value *schema, SchemaPlace place);

static JinjaInput properties_of(Composer *composer, const Value *properties) {
    JinjaInput composed = compose_container(composer, VALUE_OBJECT, properties->count);
    for (uint32_t i = 0; i < properties->count; i++) {
        const Value *property = &properties->items[i];
        compose_add(&composed, property->key, schema_of(composer, property, OF_PROPERTY));
    }
    return composed;
}

static void add_keyword(Composer *composer, JinjaInput *composed, const Value *schema,
                        const Value *member) {
    const bool is_object = member->kind == VALUE_OBJECT;
    if (is_named(member, "default")) {
        const bool as_text =
            member->kind != VALUE_STRING &&
            (value_get(schema, "enum") != NULL || value_get(schema, "oneOf") != NULL) &&
            compose_use_repair(composer, REPAIR_TEXT_DEFAULTS);
        compose_add(composed, "default",
                    as_text ? compose_json(composer, compose_foreign(member))
                            : compose_foreign(member));
    } else if (is_named(member, "type") &&
               (member->kind == VALUE_ARRAY || value_is_string(member, "null")) &&
               compose_use_repair(composer, REPAIR_PLAIN_SCHEMAS)) {
        add_plain_type(composer, composed, member);
    } else if (is_named(member, "properties") && is_object) {
        compose_add(composed, "properties", properties_of(composer, member));
    } else if (is_named(member, "items") ||
               (is_named(member, "additionalProperties") && is_object)) {
        compose_add(composed, member->key, schema_of(composer, member, OF_ITEMS));
    } else if (member->kind != VALUE_NULL || !compose_use_repair(composer, REPAIR_PLAIN_SCHEMAS)) {
        compose_add(composed, member->key, compose_foreign(member));
    }
}

static JinjaInput schema_of(Composer *composer, const Value *schema, SchemaPlace place) {
    if (schema->kind != VALUE_OBJECT) {
        return compose_use_repair(composer, REPAIR_PLAIN_SCHEMAS)
                   ? schema_of(composer, &empty_object, place)
                   : compose_foreign(schema);
    }
    const char *type = place == OF_FUNCTION ? "object" : likely_type(schema);
    /* A list of types may turn into two keywords. */
    JinjaInput composed =
        compose_container(composer, VALUE_OBJECT, 2 * (size_t)schema->count + MAX_ADDED_KEYWORDS);
    for (uint32_t i = 0; i < schema->count; i++) {
        add_keyword(composer, &composed, schema, &schema->items[i]);
    }
    add_if_missing(composer, &composed, schema, "type",
                   place == OF_FUNCTION ? REPAIR_FULL_SCHEMAS : REPAIR_PARAMETER_TYPES,
                   compose_text(WRITER_FOREIGN, text_of(type)));
    if (strcmp(type, "object") == 0) {
        add_if_missing(composer, &composed, schema, "properties", REPAIR_FULL_SCHEMAS,
                       compose_foreign(&empty_object));
        add_if_missing(composer, &composed, schema, "required", REPAIR_FULL_SCHEMAS,
                       compose_foreign(&empty_array));
        add_if_missing(composer, &composed, schema, "additionalProperties",
                       REPAIR_ADDITIONAL_PROPERTIES, compose_flag(true));
    } else if (strcmp(type, "array") == 0) {
        add_if_missing(composer, &composed, schema, "items", REPAIR_FULL_SCHEMAS,
                       compose_foreign(&empty_object));
    }
    if (place == OF_PROPERTY) {
        add_if_missing(composer, &composed, schema, "description", REPAIR_PARAMETER_DESCRIPTIONS,
                       compose_literal(""));
    }
    return composed;
}

static JinjaInput tool_of(Composer *composer, const Value *tool) {
    const Value *function = value_get(tool, "function");
    const Value *parameters = value_get(tool, "parameters");
    JinjaInput composed =
        compose_container(composer, VALUE_OBJECT, tool->count + MAX_ADDED_KEYWORDS);
    for (uint32_t i = 0; i < tool->count; i++) {
        const Value *member = &tool->items[i];
        compose_add(&composed, member->key,
                    member == function && member->kind == VALUE_OBJECT ? tool_of(composer, member)
                    : member == parameters ? schema_of(composer, member, OF_FUNCTION)
                                           : compose_foreign(member));
    }
    if (function == NULL) {
        add_if_missing(composer, &composed, tool, "description", REPAIR_TOOL_DESCRIPTIONS,
                       compose_literal(""));
        if (parameters == NULL && compose_use_repair(composer, REPAIR_FULL_SCHEMAS)) {
            compose_add(&composed, "parameters", schema_of(composer, &empty_object, OF_FUNCTION));
        }
    }
    return composed;
}

/* `tools` is NULL if there are none. The repairs change only what the prompt shows: constrained
 * decoding still uses the request's own schemas. */
static JinjaInput tool_list_compose(Composer *composer, const Value *tools) {
    if (tools == NULL) {
        return compose_use_repair(composer, REPAIR_EMPTY_TOOLS) ? compose_foreign(&empty_array)
                                                                : COMPOSE_NONE;
    }
    if ((composer->repairs & TOOL_REPAIRS) == 0) {
        /* Most requests need no repair, so the tools are not copied. Trying the first tool repair
         * then reveals which of the others apply. */
        composer->applicable |= REPAIR_BIT(REPAIR_TOOL_DESCRIPTIONS);
        return compose_foreign(tools);
    }
    JinjaInput list = compose_container(composer, VALUE_ARRAY, tools->count);
    for (uint32_t i = 0; i < tools->count && !composer->out_of_memory; i++) {
        compose_add(&list, NULL, tool_of(composer, &tools->items[i]));
    }
    return list;
}

#define MAX_OWN_MEMBERS 8   /* members that add_own_members can give a message */
#define MAX_OWN_VARIABLES 8 /* variables besides the special tokens and chat_template_kwargs */

static bool template_quotes(const Composer *composer, const char *text) {
    const char *source = composer->request->variant->text;
    char single[32], twofold[32];
    (void)snprintf(single, sizeof single, "'%s'", text);
    (void)snprintf(twofold, sizeof twofold, "\"%s\"", text);
    return strstr(source, single) != NULL || strstr(source, twofold) != NULL;
}

static const char *role_of(Composer *composer, const ChatMessage *message) {
    const char *usual = role_names[message->role][0];
    const char *requested = value_as_string(value_get(message->source, "role"));
    const bool keeps = requested != NULL && strcmp(requested, usual) != 0 &&
                       (message->role != ROLE_SYSTEM || template_quotes(composer, requested)) &&
                       !compose_use_repair(composer, REPAIR_USUAL_ROLES);
    return keeps ? requested : usual;
}

static JinjaInput text_part(Composer *composer, JinjaInput text) {
    JinjaInput part = compose_container(composer, VALUE_OBJECT, 2);
    compose_add(&part, "type", compose_literal("text"));
    compose_add(&part, "text", text);
    return part;
}

static JinjaInput parts_of(Composer *composer, const Value *content) {
    JinjaInput parts = compose_container(composer, VALUE_ARRAY, content->count);
    for (uint32_t i = 0; i < content->count; i++) {
        const Value *text = request_part_text(&content->items[i]);
        compose_add(&parts, NULL, text_part(composer, compose_foreign(text)));
    }
    return parts;
}

/* Returns false if the message must have no `content` member. */
static bool content_of(Composer *composer, const ChatMessage *message, JinjaInput *content) {
    const ChatVariant *variant = composer->request->variant;
    const bool has_calls = message->calls.data.count > 0;
    *content = message->content;
    if (has_calls && !message->has_text && compose_use_repair(composer, REPAIR_NULL_CONTENT)) {
        *content = COMPOSE_NONE;
        return true;
    }
    if (content->data.kind == VALUE_NULL) {
        if (has_calls && !compose_use_repair(composer, REPAIR_EMPTY_CONTENT)) {
            return false;
        }
        *content = compose_literal("");
    }
    if (content->data.kind != VALUE_STRING) {
        return true;
    }
    if (!has_calls && content->data.count == 0 &&
        compose_use_repair(composer, REPAIR_SPACE_FOR_EMPTY)) {
        *content = compose_literal(" ");
    } else if (message->keeps_parts && message->role == ROLE_USER && variant->takes_parts) {
        *content = parts_of(composer, value_get(message->source, "content"));
        return true;
    }
    if (!variant->takes_strings && variant->takes_parts) {
        *content = compose_single(composer, NULL, text_part(composer, *content));
    }
    return true;
}

static void add_answered(Composer *composer, const ChatMessage *message, JinjaInput *own) {
    const PastCall *call = message->answered;
    const Value *id = value_get(call->source, "id");
    const bool shares_id =
        text_equals(value_text(id), value_text(value_get(message->source, "tool_call_id")));
    if ((call->new_id[0] != '\0' || !shares_id) && compose_use_repair(composer, REPAIR_CALL_IDS)) {
        compose_add(own, "tool_call_id",
                    call->new_id[0] != '\0' ? compose_literal(call->new_id) : compose_foreign(id));
    }
    if (value_get(message->source, "name") == NULL &&
        compose_use_repair(composer, REPAIR_RESULT_NAMES)) {
        compose_add(own, "name", compose_foreign(past_call_name(call)));
    }
}

/* Adds the members that replace those of the request's message. As in transformers, reasoning is
 * passed under two names. */
static void add_own_members(Composer *composer, const ChatMessage *message, JinjaInput *own) {
    JinjaInput content;
    compose_add(own, "role", compose_literal(role_of(composer, message)));
    if (message->reasoning.data.kind != VALUE_NULL) {
        compose_add(own, "thinking", message->reasoning);
        compose_add(own, "reasoning_content", message->reasoning);
        if (value_get(message->source, "reasoning") != NULL) {
            compose_add(own, "reasoning", message->reasoning);
        }
    }
    if (content_of(composer, message, &content)) {
        compose_add(own, "content", content);
    }
    if (message->calls.data.count > 0) {
        compose_add(own, "tool_calls", message->calls);
    }
    if (message->answered != NULL) {
        add_answered(composer, message, own);
    }
}

/* A message's null members are dropped, as in transformers, and the others keep their order. */
static JinjaInput message_of(Composer *composer, const ChatMessage *message, uint32_t index) {
    JinjaInput members[MAX_OWN_MEMBERS + 1], own = {.parts = members};
    bool is_added[COUNT_OF(members)] = {false};
    add_own_members(composer, message, &own);
    if (message->is_filler) {
        /* Mistral's templates repeat the tools before each message that equals the last user's
         * message, so a number makes each filler (an inserted empty message) unique. */
        const Value number = {.kind = VALUE_INTEGER, .integer = index};
        compose_add(&own, "filler", (JinjaInput){number, WRITER_TEMPLATE, NULL});
    }
    const uint32_t count = message->source != NULL ? message->source->count : 0;
    JinjaInput composed = compose_container(composer, VALUE_OBJECT, (size_t)count + own.data.count);
    for (uint32_t i = 0; i < count; i++) {
        const Value *member = &message->source->items[i];
        uint32_t at = 0;
        while (at < own.data.count && strcmp(members[at].data.key, member->key) != 0) {
            at++;
        }
        if (member->kind == VALUE_NULL || (at < own.data.count && is_added[at])) {
            continue;
        }
        if (at < own.data.count) {
            compose_add(&composed, member->key, members[at]);
            is_added[at] = true;
        } else if (strcmp(member->key, "content") != 0 && strcmp(member->key, "tool_calls") != 0) {
            compose_add(&composed, member->key, compose_foreign(member));
        }
    }
    for (uint32_t at = 0; at < own.data.count; at++) {
        if (!is_added[at]) {
            compose_add(&composed, members[at].data.key, members[at]);
        }
    }
    return composed;
}

static JinjaInput messages_of(Composer *composer) {
    Arena scratch = {.ledger = composer->arena->ledger};
    const ChatMessage *first = conversation_arrange(composer, &scratch);
    size_t count = 0;
    for (const ChatMessage *message = first; message != NULL; message = message->next) {
        count++;
    }
    JinjaInput list = compose_container(composer, VALUE_ARRAY, count);
    for (const ChatMessage *message = first; message != NULL && !composer->out_of_memory;
         message = message->next) {
        compose_add(&list, NULL, message_of(composer, message, list.data.count));
    }
    arena_release(&scratch);
    return list;
}

static void add_effort(const Composer *composer, JinjaInput *variables, const char *effort) {
    const bool thinks = strcmp(effort, "none") != 0;
    const bool is_below_low = !thinks || strcmp(effort, "minimal") == 0;
    const char *known = is_below_low && !template_quotes(composer, effort) ? "low" : effort;
    compose_add(variables, "reasoning_effort", compose_literal(known));
    /* DeepSeek's templates have a variable `thinking` in place of `enable_thinking`. */
    const bool is_usual = strstr(composer->request->variant->text, "enable_thinking") != NULL;
    compose_add(variables, is_usual ? "enable_thinking" : "thinking", compose_flag(thinks));
}

JinjaInput variables_compose(Composer *composer) {
    const ChatRequest *request = composer->request;
    const snug_chat *chat = request->chat;
    const Value *keywords = value_get(request->body, "chat_template_kwargs");
    const char *effort = value_as_string(value_get(request->body, "reasoning_effort"));
    const uint32_t keyword_count = keywords != NULL ? keywords->count : 0;
    const size_t capacity = (size_t)chat->token_variable_count + keyword_count + MAX_OWN_VARIABLES;
    JinjaInput variables = compose_container(composer, VALUE_OBJECT, capacity);
    for (uint32_t i = 0; i < chat->token_variable_count; i++) {
        const Value *token = &chat->token_variables[i];
        compose_add(&variables, token->key, compose_text(WRITER_TEMPLATE, value_text(token)));
    }
    compose_add(&variables, "documents", COMPOSE_NONE);
    compose_add(&variables, "add_generation_prompt", compose_flag(request->adds_generation_prompt));
    if (effort != NULL) {
        add_effort(composer, &variables, effort);
    }
    for (uint32_t i = 0; i < keyword_count; i++) {
        compose_add(&variables, keywords->items[i].key, compose_foreign(&keywords->items[i]));
    }
    compose_add(&variables, "messages", messages_of(composer));
    compose_add(&variables, "tools", tool_list_compose(composer, request->tools));
    return variables;
}
