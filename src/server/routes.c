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

typedef struct route {
    const char *path;
    void (*write)(server *, window *); /* a status; NULL for the routes that generate */
    const char *type;
    bool needs_key, is_chat;
} route;

static const route routes[] = {
    {"/v1/chat/completions", .needs_key = true, .is_chat = true},
    {"/v1/completions", .needs_key = true},
    {"/v1/models", status_write_models, JSON_TYPE, .needs_key = true},
    {"/health", status_write_health, JSON_TYPE, .needs_key = false},
    {"/v1/health", status_write_health, JSON_TYPE, .needs_key = false},
    {"/plan", status_write_plan, JSON_TYPE, .needs_key = true},
    {"/metrics", status_write_metrics, "text/plain; version=0.0.4; charset=utf-8",
     .needs_key = true},
};
static const route model_route = {MODEL_PATH, status_write_model, JSON_TYPE, .needs_key = true};
static const route asset_route = {.path = "/"};

/* `text` is NULL if the header is absent. */
static bool header_starts(const char *text, const char *start) {
    return text != NULL && starts_caseless(text, start);
}

static const asset *find_asset(const char *path) {
    const char *wanted = strcmp(path, "/") == 0 ? "/index.html" : path;
    for (const asset *file = server_assets; file->path != NULL; file++) {
        if (strcmp(file->path, wanted) == 0) {
            return file;
        }
    }
    return NULL;
}

static const route *find_route(const char *path) {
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

static bool generates(const route *way) {
    return way != NULL && way != &asset_route && way->write == NULL;
}

static const char *methods_of(const route *way) {
    return generates(way) ? "POST" : "GET, HEAD";
}

static bool is_preflight(const char *method) {
    return strcmp(method, "OPTIONS") == 0;
}

static uint64_t announced_bytes(const client *peer) {
    const char *length = client_header(peer, "Content-Length");
    return length != NULL ? strtoull(length, NULL, 10) : 0;
}

static bool check_body_size(client *peer, uint64_t bytes) {
    const uint64_t limit = peer->host->setup->offer.sizes.body_bytes;
    return bytes <= limit ||
           REJECT(
               &peer->why, 413, "request_too_large", NULL,
               "the body is longer than the limit of %llu bytes. Shorten it, or raise --max-body",
               (unsigned long long)limit);
}

/* These are the two types in which an HTML form can send JSON. The third is curl's default. */
static bool check_body_type(client *peer) {
    const char *type = client_header(peer, "Content-Type");
    const char *encoding = client_header(peer, "Content-Encoding");
    if (header_starts(type, "text/plain") || header_starts(type, "multipart/")) {
        return REJECT(&peer->why, 415, "unsupported_media_type", NULL,
                      "send JSON, with the header 'Content-Type: application/json'");
    }
    return encoding == NULL || header_starts(encoding, "identity") ||
           REJECT(&peer->why, 415, "unsupported_media_type", NULL, "send the body uncompressed");
}

static bool check_route(client *peer, const char *path, const char *method) {
    const route *way = peer->route;
    const char *name = peer->host->setup->offer.name;
    if (way == NULL) {
        return REJECT(&peer->why, 404, "unknown_url", NULL,
                      "there is nothing at %.200s. This server has /v1/chat/completions, "
                      "/v1/completions, /v1/models, /health, /metrics and /plan",
                      path);
    }
    if (way == &model_route && strcmp(path + strlen(MODEL_PATH), name) != 0) {
        return REJECT(&peer->why, 404, "model_not_found", "model",
                      "there is no such model; this server has '%s'", name);
    }
    const bool fetches = strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
    return (generates(way) ? strcmp(method, "POST") == 0 : fetches) ||
           REJECT(&peer->why, 405, "method_not_allowed", NULL, "%s takes %s", way->path,
                  methods_of(way));
}

static bool check_headers(client *peer, const char *path, const char *method) {
    const access_rules *rules = &peer->host->setup->access;
    const credentials given = {client_header(peer, "Host"), client_header(peer, "Origin"),
                               client_header(peer, "Sec-Fetch-Site"),
                               client_header(peer, "Authorization")};
    const route *way = peer->route;
    rejection *why = &peer->why;
    if (!access_check_host(rules, &given, why) ||
        !access_check_origin(rules, &given, generates(way), why)) {
        return false;
    }
    if (peer->host->draining) {
        return REJECT(why, 503, "shutting_down", NULL, "the server is shutting down");
    }
    if (is_preflight(method)) {
        return true;
    }
    return (way == NULL || !way->needs_key || access_check_key(rules, &given, &peer->key, why)) &&
           check_route(peer, path, method) &&
           (!generates(way) ||
            (check_body_type(peer) && check_body_size(peer, announced_bytes(peer))));
}

static enum MHD_Result refuse(client *peer) {
    return respond_with_rejection(peer, &peer->why, methods_of(peer->route));
}

static enum MHD_Result take_headers(client *peer, const char *path, const char *method) {
    peer->phase = CLIENT_SENDING;
    peer->since = peer->asked_at = os_seconds();
    peer->route = find_route(path);
    if (!check_headers(peer, path, method) &&
        (header_starts(client_header(peer, "Expect"), "100-continue") ||
         announced_bytes(peer) > MOST_DROPPED_BYTES)) {
        return refuse(peer);
    }
    return MHD_YES;
}

static void drop_body(client *peer) {
    ledger_free(peer->body);
    peer->body = NULL;
}

static char *grow_body(client *peer, size_t length) {
    ledger *book = &peer->host->bodies;
    const size_t total = peer->received + length;
    const bool crowds_out = total > SHORT_BODY_BYTES && atomic_load(&book->used) + length >
                                                            book->limit - SHORT_BODIES_RESERVE / 2;
    return crowds_out ? NULL : ledger_resize(book, peer->body, total);
}

static void drop_stalled_bodies(const client *keeper) {
    const double now = os_seconds();
    EACH_CLIENT(keeper->host, peer) {
        if (peer != keeper && peer->body != NULL && eviction_due(peer) <= now) {
            drop_body(peer);
            rejection_set_busy(&peer->why, "this upload stalled while others needed its memory");
        }
    }
}

/* Memory is taken as bytes arrive, so announcing a body costs the server nothing. */
static bool keep_part(client *peer, const char *part, size_t length) {
    if (!check_body_size(peer, peer->received + length)) {
        return false;
    }
    char *grown = grow_body(peer, length);
    if (grown == NULL) {
        drop_stalled_bodies(peer);
        grown = grow_body(peer, length);
    }
    if (grown == NULL) {
        rejection_set_busy(&peer->why, "other uploads fill the memory planned for them");
        return false;
    }
    memcpy(grown + peer->received, part, length);
    peer->body = grown;
    return true;
}

static enum MHD_Result take_part(client *peer, const char *part, size_t *length) {
    if (peer->why.status == 0 && generates(peer->route) && !keep_part(peer, part, *length)) {
        drop_body(peer);
    }
    peer->received += *length;
    peer->received_at = os_seconds();
    *length = 0;
    return peer->body != NULL || peer->received <= MOST_DROPPED_BYTES ? MHD_YES : MHD_NO;
}

static enum MHD_Result answer_when_ready(client *peer) {
    const rejection *failure = completion_failure(peer->task);
    if (failure != NULL) {
        return respond_with_rejection(peer, failure, NULL);
    }
    if (completion_is_ready(peer->task) || peer->owes_keep_alive) {
        return respond_with_answer(peer);
    }
    client_suspend(peer);
    return MHD_YES;
}

/* Until then a request stays unread, since the model may come back with another tokenizer. */
static bool is_about_to_settle(const server *host, worker_state state) {
    return (state == WORKER_SETTLING || state == WORKER_REPLACED) && host->line.is_open &&
           !host->draining;
}

static enum MHD_Result submit(client *peer, worker_state state) {
    if (peer->phase != CLIENT_ANSWERED) {
        peer->phase = CLIENT_ANSWERED;
        peer->silent_since = os_seconds();
    }
    if (is_about_to_settle(peer->host, state)) {
        client_suspend(peer);
        return MHD_YES;
    }
    if (state == WORKER_READY) {
        peer->task = queue_submit(&peer->host->line, peer->route->is_chat, peer->key,
                                  peer->body ? peer->body : "", peer->received, &peer->why);
    } else {
        rejection_set_unavailable(&peer->why);
    }
    drop_body(peer);
    return peer->task != NULL ? answer_when_ready(peer) : refuse(peer);
}

static worker_state check_model(server *host) {
    return host->line.is_open ? worker_check(&host->line.engine) : WORKER_FAILED;
}

static enum MHD_Result take_request(client *peer, const char *path, const char *method) {
    const route *way = peer->route;
    if (peer->why.status != 0) {
        return refuse(peer);
    }
    if (is_preflight(method)) {
        return respond_to_preflight(peer);
    }
    if (generates(way)) {
        return submit(peer, check_model(peer->host));
    }
    if (!peer->host->line.is_open ||
        (way->write == status_write_health && check_model(peer->host) != WORKER_READY)) {
        rejection_set_unavailable(&peer->why);
        return refuse(peer);
    }
    return way == &asset_route ? respond_with_asset(peer, find_asset(path))
                               : respond_with_status(peer, way->type, way->write);
}

bool routes_have_news(const client *peer) {
    const exchange *task = peer->task;
    if (task == NULL) {
        return !is_about_to_settle(peer->host, atomic_load(&peer->host->line.engine.state));
    }
    return completion_is_ready(task) &&
           (peer->status == 0 || !task->asked.stream || completion_has_news(task));
}

enum MHD_Result routes_handle(client *peer, const char *path, const char *method, const char *part,
                              size_t *part_length) {
    if (peer->cut) {
        return MHD_NO;
    }
    if (peer->phase == CLIENT_IDLE) {
        return take_headers(peer, path, method);
    }
    if (*part_length > 0) {
        return take_part(peer, part, part_length);
    }
    return peer->task != NULL ? answer_when_ready(peer) : take_request(peer, path, method);
}

static const rejection *failure_of(const client *peer) {
    return peer->task != NULL   ? completion_failure(peer->task)
           : peer->code != NULL ? &peer->why
                                : NULL;
}

static bool is_servers_fault(const rejection *failure) {
    return failure != NULL && failure->status == 500;
}

/* Nothing that the client wrote goes into the line. */
static void log_request(const client *peer) {
    char line[256 + sizeof peer->why.cause.message] = "";
    window out = {.data = line, .capacity = sizeof line - 1};
    put_format(&out, "%s: ", peer->route != NULL ? peer->route->path : "an unknown path");
    const rejection *failure = failure_of(peer);
    if (failure != NULL) {
        put_format(&out, "%u %s", failure->status, failure->code);
    } else if (!completion_has_ended(peer->task)) {
        put(&out, "the connection closed");
    } else {
        const usage used = completion_usage(peer->task);
        put_format(&out, "200, %zu prompt tokens (%zu cached) and %zu new", used.prompt_tokens,
                   used.cached_tokens, used.new_tokens);
    }
    put_format(&out, ", after %.2f s", os_seconds() - peer->asked_at);
    if (peer->task != NULL) {
        put_format(&out, ", id %s", peer->task->id);
    }
    if (is_servers_fault(failure)) {
        put(&out, ": ");
        put(&out, failure->cause.message);
    }
    peer->host->setup->note(peer->host->setup->user, line);
}

void routes_forget(client *peer) {
    const rejection *failure = failure_of(peer);
    if (is_servers_fault(failure) ||
        (peer->host->setup->logs_requests && (peer->task != NULL || failure != NULL))) {
        log_request(peer);
    }
    drop_body(peer);
    if (peer->task != NULL) {
        queue_release(&peer->host->line, peer->task);
    }
    *peer = (client){.host = peer->host,
                     .connection = peer->connection,
                     .socket = peer->socket,
                     .phase = CLIENT_IDLE,
                     .since = os_seconds(),
                     .cut = peer->cut};
}
