/* libcurl, loaded on first use: with its TLS libraries it would cost every run megabytes of memory
 * and milliseconds of start-up. It then stays, since those libraries cannot be unloaded safely. */
#ifndef SNUG_HUB_LIBCURL_H
#define SNUG_HUB_LIBCURL_H

#include "base/error.h"

#include <curl/curl.h>

typedef struct Libcurl {
    CURLcode (*global_init)(long flags);
    void (*global_cleanup)(void);
    CURL *(*easy_init)(void);
    CURLcode (*easy_setopt)(CURL *handle, CURLoption option, ...);
    CURLcode (*easy_perform)(CURL *handle);
    CURLcode (*easy_getinfo)(CURL *handle, CURLINFO info, ...);
    void (*easy_cleanup)(CURL *handle);
    const char *(*easy_strerror)(CURLcode code);
} Libcurl;

snug_status libcurl_load(Libcurl *curl, snug_error *error);

#endif
