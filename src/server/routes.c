#include "server/routes.h"

#include "base/affix.h"
#include "server/http/eviction.h"
#include "server/http/respond.h"
#include "server/status.h"

#include <stdlib.h>
#include <string.h>

/* A refused body is read and dropped, up to here, since most clients only listen afterwards. */
#define MOST_DROPPED_BYTES (256 * MIB)
#define MODEL_PATH "/v1/models/"

typedef struct Route {
    const char *path;
    void (*write)(Server *, Window *); /* a status; NULL for the routes that generate */
    const char *type;
    bool needs_key, is_chat;
} Route;

static const Route routes[] = {
    {"/v1/chat/completions", .needs_key = true, .is_chat = true},
    {"/v1/completions", .needs_key = true},
    {"/v1/models", status_write_models, JSON_TYPE, .needs_key = true},
    {"/health", status_write_health, JSON_TYPE, .needs_key = false},
    {"/v1/health", status_write_health, JSON_TYPE, .needs_key = false},
    {"/plan", status_write_plan, JSON_TYPE, .needs_key = true},
    {"/metrics", status_write_metrics, "text/plain; version=0.0.4; charset=utf-8",
     .needs_key = true},
};
static const Route model_route = {MODEL_PATH, status_write_model, JSON_TYPE, .needs_key = true};
static const Route asset_route = {.path = "/"};

/* `text` is NULL if the header is absent. */
static bool header_starts(const char *text, const char *start) {
    return text != NULL && starts_caseless(text, start);
}

static const Asset *find_asset(const char *path) {
    const char *wanted = strcmp(path, "/") == 0 ? "/index.html" : path;
    for (const Asset *file = server_assets; file->path != NULL; file++) {
        if (strcmp(file->path, wanted) == 0) {
            return file;
        }
    }
    return NULL;
}

static const Route *find_route(const char *path) {
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (strcmp(routes[i].path, path) == 0) {
            return &routes[i];
        }
    }
    if (starts_with(path, MODEL_PATH)) {
        return &model_route;
    }
    return find_asset(path) != NULL ? &asset_route : NULL;
}

static bool generates(const Route *route) {
    return route != NULL && route != &asset_route && route->write == NULL;
}

static const char *methods_of(const Route *route) {
    return generates(route) ? "POST" : "GET, HEAD";
}

static bool is_preflight(const char *method) {
    return strcmp(method, "OPTIONS") == 0;
}

static uint64_t announced_bytes(const Client *client) {
    const char *length = client_header(client, "Content-Length");
    return length != NULL ? strtoull(length, NULL, 10) : 0;
}

static bool check_body_size(Client *client, uint64_t bytes) {
    const uint64_t limit = client->server->setup->served.sizes.body_bytes;
    return bytes <= limit ||
           REJECT(
               &client->rejection, 413, "request_too_large", NULL,
               "the body is longer than the limit of %llu bytes. Shorten it, or raise --max-body",
               (unsigned long long)limit);
}

/* These are the two types in which an HTML form can send JSON. The third is curl's default. */
static bool check_body_type(Client *client) {
    const char *type = client_header(client, "Content-Type");
    const char *encoding = client_header(client, "Content-Encoding");
    if (header_starts(type, "text/plain") || header_starts(type, "multipart/")) {
        return REJECT(&client->rejection, 415, "unsupported_media_type", NULL,
                      "send JSON, with the header 'Content-Type: application/json'");
    }
    return encoding == NULL || header_starts(encoding, "identity") ||
           REJECT(&client->rejection, 415, "unsupported_media_type", NULL,
                  "send the body uncompressed");
}

static bool check_route(Client *client, const char *path, const char *method) {
    const Route *route = client->route;
    const char *name = client->server->setup->served.name;
    if (route == NULL) {
        return REJECT(&client->rejection, 404, "unknown_url", NULL,
                      "there is nothing at %.200s. This server has /v1/chat/completions, "
                      "/v1/completions, /v1/models, /health, /metrics and /plan",
                      path);
    }
    if (route == &model_route && strcmp(path + strlen(MODEL_PATH), name) != 0) {
        return REJECT(&client->rejection, 404, "model_not_found", "model",
                      "there is no such model; this server has '%s'", name);
    }
    const bool fetches = strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
    return (generates(route) ? strcmp(method, "POST") == 0 : fetches) ||
           REJECT(&client->rejection, 405, "method_not_allowed", NULL, "%s takes %s", route->path,
                  methods_of(route));
}

static bool check_headers(Client *client, const char *path, const char *method) {
    const AccessRules *rules = &client->server->setup->access;
    const Credentials credentials = {client_header(client, "Host"), client_header(client, "Origin"),
                                     client_header(client, "Sec-Fetch-Site"),
                                     client_header(client, "Authorization")};
    const Route *route = client->route;
    Rejection *rejection = &client->rejection;
    if (!access_check_host(rules, &credentials, rejection) ||
        !access_check_origin(rules, &credentials, generates(route), rejection)) {
        return false;
    }
    if (client->server->draining) {
        return REJECT(rejection, 503, "shutting_down", NULL, "the server is shutting down");
    }
    if (is_preflight(method)) {
        return true;
    }
    return (route == NULL || !route->needs_key ||
            access_check_key(rules, &credentials, &client->key, rejection)) &&
           check_route(client, path, method) &&
           (!generates(route) ||
            (check_body_type(client) && check_body_size(client, announced_bytes(client))));
}

static enum MHD_Result refuse(Client *client) {
    return respond_with_rejection(client, &client->rejection, methods_of(client->route));
}

static enum MHD_Result take_headers(Client *client, const char *path, const char *method) {
    client->phase = CLIENT_SENDING;
    client->since = client->asked_at = os_seconds();
    client->route = find_route(path);
    if (!check_headers(client, path, method) &&
        (header_starts(client_header(client, "Expect"), "100-continue") ||
         announced_bytes(client) > MOST_DROPPED_BYTES)) {
        return refuse(client);
    }
    return MHD_YES;
}

static void drop_body(Client *client) {
    ledger_free(client->body);
    client->body = NULL;
}

static char *grow_body(Client *client, size_t length) {
    Ledger *ledger = &client->server->bodies;
    const size_t total = client->received + length;
    const bool crowds_out =
        total > SHORT_BODY_BYTES &&
        atomic_load(&ledger->used) + length > ledger->limit - SHORT_BODIES_RESERVE / 2;
    return crowds_out ? NULL : ledger_resize(ledger, client->body, total);
}

static void drop_stalled_bodies(const Client *keeper) {
    const double now = os_seconds();
    EACH_CLIENT(keeper->server, client) {
        if (client != keeper && client->body != NULL && eviction_due(client) <= now) {
            drop_body(client);
            rejection_set_busy(&client->rejection,
                               "this upload stalled while others needed its memory");
        }
    }
}

/* Memory is taken as bytes arrive, so announcing a body costs the server nothing. */
static bool keep_part(Client *client, const char *part, size_t length) {
    if (!check_body_size(client, client->received + length)) {
        return false;
    }
    char *grown = grow_body(client, length);
    if (grown == NULL) {
        drop_stalled_bodies(client);
        grown = grow_body(client, length);
    }
    if (grown == NULL) {
        rejection_set_busy(&client->rejection, "other uploads fill the memory planned for them");
        return false;
    }
    memcpy(grown + client->received, part, length);
    client->body = grown;
    return true;
}

static enum MHD_Result take_part(Client *client, const char *part, size_t *length) {
    if (client->rejection.status == 0 && generates(client->route) &&
        !keep_part(client, part, *length)) {
        drop_body(client);
    }
    client->received += *length;
    client->received_at = os_seconds();
    *length = 0;
    return client->body != NULL || client->received <= MOST_DROPPED_BYTES ? MHD_YES : MHD_NO;
}

static enum MHD_Result answer_when_ready(Client *client) {
    const Rejection *failure = completion_failure(client->exchange);
    if (failure != NULL) {
        return respond_with_rejection(client, failure, NULL);
    }
    if (completion_is_ready(client->exchange) || client->owes_keep_alive) {
        return respond_with_answer(client);
    }
    client_suspend(client);
    return MHD_YES;
}

/* Until then a request stays unread, since the model may come back with another tokenizer. */
static bool is_about_to_settle(const Server *server, WorkerState state) {
    return (state == WORKER_SETTLING || state == WORKER_REPLACED) && server->queue.is_open &&
           !server->draining;
}

static enum MHD_Result submit(Client *client, WorkerState state) {
    if (client->phase != CLIENT_ANSWERED) {
        client->phase = CLIENT_ANSWERED;
        client->silent_since = os_seconds();
    }
    if (is_about_to_settle(client->server, state)) {
        client_suspend(client);
        return MHD_YES;
    }
    if (state == WORKER_READY) {
        client->exchange =
            queue_submit(&client->server->queue, client->route->is_chat, client->key,
                         client->body ? client->body : "", client->received, &client->rejection);
    } else {
        rejection_set_unavailable(&client->rejection);
    }
    drop_body(client);
    return client->exchange != NULL ? answer_when_ready(client) : refuse(client);
}

static WorkerState check_model(Server *server) {
    return server->queue.is_open ? worker_check(&server->queue.engine) : WORKER_FAILED;
}

static enum MHD_Result take_request(Client *client, const char *path, const char *method) {
    const Route *route = client->route;
    if (client->rejection.status != 0) {
        return refuse(client);
    }
    if (is_preflight(method)) {
        return respond_to_preflight(client);
    }
    if (generates(route)) {
        return submit(client, check_model(client->server));
    }
    if (!client->server->queue.is_open ||
        (route->write == status_write_health && check_model(client->server) != WORKER_READY)) {
        rejection_set_unavailable(&client->rejection);
        return refuse(client);
    }
    return route == &asset_route ? respond_with_asset(client, find_asset(path))
                                 : respond_with_status(client, route->type, route->write);
}

bool routes_have_news(const Client *client) {
    const Exchange *exchange = client->exchange;
    if (exchange == NULL) {
        return !is_about_to_settle(client->server,
                                   atomic_load(&client->server->queue.engine.state));
    }
    return completion_is_ready(exchange) &&
           (client->status == 0 || !exchange->request.stream || completion_has_news(exchange));
}

enum MHD_Result routes_handle(Client *client, const char *path, const char *method,
                              const char *part, size_t *part_length) {
    if (client->cut) {
        return MHD_NO;
    }
    if (client->phase == CLIENT_IDLE) {
        return take_headers(client, path, method);
    }
    if (*part_length > 0) {
        return take_part(client, part, part_length);
    }
    return client->exchange != NULL ? answer_when_ready(client)
                                    : take_request(client, path, method);
}

static const Rejection *failure_of(const Client *client) {
    return client->exchange != NULL ? completion_failure(client->exchange)
           : client->code != NULL   ? &client->rejection
                                    : NULL;
}

static bool is_servers_fault(const Rejection *failure) {
    return failure != NULL && failure->status == 500;
}

/* Nothing that the client wrote goes into the line. */
static void log_request(const Client *client) {
    char line[256 + sizeof client->rejection.cause.message] = "";
    Window out = {.data = line, .capacity = sizeof line - 1};
    put_format(&out, "%s: ", client->route != NULL ? client->route->path : "an unknown path");
    const Rejection *failure = failure_of(client);
    if (failure != NULL) {
        put_format(&out, "%u %s", failure->status, failure->code);
    } else if (!completion_has_ended(client->exchange)) {
        put(&out, "the connection closed");
    } else {
        const Usage used = completion_usage(client->exchange);
        put_format(&out, "200, %zu prompt tokens (%zu cached) and %zu new", used.prompt_tokens,
                   used.cached_tokens, used.new_tokens);
    }
    put_format(&out, ", after %.2f s", os_seconds() - client->asked_at);
    if (client->exchange != NULL) {
        put_format(&out, ", id %s", client->exchange->id);
    }
    if (is_servers_fault(failure)) {
        put(&out, ": ");
        put(&out, failure->cause.message);
    }
    client->server->setup->note(client->server->setup->user, line);
}

void routes_forget(Client *client) {
    const Rejection *failure = failure_of(client);
    if (is_servers_fault(failure) ||
        (client->server->setup->logs_requests && (client->exchange != NULL || failure != NULL))) {
        log_request(client);
    }
    drop_body(client);
    if (client->exchange != NULL) {
        queue_release(&client->server->queue, client->exchange);
    }
    *client = (Client){.server = client->server,
                       .connection = client->connection,
                       .socket = client->socket,
                       .phase = CLIENT_IDLE,
                       .since = os_seconds(),
                       .cut = client->cut};
}
