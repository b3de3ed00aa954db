#include "hub/libcurl.h"

#include "base/size.h"
#include "os/library.h"

static const char *const library_names[] = {"libcurl.so.4", "libcurl-gnutls.so.4", NULL};

#define FUNCTION(name)                                                                             \
    { "curl_" #name, offsetof(Libcurl, name) }

static const OsSymbol functions[] = {
    FUNCTION(global_init),  FUNCTION(global_cleanup), FUNCTION(easy_init),
    FUNCTION(easy_setopt),  FUNCTION(easy_perform),   FUNCTION(easy_getinfo),
    FUNCTION(easy_cleanup), FUNCTION(easy_strerror),
};

snug_status libcurl_load(Libcurl *curl, snug_error *error) {
    const char *cause = os_library_load(library_names, functions, COUNT_OF(functions), curl);
    if (cause) {
        return FAIL(error, SNUG_FAILED,
                    "downloading needs libcurl, which did not load (%s); install libcurl4, or "
                    "raise ulimit -v if one is set",
                    cause);
    }
    return SNUG_OK;
}
