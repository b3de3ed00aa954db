/* The functions of libmicrohttpd that the server uses. Only `snug serve` loads the library, because
 * it links GnuTLS, which would cost every other command megabytes of memory. */
#ifndef SNUG_SERVER_HTTP_LIBMICROHTTPD_H
#define SNUG_SERVER_HTTP_LIBMICROHTTPD_H

#include "base/error.h"

#include <microhttpd.h>

#define LIBMICROHTTPD_FUNCTIONS(EACH)                                                              \
    EACH(start_daemon)                                                                             \
    EACH(stop_daemon)                                                                              \
    EACH(add_connection)                                                                           \
    EACH(get_daemon_info)                                                                          \
    EACH(get_timeout)                                                                              \
    EACH(run)                                                                                      \
    EACH(get_connection_info)                                                                      \
    EACH(set_connection_option)                                                                    \
    EACH(lookup_connection_value)                                                                  \
    EACH(suspend_connection)                                                                       \
    EACH(resume_connection)                                                                        \
    EACH(create_response_from_buffer)                                                              \
    EACH(create_response_from_callback)                                                            \
    EACH(add_response_header)                                                                      \
    EACH(queue_response)                                                                           \
    EACH(destroy_response)

typedef struct Libmicrohttpd {
#define DECLARE(name) __typeof__(MHD_##name) *(name);
    LIBMICROHTTPD_FUNCTIONS(DECLARE)
#undef DECLARE
} Libmicrohttpd;

snug_status libmicrohttpd_load(Libmicrohttpd *library, snug_error *error);

#endif
