#include "chat/tool_list.h"

#include <string.h>

#define MOST_ADDED_MEMBERS 6
#define TOOL_REPAIRS                                                                               \
    (REPAIR_BIT(REPAIR_ADDITIONAL_PROPERTIES + 1) - REPAIR_BIT(REPAIR_TOOL_DESCRIPTIONS))

static const Value empty_object = {.kind = VALUE_OBJECT}, empty_array = {.kind = VALUE_ARRAY};

static JinjaInput as_given(const Value *item) {
    return compose_value(WRITER_FOREIGN, item);
}

static bool is_named(const Value *member, const char *key) {
    return strcmp(member->key, key) == 0;
}

static void add_if_missing(Composer *composer, JinjaInput *made, const Value *object,
                           const char *key, Repair which, JinjaInput item) {
    if (value_get(object, key) == NULL && compose_repairs(composer, which)) {
        compose_add(made, key, item);
    }
}

/* Says a list of types, or the type null, in the words that OpenAPI has for them. */
static void add_plain_type(Composer *composer, JinjaInput *made, const Value *type) {
    const uint32_t count = value_array_length(type);
    JinjaInput choices = compose_container(composer, VALUE_ARRAY, count);
    const Value *last = NULL;
    for (uint32_t i = 0; i < count; i++) {
        if (!value_is_string(&type->items[i], "null")) {
            last = &type->items[i];
            compose_add(&choices, NULL, compose_single(composer, "type", as_given(last)));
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
    JinjaInput made = compose_container(composer, VALUE_OBJECT, properties->count);
    for (uint32_t i = 0; i < properties->count; i++) {
        const Value *property = &properties->items[i];
        compose_add(&made, property->key, schema_of(composer, property, OF_PROPERTY));
    }
    return made;
}

static void add_keyword(Composer *composer, JinjaInput *made, const Value *schema,
                        const Value *member) {
    const bool is_object = member->kind == VALUE_OBJECT;
    if (is_named(member, "default")) {
        const bool as_text =
            member->kind != VALUE_STRING &&
            (value_get(schema, "enum") != NULL || value_get(schema, "oneOf") != NULL) &&
            compose_repairs(composer, REPAIR_TEXT_DEFAULTS);
        compose_add(made, "default",
                    as_text ? compose_json(composer, as_given(member)) : as_given(member));
    } else if (is_named(member, "type") &&
               (member->kind == VALUE_ARRAY || value_is_string(member, "null")) &&
               compose_repairs(composer, REPAIR_PLAIN_SCHEMAS)) {
        add_plain_type(composer, made, member);
    } else if (is_named(member, "properties") && is_object) {
        compose_add(made, "properties", properties_of(composer, member));
    } else if (is_named(member, "items") ||
               (is_named(member, "additionalProperties") && is_object)) {
        compose_add(made, member->key, schema_of(composer, member, OF_ITEMS));
    } else if (member->kind != VALUE_NULL || !compose_repairs(composer, REPAIR_PLAIN_SCHEMAS)) {
        compose_add(made, member->key, as_given(member));
    }
}

static JinjaInput schema_of(Composer *composer, const Value *schema, SchemaPlace place) {
    if (schema->kind != VALUE_OBJECT) {
        return compose_repairs(composer, REPAIR_PLAIN_SCHEMAS)
                   ? schema_of(composer, &empty_object, place)
                   : as_given(schema);
    }
    const char *type = place == OF_FUNCTION ? "object" : likely_type(schema);
    /* A keyword may become two. */
    JinjaInput made =
        compose_container(composer, VALUE_OBJECT, 2 * (size_t)schema->count + MOST_ADDED_MEMBERS);
    for (uint32_t i = 0; i < schema->count; i++) {
        add_keyword(composer, &made, schema, &schema->items[i]);
    }
    add_if_missing(composer, &made, schema, "type",
                   place == OF_FUNCTION ? REPAIR_FULL_SCHEMAS : REPAIR_PARAMETER_TYPES,
                   compose_text(WRITER_FOREIGN, text_of(type)));
    if (strcmp(type, "object") == 0) {
        add_if_missing(composer, &made, schema, "properties", REPAIR_FULL_SCHEMAS,
                       as_given(&empty_object));
        add_if_missing(composer, &made, schema, "required", REPAIR_FULL_SCHEMAS,
                       as_given(&empty_array));
        add_if_missing(composer, &made, schema, "additionalProperties",
                       REPAIR_ADDITIONAL_PROPERTIES, compose_flag(true));
    } else if (strcmp(type, "array") == 0) {
        add_if_missing(composer, &made, schema, "items", REPAIR_FULL_SCHEMAS,
                       as_given(&empty_object));
    }
    if (place == OF_PROPERTY) {
        add_if_missing(composer, &made, schema, "description", REPAIR_PARAMETER_DESCRIPTIONS,
                       compose_word(""));
    }
    return made;
}

/* For a tool, and for the function in it. */
static JinjaInput tool_of(Composer *composer, const Value *tool) {
    const Value *function = value_get(tool, "function");
    const Value *parameters = value_get(tool, "parameters");
    JinjaInput made = compose_container(composer, VALUE_OBJECT, tool->count + MOST_ADDED_MEMBERS);
    for (uint32_t i = 0; i < tool->count; i++) {
        const Value *member = &tool->items[i];
        compose_add(&made, member->key,
                    member == function && member->kind == VALUE_OBJECT ? tool_of(composer, member)
                    : member == parameters ? schema_of(composer, member, OF_FUNCTION)
                                           : as_given(member));
    }
    if (function == NULL) {
        add_if_missing(composer, &made, tool, "description", REPAIR_TOOL_DESCRIPTIONS,
                       compose_word(""));
        if (parameters == NULL && compose_repairs(composer, REPAIR_FULL_SCHEMAS)) {
            compose_add(&made, "parameters", schema_of(composer, &empty_object, OF_FUNCTION));
        }
    }
    return made;
}

JinjaInput tool_list_compose(Composer *composer, const Value *tools) {
    if (tools == NULL) {
        return compose_repairs(composer, REPAIR_EMPTY_TOOLS) ? as_given(&empty_array)
                                                             : COMPOSE_NONE;
    }
    if ((composer->repairs & TOOL_REPAIRS) == 0) {
        /* Most requests need no copy. Once the first repair is tried, it shows which apply. */
        composer->applicable |= REPAIR_BIT(REPAIR_TOOL_DESCRIPTIONS);
        return as_given(tools);
    }
    JinjaInput list = compose_container(composer, VALUE_ARRAY, tools->count);
    for (uint32_t i = 0; i < tools->count && !composer->out_of_memory; i++) {
        compose_add(&list, NULL, tool_of(composer, &tools->items[i]));
    }
    return list;
}
