#include "grammar/keywords.h"

#include "base/size.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SEGMENT_BYTES 512

static bool is_anything(const Value *item) {
    (void)item;
    return true;
}

static bool is_string(const Value *item) {
    return item->kind == VALUE_STRING;
}

static bool is_flag(const Value *item) {
    return item->kind == VALUE_BOOL;
}

static bool is_list(const Value *item) {
    return item->kind == VALUE_ARRAY;
}

static bool is_map(const Value *item) {
    return item->kind == VALUE_OBJECT;
}

static bool is_schema(const Value *item) {
    return is_map(item) || is_flag(item);
}

static bool is_schema_or_list(const Value *item) {
    return is_schema(item) || is_list(item);
}

static bool is_number(const Value *item) {
    double real;
    return value_as_real(item, &real) && isfinite(real);
}

static bool is_number_or_flag(const Value *item) {
    return is_number(item) || is_flag(item);
}

static bool is_count(const Value *item) {
    double real;
    return value_as_real(item, &real) && real >= 0 && real == floor(real);
}

static bool is_type(const Value *item) {
    return keywords_types(item) != 0;
}

static bool is_names(const Value *item) {
    for (uint32_t i = 0; is_list(item) && i < item->count; i++) {
        if (!is_string(&item->items[i])) {
            return false;
        }
    }
    return is_list(item);
}

static const struct {
    const char *name;
    bool (*is_well_formed)(const Value *item);
} supported[KEY_COUNT] = {
    [KEY_TYPE] = {"type", is_type},
    [KEY_PROPERTIES] = {"properties", is_map},
    [KEY_REQUIRED] = {"required", is_names},
    [KEY_ADDITIONAL_PROPERTIES] = {"additionalProperties", is_schema},
    [KEY_PATTERN_PROPERTIES] = {"patternProperties", is_map},
    [KEY_PROPERTY_NAMES] = {"propertyNames", is_schema},
    [KEY_MIN_PROPERTIES] = {"minProperties", is_count},
    [KEY_MAX_PROPERTIES] = {"maxProperties", is_count},
    [KEY_ITEMS] = {"items", is_schema_or_list},
    [KEY_PREFIX_ITEMS] = {"prefixItems", is_list},
    [KEY_ADDITIONAL_ITEMS] = {"additionalItems", is_schema},
    [KEY_MIN_ITEMS] = {"minItems", is_count},
    [KEY_MAX_ITEMS] = {"maxItems", is_count},
    [KEY_UNIQUE_ITEMS] = {"uniqueItems", is_flag},
    [KEY_MIN_LENGTH] = {"minLength", is_count},
    [KEY_MAX_LENGTH] = {"maxLength", is_count},
    [KEY_PATTERN] = {"pattern", is_string},
    [KEY_FORMAT] = {"format", is_string},
    [KEY_MINIMUM] = {"minimum", is_number},
    [KEY_MAXIMUM] = {"maximum", is_number},
    [KEY_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", is_number_or_flag},
    [KEY_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", is_number_or_flag},
    [KEY_MULTIPLE_OF] = {"multipleOf", is_number},
    [KEY_REF] = {"$ref", is_string},
    [KEY_ALL_OF] = {"allOf", is_list},
    [KEY_ANY_OF] = {"anyOf", is_list},
    [KEY_ONE_OF] = {"oneOf", is_list},
    [KEY_NOT] = {"not", is_schema},
    [KEY_CONST] = {"const", is_anything},
    [KEY_ENUM] = {"enum", is_list},
    [KEY_NULLABLE] = {"nullable", is_anything},
};

static const char *const unsupported[] = {
    "if",          "contains",         "dependentRequired",     "dependentSchemas", "dependencies",
    "$dynamicRef", "unevaluatedItems", "unevaluatedProperties", "$recursiveRef",    "divisibleBy",
};

static void read_member(const Value *member, Keywords *keywords) {
    for (Keyword key = 0; key < KEY_COUNT; key++) {
        if (strcmp(member->key, supported[key].name) == 0) {
            if (supported[key].is_well_formed(member)) {
                *(key < KEY_REF ? &keywords->own_count : &keywords->leading_count) += 1;
                keywords->of[key] = member;
            } else if (member->kind != VALUE_NULL) {
                keywords->malformed = member;
            }
            return;
        }
    }
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        if (strcmp(member->key, unsupported[i]) == 0) {
            keywords->unsupported = member;
        }
    }
}

void keywords_read(const Value *schema, Keywords *keywords) {
    *keywords = (Keywords){0};
    for (uint32_t i = 0; is_map(schema) && i < schema->count; i++) {
        read_member(&schema->items[i], keywords);
    }
}

static unsigned named_type(const Value *name) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (value_is_string(name, names[i])) {
            return 1U << i == TYPE_FRACTION ? TYPE_FRACTION | TYPE_INTEGER : 1U << i;
        }
    }
    return 0;
}

unsigned keywords_types(const Value *type) {
    unsigned types = named_type(type);
    for (uint32_t i = 0; is_list(type) && i < type->count; i++) {
        if (named_type(&type->items[i]) == 0) {
            return 0;
        }
        types |= named_type(&type->items[i]);
    }
    return types;
}

const Value *schema_member(const Value *object, TextView key) {
    for (uint32_t i = object != NULL && is_map(object) ? object->count : 0; i-- > 0;) {
        const char *name = object->items[i].key;
        if (strncmp(name, key.data, key.length) == 0 &&
            strnlen(name, key.length + 1) == key.length) {
            return &object->items[i];
        }
    }
    return NULL;
}

/* Undoes a URI's escapes and a pointer's. Returns where the segment ends. */
static const char *read_segment(const char *at, const char *end, char *out) {
    size_t length = 0;
    for (; at < end && *at != '/' && length < MAX_SEGMENT_BYTES; at++) {
        if (*at == '%' && end - at > 2) {
            out[length++] = (char)strtol((const char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else if (*at == '~' && end - at > 1) {
            out[length++] = *++at == '1' ? '/' : '~';
        } else {
            out[length++] = *at;
        }
    }
    out[length] = '\0';
    return at;
}

const Value *schema_follow(const Value *root, TextView reference, uint64_t *steps) {
    const Value *found = text_starts_with(reference, TEXT_LITERAL("#")) ? root : NULL;
    const char *end = reference.data + reference.length;
    for (const char *at = reference.data + 1; found != NULL && at < end;) {
        char segment[MAX_SEGMENT_BYTES + 1], *rest;
        if (*at != '/') {
            return NULL;
        }
        at = read_segment(at + 1, end, segment);
        const unsigned long index = strtoul(segment, &rest, 10);
        *steps += found->count;
        if (is_list(found) && rest > segment && *rest == '\0' && index < found->count) {
            found = &found->items[index];
        } else {
            found = schema_member(found, text_of(segment));
        }
    }
    return found;
}

bool schema_may_equal(const Value *a, const Value *b) {
    int64_t left, right;
    if (value_as_integer(a, &left) && value_as_integer(b, &right)) {
        return left == right;
    }
    if (a->kind != b->kind) {
        return false;
    }
    switch (a->kind) {
    case VALUE_BOOL:
        return a->boolean == b->boolean;
    case VALUE_REAL:
        return a->real == b->real;
    case VALUE_STRING:
        return text_equals(schema_text(a), schema_text(b));
    default:
        return a->count == b->count;
    }
}
