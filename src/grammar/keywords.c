#include "grammar/keywords.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

#define MAX_SEGMENT_BYTES 512

#define KIND(name) (1U << VALUE_##name)
#define ANY_KIND (~0U)
#define NUMBER (KIND(INTEGER) | KIND(REAL))
#define SCHEMA (KIND(OBJECT) | KIND(BOOL))

static bool is_count(const Value *item) {
    double real;
    return value_as_real(item, &real) && real >= 0 && real == floor(real);
}

static bool is_not_infinite(const Value *item) {
    return item->kind != VALUE_REAL || isfinite(item->real);
}

static bool is_type(const Value *item) {
    return keywords_types(item) != 0;
}

static bool has_only_strings(const Value *list) {
    for (uint32_t i = 0; i < list->count; i++) {
        if (list->items[i].kind != VALUE_STRING) {
            return false;
        }
    }
    return true;
}

static const struct {
    const char *name;
    unsigned kinds;                   /* a bit for each ValueKind that the value may have */
    bool (*check)(const Value *item); /* a further test of the value, or NULL */
} supported[KEY_COUNT] = {
    [KEY_TYPE] = {"type", ANY_KIND, is_type},
    [KEY_PROPERTIES] = {"properties", KIND(OBJECT), NULL},
    [KEY_REQUIRED] = {"required", KIND(ARRAY), has_only_strings},
    [KEY_ADDITIONAL_PROPERTIES] = {"additionalProperties", SCHEMA, NULL},
    [KEY_PATTERN_PROPERTIES] = {"patternProperties", KIND(OBJECT), NULL},
    [KEY_PROPERTY_NAMES] = {"propertyNames", SCHEMA, NULL},
    [KEY_MIN_PROPERTIES] = {"minProperties", NUMBER, is_count},
    [KEY_MAX_PROPERTIES] = {"maxProperties", NUMBER, is_count},
    [KEY_ITEMS] = {"items", SCHEMA | KIND(ARRAY), NULL},
    [KEY_PREFIX_ITEMS] = {"prefixItems", KIND(ARRAY), NULL},
    [KEY_ADDITIONAL_ITEMS] = {"additionalItems", SCHEMA, NULL},
    [KEY_MIN_ITEMS] = {"minItems", NUMBER, is_count},
    [KEY_MAX_ITEMS] = {"maxItems", NUMBER, is_count},
    [KEY_UNIQUE_ITEMS] = {"uniqueItems", KIND(BOOL), NULL},
    [KEY_MIN_LENGTH] = {"minLength", NUMBER, is_count},
    [KEY_MAX_LENGTH] = {"maxLength", NUMBER, is_count},
    [KEY_PATTERN] = {"pattern", KIND(STRING), NULL},
    [KEY_FORMAT] = {"format", KIND(STRING), NULL},
    [KEY_MINIMUM] = {"minimum", NUMBER, is_not_infinite},
    [KEY_MAXIMUM] = {"maximum", NUMBER, is_not_infinite},
    [KEY_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", NUMBER | KIND(BOOL), is_not_infinite},
    [KEY_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", NUMBER | KIND(BOOL), is_not_infinite},
    [KEY_MULTIPLE_OF] = {"multipleOf", NUMBER, is_not_infinite},
    [KEY_REF] = {"$ref", KIND(STRING), NULL},
    [KEY_ALL_OF] = {"allOf", KIND(ARRAY), NULL},
    [KEY_ANY_OF] = {"anyOf", KIND(ARRAY), NULL},
    [KEY_ONE_OF] = {"oneOf", KIND(ARRAY), NULL},
    [KEY_NOT] = {"not", SCHEMA, NULL},
    [KEY_CONST] = {"const", ANY_KIND, NULL},
    [KEY_ENUM] = {"enum", KIND(ARRAY), NULL},
    [KEY_NULLABLE] = {"nullable", ANY_KIND, NULL},
};

static const char *const unsupported[] = {
    "if",          "contains",         "dependentRequired",     "dependentSchemas", "dependencies",
    "$dynamicRef", "unevaluatedItems", "unevaluatedProperties", "$recursiveRef",    "divisibleBy",
};

static void read_member(const Value *member, Keywords *keywords) {
    for (Keyword key = 0; key < KEY_COUNT; key++) {
        if (strcmp(member->key, supported[key].name) == 0) {
            if ((supported[key].kinds >> member->kind & 1) != 0 &&
                (supported[key].check == NULL || supported[key].check(member))) {
                *(key < KEY_REF ? &keywords->own_count : &keywords->applicator_count) += 1;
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
    for (uint32_t i = 0; schema->kind == VALUE_OBJECT && i < schema->count; i++) {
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
    for (uint32_t i = 0; i < value_array_length(type); i++) {
        if (named_type(&type->items[i]) == 0) {
            return 0;
        }
        types |= named_type(&type->items[i]);
    }
    return types;
}

const Value *schema_member(const Value *object, TextView key) {
    for (uint32_t i = object != NULL && object->kind == VALUE_OBJECT ? object->count : 0;
         i-- > 0;) {
        const char *name = object->items[i].key;
        if (strncmp(name, key.data, key.length) == 0 &&
            strnlen(name, key.length + 1) == key.length) {
            return &object->items[i];
        }
    }
    return NULL;
}

/* Decodes the % and ~ escapes of a JSON pointer's segment into `out`, and returns its end. */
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
        if (rest > segment && *rest == '\0' && index < value_array_length(found)) {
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
        return text_equals(value_text(a), value_text(b));
    default:
        return a->count == b->count;
    }
}

/* ---- Patterns for the values of "format". Each accepts the usual spellings, not all. ---- */

#define MONTH_AND_DAY                                                                              \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DATE "(" YEAR "-" MONTH_AND_DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define COUNT "\\d{1,12}"
#define SPAN_OF_TIME "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define SPAN_OF_DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define LABEL "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
#define HOST "(" LABEL "\\.)*[A-Za-z][A-Za-z0-9]*(-+[A-Za-z0-9]+)*"
#define HOSTNAME "^(?=.{1,63}$)" HOST "$"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL "^" ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[A-Za-z]" LABEL "$"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "(" OCTET "\\.){3}" OCTET
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define AROUND_GAP(before, after) "|" GROUPS(before) "::" GROUPS(after)
#define IPV6                                                                                       \
    "((" GROUP ":){7}" GROUP "|::(" GROUP ":)?" IPV4                                               \
    "|::" GROUPS(6) "|" GROUPS(6) "::" AROUND_GAP(0, 5) AROUND_GAP(1, 4) AROUND_GAP(2, 3)          \
        AROUND_GAP(3, 2) AROUND_GAP(4, 1) AROUND_GAP(5, 0) ")"
#define UUID(version, variant)                                                                     \
    "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
/* An IRI is a URI that also allows these letters. The macros below take them as `more`. */
#define IRI_LETTERS "\\u00a1-\\ud7ff"
#define URI_CHARACTER(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX "{2})"
#define PATH(more) "(/" URI_CHARACTER(":@" more) "*)*"
#define QUERY(more) "(\\?" URI_CHARACTER(":@/?" more) "*)?(#" URI_CHARACTER(":@/?" more) "*)?"
#define SERVER(more)                                                                               \
    "//(" URI_CHARACTER(":" more) "+@)?([\\w." more "-]*|\\[" IPV6 "\\])(:\\d{1,5})?" PATH(more)
#define SEGMENTS(first, more) "/?(" URI_CHARACTER(first more) "+" PATH(more) ")?"
#define URI(more) "[A-Za-z][A-Za-z0-9+.-]*:(" SERVER(more) "|" SEGMENTS(":@", more) ")" QUERY(more)
#define REFERENCE(more)                                                                            \
    "^(" URI(more) "|(" SERVER(more) "|" SEGMENTS("@", more) ")" QUERY(more) ")$"
#define POINTER "(/([^~/]|~[01])*)*"

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" COUNT "W|" SPAN_OF_TIME "|" SPAN_OF_DAYS "(" SPAN_OF_TIME ")?)$"},
    {"email", EMAIL},
    {"idn-email", EMAIL},
    {"hostname", HOSTNAME},
    {"idn-hostname", HOSTNAME},
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^" IPV6 "$"},
    {"uuid", UUID(HEX, HEX)},
    {"uuid4", UUID("4", "[89abAB]")},
    {"uri", "^" URI("") "$"},
    {"iri", "^" URI(IRI_LETTERS) "$"},
    {"uri-reference", REFERENCE("")},
    {"iri-reference", REFERENCE(IRI_LETTERS)},
    {"json-pointer", "^" POINTER "$"},
    {"relative-json-pointer", "^(0|[1-9]\\d{0,5})(#|" POINTER ")$"},
    {"regex", ""},
    {"uri-template", ""},
};

const char *format_pattern(const Value *name) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (value_is_string(name, formats[i].name)) {
            return formats[i].pattern;
        }
    }
    return NULL;
}
