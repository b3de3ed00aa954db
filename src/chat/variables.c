#include "chat/variables.h"

#include "chat/conversation.h"
#include "chat/tool_list.h"

#include <stdio.h>
#include <string.h>

#define MOST_OWN_MEMBERS 8   /* of a message */
#define MOST_OWN_VARIABLES 8 /* besides tokens and a request's keywords */

static bool template_quotes(const ChatVariant *variant, const char *text) {
    char single[32], twofold[32];
    (void)snprintf(single, sizeof single, "'%s'", text);
    (void)snprintf(twofold, sizeof twofold, "\"%s\"", text);
    return strstr(variant->text, single) != NULL || strstr(variant->text, twofold) != NULL;
}

static const char *role_of(Composer *composer, const ChatVariant *variant,
                           const ChatMessage *message) {
    static const char *const usual[] = {[ROLE_SYSTEM] = "system",
                                        [ROLE_USER] = "user",
                                        [ROLE_ASSISTANT] = "assistant",
                                        [ROLE_TOOL] = "tool"};
    const char *given = value_as_string(value_get(message->source, "role"));
    const bool keeps = given != NULL && strcmp(given, usual[message->role]) != 0 &&
                       (message->role != ROLE_SYSTEM || template_quotes(variant, given)) &&
                       !compose_repairs(composer, REPAIR_USUAL_ROLES);
    return keeps ? given : usual[message->role];
}

static JinjaInput text_part(Composer *composer, JinjaInput text) {
    JinjaInput part = compose_container(composer, VALUE_OBJECT, 2);
    compose_add(&part, "type", compose_word("text"));
    compose_add(&part, "text", text);
    return part;
}

static JinjaInput parts_of(Composer *composer, const Value *content) {
    JinjaInput parts = compose_container(composer, VALUE_ARRAY, content->count);
    for (uint32_t i = 0; i < content->count; i++) {
        const Value *text = request_part_text(&content->items[i]);
        compose_add(&parts, NULL, text_part(composer, compose_value(WRITER_FOREIGN, text)));
    }
    return parts;
}

/* False if the message is to have none. */
static bool content_of(Composer *composer, const ChatVariant *variant, const ChatMessage *message,
                       JinjaInput *content) {
    const bool has_calls = message->calls.data.count > 0;
    *content = message->content;
    if (has_calls && !message->has_text && compose_repairs(composer, REPAIR_NULL_CONTENT)) {
        *content = COMPOSE_NONE;
        return true;
    }
    if (content->data.kind == VALUE_NULL) {
        if (has_calls && !compose_repairs(composer, REPAIR_EMPTY_CONTENT)) {
            return false;
        }
        *content = compose_word("");
    }
    if (content->data.kind != VALUE_STRING) {
        return true;
    }
    if (!has_calls && content->data.count == 0 &&
        compose_repairs(composer, REPAIR_SPACE_FOR_EMPTY)) {
        *content = compose_word(" ");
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
    if ((call->new_id[0] != '\0' || !shares_id) && compose_repairs(composer, REPAIR_CALL_IDS)) {
        compose_add(own, "tool_call_id",
                    call->new_id[0] != '\0' ? compose_word(call->new_id)
                                            : compose_value(WRITER_FOREIGN, id));
    }
    if (value_get(message->source, "name") == NULL &&
        compose_repairs(composer, REPAIR_RESULT_NAMES)) {
        compose_add(own, "name", compose_value(WRITER_FOREIGN, past_call_name(call)));
    }
}

/* The members that stand in for the source's. As in transformers, reasoning goes by two names. */
static void add_own_members(Composer *composer, const ChatVariant *variant,
                            const ChatMessage *message, JinjaInput *own) {
    JinjaInput content;
    compose_add(own, "role", compose_word(role_of(composer, variant, message)));
    if (message->reasoning.data.kind != VALUE_NULL) {
        compose_add(own, "thinking", message->reasoning);
        compose_add(own, "reasoning_content", message->reasoning);
        if (value_get(message->source, "reasoning") != NULL) {
            compose_add(own, "reasoning", message->reasoning);
        }
    }
    if (content_of(composer, variant, message, &content)) {
        compose_add(own, "content", content);
    }
    if (message->calls.data.count > 0) {
        compose_add(own, "tool_calls", message->calls);
    }
    if (message->answered != NULL) {
        add_answered(composer, message, own);
    }
}

/* Null members are dropped, as in transformers, and the others keep their order. */
static JinjaInput message_of(Composer *composer, const ChatVariant *variant,
                             const ChatMessage *message, uint32_t index) {
    JinjaInput members[MOST_OWN_MEMBERS + 1], own = {.parts = members};
    bool is_added[COUNT_OF(members)] = {false};
    add_own_members(composer, variant, message, &own);
    if (message->is_filler) {
        /* Mistral's templates repeat the tools before each message that equals the last question.
         */
        const Value number = {.kind = VALUE_INTEGER, .integer = index};
        compose_add(&own, "filler", compose_value(WRITER_TEMPLATE, &number));
    }
    const uint32_t count = message->source != NULL ? message->source->count : 0;
    JinjaInput made = compose_container(composer, VALUE_OBJECT, (size_t)count + own.data.count);
    for (uint32_t i = 0; i < count; i++) {
        const Value *given = &message->source->items[i];
        uint32_t at = 0;
        while (at < own.data.count && strcmp(members[at].data.key, given->key) != 0) {
            at++;
        }
        if (given->kind == VALUE_NULL || (at < own.data.count && is_added[at])) {
            continue;
        }
        if (at < own.data.count) {
            compose_add(&made, given->key, members[at]);
            is_added[at] = true;
        } else if (strcmp(given->key, "content") != 0 && strcmp(given->key, "tool_calls") != 0) {
            compose_add(&made, given->key, compose_value(WRITER_FOREIGN, given));
        }
    }
    for (uint32_t at = 0; at < own.data.count; at++) {
        if (!is_added[at]) {
            compose_add(&made, members[at].data.key, members[at]);
        }
    }
    return made;
}

static JinjaInput messages_of(Composer *composer, const ChatRequest *request,
                              const CallLinks *links) {
    Arena scratch = {.ledger = composer->arena->ledger};
    const ChatMessage *first = conversation_arrange(composer, &scratch, request, links);
    size_t count = 0;
    for (const ChatMessage *message = first; message != NULL; message = message->next) {
        count++;
    }
    JinjaInput list = compose_container(composer, VALUE_ARRAY, count);
    for (const ChatMessage *message = first; message != NULL && !composer->out_of_memory;
         message = message->next) {
        compose_add(&list, NULL, message_of(composer, request->variant, message, list.data.count));
    }
    arena_release(&scratch);
    return list;
}

static void add_effort(const ChatVariant *variant, JinjaInput *variables, const char *effort) {
    const bool thinks = strcmp(effort, "none") != 0;
    const bool is_below_low = !thinks || strcmp(effort, "minimal") == 0;
    compose_add(variables, "reasoning_effort",
                compose_word(is_below_low && !template_quotes(variant, effort) ? "low" : effort));
    /* DeepSeek's templates have another name for the switch. */
    compose_add(variables,
                strstr(variant->text, "enable_thinking") != NULL ? "enable_thinking" : "thinking",
                compose_flag(thinks));
}

snug_status variables_compose(Composer *composer, const ChatRequest *request,
                              const CallLinks *links, JinjaInput *variables, snug_error *error) {
    const snug_chat *chat = request->chat;
    const Value *keywords = value_get(request->body, "chat_template_kwargs");
    const char *effort = value_as_string(value_get(request->body, "reasoning_effort"));
    const uint32_t keyword_count = keywords != NULL ? keywords->count : 0;
    *variables =
        compose_container(composer, VALUE_OBJECT,
                          (size_t)chat->token_variable_count + keyword_count + MOST_OWN_VARIABLES);
    for (uint32_t i = 0; i < chat->token_variable_count; i++) {
        const Value *token = &chat->token_variables[i];
        compose_add(variables, token->key, compose_value(WRITER_TEMPLATE, token));
    }
    compose_add(variables, "documents", COMPOSE_NONE);
    compose_add(variables, "add_generation_prompt", compose_flag(request->adds_generation_prompt));
    if (effort != NULL) {
        add_effort(request->variant, variables, effort);
    }
    for (uint32_t i = 0; i < keyword_count; i++) {
        const Value *keyword = &keywords->items[i];
        compose_add(variables, keyword->key, compose_value(WRITER_FOREIGN, keyword));
    }
    compose_add(variables, "messages", messages_of(composer, request, links));
    compose_add(variables, "tools", tool_list_compose(composer, request->tools));
    return composer->out_of_memory ? FAIL_MEMORY(composer->arena->ledger, "the request", error)
                                   : SNUG_OK;
}
