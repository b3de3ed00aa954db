/* Requests to the hub: redirects, the token, time-outs and retries. */
#ifndef SNUG_HUB_HTTP_H
#define SNUG_HUB_HTTP_H

#include "base/ledger.h"
#include "hub/name.h"

#include <curl/curl.h>

typedef enum HttpMethod {
    HTTP_HEAD,
    HTTP_GET,   /* a body of unknown size; a retry starts it again */
    HTTP_REST,  /* a file from `offset` on; a server that ignores Range is accepted */
    HTTP_RANGE, /* a part of a file; a server that ignores Range is refused */
} HttpMethod;

typedef struct HttpRequest {
    HttpMethod method;
    const char *path;     /* follows the endpoint; already escaped */
    uint64_t offset, end; /* the range, for HTTP_REST and HTTP_RANGE */
    uint64_t file_bytes;  /* the size of the whole file, for the same two methods */
    /* Receives the body, in order. */
    snug_status (*write)(void *user, uint64_t offset, const void *data, size_t bytes,
                         snug_error *error);
    void *user;
    const char *step; /* names a download, whose progress is then reported in bytes; or NULL */
} HttpRequest;

typedef struct HttpReply {
    long code;           /* the HTTP status of the last response; 0 if there was none */
    char error_code[32]; /* the hub's X-Error-Code */
    char hash[80];       /* for HTTP_HEAD: the ETag without quotes, not yet validated */
    uint64_t size;       /* for HTTP_HEAD; SIZE_HUGE if the server gave none */
} HttpReply;

/* A token that the hub rejects is not sent again, since a public repository needs none. */
typedef enum TokenUse { TOKEN_NONE, TOKEN_SENT, TOKEN_REJECTED } TokenUse;

/* libcurl is loaded on first use: with its TLS libraries it would cost every run megabytes of
 * memory and milliseconds of start-up. It stays loaded, since those libraries cannot be unloaded
 * safely. */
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

typedef struct Http {
    Libcurl curl;
    CURL *handle;
    const snug_progress *progress;
    bool has_connected;
    bool ignores_ranges; /* an HTTP_RANGE request has failed because the server ignores ranges */
    TokenUse token;
    LongText endpoint;
    LongText origin; /* scheme, host and port, and a slash: the only place that gets the token */
    LongText host;   /* for messages */
    LongText authorization;
    struct curl_slist token_header;
    char detail[CURL_ERROR_SIZE];
} Http;

/* `client` starts zeroed, and must not move. `progress`, which may be NULL, is called often, even
 * while nothing arrives, and may cancel a request. */
snug_status http_open(Http *client, Ledger *ledger, const snug_progress *progress,
                      snug_error *error);
/* Accepts a client that was never opened, or that failed to open. */
void http_close(Http *client);

/* Like progress_report, with the message for a cancelled download. */
snug_status download_report(const snug_progress *progress, const char *step, uint64_t done,
                            uint64_t total, snug_error *error);

/* Sends a request, and retries transient failures. `reply` is filled even if the request fails. */
snug_status http_send(Http *client, const HttpRequest *request, HttpReply *reply,
                      snug_error *error);

/* Percent-encodes a name of at most NAME_MAX_BYTES. */
LongText http_escape(const char *name, bool keep_slashes);

#endif
