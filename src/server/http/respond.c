#include "server/http/respond.h"

#include <math.h>
#include <stdio.h>

#define PAGE_POLICY                                                                                \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "                    \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "            \
    "require-trusted-types-for 'script'"
#define LONGEST_RETRY_SECONDS 60
#define KEEP_ALIVE_SECONDS 10.0
/* Node's fetch waits 300 s for headers. Sending them gives up the status of a later error, so a
 * response that is not streamed holds them back nearly as long. */
#define LONGEST_WAIT_FOR_HEADERS_SECONDS 240.0

/* A list of them ends in a row of zeros. One without a value is left out. */
typedef struct Header {
    const char *name, *value;
} Header;

const char *client_header(const Client *client, const char *name) {
    return client->server->setup->http.lookup_connection_value(client->connection, MHD_HEADER_KIND,
                                                               name);
}

void client_suspend(Client *client) {
    client->suspended = true;
    client->server->setup->http.suspend_connection(client->connection);
}

static void add_headers(const Libmicrohttpd *http, struct MHD_Response *response,
                        const Header *list) {
    for (; list->name != NULL; list++) {
        if (list->value != NULL) {
            (void)http->add_response_header(response, list->name, list->value);
        }
    }
}

static enum MHD_Result send_response(Client *client, unsigned status, struct MHD_Response *response,
                                     const Header *headers) {
    const ServerSetup *setup = client->server->setup;
    if (response == NULL) {
        return MHD_NO;
    }
    const char *origin = client_header(client, "Origin");
    const bool shared = access_shares_with(&setup->access, origin);
    /* One that is turned away would otherwise keep others out, as an idle connection. */
    const bool closes = client->server->draining || status == 429;
    const Header common[] = {
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Request-Id", client->exchange != NULL ? client->exchange->id : NULL},
        {"Vary", setup->access.origins != NULL ? "Origin" : NULL},
        {"Access-Control-Allow-Origin", shared ? origin : NULL},
        {"Access-Control-Expose-Headers", shared ? "Retry-After" : NULL},
        {"Connection", closes ? "close" : NULL},
        {0}};
    add_headers(&setup->http, response, common);
    add_headers(&setup->http, response, headers);
    client->phase = CLIENT_ANSWERED;
    client->status = status;
    client->since = os_seconds();
    const enum MHD_Result queued = setup->http.queue_response(client->connection, status, response);
    setup->http.destroy_response(response);
    return queued;
}

static enum MHD_Result send_text(Client *client, unsigned status, const Window *text,
                                 const Header *headers) {
    if (text->length > text->capacity) {
        return MHD_NO;
    }
    return send_response(client, status,
                         client->server->setup->http.create_response_from_buffer(
                             text->length, text->data, MHD_RESPMEM_MUST_COPY),
                         headers);
}

/* About how often a slot comes free. */
static int seconds_to_retry(const Server *server) {
    const QueueTotals *totals = &server->queue.totals;
    const double each = (totals->prompt_seconds + totals->decode_seconds) /
                        (double)size_max(totals->answered * server->setup->served.sizes.slots, 1);
    return (int)fmin(floor(each) + 1, LONGEST_RETRY_SECONDS);
}

enum MHD_Result respond_with_rejection(Client *client, const Rejection *rejection,
                                       const char *allowed_methods) {
    Server *server = client->server;
    char text[STATUS_TEXT_BYTES];
    Window out = {.data = text, .capacity = sizeof text};
    rejection_write(rejection, &out);
    client->code = rejection->code;
    server->turned_away += rejection->status == 429;
    server->refused += rejection->status != 429;
    char retry[16];
    (void)snprintf(retry, sizeof retry, "%d", seconds_to_retry(server));
    const Header headers[] = {
        {"Content-Type", JSON_TYPE},
        {"Retry-After", rejection->status == 429 || rejection->status == 503 ? retry : NULL},
        {"WWW-Authenticate", rejection->status == 401 ? "Bearer" : NULL},
        {"Allow", rejection->status == 405 ? allowed_methods : NULL},
        {0}};
    return send_text(client, rejection->status, &out, headers);
}

enum MHD_Result respond_with_status(Client *client, const char *type,
                                    void (*write)(Server *, Window *)) {
    char text[STATUS_TEXT_BYTES];
    Window out = {.data = text, .capacity = sizeof text};
    write(client->server, &out);
    return send_text(client, 200, &out, (const Header[]){{"Content-Type", type}, {0}});
}

enum MHD_Result respond_with_asset(Client *client, const Asset *file) {
    const Header headers[] = {{"Content-Type", file->type},
                              {"Content-Security-Policy", PAGE_POLICY},
                              {"Referrer-Policy", "no-referrer"},
                              {0}};
    return send_response(client, 200,
                         client->server->setup->http.create_response_from_buffer(
                             file->length, (void *)file->bytes, MHD_RESPMEM_PERSISTENT),
                         headers);
}

enum MHD_Result respond_to_preflight(Client *client) {
    const Header headers[] = {
        {"Access-Control-Allow-Methods", "GET, POST"},
        {"Access-Control-Allow-Headers", client_header(client, "Access-Control-Request-Headers")},
        {"Access-Control-Max-Age", "600"},
        {0}};
    return send_text(client, 204, &(Window){.data = ""}, headers);
}

double respond_keep_alive_due(const Client *client) {
    if (!client->suspended || client->exchange == NULL) {
        return INFINITY;
    }
    const bool holds_headers = client->status == 0 && !client->exchange->request.stream;
    return client->silent_since +
           (holds_headers ? LONGEST_WAIT_FOR_HEADERS_SECONDS : KEEP_ALIVE_SECONDS);
}

/* A whole response that failed after its headers. It is then broken off, since a client would take
 * a complete one with status 200 for an answer. */
static const Rejection *late_failure(const Client *client) {
    return client->exchange->request.stream ? NULL : completion_failure(client->exchange);
}

static size_t write_next(Client *client, char *data, size_t capacity) {
    Window out = {.data = data, .capacity = capacity};
    const Rejection *failure = late_failure(client);
    if (client->owes_keep_alive) {
        client->owes_keep_alive = false;
        /* A comment of server-sent events, or white space before JSON. */
        put(&out, client->exchange->request.stream ? ": keep-alive\n\n" : "\n");
    } else if (failure != NULL) {
        client->code = failure->code;
        rejection_write(failure, &out);
    } else if (completion_is_ready(client->exchange)) {
        return completion_write(&client->server->setup->served, client->exchange, data, capacity);
    }
    return size_min(out.length, capacity);
}

static ssize_t write_answer(void *user, uint64_t position, char *out, size_t capacity) {
    (void)position;
    Client *client = user;
    if (client->cut || client->code != NULL) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    client->since = os_seconds();
    const size_t written = write_next(client, out, capacity);
    if (written > 0) {
        client->silent_since = client->since;
    } else if (completion_has_ended(client->exchange)) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    } else {
        client_suspend(client);
    }
    return (ssize_t)written;
}

enum MHD_Result respond_with_answer(Client *client) {
    const ServerSetup *setup = client->server->setup;
    const bool streamed = client->exchange->request.stream;
    const uint64_t length = streamed || client->owes_keep_alive
                                ? MHD_SIZE_UNKNOWN
                                : completion_length(&setup->served, client->exchange);
    const Header headers[] = {
        {"Content-Type", streamed ? "text/event-stream; charset=utf-8" : JSON_TYPE},
        {"X-Accel-Buffering", streamed ? "no" : NULL}, /* for nginx */
        {0}};
    return send_response(client, 200,
                         setup->http.create_response_from_callback(length, RESPONSE_BLOCK_BYTES,
                                                                   write_answer, client, NULL),
                         headers);
}
