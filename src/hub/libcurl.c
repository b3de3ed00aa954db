#include "hub/libcurl.h"

#include "base/size.h"

#include <dlfcn.h>
#include <string.h>

static const char *const library_names[] = {"libcurl.so.4", "libcurl-gnutls.so.4"};

#define FUNCTION(name)                                                                             \
    { "curl_" #name, offsetof(libcurl, name) }

static const struct {
    const char *name;
    size_t offset;
} functions[] = {
    FUNCTION(global_init),  FUNCTION(global_cleanup), FUNCTION(easy_init),
    FUNCTION(easy_setopt),  FUNCTION(easy_perform),   FUNCTION(easy_getinfo),
    FUNCTION(easy_cleanup), FUNCTION(easy_strerror),
};

snug_status libcurl_load(libcurl *curl, snug_error *error) {
    void *library = NULL;
    for (size_t i = 0; !library && i < COUNT_OF(library_names); i++) {
        library = dlopen(library_names[i], RTLD_LAZY | RTLD_LOCAL);
    }
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        void *function = library ? dlsym(library, functions[i].name) : NULL;
        if (!function) {
            return FAIL(error, SNUG_FAILED,
                        "downloading needs libcurl, which did not load (%s); install libcurl4, or "
                        "raise ulimit -v if one is set",
                        dlerror());
        }
        memcpy((char *)curl + functions[i].offset, &function, sizeof function);
    }
    return SNUG_OK;
}
