#include "chat/prompt/request.h"

#include <string.h>

const char *const role_names[ROLE_NONE][3] = {
    {"system", "developer"}, {"user"}, {"assistant"}, {"tool", "ipython"}};

static bool is_one_of(const Value *item, const char *const *names) {
    for (size_t i = 0; names[i] != NULL; i++) {
        if (value_is_string(item, names[i])) {
            return true;
        }
    }
    return false;
}

static snug_status check_kind(const Value *object, const char *key, ValueKind kind,
                              snug_error *error) {
    static const char *const names[] = {[VALUE_BOOL] = "true or false",
                                        [VALUE_STRING] = "a string",
                                        [VALUE_ARRAY] = "an array",
                                        [VALUE_OBJECT] = "an object"};
    const Value *member = value_get(object, key);
    return member == NULL || member->kind == kind
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "'%s' must be %s", key, names[kind]);
}

static snug_status check_each(const Value *object, const char *key,
                              snug_status (*check)(const Value *, snug_error *),
                              snug_error *error) {
    TRY(check_kind(object, key, VALUE_ARRAY, error));
    const Value *list = value_get(object, key);
    for (uint32_t i = 0; i < value_array_length(list); i++) {
        const snug_status status = check(&list->items[i], error);
        if (status != SNUG_OK) {
            error_prefix(error, "%s[%u]", key, i);
            return status;
        }
    }
    return SNUG_OK;
}

const Value *request_part_text(const Value *part) {
    const Value *type = value_get(part, "type");
    const bool is_text = is_one_of(type, STRING_LIST("text", "input_text", "output_text"));
    const Value *text = is_text                            ? value_get(part, "text")
                        : value_is_string(type, "refusal") ? value_get(part, "refusal")
                                                           : part;
    return value_as_string(text) != NULL ? text : NULL;
}

static snug_status check_part(const Value *part, snug_error *error) {
    const char *type = value_as_string(value_get(part, "type"));
    if (request_part_text(part) != NULL) {
        return SNUG_OK;
    }
    if (type == NULL || strstr(type, "text") != NULL) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a part must be {\"type\": \"text\", \"text\": \"...\"}");
    }
    return FAIL(error, SNUG_BAD_USAGE,
                "a part of type '%.40s' is not supported: Snug reads text, and no images, audio or "
                "files",
                type);
}

MessageRole request_role(const Value *message) {
    MessageRole role = ROLE_SYSTEM;
    while (role < ROLE_NONE && !is_one_of(value_get(message, "role"), role_names[role])) {
        role++;
    }
    return role;
}

uint32_t request_call_count(const Value *message) {
    return value_array_length(value_get(message, "tool_calls"));
}

const Value *request_reasoning(const Value *message) {
    static const char *const keys[] = {"reasoning_content", "thinking", "reasoning"};
    const Value *found = NULL;
    for (size_t i = 0; (found == NULL || found->count == 0) && i < COUNT_OF(keys); i++) {
        const Value *member = value_get(message, keys[i]);
        found = member != NULL ? member : found;
    }
    return found;
}

bool request_has_parts(const Value *message) {
    const Value *content = value_get(message, "content");
    if (content == NULL || content->kind != VALUE_ARRAY) {
        return false;
    }
    return request_role(message) != ROLE_TOOL ||
           (content->count > 0 && value_as_string(value_get(content->items, "type")) != NULL);
}

bool request_append_text(const Value *message, Buffer *out) {
    const Value *content = value_get(message, "content");
    const bool has_parts = request_has_parts(message);
    bool fits = true;
    for (uint32_t i = 0; fits && i < (has_parts ? content->count : 1); i++) {
        const TextView text =
            value_text(has_parts ? request_part_text(&content->items[i]) : content);
        fits = buffer_append(out, text.data, text.length);
    }
    return fits;
}

static snug_status check_content(const Value *message, snug_error *error) {
    const Value *content = value_get(message, "content");
    if (content == NULL) {
        const bool is_optional = request_role(message) == ROLE_ASSISTANT;
        return is_optional ? SNUG_OK : FAIL(error, SNUG_BAD_USAGE, "'content' is missing");
    }
    if (request_has_parts(message)) {
        return check_each(message, "content", check_part, error);
    }
    return content->kind == VALUE_STRING || request_role(message) == ROLE_TOOL
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "'content' must be a string or an array of parts");
}

static snug_status check_call(const Value *call, snug_error *error) {
    const Value *function = value_get(call, "function");
    if (value_as_string(value_get(function != NULL ? function : call, "name")) == NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "a call needs a 'function' with a 'name'");
    }
    return check_kind(call, "id", VALUE_STRING, error);
}

static snug_status check_message(const Value *message, snug_error *error) {
    static const char *const texts[] = {"name", "tool_call_id", "reasoning_content", "reasoning",
                                        "thinking"};
    if (request_role(message) == ROLE_NONE) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a message is an object whose 'role' is system, developer, user, assistant or "
                    "tool");
    }
    if (value_get(message, "audio") != NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "'audio' is not supported: Snug reads only text");
    }
    if (value_get(message, "function_call") != NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "'function_call' is not supported; use 'tool_calls'");
    }
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        TRY(check_kind(message, texts[i], VALUE_STRING, error));
    }
    TRY(check_content(message, error));
    return check_each(message, "tool_calls", check_call, error);
}

static snug_status check_tool(const Value *tool, snug_error *error) {
    return tool->kind == VALUE_OBJECT ? SNUG_OK
                                      : FAIL(error, SNUG_BAD_USAGE, "a tool must be an object");
}

static snug_status check_settings(const Value *body, snug_error *error) {
    const Value *effort = value_get(body, "reasoning_effort");
    const Value *keywords = value_get(body, "chat_template_kwargs");
    if (effort != NULL && !is_one_of(effort, STRING_LIST("none", "minimal", "low", "medium", "high",
                                                         "xhigh", "max"))) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "'reasoning_effort' must be none, minimal, low, medium, high, xhigh or max");
    }
    if (value_get(keywords, "messages") != NULL || value_get(keywords, "tools") != NULL) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "'messages' and 'tools' belong in the request, not in 'chat_template_kwargs'");
    }
    TRY(check_kind(body, "continue_final_message", VALUE_BOOL, error));
    TRY(check_kind(body, "chat_template_kwargs", VALUE_OBJECT, error));
    TRY(check_kind(keywords, "enable_thinking", VALUE_BOOL, error));
    return check_kind(body, "add_generation_prompt", VALUE_BOOL, error);
}

static snug_status check_open_answer(const ChatRequest *request, snug_error *error) {
    const Value *last = request_last_message(request);
    if (request->adds_generation_prompt) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "'continue_final_message' and 'add_generation_prompt' cannot both be true");
    }
    return request_role(last) == ROLE_ASSISTANT && value_get(last, "content") != NULL &&
                   request_call_count(last) == 0
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE,
                      "'continue_final_message' needs a last message from the assistant, with "
                      "content and without calls");
}

snug_status request_check(const snug_chat *chat, const Value *body, ChatRequest *request,
                          snug_error *error) {
    const Value *messages = value_get(body, "messages"), *tools = value_get(body, "tools");
    if (value_array_length(messages) == 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a request is an object whose 'messages' is an array of at least one message");
    }
    TRY(check_each(body, "messages", check_message, error));
    TRY(check_each(body, "tools", check_tool, error));
    TRY(check_settings(body, error));
    const bool has_tools = value_array_length(tools) > 0;
    const bool is_open = value_flag(body, "continue_final_message", false);
    const ChatVariant *for_tools = &chat->variants[TEMPLATE_TOOL_USE];
    *request = (ChatRequest){
        .chat = chat,
        .variant = has_tools && for_tools->replies != NULL ? for_tools : chat->variants,
        .body = body,
        .messages = messages,
        .tools = has_tools ? tools : NULL,
        .adds_generation_prompt = value_flag(body, "add_generation_prompt", !is_open),
        .leaves_answer_open = is_open};
    for (uint32_t i = 0; i < messages->count; i++) {
        request->has_calls |= request_call_count(&messages->items[i]) > 0;
    }
    return is_open ? check_open_answer(request, error) : SNUG_OK;
}
