#include "chat/reply_rules.h"

#include "grammar/schema.h"

#include <string.h>

#define MAX_UNLISTED_ARGUMENTS 2

typedef struct rules_reader {
    const reply_request *request;
    reply_rules *rules;
    grammar draft;
    buffer names; /* of grammar_word */
    uint64_t steps_left;
    const char *chosen; /* the tool that must be called, or NULL */
    bool must_call, must_not_call;
    snug_error *error;
} rules_reader;

static snug_status read_flag(const value *object, const char *key, bool *flag, snug_error *error) {
    const value *given = value_get(object, key);
    if (given != NULL && given->kind != VALUE_BOOL) {
        return FAIL(error, SNUG_BAD_USAGE, "%s must be true or false", key);
    }
    *flag = given != NULL ? given->boolean : *flag;
    return SNUG_OK;
}

static snug_status read_choice(rules_reader *in) {
    const value *choice = value_get(in->request->body, "tool_choice");
    if (value_is_string(value_get(choice, "type"), "function")) {
        in->chosen = value_as_string(value_get(value_get(choice, "function"), "name"));
    }
    in->must_call = in->chosen != NULL || value_is_string(choice, "required");
    in->must_not_call = value_is_string(choice, "none");
    if (choice != NULL && !in->must_call && !in->must_not_call &&
        !value_is_string(choice, "auto")) {
        return FAIL(in->error, SNUG_BAD_USAGE,
                    "tool_choice must be \"none\", \"auto\", \"required\" or {\"type\": "
                    "\"function\", \"function\": {\"name\": ...}}");
    }
    bool several = true;
    TRY(read_flag(in->request->body, "parallel_tool_calls", &several, in->error));
    in->rules->allows_several_calls = several && in->chosen == NULL;
    return SNUG_OK;
}

/* A name must not hold what ends it in some model's syntax. */
static bool is_usable_name(text_view name) {
    for (size_t i = 0; i < name.length; i++) {
        if ((uint8_t)name.data[i] <= ' ' || strchr("\"\\<>[{", name.data[i]) != NULL) {
            return false;
        }
    }
    return name.length > 0 && name.length <= MAX_TOOL_NAME_BYTES &&
           utf8_valid_length(name) == name.length;
}

static snug_status compile_any_object(rules_reader *in, uint32_t *node) {
    uint64_t steps_left = SCHEMA_MAX_STEPS;
    return schema_compile(&in->draft, NULL, (schema_options){.is_object = true}, &steps_left, node,
                          in->error);
}

static snug_status compile_parameters(rules_reader *in, const value *function, uint32_t *node) {
    static const value closed = {.key = "additionalProperties", .kind = VALUE_BOOL};
    static const value no_parameters = {.kind = VALUE_OBJECT, .count = 1, .items = &closed};
    const value *parameters = value_get(function, "parameters");
    schema_options options = {.is_object = true};
    TRY(read_flag(function, "strict", &options.is_strict, in->error));
    options.max_unlisted = options.is_strict ? 0 : MAX_UNLISTED_ARGUMENTS;
    if (parameters != NULL && parameters->kind != VALUE_OBJECT) {
        return FAIL(in->error, SNUG_BAD_USAGE, "parameters must be a JSON schema");
    }
    const snug_status status =
        schema_compile(&in->draft, parameters != NULL ? parameters : &no_parameters, options,
                       &in->steps_left, node, in->error);
    return status == SNUG_BAD_USAGE && !options.is_strict ? compile_any_object(in, node) : status;
}

static bool prompt_shows(const reply_request *request, text_view name) {
    return request->prompt == NULL ||
           memmem(request->prompt, request->prompt_length, name.data, name.length) != NULL;
}

static snug_status read_tool(rules_reader *in, const value *tool) {
    const value *function = value_get(tool, "function"), *given = value_get(function, "name");
    if (!value_is_string(value_get(tool, "type"), "function") || value_as_string(given) == NULL) {
        return FAIL(in->error, SNUG_BAD_USAGE,
                    "a tool must be {\"type\": \"function\", \"function\": {\"name\": ...}}");
    }
    const text_view name = {given->string, given->count};
    if (!is_usable_name(name)) {
        return FAIL(in->error, SNUG_BAD_USAGE,
                    "a tool's name must have 1 to %d bytes, and no space or any of \"\\<>[{",
                    MAX_TOOL_NAME_BYTES);
    }
    if (in->chosen != NULL && strcmp(in->chosen, name.data) != 0) {
        return SNUG_OK;
    }
    if (!in->must_not_call && !prompt_shows(in->request, name)) {
        return FAIL(in->error, SNUG_BAD_USAGE,
                    "this model's chat template does not show the model its tools. Describe %s in "
                    "the system message, or use a template that does",
                    name.data);
    }
    grammar_word word = {0};
    if (!in->must_not_call) {
        TRY(compile_parameters(in, function, &word.meaning));
    }
    buffer *texts = &in->draft.tables[TABLE_TEXT];
    word.text = (table_span){texts->size, name.length};
    if (!buffer_append(texts, name.data, name.length) ||
        !buffer_append(&in->names, &word, sizeof word)) {
        return FAIL_MEMORY(texts->book, "the tools", in->error);
    }
    return SNUG_OK;
}

static snug_status list_names(rules_reader *in) {
    const table_span names = {GRAMMAR_ROWS(&in->draft, TABLE_WORDS, grammar_word),
                              in->names.size / sizeof(grammar_word)};
    if (!buffer_append(&in->draft.tables[TABLE_WORDS], in->names.data, in->names.size)) {
        return FAIL_MEMORY(in->names.book, "the tools", in->error);
    }
    grammar_sort_words(&in->draft, names);
    for (uint32_t i = names.first + 1; i < names.first + names.count; i++) {
        const text_view name = grammar_word_text(&in->draft, i);
        if (text_equals(name, grammar_word_text(&in->draft, i - 1))) {
            return FAIL(in->error, SNUG_BAD_USAGE, "two tools are named %.*s. Rename one",
                        (int)name.length, name.data);
        }
    }
    in->rules->tools = names;
    return SNUG_OK;
}

static snug_status read_tools(rules_reader *in) {
    const value *tools = value_get(in->request->body, "tools");
    if (tools != NULL && (tools->kind != VALUE_ARRAY || tools->count > MAX_TOOLS)) {
        return FAIL(in->error, SNUG_BAD_USAGE, "tools must be an array of at most %d", MAX_TOOLS);
    }
    const bool has_calls = in->rules->style->has_calls;
    const uint32_t count = tools != NULL ? tools->count : 0;
    if (count > 0 && !has_calls && !in->must_not_call) {
        return FAIL(
            in->error, SNUG_BAD_USAGE,
            "this model's chat template has no syntax for tool calls that Snug knows. Leave "
            "tools out, or use a model or a template that has one");
    }
    for (uint32_t i = 0; i < count && has_calls; i++) {
        const snug_status status = read_tool(in, &tools->items[i]);
        if (status != SNUG_OK) {
            error_prefix(in->error, "tools[%u]", i);
            return status;
        }
    }
    if (in->must_call && in->names.size == 0) {
        return FAIL(in->error, SNUG_BAD_USAGE, "tool_choice asks for %.200s, but tools has none%s",
                    in->chosen != NULL ? in->chosen : "a call",
                    in->chosen != NULL ? " of that name" : "");
    }
    return in->names.size > 0 ? list_names(in) : SNUG_OK;
}

static snug_status read_format(rules_reader *in, const value *format) {
    const value *type = value_get(format, "type"), *described = value_get(format, "json_schema");
    const bool has_schema = value_is_string(type, "json_schema");
    if (value_is_string(type, "text")) {
        return SNUG_OK;
    }
    if (!has_schema && !value_is_string(type, "json_object")) {
        return FAIL(in->error, SNUG_BAD_USAGE, "its type must be text, json_object or json_schema");
    }
    /* llama.cpp's clients put a schema beside json_object. */
    const value *schema = value_get(has_schema ? described : format, "schema");
    if (has_schema && schema == NULL) {
        return FAIL(in->error, SNUG_BAD_USAGE, "json_schema must be an object with a \"schema\"");
    }
    /* The model is not shown this schema, so only the mask can lead it to the listed properties. */
    const schema_options options = {
        .is_strict = true, .is_ordered = true, .is_object = !has_schema};
    return schema_compile(&in->draft, schema, options, &in->steps_left, &in->rules->document,
                          in->error);
}

static snug_status read_request(rules_reader *in, ledger *kept) {
    reply_rules *rules = in->rules;
    const value *format = value_get(in->request->body, "response_format");
    const snug_status status = format != NULL ? read_format(in, format) : SNUG_OK;
    if (status != SNUG_OK) {
        error_prefix(in->error, "response_format");
        return status;
    }
    TRY(read_choice(in));
    TRY(read_tools(in));
    rules->allows_calls = rules->tools.count > 0 && !in->must_not_call;
    rules->document = in->must_call ? GRAMMAR_NEVER : rules->document;
    rules->allows_text = !in->must_call && rules->document == GRAMMAR_NEVER;
    if (!reply_rules_constrain(rules)) {
        return SNUG_OK;
    }
    rules->space.slot_count = match_slot_count(&in->draft);
    if (!grammar_copy(&in->draft, &rules->space.rules)) {
        return FAIL_MEMORY(kept, "the request's schemas", in->error);
    }
    return SNUG_OK;
}

snug_status reply_rules_read(ledger *kept, ledger *scratch, const reply_style *style,
                             const reply_request *request, reply_rules *rules, snug_error *error) {
    *rules = (reply_rules){.style = style};
    rules_reader in = {.request = request,
                       .rules = rules,
                       .names.book = scratch,
                       .steps_left = SCHEMA_MAX_STEPS,
                       .error = error};
    grammar_init(&rules->space.rules, kept);
    grammar_init(&in.draft, scratch);
    const snug_status status = read_request(&in, kept);
    grammar_release(&in.draft);
    buffer_release(&in.names);
    return status;
}

void reply_rules_release(reply_rules *rules) {
    grammar_release(&rules->space.rules);
}

bool tool_name_push(tool_name *name, const reply_rules *rules, uint8_t byte) {
    const text_view key = {(const char *)&byte, 1};
    const table_span fitting =
        grammar_narrow_words(&rules->space.rules, name->length > 0 ? name->fitting : rules->tools,
                             name->length, key, key);
    if (fitting.count > 0) {
        *name = (tool_name){fitting, name->length + 1};
    }
    return fitting.count > 0;
}

bool tool_name_is_whole(const tool_name *name, const reply_rules *rules) {
    return grammar_whole_word(&rules->space.rules, name->fitting, name->length) != NULL;
}
