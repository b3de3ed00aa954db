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
typedef struct header {
    const char *name, *value;
} header;

const char *client_header(const client *peer, const char *name) {
    return peer->host->setup->http.lookup_connection_value(peer->connection, MHD_HEADER_KIND, name);
}

void client_suspend(client *peer) {
    peer->suspended = true;
    peer->host->setup->http.suspend_connection(peer->connection);
}

static void add_headers(const libmicrohttpd *http, struct MHD_Response *response,
                        const header *list) {
    for (; list->name != NULL; list++) {
        if (list->value != NULL) {
            (void)http->add_response_header(response, list->name, list->value);
        }
    }
}

static enum MHD_Result send_response(client *peer, unsigned status, struct MHD_Response *response,
                                     const header *headers) {
    const server_setup *setup = peer->host->setup;
    if (response == NULL) {
        return MHD_NO;
    }
    const char *origin = client_header(peer, "Origin");
    const bool shared = access_shares_with(&setup->access, origin);
    /* One that is turned away would otherwise keep others out, as an idle connection. */
    const bool closes = peer->host->draining || status == 429;
    const header common[] = {{"Cache-Control", "no-store"},
                             {"X-Content-Type-Options", "nosniff"},
                             {"X-Request-Id", peer->task != NULL ? peer->task->id : NULL},
                             {"Vary", setup->access.origins != NULL ? "Origin" : NULL},
                             {"Access-Control-Allow-Origin", shared ? origin : NULL},
                             {"Access-Control-Expose-Headers", shared ? "Retry-After" : NULL},
                             {"Connection", closes ? "close" : NULL},
                             {0}};
    add_headers(&setup->http, response, common);
    add_headers(&setup->http, response, headers);
    peer->phase = CLIENT_ANSWERED;
    peer->status = status;
    peer->since = os_seconds();
    const enum MHD_Result queued = setup->http.queue_response(peer->connection, status, response);
    setup->http.destroy_response(response);
    return queued;
}

static enum MHD_Result send_text(client *peer, unsigned status, const window *text,
                                 const header *headers) {
    if (text->length > text->capacity) {
        return MHD_NO;
    }
    return send_response(peer, status,
                         peer->host->setup->http.create_response_from_buffer(
                             text->length, text->data, MHD_RESPMEM_MUST_COPY),
                         headers);
}

/* About how often a slot comes free. */
static int seconds_to_retry(const server *host) {
    const queue_totals *totals = &host->line.totals;
    const double each = (totals->prompt_seconds + totals->decode_seconds) /
                        (double)size_max(totals->answered * host->setup->offer.sizes.slots, 1);
    return (int)fmin(floor(each) + 1, LONGEST_RETRY_SECONDS);
}

enum MHD_Result respond_with_rejection(client *peer, const rejection *why,
                                       const char *allowed_methods) {
    server *host = peer->host;
    char text[STATUS_TEXT_BYTES];
    window out = {.data = text, .capacity = sizeof text};
    rejection_write(why, &out);
    peer->code = why->code;
    host->turned_away += why->status == 429;
    host->refused += why->status != 429;
    char retry[16];
    (void)snprintf(retry, sizeof retry, "%d", seconds_to_retry(host));
    const header headers[] = {
        {"Content-Type", JSON_TYPE},
        {"Retry-After", why->status == 429 || why->status == 503 ? retry : NULL},
        {"WWW-Authenticate", why->status == 401 ? "Bearer" : NULL},
        {"Allow", why->status == 405 ? allowed_methods : NULL},
        {0}};
    return send_text(peer, why->status, &out, headers);
}

enum MHD_Result respond_with_status(client *peer, const char *type,
                                    void (*write)(server *, window *)) {
    char text[STATUS_TEXT_BYTES];
    window out = {.data = text, .capacity = sizeof text};
    write(peer->host, &out);
    return send_text(peer, 200, &out, (const header[]){{"Content-Type", type}, {0}});
}

enum MHD_Result respond_with_asset(client *peer, const asset *file) {
    const header headers[] = {{"Content-Type", file->type},
                              {"Content-Security-Policy", PAGE_POLICY},
                              {"Referrer-Policy", "no-referrer"},
                              {0}};
    return send_response(peer, 200,
                         peer->host->setup->http.create_response_from_buffer(
                             file->length, (void *)file->bytes, MHD_RESPMEM_PERSISTENT),
                         headers);
}

enum MHD_Result respond_to_preflight(client *peer) {
    const header headers[] = {
        {"Access-Control-Allow-Methods", "GET, POST"},
        {"Access-Control-Allow-Headers", client_header(peer, "Access-Control-Request-Headers")},
        {"Access-Control-Max-Age", "600"},
        {0}};
    return send_text(peer, 204, &(window){.data = ""}, headers);
}

double respond_keep_alive_due(const client *peer) {
    if (!peer->suspended || peer->task == NULL) {
        return INFINITY;
    }
    const bool holds_headers = peer->status == 0 && !peer->task->asked.stream;
    return peer->silent_since +
           (holds_headers ? LONGEST_WAIT_FOR_HEADERS_SECONDS : KEEP_ALIVE_SECONDS);
}

/* A whole response that failed after its headers. It is then broken off, since a client would take
 * a complete one with status 200 for an answer. */
static const rejection *late_failure(const client *peer) {
    return peer->task->asked.stream ? NULL : completion_failure(peer->task);
}

static size_t write_next(client *peer, char *data, size_t capacity) {
    window out = {.data = data, .capacity = capacity};
    const rejection *failure = late_failure(peer);
    if (peer->owes_keep_alive) {
        peer->owes_keep_alive = false;
        /* A comment of server-sent events, or white space before JSON. */
        put(&out, peer->task->asked.stream ? ": keep-alive\n\n" : "\n");
    } else if (failure != NULL) {
        peer->code = failure->code;
        rejection_write(failure, &out);
    } else if (completion_is_ready(peer->task)) {
        return completion_write(&peer->host->setup->offer, peer->task, data, capacity);
    }
    return size_min(out.length, capacity);
}

static ssize_t write_answer(void *user, uint64_t position, char *out, size_t capacity) {
    (void)position;
    client *peer = user;
    if (peer->cut || peer->code != NULL) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    peer->since = os_seconds();
    const size_t written = write_next(peer, out, capacity);
    if (written > 0) {
        peer->silent_since = peer->since;
    } else if (completion_has_ended(peer->task)) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    } else {
        client_suspend(peer);
    }
    return (ssize_t)written;
}

enum MHD_Result respond_with_answer(client *peer) {
    const server_setup *setup = peer->host->setup;
    const bool streamed = peer->task->asked.stream;
    const uint64_t length = streamed || peer->owes_keep_alive
                                ? MHD_SIZE_UNKNOWN
                                : completion_length(&setup->offer, peer->task);
    const header headers[] = {
        {"Content-Type", streamed ? "text/event-stream; charset=utf-8" : JSON_TYPE},
        {"X-Accel-Buffering", streamed ? "no" : NULL}, /* for nginx */
        {0}};
    return send_response(peer, 200,
                         setup->http.create_response_from_callback(length, RESPONSE_BLOCK_BYTES,
                                                                   write_answer, peer, NULL),
                         headers);
}
