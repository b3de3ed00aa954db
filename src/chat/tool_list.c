#include "chat/tool_list.h"

#include <string.h>

#define MOST_ADDED_MEMBERS 6
#define TOOL_REPAIRS                                                                               \
    (REPAIR_BIT(REPAIR_ADDITIONAL_PROPERTIES + 1) - REPAIR_BIT(REPAIR_TOOL_DESCRIPTIONS))

static const value empty_object = {.kind = VALUE_OBJECT}, empty_array = {.kind = VALUE_ARRAY};

static jinja_input as_given(const value *item) {
    return compose_value(WRITER_FOREIGN, item);
}

static bool is_named(const value *member, const char *key) {
    return strcmp(member->key, key) == 0;
}

static void add_if_missing(composer *work, jinja_input *made, const value *object, const char *key,
                           repair which, jinja_input item) {
    if (value_get(object, key) == NULL && compose_repairs(work, which)) {
        compose_add(made, key, item);
    }
}

/* Says a list of types, or the type null, in the words that OpenAPI has for them. */
static void add_plain_type(composer *work, jinja_input *made, const value *type) {
    const uint32_t count = value_array_length(type);
    jinja_input choices = compose_container(work, VALUE_ARRAY, count);
    const value *last = NULL;
    for (uint32_t i = 0; i < count; i++) {
        if (!value_is_string(&type->items[i], "null")) {
            last = &type->items[i];
            compose_add(&choices, NULL, compose_single(work, "type", as_given(last)));
        }
    }
    if (last != NULL) {
        const bool is_single = choices.data.count == 1;
        compose_add(made, is_single ? "type" : "anyOf", is_single ? as_given(last) : choices);
    }
    if (choices.data.count < count || count == 0) {
        compose_add(made, "nullable", compose_flag(true));
    }
}

/* The first that it names, itself or in a choice, or else a guess. */
static const char *likely_type(const value *schema) {
    const value *type = value_get(schema, "type");
    const value *choices =
        type != NULL ? type : value_get(schema, value_get(schema, "anyOf") ? "anyOf" : "oneOf");
    if (value_as_string(type) != NULL) {
        return value_as_string(type);
    }
    for (uint32_t i = 0; i < value_array_length(choices); i++) {
        const value *choice = &choices->items[i];
        const char *name = value_as_string(type != NULL ? choice : value_get(choice, "type"));
        if (name != NULL && strcmp(name, "null") != 0) {
            return name;
        }
    }
    return value_get(schema, "properties") != NULL || value_get(schema, "$ref") != NULL ? "object"
           : value_get(schema, "items") != NULL                                         ? "array"
                                                                                        : "string";
}

typedef enum schema_place { OF_FUNCTION, OF_PROPERTY, OF_ITEMS } schema_place;

static jinja_input schema_of(composer *work, const value *schema, schema_place place);

static jinja_input properties_of(composer *work, const value *properties) {
    jinja_input made = compose_container(work, VALUE_OBJECT, properties->count);
    for (uint32_t i = 0; i < properties->count; i++) {
        const value *property = &properties->items[i];
        compose_add(&made, property->key, schema_of(work, property, OF_PROPERTY));
    }
    return made;
}

static void add_keyword(composer *work, jinja_input *made, const value *schema,
                        const value *member) {
    const bool is_object = member->kind == VALUE_OBJECT;
    if (is_named(member, "default")) {
        const bool as_text =
            member->kind != VALUE_STRING &&
            (value_get(schema, "enum") != NULL || value_get(schema, "oneOf") != NULL) &&
            compose_repairs(work, REPAIR_TEXT_DEFAULTS);
        compose_add(made, "default",
                    as_text ? compose_json(work, as_given(member)) : as_given(member));
    } else if (is_named(member, "type") &&
               (member->kind == VALUE_ARRAY || value_is_string(member, "null")) &&
               compose_repairs(work, REPAIR_PLAIN_SCHEMAS)) {
        add_plain_type(work, made, member);
    } else if (is_named(member, "properties") && is_object) {
        compose_add(made, "properties", properties_of(work, member));
    } else if (is_named(member, "items") ||
               (is_named(member, "additionalProperties") && is_object)) {
        compose_add(made, member->key, schema_of(work, member, OF_ITEMS));
    } else if (member->kind != VALUE_NULL || !compose_repairs(work, REPAIR_PLAIN_SCHEMAS)) {
        compose_add(made, member->key, as_given(member));
    }
}

static jinja_input schema_of(composer *work, const value *schema, schema_place place) {
    if (schema->kind != VALUE_OBJECT) {
        return compose_repairs(work, REPAIR_PLAIN_SCHEMAS) ? schema_of(work, &empty_object, place)
                                                           : as_given(schema);
    }
    const char *type = place == OF_FUNCTION ? "object" : likely_type(schema);
    /* A keyword may become two. */
    jinja_input made =
        compose_container(work, VALUE_OBJECT, 2 * (size_t)schema->count + MOST_ADDED_MEMBERS);
    for (uint32_t i = 0; i < schema->count; i++) {
        add_keyword(work, &made, schema, &schema->items[i]);
    }
    add_if_missing(work, &made, schema, "type",
                   place == OF_FUNCTION ? REPAIR_FULL_SCHEMAS : REPAIR_PARAMETER_TYPES,
                   compose_text(WRITER_FOREIGN, text_of(type)));
    if (strcmp(type, "object") == 0) {
        add_if_missing(work, &made, schema, "properties", REPAIR_FULL_SCHEMAS,
                       as_given(&empty_object));
        add_if_missing(work, &made, schema, "required", REPAIR_FULL_SCHEMAS,
                       as_given(&empty_array));
        add_if_missing(work, &made, schema, "additionalProperties", REPAIR_ADDITIONAL_PROPERTIES,
                       compose_flag(true));
    } else if (strcmp(type, "array") == 0) {
        add_if_missing(work, &made, schema, "items", REPAIR_FULL_SCHEMAS, as_given(&empty_object));
    }
    if (place == OF_PROPERTY) {
        add_if_missing(work, &made, schema, "description", REPAIR_PARAMETER_DESCRIPTIONS,
                       compose_word(""));
    }
    return made;
}

/* For a tool, and for the function in it. */
static jinja_input tool_of(composer *work, const value *tool) {
    const value *function = value_get(tool, "function");
    const value *parameters = value_get(tool, "parameters");
    jinja_input made = compose_container(work, VALUE_OBJECT, tool->count + MOST_ADDED_MEMBERS);
    for (uint32_t i = 0; i < tool->count; i++) {
        const value *member = &tool->items[i];
        compose_add(&made, member->key,
                    member == function && member->kind == VALUE_OBJECT ? tool_of(work, member)
                    : member == parameters ? schema_of(work, member, OF_FUNCTION)
                                           : as_given(member));
    }
    if (function == NULL) {
        add_if_missing(work, &made, tool, "description", REPAIR_TOOL_DESCRIPTIONS,
                       compose_word(""));
        if (parameters == NULL && compose_repairs(work, REPAIR_FULL_SCHEMAS)) {
            compose_add(&made, "parameters", schema_of(work, &empty_object, OF_FUNCTION));
        }
    }
    return made;
}

jinja_input tool_list_compose(composer *work, const value *tools) {
    if (tools == NULL) {
        return compose_repairs(work, REPAIR_EMPTY_TOOLS) ? as_given(&empty_array) : COMPOSE_NONE;
    }
    if ((work->repairs & TOOL_REPAIRS) == 0) {
        /* Most requests need no copy. Once the first repair is tried, it shows which apply. */
        work->applicable |= REPAIR_BIT(REPAIR_TOOL_DESCRIPTIONS);
        return as_given(tools);
    }
    jinja_input list = compose_container(work, VALUE_ARRAY, tools->count);
    for (uint32_t i = 0; i < tools->count && !work->out_of_memory; i++) {
        compose_add(&list, NULL, tool_of(work, &tools->items[i]));
    }
    return list;
}
