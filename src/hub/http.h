/* Requests to the hub: redirects, the token, time-outs and retries. */
#ifndef SNUG_HUB_HTTP_H
#define SNUG_HUB_HTTP_H

#include "base/ledger.h"
#include "hub/name.h"

typedef struct Http Http;

typedef enum HttpMethod {
    HTTP_HEAD,
    HTTP_GET,   /* a body of unknown size; a retry starts it again */
    HTTP_REST,  /* a file from `offset` on, in ranges; a server may ignore them */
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
    /* This is called often, even while nothing arrives, and cancels by returning false. If it is
     * NULL, the client's progress callback is called instead. */
    bool (*should_continue)(void *user);
    void *user;
} HttpRequest;

typedef struct HttpReply {
    long code;           /* of the last response; 0 if there was none */
    char error_code[32]; /* the hub's X-Error-Code */
    char hash[80];       /* for HTTP_HEAD: the ETag without quotes, not yet validated */
    uint64_t size;       /* for HTTP_HEAD; SIZE_HUGE if the server gave none */
} HttpReply;

/* A token that the hub rejects is not sent again, since a public repository needs none. */
typedef enum TokenUse { TOKEN_NONE, TOKEN_SENT, TOKEN_REJECTED } TokenUse;

/* `progress` is told about waits, and may cancel them. It may be NULL. */
snug_status http_open(Ledger *ledger, const snug_progress *progress, Http **opened,
                      snug_error *error);
/* Accepts NULL. */
void http_close(Http *client);
TokenUse http_token_use(const Http *client);
/* Whether an HTTP_RANGE request has failed because the server ignores ranges. */
bool http_ignores_ranges(const Http *client);
/* The endpoint's host, for messages. */
const char *http_host(const Http *client);

/* Retries what may be a passing failure. `reply` is filled even if the request fails. */
snug_status http_send(Http *client, const HttpRequest *request, HttpReply *reply,
                      snug_error *error);

/* Percent-encodes a name of at most NAME_MAX_BYTES. */
LongText http_escape(const char *name, bool keep_slashes);

#endif
