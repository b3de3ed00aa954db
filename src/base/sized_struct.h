/* Public structs start with their size, so a program built against another release still works. */
#ifndef SNUG_BASE_SIZED_STRUCT_H
#define SNUG_BASE_SIZED_STRUCT_H

#include <stddef.h>
#include <string.h>

/* Copies the fields that both structs have, and keeps `to`'s size. Either may be NULL. */
static inline void sized_struct_copy(void *to, const void *from) {
    if (to == NULL || from == NULL) {
        return;
    }
    const size_t to_size = *(const size_t *)to;
    const size_t from_size = *(const size_t *)from;
    const size_t shared = to_size < from_size ? to_size : from_size;
    if (shared > sizeof(size_t)) {
        memcpy((size_t *)to + 1, (const size_t *)from + 1, shared - sizeof(size_t));
    }
}

#endif
