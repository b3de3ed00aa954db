/* Hands responses to libmicrohttpd, with the headers that every response has. */
#include "server/http/http.h"

#include "os/thread.h"

#define STREAM_BLOCK_BYTES (4 * KIB)
#define PAGE_POLICY                                                                                \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "                    \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "            \
    "require-trusted-types-for 'script'"

const char *http_header(const HttpConnection *connection, const char *name) {
    return connection->server->library->lookup_connection_value(connection->handle, MHD_HEADER_KIND,
                                                                name);
}

void http_suspend(HttpConnection *connection) {
    connection->suspended = true;
    connection->server->library->suspend_connection(connection->handle);
}

static void add_headers(const Libmicrohttpd *library, struct MHD_Response *response,
                        const HttpHeader *headers) {
    for (; headers->name != NULL; headers++) {
        if (headers->value != NULL) {
            (void)library->add_response_header(response, headers->name, headers->value);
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
    const bool allows_origin = access_allows_origin(server->access, origin);
    /* After a 429 the connection would sit idle, and keep other clients out of a busy server. */
    const bool closes = server->draining || status == MHD_HTTP_TOO_MANY_REQUESTS;
    const HttpHeader common[] = {
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Request-Id", connection->request_id},
        {"Vary", server->access->origins != NULL ? "Origin" : NULL},
        {"Access-Control-Allow-Origin", allows_origin ? origin : NULL},
        {"Access-Control-Expose-Headers", allows_origin ? "Retry-After" : NULL},
        {"Connection", closes ? "close" : NULL},
        {0}};
    add_headers(server->library, response, common);
    add_headers(server->library, response, headers);
    connection->responded = true;
    connection->since = os_seconds();
    const enum MHD_Result queued =
        server->library->queue_response(connection->handle, status, response);
    server->library->destroy_response(response);
    return queued == MHD_YES;
}

bool http_send_text(HttpConnection *connection, unsigned status, TextView body,
                    const HttpHeader *headers) {
    return send_response(connection, status,
                         connection->server->library->create_response_from_buffer(
                             body.length, (void *)body.data, MHD_RESPMEM_MUST_COPY),
                         headers);
}

bool http_send_page_file(HttpConnection *connection, const char *type, TextView contents) {
    const HttpHeader headers[] = {{"Content-Type", type},
                                  {"Content-Security-Policy", PAGE_POLICY},
                                  {"Referrer-Policy", "no-referrer"},
                                  {0}};
    return send_response(connection, MHD_HTTP_OK,
                         connection->server->library->create_response_from_buffer(
                             contents.length, (void *)contents.data, MHD_RESPMEM_PERSISTENT),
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
    return send_response(connection, MHD_HTTP_OK,
                         connection->server->library->create_response_from_callback(
                             length, STREAM_BLOCK_BYTES, on_stream_writable, connection, NULL),
                         headers);
}
