#include "server/http/libmicrohttpd.h"

#include "base/size.h"
#include "os/library.h"

#define SYMBOL(name) {"MHD_" #name, offsetof(Libmicrohttpd, name)},

snug_status libmicrohttpd_load(Libmicrohttpd *library, snug_error *error) {
    static const char *const names[] = {"libmicrohttpd.so.12", NULL};
    static const OsSymbol symbols[] = {LIBMICROHTTPD_FUNCTIONS(SYMBOL)};
    const char *cause = os_library_load(names, symbols, COUNT_OF(symbols), library);
    if (cause != NULL) {
        return FAIL(error, SNUG_FAILED,
                    "serving needs libmicrohttpd, which did not load (%s); install "
                    "libmicrohttpd12, or raise ulimit -v if one is set",
                    cause);
    }
    return SNUG_OK;
}
