/* A read-only tree of settings: a JSON document, or a GGUF file's metadata. */
#ifndef SNUG_BASE_VALUE_H
#define SNUG_BASE_VALUE_H

#include "base/text_view.h"

#include <stdint.h>

typedef enum value_kind {
    VALUE_NULL,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_OBJECT,
    VALUE_STORED_ARRAY /* a long GGUF array that stays in its file: see format/gguf/gguf.h */
} value_kind;

typedef struct value value;
struct value {
    const char *key; /* its name, as a member of an object */
    value_kind kind;
    uint32_t count; /* bytes of a string, or items of an array or object */
    union {
        bool boolean;
        int64_t integer;
        double real;
        const char *string; /* NUL-terminated */
        const value *items;
        const struct gguf_stored_array *stored;
    };
};

/* NULL if `object` is NULL or no object, or if the member is absent or null. The last of two equal
 * keys wins, as in Python. The search is linear. */
const value *value_get(const value *object, const char *key);

/* These accept NULL, and return false or NULL for another kind. 4.0 counts as an integer. */
bool value_as_integer(const value *item, int64_t *out);
bool value_as_real(const value *item, double *out);
const char *value_as_string(const value *item);
bool value_is_true(const value *item);
bool value_is_string(const value *item, const char *expected);

/* A string's text, or else an empty one. */
static inline text_view value_text(const value *item) {
    return value_as_string(item) != NULL ? (text_view){item->string, item->count}
                                         : TEXT_LITERAL("");
}

static inline bool value_flag(const value *object, const char *key, bool if_absent) {
    const value *flag = value_get(object, key);
    return flag != NULL ? value_is_true(flag) : if_absent;
}

/* An array's length, or else 0. */
static inline uint32_t value_array_length(const value *item) {
    return item != NULL && item->kind == VALUE_ARRAY ? item->count : 0;
}

#endif
