#include "chat/parser/rules.h"

#include <string.h>

#include "grammar/schema.h"

#define MAX_UNLISTED_ARGUMENTS 2

typedef struct RulesReader {
    const ReplyRequest *request;
    ReplyRules *rules;
    Grammar grammar;
    Buffer names; /* a GrammarWord for each tool */
    uint64_t steps_left;
    const char *chosen; /* the tool that must be called, or NULL */
    bool must_call, must_not_call;
    snug_error *error;
} RulesReader;

static snug_status read_flag(const Value *object, const char *key, bool *flag, snug_error *error) {
    const Value *member = value_get(object, key);
    if (member != NULL && member->kind != VALUE_BOOL) {
        return FAIL(error, SNUG_BAD_USAGE, "%s must be true or false", key);
    }
    *flag = member != NULL ? member->boolean : *flag;
    return SNUG_OK;
}

static snug_status read_choice(RulesReader *reader) {
    const Value *choice = value_get(reader->request->body, "tool_choice");
    if (value_is_string(value_get(choice, "type"), "function")) {
        reader->chosen = value_as_string(value_get(value_get(choice, "function"), "name"));
    }
    reader->must_call = reader->chosen != NULL || value_is_string(choice, "required");
    reader->must_not_call = value_is_string(choice, "none");
    if (choice != NULL && !reader->must_call && !reader->must_not_call &&
        !value_is_string(choice, "auto")) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "tool_choice must be \"none\", \"auto\", \"required\" or {\"type\": "
                    "\"function\", \"function\": {\"name\": ...}}");
    }
    bool several = true;
    TRY(read_flag(reader->request->body, "parallel_tool_calls", &several, reader->error));
    reader->rules->allows_several_calls = several && reader->chosen == NULL;
    return SNUG_OK;
}

/* A name must not contain a byte that ends a name in some model's syntax. */
static bool is_usable_name(TextView name) {
    for (size_t i = 0; i < name.length; i++) {
        if ((uint8_t)name.data[i] <= ' ' || strchr("\"\\<>[{", name.data[i]) != NULL) {
            return false;
        }
    }
    return name.length > 0 && name.length <= MAX_TOOL_NAME_BYTES && utf8_is_valid(name);
}

static snug_status compile_parameters(RulesReader *reader, const Value *function, uint32_t *node) {
    static const Value closed = {.key = "additionalProperties", .kind = VALUE_BOOL};
    static const Value no_parameters = {.kind = VALUE_OBJECT, .count = 1, .items = &closed};
    const Value *parameters = value_get(function, "parameters");
    SchemaOptions options = {.is_object = true};
    TRY(read_flag(function, "strict", &options.is_strict, reader->error));
    options.max_unlisted = options.is_strict ? 0 : MAX_UNLISTED_ARGUMENTS;
    if (parameters != NULL && parameters->kind != VALUE_OBJECT) {
        return FAIL(reader->error, SNUG_BAD_USAGE, "parameters must be a JSON schema");
    }
    const snug_status status =
        schema_compile(&reader->grammar, parameters != NULL ? parameters : &no_parameters, options,
                       &reader->steps_left, node, reader->error);
    if (status != SNUG_BAD_USAGE || options.is_strict) {
        return status;
    }
    /* If a non-strict schema fails to compile, the tool takes any object, on a new step budget. */
    return schema_compile(&reader->grammar, NULL, (SchemaOptions){.is_object = true},
                          &(uint64_t){SCHEMA_MAX_STEPS}, node, reader->error);
}

static snug_status read_tool(RulesReader *reader, const Value *tool) {
    const Value *function = value_get(tool, "function"), *name_value = value_get(function, "name");
    if (!value_is_string(value_get(tool, "type"), "function") ||
        value_as_string(name_value) == NULL) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "a tool must be {\"type\": \"function\", \"function\": {\"name\": ...}}");
    }
    const TextView name = value_text(name_value);
    if (!is_usable_name(name)) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "a tool's name must have 1 to %d bytes, and no space or any of \"\\<>[{",
                    MAX_TOOL_NAME_BYTES);
    }
    if (reader->chosen != NULL && strcmp(reader->chosen, name.data) != 0) {
        return SNUG_OK;
    }
    const ReplyRequest *request = reader->request;
    if (!reader->must_not_call && request->prompt != NULL &&
        memmem(request->prompt, request->prompt_length, name.data, name.length) == NULL) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "this model's chat template does not show the model its tools. Describe %s in "
                    "the system message, or use a template that does",
                    name.data);
    }
    GrammarWord word = {0};
    if (!reader->must_not_call) {
        TRY(compile_parameters(reader, function, &word.value));
    }
    Buffer *texts = &reader->grammar.tables[TABLE_TEXT];
    word.text = (TableSpan){texts->size, name.length};
    if (!buffer_append(texts, name.data, name.length) ||
        !buffer_append(&reader->names, &word, sizeof word)) {
        return FAIL_MEMORY(texts->ledger, "the tools", reader->error);
    }
    return SNUG_OK;
}

static snug_status list_names(RulesReader *reader) {
    const TableSpan names = {GRAMMAR_ROWS(&reader->grammar, TABLE_WORDS, GrammarWord),
                             reader->names.size / sizeof(GrammarWord)};
    if (!buffer_append(&reader->grammar.tables[TABLE_WORDS], reader->names.data,
                       reader->names.size)) {
        return FAIL_MEMORY(reader->names.ledger, "the tools", reader->error);
    }
    grammar_sort_words(&reader->grammar, names);
    for (uint32_t i = names.first + 1; i < names.first + names.count; i++) {
        const TextView name = grammar_word_text(&reader->grammar, i);
        if (text_equals(name, grammar_word_text(&reader->grammar, i - 1))) {
            return FAIL(reader->error, SNUG_BAD_USAGE, "two tools are named %.*s. Rename one",
                        (int)name.length, name.data);
        }
    }
    reader->rules->tools = names;
    return SNUG_OK;
}

static snug_status read_tools(RulesReader *reader) {
    const Value *tools = value_get(reader->request->body, "tools");
    if (tools != NULL && (tools->kind != VALUE_ARRAY || tools->count > MAX_TOOLS)) {
        return FAIL(reader->error, SNUG_BAD_USAGE, "tools must be an array of at most %d",
                    MAX_TOOLS);
    }
    const bool has_calls = reader->rules->syntax->has_calls;
    const uint32_t count = tools != NULL ? tools->count : 0;
    if (count > 0 && !has_calls && !reader->must_not_call) {
        return FAIL(
            reader->error, SNUG_BAD_USAGE,
            "this model's chat template has no syntax for tool calls that Snug knows. Leave "
            "tools out, or use a model or a template that has one");
    }
    for (uint32_t i = 0; i < count && has_calls; i++) {
        const snug_status status = read_tool(reader, &tools->items[i]);
        if (status != SNUG_OK) {
            error_prefix(reader->error, "tools[%u]", i);
            return status;
        }
    }
    if (reader->must_call && reader->names.size == 0) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "tool_choice asks for %.200s, but tools has none%s",
                    reader->chosen != NULL ? reader->chosen : "a call",
                    reader->chosen != NULL ? " of that name" : "");
    }
    return reader->names.size > 0 ? list_names(reader) : SNUG_OK;
}

static snug_status read_format(RulesReader *reader, const Value *format) {
    const Value *type = value_get(format, "type"), *described = value_get(format, "json_schema");
    const bool has_schema = value_is_string(type, "json_schema");
    if (value_is_string(type, "text")) {
        return SNUG_OK;
    }
    if (!has_schema && !value_is_string(type, "json_object")) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "its type must be text, json_object or json_schema");
    }
    /* llama.cpp's clients send a "schema" member with the type json_object. */
    const Value *schema = value_get(has_schema ? described : format, "schema");
    if (has_schema && schema == NULL) {
        return FAIL(reader->error, SNUG_BAD_USAGE,
                    "json_schema must be an object with a \"schema\"");
    }
    /* The prompt does not show this schema, so only the mask can lead the model to its keys. */
    const SchemaOptions options = {.is_strict = true, .is_ordered = true, .is_object = !has_schema};
    return schema_compile(&reader->grammar, schema, options, &reader->steps_left,
                          &reader->rules->document, reader->error);
}

static snug_status read_request(RulesReader *reader, Ledger *kept) {
    ReplyRules *rules = reader->rules;
    const Value *format = value_get(reader->request->body, "response_format");
    const snug_status status = format != NULL ? read_format(reader, format) : SNUG_OK;
    if (status != SNUG_OK) {
        error_prefix(reader->error, "response_format");
        return status;
    }
    TRY(read_choice(reader));
    TRY(read_tools(reader));
    rules->allows_calls = rules->tools.count > 0 && !reader->must_not_call;
    rules->document = reader->must_call ? GRAMMAR_NEVER : rules->document;
    rules->allows_text = !reader->must_call && rules->document == GRAMMAR_NEVER;
    rules->is_constrained = rules->tools.count > 0 || rules->document != GRAMMAR_NEVER;
    if (!rules->is_constrained) {
        return SNUG_OK;
    }
    rules->space.slot_count = match_slot_count(&reader->grammar);
    const bool is_kept = grammar_copy(&reader->grammar, &rules->space.grammar);
    return is_kept ? SNUG_OK : FAIL_MEMORY(kept, "the request's schemas", reader->error);
}

snug_status reply_rules_read(Ledger *kept, Ledger *scratch, const ReplySyntax *syntax,
                             const ReplyRequest *request, ReplyRules *rules, snug_error *error) {
    *rules = (ReplyRules){.syntax = syntax};
    RulesReader reader = {.request = request,
                          .rules = rules,
                          .names.ledger = scratch,
                          .steps_left = SCHEMA_MAX_STEPS,
                          .error = error};
    grammar_init(&rules->space.grammar, kept);
    grammar_init(&reader.grammar, scratch);
    const snug_status status = read_request(&reader, kept);
    grammar_release(&reader.grammar);
    buffer_release(&reader.names);
    return status;
}

bool tool_name_push(ToolName *name, const ReplyRules *rules, uint8_t byte) {
    const TextView key = {(const char *)&byte, 1};
    const TableSpan fitting =
        grammar_narrow_words(&rules->space.grammar, name->length > 0 ? name->fitting : rules->tools,
                             name->length, key, key);
    if (fitting.count > 0) {
        *name = (ToolName){fitting, name->length + 1};
    }
    return fitting.count > 0;
}

bool tool_name_is_whole(const ToolName *name, const ReplyRules *rules) {
    return grammar_whole_word(&rules->space.grammar, name->fitting, name->length) != NULL;
}
