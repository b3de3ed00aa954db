/* A read-only tree of settings: a JSON document, or a GGUF file's metadata. */
#ifndef SNUG_BASE_VALUE_H
#define SNUG_BASE_VALUE_H

#include "base/text_view.h"
#include "snug.h"

typedef enum ValueKind {
    VALUE_NULL = SNUG_VALUE_NULL,
    VALUE_BOOL = SNUG_VALUE_BOOL,
    VALUE_INTEGER = SNUG_VALUE_INTEGER,
    VALUE_REAL = SNUG_VALUE_REAL,
    VALUE_STRING = SNUG_VALUE_STRING,
    VALUE_ARRAY = SNUG_VALUE_ARRAY,
    VALUE_OBJECT = SNUG_VALUE_OBJECT,
    VALUE_STORED_ARRAY /* a long GGUF array left in its file; `stored` is a GgufStoredArray */
} ValueKind;

/* Value is a public type, so that a program can hand the library a request that it has parsed. */
typedef snug_value Value;

/* NULL if `object` is NULL or no object, or if the member is absent or null. The last of two equal
 * keys wins, as in Python. The search is linear. */
const Value *value_get(const Value *object, const char *key);

/* These five accept NULL, and give false or NULL for the wrong kind. 4.0 counts as an integer. */
bool value_as_integer(const Value *item, int64_t *out);
bool value_as_real(const Value *item, double *out);
const char *value_as_string(const Value *item);
bool value_is_true(const Value *item);
bool value_is_string(const Value *item, const char *expected);

/* Returns the text of a string, and an empty text for any other value. */
static inline TextView value_text(const Value *item) {
    return value_as_string(item) != NULL ? (TextView){item->string, item->count} : TEXT_LITERAL("");
}

static inline bool value_flag(const Value *object, const char *key, bool if_absent) {
    const Value *flag = value_get(object, key);
    return flag != NULL ? value_is_true(flag) : if_absent;
}

/* Returns the length of an array, and 0 for any other value. */
static inline uint32_t value_array_length(const Value *item) {
    return item != NULL && item->kind == VALUE_ARRAY ? item->count : 0;
}

#endif
