#include "base/value.h"

#include <math.h>
#include <string.h>

const Value *value_get(const Value *object, const char *key) {
    if (object == NULL || object->kind != VALUE_OBJECT) {
        return NULL;
    }
    for (uint32_t i = object->count; i-- > 0;) {
        const Value *member = &object->items[i];
        if (strcmp(member->key, key) == 0) {
            return member->kind == VALUE_NULL ? NULL : member;
        }
    }
    return NULL;
}

bool value_as_integer(const Value *item, int64_t *out) {
    if (item != NULL && item->kind == VALUE_INTEGER) {
        *out = item->integer;
        return true;
    }
    if (item != NULL && item->kind == VALUE_REAL && fabs(item->real) <= 0x1p53 &&
        item->real == floor(item->real)) {
        *out = (int64_t)item->real;
        return true;
    }
    return false;
}

bool value_as_real(const Value *item, double *out) {
    if (item == NULL || (item->kind != VALUE_INTEGER && item->kind != VALUE_REAL)) {
        return false;
    }
    *out = item->kind == VALUE_REAL ? item->real : (double)item->integer;
    return true;
}

const char *value_as_string(const Value *item) {
    return item != NULL && item->kind == VALUE_STRING ? item->string : NULL;
}

bool value_is_true(const Value *item) {
    return item != NULL && item->kind == VALUE_BOOL && item->boolean;
}

bool value_is_string(const Value *item, const char *expected) {
    return value_as_string(item) != NULL && text_equals(value_text(item), text_of(expected));
}
