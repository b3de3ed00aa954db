/* Libraries that only some commands need, loaded on first use. They then stay. */
#ifndef SNUG_OS_LIBRARY_H
#define SNUG_OS_LIBRARY_H

#include <stddef.h>

typedef struct OsSymbol {
    const char *name;
    size_t offset; /* of its pointer in the caller's table */
} OsSymbol;

/* Fills `table` from the first of `names`, which end in NULL, that loads. Returns NULL, or why it
 * could not. */
const char *os_library_load(const char *const *names, const OsSymbol *symbols, size_t count,
                            void *table);

#endif
