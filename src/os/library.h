/* Shared libraries that only some commands need. Each is loaded on first use, and stays loaded. */
#ifndef SNUG_OS_LIBRARY_H
#define SNUG_OS_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>

typedef struct OsSymbol {
    const char *name;
    size_t offset; /* where the symbol's address goes in the caller's table of pointers */
} OsSymbol;

/* Fills `table` from the first library that loads among `names`, a list that ends in NULL. Returns
 * NULL on success, or else the reason for the failure. */
const char *os_library_load(const char *const *names, const OsSymbol *symbols, size_t count,
                            void *table);

typedef struct OsLibrary OsLibrary;

/* Loads a plug-in and binds all its symbols now. A failure gives NULL, and a reason in `*cause`. */
OsLibrary *os_library_open(const char *path, const char **cause);
/* Returns NULL if the library has no such symbol. */
void *os_library_find(OsLibrary *library, const char *name);
/* The path of the loaded library that holds `address`, or NULL. */
const char *os_library_path_of(const void *address);

/* Writes the path of Snug's module `name`. A module lies beside libsnug or the program in a build
 * folder, and in PREFIX/lib/snug once they are installed. */
bool os_module_path(const char *name, char *path, size_t capacity);

#endif
