/* Connections, with their uploads and responses. libmicrohttpd speaks the protocol, but this file
 * accepts, waits and times out: the library does not watch a suspended connection, and its timeout
 * lets a client drip bytes for ever. */
#include "server/http/http.h"

#include "os/library.h"
#include "os/thread.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#define ACCEPT_RETRY_SECONDS 0.02
#define SLOWEST_UPLOAD_BYTES_PER_SECOND 16384.0
/* A client that is idle or sending counts as stalled after this much silence. */
#define SENDER_GRACE_SECONDS 1.0
/* The same for a client that reads a response. It is longer, as eviction wastes that response. */
#define READER_GRACE_SECONDS 5.0
/* Most clients read nothing until they have sent their whole body, so the server reads and discards
 * this much of a rejected body before it responds. */
#define MAX_DISCARDED_BYTES (256 * MIB)
#define STREAM_BLOCK_BYTES (4 * KIB)
#define PAGE_POLICY                                                                                \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "                    \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "            \
    "require-trusted-types-for 'script'"

/* The functions of libmicrohttpd that the server uses. Only `snug serve` loads the library, because
 * it links GnuTLS, which would cost every other command megabytes of memory. */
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

#define DECLARE(name) __typeof__(MHD_##name) *(name);
static struct Libmicrohttpd { LIBMICROHTTPD_FUNCTIONS(DECLARE) } mhd;

enum { WATCH_WAKEUP, WATCH_LISTENER, WATCH_DAEMON, WATCH_CONNECTIONS };

#define EACH_CONNECTION(server, connection)                                                        \
    for (HttpConnection * (connection) = (server)->connections;                                    \
         (connection) < (server)->connections + (server)->sizes->connections; (connection)++)

/* ---- Eviction: a stalled connection gives way when others need its place or its memory ---- */

static bool can_stall(const HttpConnection *connection) {
    return connection->phase != HTTP_UNUSED && !connection->suspended && !connection->shut_down;
}

static double upload_allowance_seconds(size_t bytes) {
    return (double)bytes / SLOWEST_UPLOAD_BYTES_PER_SECOND;
}

/* Returns when the client last sent anything, or INFINITY if data is unread. The kernel's time of
 * silence includes the wait to be accepted, so queued stalled clients do not each get a new grace
 * period. It is not used for a long body, whose sender may have been paused by a full buffer. */
static double last_heard(const HttpConnection *connection) {
    if (os_socket_has_unread(connection->socket)) {
        return INFINITY;
    }
    return connection->received > SHORT_BODY_BYTES
               ? connection->received_at
               : os_seconds() - os_socket_silent_seconds(connection->socket);
}

/* Returns the time from which a connection that makes no more progress counts as stalled. */
static double stalls_at(const HttpConnection *connection) {
    if (!can_stall(connection)) {
        return INFINITY;
    }
    if (connection->phase == HTTP_RESPONDING) {
        return connection->since + READER_GRACE_SECONDS;
    }
    const double behind_since = connection->since + upload_allowance_seconds(connection->received);
    return fmin(behind_since, last_heard(connection)) + SENDER_GRACE_SECONDS;
}

/* Returns the connection that stalls first. Returns NULL if none can stall, or if a connection that
 * was shut down is about to free a place anyway. */
static HttpConnection *first_to_stall(const HttpServer *server) {
    HttpConnection *first = NULL;
    double earliest = INFINITY;
    EACH_CONNECTION(server, connection) {
        if (connection->phase != HTTP_UNUSED && connection->shut_down) {
            return NULL;
        }
        const double time = stalls_at(connection);
        if (time < earliest) {
            first = connection;
            earliest = time;
        }
    }
    return first;
}

/* ---- Uploads ---- */

const char *http_header(const HttpConnection *connection, const char *name) {
    return mhd.lookup_connection_value(connection->handle, MHD_HEADER_KIND, name);
}

static bool header_starts_with(const HttpConnection *connection, const char *name,
                               const char *start) {
    const char *value = http_header(connection, name);
    return value != NULL && starts_caseless(value, start);
}

static uint64_t announced_bytes(const HttpConnection *connection) {
    const char *length = http_header(connection, "Content-Length");
    return length != NULL ? strtoull(length, NULL, 10) : 0;
}

static bool check_body_size(HttpConnection *connection, uint64_t bytes) {
    const uint64_t limit = connection->server->sizes->body_bytes;
    return bytes <= limit ||
           REJECT(
               &connection->rejection, REJECTED_TOO_LARGE, NULL,
               "the body is longer than the limit of %llu bytes. Shorten it, or raise --max-body",
               (unsigned long long)limit);
}

bool http_keep_body(HttpConnection *connection) {
    /* Another site's HTML form could send JSON under these two types. A form's third type,
     * application/x-www-form-urlencoded, has to pass because it is curl's default. */
    if (header_starts_with(connection, "Content-Type", "text/plain") ||
        header_starts_with(connection, "Content-Type", "multipart/")) {
        return REJECT(&connection->rejection, REJECTED_MEDIA_TYPE, NULL,
                      "send JSON, with the header 'Content-Type: application/json'");
    }
    const char *encoding = http_header(connection, "Content-Encoding");
    if (encoding != NULL && !starts_caseless(encoding, "identity")) {
        return REJECT(&connection->rejection, REJECTED_MEDIA_TYPE, NULL,
                      "send the body uncompressed");
    }
    connection->keeps_body = check_body_size(connection, announced_bytes(connection));
    return connection->keeps_body;
}

void http_drop_body(HttpConnection *connection) {
    ledger_free(connection->body);
    connection->body = NULL;
    connection->keeps_body = false;
}

bool http_drop_stalled_bodies(const HttpConnection *except) {
    const double now = os_seconds();
    bool any = false;
    EACH_CONNECTION(except->server, connection) {
        if (connection != except && connection->body != NULL && stalls_at(connection) <= now) {
            http_drop_body(connection);
            (void)REJECT_BUSY(&connection->rejection,
                              "this upload stalled while others needed its memory");
            any = true;
        }
    }
    return any;
}

void http_reject_for_memory(HttpConnection *connection) {
    const uint64_t own_body = connection->body != NULL ? ledger_cost(connection->received) : 0;
    if (request_memory_used(connection->server->memory) > own_body) {
        (void)REJECT_BUSY(&connection->rejection, "other requests fill its memory");
    } else {
        (void)REJECT_NO_MEMORY(&connection->rejection);
    }
}

/* Whether `length` more bytes would take the long bodies past their common limit. */
static bool exceeds_bodies_limit(const HttpConnection *growing, size_t length) {
    uint64_t total = growing->received + length;
    if (total <= SHORT_BODY_BYTES) {
        return false;
    }
    EACH_CONNECTION(growing->server, connection) {
        if (connection != growing && connection->body != NULL &&
            connection->received > SHORT_BODY_BYTES) {
            total += connection->received;
        }
    }
    return total > growing->server->sizes->bodies_bytes;
}

/* Returns the free memory that the body needs to grow by `length`. A short one grows by a copy. */
static uint64_t room_to_grow(const HttpConnection *connection, size_t length) {
    const size_t total = connection->received + length;
    return ledger_cost(size_min(total, SHORT_BODY_BYTES + length)) +
           (total > SHORT_BODY_BYTES ? SHORT_REQUESTS_BYTES : 0);
}

static bool append_if_room(HttpConnection *connection, const char *bytes, size_t length) {
    RequestMemory *memory = connection->server->memory;
    char *grown =
        request_memory_room(memory) >= room_to_grow(connection, length)
            ? ledger_resize(&memory->ledger, connection->body, connection->received + length)
            : NULL;
    if (grown != NULL) {
        memcpy(grown + connection->received, bytes, length);
        connection->body = grown;
    }
    return grown != NULL;
}

/* Memory is taken as bytes arrive, so a client cannot reserve any by announcing a long body.
 * Returns false after rejecting the request, or after suspending it to wait for a loan. */
static bool append_to_body(HttpConnection *connection, const char *bytes, size_t length) {
    RequestMemory *memory = connection->server->memory;
    if (!check_body_size(connection, connection->received + length)) {
        return false;
    }
    if (exceeds_bodies_limit(connection, length) &&
        (!http_drop_stalled_bodies(connection) || exceeds_bodies_limit(connection, length))) {
        return REJECT_BUSY(&connection->rejection,
                           "other uploads fill the memory allowed for them");
    }
    const bool was_refused = request_memory_was_refused(memory, connection->ticket);
    if (append_if_room(connection, bytes, length) ||
        (was_refused && http_drop_stalled_bodies(connection) &&
         append_if_room(connection, bytes, length))) {
        connection->ticket = 0;
        return true;
    }
    if (was_refused) {
        http_reject_for_memory(connection);
    } else {
        /* Asking for as much again as the body has makes a long upload wait less often. */
        connection->ticket = request_memory_ask(memory, ledger_cost(connection->received) +
                                                            room_to_grow(connection, length));
        http_suspend(connection);
    }
    return false;
}

/* ---- Responses ---- */

void http_suspend(HttpConnection *connection) {
    connection->suspended = true;
    mhd.suspend_connection(connection->handle);
}

static void add_headers(struct MHD_Response *response, const HttpHeader *headers) {
    for (; headers->name != NULL; headers++) {
        if (headers->value != NULL) {
            (void)mhd.add_response_header(response, headers->name, headers->value);
        }
    }
}

static bool send_response(HttpConnection *connection, unsigned status,
                          struct MHD_Response *response, const HttpHeader *headers) {
    const HttpServer *server = connection->server;
    if (response == NULL) {
        return false;
    }
    const char *origin = http_header(connection, "Origin");
    const bool allows_origin = access_allows_origin(&server->access, origin);
    /* After a 429 the connection would sit idle, and keep other clients out of a busy server. */
    const bool closes = server->draining || status == MHD_HTTP_TOO_MANY_REQUESTS;
    const HttpHeader common[] = {
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Request-Id", connection->request_id},
        {"Vary", server->access.origins != NULL ? "Origin" : NULL},
        {"Access-Control-Allow-Origin", allows_origin ? origin : NULL},
        {"Access-Control-Expose-Headers", allows_origin ? "Retry-After" : NULL},
        {"Connection", closes ? "close" : NULL},
        {0}};
    add_headers(response, common);
    add_headers(response, headers);
    connection->responded = true;
    connection->since = os_seconds();
    const enum MHD_Result queued = mhd.queue_response(connection->handle, status, response);
    mhd.destroy_response(response);
    return queued == MHD_YES;
}

static struct MHD_Response *text_response(TextView body, enum MHD_ResponseMemoryMode mode) {
    return mhd.create_response_from_buffer(body.length, (void *)body.data, mode);
}

bool http_send_text(HttpConnection *connection, unsigned status, TextView body,
                    const HttpHeader *headers) {
    return send_response(connection, status, text_response(body, MHD_RESPMEM_MUST_COPY), headers);
}

bool http_send_page_file(HttpConnection *connection, const char *type, TextView contents) {
    const HttpHeader headers[] = {{"Content-Type", type},
                                  {"Content-Security-Policy", PAGE_POLICY},
                                  {"Referrer-Policy", "no-referrer"},
                                  {0}};
    return send_response(connection, MHD_HTTP_OK, text_response(contents, MHD_RESPMEM_PERSISTENT),
                         headers);
}

bool http_send_preflight(HttpConnection *connection) {
    const HttpHeader headers[] = {
        {"Access-Control-Allow-Methods", "GET, POST"},
        {"Access-Control-Allow-Headers", http_header(connection, "Access-Control-Request-Headers")},
        {"Access-Control-Max-Age", "600"},
        {0}};
    return http_send_text(connection, MHD_HTTP_NO_CONTENT, TEXT_LITERAL(""), headers);
}

static ssize_t on_stream_writable(void *user, uint64_t position, char *data, size_t capacity) {
    (void)position;
    HttpConnection *connection = user;
    const HttpServer *server = connection->server;
    if (connection->shut_down) {
        return HTTP_STREAM_BROKEN;
    }
    connection->since = os_seconds();
    const ssize_t written = server->handler->write_stream(server->user, connection, data, capacity);
    if (written == 0) {
        http_suspend(connection);
    }
    return written;
}

bool http_send_stream(HttpConnection *connection, uint64_t length, const HttpHeader *headers) {
    struct MHD_Response *response = mhd.create_response_from_callback(
        length, STREAM_BLOCK_BYTES, on_stream_writable, connection, NULL);
    return send_response(connection, MHD_HTTP_OK, response, headers);
}

/* ---- libmicrohttpd's callbacks ---- */

static void reset_request(HttpConnection *connection) {
    if (connection->phase > HTTP_IDLE) {
        connection->server->handler->end(connection->server->user, connection);
    }
    http_drop_body(connection);
    *connection = (HttpConnection){.server = connection->server,
                                   .handle = connection->handle,
                                   .socket = connection->socket,
                                   .phase = HTTP_IDLE,
                                   .since = os_seconds(),
                                   .shut_down = connection->shut_down};
}

static void on_connection(void *user, struct MHD_Connection *handle, void **context,
                          enum MHD_ConnectionNotificationCode event) {
    HttpServer *server = user;
    HttpConnection *connection = *context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        reset_request(connection);
        connection->phase = HTTP_UNUSED;
        server->connection_count--;
        return;
    }
    for (connection = server->connections; connection->phase != HTTP_UNUSED;) {
        connection++;
    }
    const union MHD_ConnectionInfo *info =
        mhd.get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD);
    *connection = (HttpConnection){
        .server = server, .handle = handle, .socket = os_socket_from_native(info->connect_fd)};
    reset_request(connection);
    server->connection_count++;
    *context = connection;
    /* This switches libmicrohttpd's timeout off. With epoll, it visits a connection in every run
     * only if that connection's timeout differs from the daemon's. Without those visits, it would
     * never free a connection that closes while its response is being written. */
    (void)mhd.set_connection_option(handle, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
}

/* Returns false if the request is rejected and the server should not wait for its body. */
static bool begin_request(HttpConnection *connection, const char *method, const char *path) {
    connection->phase = HTTP_RECEIVING;
    connection->since = os_seconds();
    connection->method = method;
    connection->path = path;
    connection->server->handler->begin(connection->server->user, connection);
    return connection->rejection.kind == NOT_REJECTED ||
           (!header_starts_with(connection, "Expect", "100-continue") &&
            announced_bytes(connection) <= MAX_DISCARDED_BYTES);
}

/* Takes a chunk of the body. Returns false once a discarded body exceeds MAX_DISCARDED_BYTES. */
static bool receive_upload(HttpConnection *connection, const char *bytes, size_t *length) {
    if (connection->keeps_body && !append_to_body(connection, bytes, *length)) {
        if (connection->suspended) {
            return true; /* libmicrohttpd offers these bytes again after http_resume */
        }
        http_drop_body(connection);
    }
    connection->received += *length;
    connection->received_at = os_seconds();
    *length = 0;
    return connection->keeps_body || connection->received <= MAX_DISCARDED_BYTES;
}

/* libmicrohttpd calls this for the headers, for each chunk of the body, and then for a response. */
static enum MHD_Result on_request(void *user, struct MHD_Connection *handle, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_length, void **context) {
    (void)version;
    const HttpServer *server = user;
    HttpConnection *connection = *context =
        mhd.get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (connection->shut_down) {
        return MHD_NO;
    }
    if (connection->phase == HTTP_IDLE && begin_request(connection, method, path)) {
        return MHD_YES;
    }
    if (*upload_length > 0) {
        return receive_upload(connection, upload, upload_length) ? MHD_YES : MHD_NO;
    }
    connection->phase = HTTP_RESPONDING;
    return server->handler->respond(server->user, connection) ? MHD_YES : MHD_NO;
}

static void on_request_end(void *user, struct MHD_Connection *handle, void **context,
                           enum MHD_RequestTerminationCode cause) {
    (void)handle, (void)cause;
    ((HttpServer *)user)->must_run = true;
    if (*context != NULL) {
        reset_request(*context);
        *context = NULL;
    }
}

/* ---- The event loop ---- */

void http_resume(HttpConnection *connection) {
    if (connection->suspended) {
        connection->suspended = false;
        connection->since = connection->received_at = os_seconds();
        connection->server->must_run = true;
        mhd.resume_connection(connection->handle);
    }
}

static void shut_down(HttpConnection *connection) {
    connection->shut_down = connection->server->must_run = true;
    os_socket_shut_down(connection->socket);
    http_resume(connection);
}

static void time_out(HttpConnection *connection) {
    connection->server->timed_out += connection->phase != HTTP_IDLE;
    shut_down(connection);
}

static double deadline_of(const HttpConnection *connection) {
    const HttpServer *server = connection->server;
    if (!can_stall(connection) || server->closes_stalled ||
        (connection->phase == HTTP_IDLE && server->draining)) {
        return stalls_at(connection);
    }
    const size_t kept_bytes = connection->body != NULL ? connection->received : 0;
    return connection->since + server->timeout_seconds + upload_allowance_seconds(kept_bytes);
}

static bool is_full(const HttpServer *server) {
    return server->connection_count == server->sizes->connections;
}

/* Returns when a new connection can be accepted, if need be by evicting a stalled one. */
static double next_vacancy(const HttpServer *server) {
    if (server->draining) {
        return INFINITY;
    }
    if (!is_full(server)) {
        return server->accept_after;
    }
    const HttpConnection *stalled = first_to_stall(server);
    return stalled != NULL ? stalls_at(stalled) : INFINITY;
}

/* Returns false if there was no room for even the first of the waiting clients. */
static bool accept_connections(HttpServer *server) {
    bool any = false;
    for (; !is_full(server); any = true) {
        OsPeer peer;
        const int code = os_accept(&server->listener, &peer);
        if (code == EAGAIN) {
            server->accept_after = 0;
            return true;
        }
        if (code != 0) {
            if (server->accept_after == 0 && code != ECONNABORTED) {
                server_log(server->log, "cannot accept a connection for now: %s", strerror(code));
            }
            server->accept_after = os_seconds() + ACCEPT_RETRY_SECONDS;
            break;
        }
        (void)mhd.add_connection(server->daemon, os_socket_to_native(peer.socket),
                                 (struct sockaddr *)&peer.address, peer.address_length);
        server->must_run = true;
    }
    return any;
}

static bool daemon_has_work(const HttpServer *server) {
    MHD_UNSIGNED_LONG_LONG milliseconds;
    return server->must_run ||
           (mhd.get_timeout(server->daemon, &milliseconds) == MHD_YES && milliseconds == 0);
}

/* libmicrohttpd misses a hang-up on a suspended connection, and one that arrives with the last data
 * of an incomplete request, so http_wait watches for both. */
static bool needs_hangup_watch(const HttpConnection *connection) {
    return connection->phase != HTTP_UNUSED && !connection->shut_down &&
           (connection->suspended || connection->phase != HTTP_RESPONDING);
}

void http_wait(HttpServer *server, OsEvent wakeup, double until, int (*is_interrupted)(void)) {
    const double vacancy = next_vacancy(server);
    const double now = os_seconds();
    until = daemon_has_work(server) ? now : vacancy > now ? fmin(until, vacancy) : until;
    server->watches[WATCH_WAKEUP] = os_watch_event(wakeup);
    server->watches[WATCH_LISTENER] =
        os_watch_readable(vacancy > now ? OS_NO_SOCKET : server->listener.socket);
    server->watches[WATCH_DAEMON] = os_watch_readable(server->daemon_events);
    size_t count = WATCH_CONNECTIONS;
    EACH_CONNECTION(server, connection) {
        if (needs_hangup_watch(connection)) {
            server->watches[count++] = os_watch_hangup(connection->socket);
        }
        until = fmin(until, deadline_of(connection));
    }
    os_poll(server->watches, count, until - now, server->draining ? NULL : is_interrupted);
    server->polled_at = os_seconds();
    if (os_watch_fired(server->watches[WATCH_WAKEUP])) {
        os_event_reset(wakeup);
    }
    const OsWatch *watch = server->watches + WATCH_CONNECTIONS;
    EACH_CONNECTION(server, connection) {
        connection->hung_up = needs_hangup_watch(connection) && os_watch_fired(*watch++);
        if (connection->suspended && connection->hung_up) {
            shut_down(connection);
        }
    }
}

void http_run(HttpServer *server) {
    const bool lacks_room =
        os_watch_fired(server->watches[WATCH_LISTENER]) && !accept_connections(server);
    const uint32_t count_before = server->connection_count;
    server->must_run = false;
    (void)mhd.run(server->daemon);
    /* Deadlines are checked after libmicrohttpd runs, so data that has arrived counts. */
    EACH_CONNECTION(server, connection) {
        if (deadline_of(connection) <= server->polled_at) {
            time_out(connection);
        } else if (connection->hung_up && needs_hangup_watch(connection) &&
                   !connection->suspended && !daemon_has_work(server) &&
                   !os_socket_has_unread(connection->socket)) {
            shut_down(connection);
        }
    }
    HttpConnection *stalled =
        lacks_room && server->connection_count == count_before ? first_to_stall(server) : NULL;
    if (stalled != NULL && stalls_at(stalled) <= os_seconds()) {
        time_out(stalled);
    }
}

void http_drain(HttpServer *server) {
    server->draining = server->must_run = true;
    os_socket_close(server->listener.socket);
    server->listener.socket = OS_NO_SOCKET;
    EACH_CONNECTION(server, connection) {
        if (connection->phase == HTTP_IDLE) {
            shut_down(connection);
        }
    }
}

#define SYMBOL(name) {"MHD_" #name, offsetof(struct Libmicrohttpd, name)},

snug_status http_load_library(snug_error *error) {
    static const char *const names[] = {"libmicrohttpd.so.12", NULL};
    static const OsSymbol symbols[] = {LIBMICROHTTPD_FUNCTIONS(SYMBOL)};
    const char *cause = os_library_load(names, symbols, COUNT_OF(symbols), &mhd);
    if (cause != NULL) {
        return FAIL(error, SNUG_FAILED,
                    "serving needs libmicrohttpd, which did not load (%s); install "
                    "libmicrohttpd12, or raise ulimit -v if one is set",
                    cause);
    }
    return SNUG_OK;
}

snug_status http_start(HttpServer *server, Ledger *tables, snug_error *error) {
    const uint32_t limit = server->sizes->connections;
    server->connections = ledger_alloc(tables, limit * sizeof *server->connections);
    server->watches = ledger_alloc(tables, (WATCH_CONNECTIONS + limit) * sizeof *server->watches);
    if (server->connections == NULL || server->watches == NULL) {
        return FAIL_MEMORY(tables, "the connections", error);
    }
    /* The daemon uses epoll, because select takes no descriptor above 1023. */
    server->daemon = mhd.start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_request, server, MHD_OPTION_CONNECTION_TIMEOUT, server->timeout_seconds,
        MHD_OPTION_CONNECTION_LIMIT, limit, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)CONNECTION_POOL_BYTES, MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, server, MHD_OPTION_END);
    if (server->daemon == NULL) {
        return FAIL(error, SNUG_FAILED, "libmicrohttpd did not start: %s", strerror(errno));
    }
    server->daemon_events = os_socket_from_native(
        mhd.get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd);
    return SNUG_OK;
}

void http_stop(HttpServer *server) {
    if (server->daemon != NULL) {
        mhd.stop_daemon(server->daemon);
    }
    ledger_free(server->connections);
    ledger_free(server->watches);
}
