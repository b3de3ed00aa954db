/* HTTP for one thread: connections, their timeouts, uploads and responses. This layer knows nothing
 * about routes or models; it passes each request to an HttpHandler. */
#ifndef SNUG_SERVER_HTTP_HTTP_H
#define SNUG_SERVER_HTTP_HTTP_H

#include "base/ledger.h"
#include "base/text_view.h"
#include "os/socket.h"
#include "server/http/access.h"
#include "server/log.h"
#include "server/request_memory.h"

#include <microhttpd.h>

typedef enum HttpPhase {
    HTTP_UNUSED,    /* this entry of the table has no connection */
    HTTP_IDLE,      /* the client is between requests, or is still sending headers */
    HTTP_RECEIVING, /* the client is sending a body */
    HTTP_RESPONDING /* the client is waiting for its response or reading it */
} HttpPhase;

/* A connection, and the request that is on it. */
typedef struct HttpConnection {
    struct HttpServer *server;
    struct MHD_Connection *handle;
    OsSocket socket;
    HttpPhase phase;
    double since;   /* when the phase began, or when the response last made progress */
    bool suspended; /* the connection waits for http_resume */
    bool hung_up;   /* the client has closed its side */
    bool shut_down; /* the server has shut the socket down, and libmicrohttpd will drop it */

    const char *method, *path;
    Rejection rejection; /* is sent once the client has finished sending its body */
    bool keeps_body;
    char *body;
    size_t received;        /* the bytes of body so far, kept or not */
    double received_at;     /* when the last of those bytes arrived */
    LoanTicket ticket;      /* for the loan that the next bytes of the body need, or 0 */
    const char *request_id; /* the response's X-Request-Id, or NULL */
    bool responded;         /* the response's status and headers are queued */
} HttpConnection;

typedef struct HttpHandler {
    /* `begin` sees a request's headers. It may fill in the rejection, or call http_keep_body. */
    void (*begin)(void *user, HttpConnection *connection);
    /* `respond` sends the response or the rejection, or else suspends the connection and is called
     * again after http_resume. Returning false closes the connection. */
    bool (*respond)(void *user, HttpConnection *connection);
    /* `write_stream` writes the body of http_send_stream. It returns a number of bytes, 0 to
     * suspend the connection, HTTP_STREAM_ENDED or HTTP_STREAM_BROKEN. */
    ssize_t (*write_stream)(void *user, HttpConnection *connection, char *data, size_t capacity);
    /* `end` is called once for each `begin`, however the request ended. */
    void (*end)(void *user, HttpConnection *connection);
} HttpHandler;

#define HTTP_STREAM_ENDED MHD_CONTENT_READER_END_OF_STREAM
#define HTTP_STREAM_BROKEN MHD_CONTENT_READER_END_WITH_ERROR
#define HTTP_UNKNOWN_LENGTH MHD_SIZE_UNKNOWN

typedef struct HttpServer {
    /* The caller sets these fields before http_start. */
    OsListener listener; /* http_drain closes the socket, and sets it to OS_NO_SOCKET */
    AccessRules access;
    const ServerSizes *sizes;
    RequestMemory *memory; /* holds the bodies */
    uint32_t timeout_seconds;
    ServerLog log;
    const HttpHandler *handler;
    void *user;
    /* If set, a stalled connection is closed after a short grace period, not `timeout_seconds`. */
    bool closes_stalled;

    struct MHD_Daemon *daemon;
    OsSocket daemon_events;      /* is readable when one of libmicrohttpd's sockets is ready */
    HttpConnection *connections; /* has `sizes->connections` entries */
    uint32_t connection_count;
    OsWatch *watches;
    double polled_at;    /* when http_wait last returned */
    double accept_after; /* accepting pauses until then, after the system has refused a socket */
    bool must_run;       /* libmicrohttpd has work that no socket signals */
    bool draining;       /* the listener is closed, and connections close after their response */
    uint64_t timed_out;  /* counts the requests that were cut off for sending or reading slowly */
} HttpServer;

/* ---- The event loop ---- */

/* Loads libmicrohttpd, which all the other functions need. */
snug_status http_load_library(snug_error *error);
/* Takes the table of connections from `tables`. Call http_stop also after a failure. */
snug_status http_start(HttpServer *server, Ledger *tables, snug_error *error);
void http_stop(HttpServer *server);
/* Sleeps until a socket or a timeout needs http_run, `wakeup` is set, the time `until` comes, or a
 * signal makes `is_interrupted` return nonzero. It resets `wakeup`. */
void http_wait(HttpServer *server, OsEvent wakeup, double until, int (*is_interrupted)(void));
/* Accepts, reads and writes what is ready, and closes the connections that are overdue. */
void http_run(HttpServer *server);
/* Closes the listener and the idle connections. */
void http_drain(HttpServer *server);
void http_resume(HttpConnection *connection);
/* Makes the connection keep the request's body as it arrives. Returns false with a rejection if
 * the headers announce a text/plain, multipart, compressed or oversized body. An upload that needs
 * a loan suspends its connection; resume that once its `ticket` is settled. */
bool http_keep_body(HttpConnection *connection);
void http_drop_body(HttpConnection *connection);
/* Rejects the stalled uploads of other connections. Returns whether that has freed any memory. */
bool http_drop_stalled_bodies(const HttpConnection *except);
/* Rejects a request for which no loan can be had. It may be others that hold the memory. */
void http_reject_for_memory(HttpConnection *connection);

/* ---- Responses. A send function returns false if the connection has to close. ---- */

/* A list of headers ends in a row of zeros. A header whose value is NULL is left out. */
typedef struct HttpHeader {
    const char *name, *value;
} HttpHeader;

/* Returns the value of one of the request's headers, or NULL. */
const char *http_header(const HttpConnection *connection, const char *name);
void http_suspend(HttpConnection *connection);

/* Sends a copy of `body`. */
bool http_send_text(HttpConnection *connection, unsigned status, TextView body,
                    const HttpHeader *headers);
/* Sends a built-in file of the web page, without copying it, under the page's security policy. */
bool http_send_page_file(HttpConnection *connection, const char *type, TextView contents);
bool http_send_preflight(HttpConnection *connection);
/* Sends status 200, and a body of `length` bytes that the handler's `write_stream` produces. */
bool http_send_stream(HttpConnection *connection, uint64_t length, const HttpHeader *headers);

#endif
