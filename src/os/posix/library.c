#include "os/library.h"

#include <dlfcn.h>
#include <string.h>

const char *os_library_load(const char *const *names, const OsSymbol *symbols, size_t count,
                            void *table) {
    void *library = NULL;
    for (; library == NULL && *names != NULL; names++) {
        library = dlopen(*names, RTLD_LAZY | RTLD_LOCAL);
    }
    for (size_t i = 0; i < count; i++) {
        void *address = library != NULL ? dlsym(library, symbols[i].name) : NULL;
        if (address == NULL) {
            const char *cause = dlerror();
            return cause != NULL ? cause : symbols[i].name;
        }
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return NULL;
}

OsLibrary *os_library_open(const char *path, const char **cause) {
    OsLibrary *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    *cause = library == NULL ? dlerror() : NULL;
    return library;
}

void *os_library_find(OsLibrary *library, const char *name) {
    return dlsym(library, name);
}

const char *os_library_path_of(const void *address) {
    Dl_info found;
    return dladdr(address, &found) != 0 ? found.dli_fname : NULL;
}
