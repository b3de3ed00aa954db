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
