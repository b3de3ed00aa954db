/* The keywords of JSON Schema that restrict a value. All others are ignored as annotations. */
#ifndef SNUG_GRAMMAR_KEYWORDS_H
#define SNUG_GRAMMAR_KEYWORDS_H

#include "base/utf8.h"
#include "base/value.h"

typedef enum Keyword {
    KEY_TYPE,
    KEY_PROPERTIES,
    KEY_REQUIRED,
    KEY_ADDITIONAL_PROPERTIES,
    KEY_PATTERN_PROPERTIES,
    KEY_PROPERTY_NAMES,
    KEY_MIN_PROPERTIES,
    KEY_MAX_PROPERTIES,
    KEY_ITEMS,
    KEY_PREFIX_ITEMS,
    KEY_ADDITIONAL_ITEMS,
    KEY_MIN_ITEMS,
    KEY_MAX_ITEMS,
    KEY_UNIQUE_ITEMS,
    KEY_MIN_LENGTH,
    KEY_MAX_LENGTH,
    KEY_PATTERN,
    KEY_FORMAT,
    KEY_MINIMUM,
    KEY_MAXIMUM,
    KEY_EXCLUSIVE_MINIMUM,
    KEY_EXCLUSIVE_MAXIMUM,
    KEY_MULTIPLE_OF,
    KEY_REF, /* this and the later keywords add further constraints on the same value */
    KEY_ALL_OF,
    KEY_ANY_OF,
    KEY_ONE_OF,
    KEY_NOT,
    KEY_CONST,
    KEY_ENUM,
    KEY_NULLABLE,
    KEY_COUNT
} Keyword;

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8, /* a number that is no integer */
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127
};

typedef struct Keywords {
    const Value *of[KEY_COUNT];           /* NULL if absent or malformed */
    uint32_t own_count, applicator_count; /* how many are present before KEY_REF, and from it on */
    const Value *malformed, *unsupported; /* one offending member of each sort, or NULL */
} Keywords;

void keywords_read(const Value *schema, Keywords *keywords);
/* The TYPE_* bits that a "type" allows; 0 if it is malformed. */
unsigned keywords_types(const Value *type);

/* An object's member, or NULL. Unlike value_get, this also finds one whose value is null. */
const Value *schema_member(const Value *object, TextView key);
/* The value at a pointer such as "#/$defs/a", or NULL. Adds the members searched to `*steps`. */
const Value *schema_follow(const Value *root, TextView reference, uint64_t *steps);
/* JSON Schema's equality, where 1 equals 1.0. Containers are compared only by kind and size. */
bool schema_may_equal(const Value *a, const Value *b);

/* The regular expression for a "format". NULL for a name that the standard does not define, which
 * is only an annotation, and empty for a format that no pattern describes. */
const char *format_pattern(const Value *name);

#endif
