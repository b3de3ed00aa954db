#include "server/routes.h"

#include "server/assets.h"
#include "server/dialects/openai.h"

#include <math.h>

#define JSON_TYPE "application/json"
#define PROMETHEUS_TYPE "text/plain; version=0.0.4; charset=utf-8"
#define MAX_RETRY_SECONDS 60
#define KEEP_ALIVE_SECONDS 10.0
/* A response that is not streamed holds its headers back for up to this long, so that an error can
 * still set the status. Node's fetch gives up after 300 s without headers. */
#define MAX_WAIT_FOR_HEADERS_SECONDS 240.0

/* Writes a response of up to STATUS_TEXT_BYTES, or fills in the connection's rejection. */
typedef void Handler(Client *client, JsonWriter *out);

typedef struct Route {
    const char *method; /* "GET" also accepts HEAD */
    const char *path;   /* a path that ends in a slash, other than "/", is a prefix */
    bool needs_key;
    const Dialect *dialect; /* writes errors; if `handler` is NULL, also parses and answers */
    Handler *handler;
    const char *content_type; /* the Content-Type of the handler's response */
} Route;

static WorkerState check_model(Server *server) {
    return server->queue.is_open ? worker_check(&server->queue.worker) : WORKER_FAILED;
}

static void get_health(Client *client, JsonWriter *out) {
    if (check_model(client->server) == WORKER_READY) {
        write_raw(out, "{\"status\":\"ok\"}");
    } else {
        rejection_set_unavailable(&client->connection->rejection);
    }
}

static void get_models(Client *client, JsonWriter *out) {
    openai_write_models(out, &client->server->registry);
}

static void get_model(Client *client, JsonWriter *out) {
    const ModelRegistry *registry = &client->server->registry;
    const char *name = client->connection->path + strlen(client->route->path);
    const ServedModel *served = registry_find(registry, text_of(name));
    if (served != NULL) {
        openai_write_model(out, served);
    } else {
        rejection_set(&client->connection->rejection, REJECTED_UNKNOWN_MODEL, "model",
                      "there is no such model; this server has '%s'", registry->served->name);
    }
}

static const Route routes[] = {
    {"POST", "/v1/chat/completions", .needs_key = true, &openai_chat},
    {"POST", "/v1/completions", .needs_key = true, &openai_completions},
    {"GET", "/v1/models", .needs_key = true, .handler = get_models, JSON_TYPE},
    {"GET", "/v1/models/", .needs_key = true, .handler = get_model, JSON_TYPE},
    {"GET", "/plan", .needs_key = true, .handler = status_write_plan, JSON_TYPE},
    {"GET", "/metrics", .needs_key = true, .handler = status_write_metrics, PROMETHEUS_TYPE},
    {"GET", "/health", .needs_key = false, .handler = get_health, JSON_TYPE},
    {"GET", "/v1/health", .needs_key = false, .handler = get_health, JSON_TYPE},
    {"GET", "/", .needs_key = false}, /* this row serves every file of the web page */
};

static const Asset *find_asset(const char *path) {
    const char *name = strcmp(path, "/") == 0 ? "/index.html" : path;
    for (const Asset *asset = server_assets; asset->path != NULL; asset++) {
        if (strcmp(asset->path, name) == 0) {
            return asset;
        }
    }
    return NULL;
}

static const char *methods_of(const Route *route) {
    return strcmp(route->method, "GET") == 0 ? "GET, HEAD" : route->method;
}

static bool takes_method(const Route *route, const char *method) {
    return strcmp(route->method, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0;
}

/* Returns the route for a method and a path, or else any route with that path, or else NULL. */
static const Route *find_route(const char *method, const char *path) {
    const Route *found = NULL;
    path = find_asset(path) != NULL ? "/" : path;
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        const bool is_prefix = ends_caseless(route->path + 1, "/");
        const bool matches =
            is_prefix ? starts_with(path, route->path) : strcmp(path, route->path) == 0;
        found = matches && (found == NULL || !takes_method(found, method)) ? route : found;
    }
    return found;
}

/* ---- A request's headers ---- */

static Client *client_of(Server *server, const HttpConnection *connection) {
    return &server->clients[connection - server->http.connections];
}

static bool is_preflight(const HttpConnection *connection) {
    return strcmp(connection->method, "OPTIONS") == 0;
}

static bool reject_unknown_path(HttpConnection *connection) {
    char paths[512] = "";
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        const size_t used = strlen(paths);
        (void)snprintf(paths + used, sizeof paths - used, "%s%s", i ? ", " : "", routes[i].path);
    }
    return REJECT(&connection->rejection, REJECTED_UNKNOWN_URL, NULL,
                  "there is nothing at %.200s. This server has %s", connection->path, paths);
}

static bool check_headers(Client *client) {
    HttpConnection *connection = client->connection;
    const AccessRules *rules = &client->server->http.access;
    const AccessHeaders headers = {
        http_header(connection, "Host"), http_header(connection, "Origin"),
        http_header(connection, "Sec-Fetch-Site"), http_header(connection, "Authorization")};
    const Route *route = client->route;
    const bool has_body = route != NULL && !takes_method(route, "GET");
    Rejection *rejection = &connection->rejection;
    if (!access_check_site(rules, &headers, has_body, rejection)) {
        return false;
    }
    if (client->server->http.draining) {
        return REJECT(rejection, REJECTED_SHUTTING_DOWN, NULL, "the server is shutting down");
    }
    if (is_preflight(connection)) {
        return true;
    }
    if (route == NULL) {
        return reject_unknown_path(connection);
    }
    if (route->needs_key && !access_check_key(rules, &headers, &client->scope, rejection)) {
        return false;
    }
    if (!takes_method(route, connection->method)) {
        return REJECT(rejection, REJECTED_METHOD, NULL, "%s takes %s", route->path,
                      methods_of(route));
    }
    return !has_body || http_keep_body(connection);
}

static void on_begin(void *server, HttpConnection *connection) {
    Client *client = client_of(server, connection);
    *client = (Client){.server = server,
                       .connection = connection,
                       .route = find_route(connection->method, connection->path),
                       .began_at = os_seconds()};
    (void)check_headers(client);
}

/* ---- Responses that are written at once ---- */

/* Estimates how many seconds pass until a slot comes free, from the answers so far. */
static int seconds_to_retry(const Server *server) {
    const QueueTotals *totals = &server->queue.totals;
    const double seconds = (totals->prompt_seconds + totals->decode_seconds) /
                           (double)size_max(totals->answered * server->sizes.slots, 1);
    return (int)fmin(floor(seconds) + 1, MAX_RETRY_SECONDS);
}

/* Sends what `handler` writes, or else the connection's rejection. For a request that is rejected
 * already, `handler` is NULL. */
static bool send_text(Client *client, Handler *handler) {
    const Route *route = client->route;
    const Rejection *rejection = &client->connection->rejection;
    char text[STATUS_TEXT_BYTES];
    Window window = {.data = text, .capacity = sizeof text};
    JsonWriter out = window_writer(&window);
    if (handler != NULL) {
        handler(client, &out);
    }
    client->sent_error = rejection->kind != NOT_REJECTED;
    const unsigned status = client->sent_error ? rejection->http_status : 200;
    if (client->sent_error) {
        /* A path that belongs to no dialect reports its errors in OpenAI's shape. */
        (route && route->dialect ? route->dialect : &openai_chat)->write_error(&out, rejection);
        client->server->turned_away += status == 429;
        client->server->refused += status != 429;
    }
    char retry[16];
    (void)snprintf(retry, sizeof retry, "%d", seconds_to_retry(client->server));
    const HttpHeader headers[] = {
        {"Content-Type", client->sent_error ? JSON_TYPE : route->content_type},
        {"Retry-After", status == 429 || status == 503 ? retry : NULL},
        {"WWW-Authenticate", status == 401 ? "Bearer" : NULL},
        {"Allow", status == 405 && route != NULL ? methods_of(route) : NULL},
        {0}};
    return window.length <= window.capacity &&
           http_send_text(client->connection, status, (TextView){text, window.length}, headers);
}

/* ---- Responses that wait for the model ---- */

static bool send_answer_when_ready(Client *client) {
    const Response *response = &client->response;
    const Rejection *failure = request_failure(response->request);
    if (failure != NULL) {
        client->connection->rejection = *failure;
        return send_text(client, NULL);
    }
    if (!response_is_ready(response) && !client->owes_keep_alive) {
        http_suspend(client->connection);
        return true;
    }
    const bool streams = response->request->stream;
    const HttpHeader headers[] = {
        {"Content-Type", streams ? response->dialect->stream_type : JSON_TYPE},
        {"X-Accel-Buffering", streams ? "no" : NULL}, /* tells nginx to pass events on at once */
        {0}};
    const uint64_t length =
        streams || client->owes_keep_alive ? HTTP_UNKNOWN_LENGTH : response_length(response);
    return http_send_stream(client->connection, length, headers);
}

/* A body stays unparsed while the model changes, since the new model may have another tokenizer. */
static bool must_wait_for_model(const Server *server, WorkerState state) {
    return (state == WORKER_FILES_CHANGING || state == WORKER_REPLACED) && server->queue.is_open &&
           !server->http.draining;
}

/* Returns the request, or NULL for one that is rejected or has to wait for a loan. */
static Request *read_body(Client *client) {
    Server *server = client->server;
    HttpConnection *connection = client->connection;
    Rejection *rejection = &connection->rejection;
    queue_advance(&server->queue);
    const Intake intake = {client->route->dialect, &server->registry,    &server->sizes,
                           &server->memory,        server->queue.length, client->scope};
    const TextView body = {connection->body ? connection->body : "", connection->received};
    Request *request = intake_read(&intake, body, &client->intake, rejection);
    if (rejection->kind == REJECTED_NO_MEMORY && http_drop_stalled_bodies(connection)) {
        *rejection = (Rejection){0};
        request = intake_read(&intake, body, &client->intake, rejection);
    }
    if (rejection->kind == REJECTED_NO_MEMORY) {
        http_reject_for_memory(connection);
    }
    return request;
}

static bool generate(Client *client) {
    Server *server = client->server;
    HttpConnection *connection = client->connection;
    const WorkerState state = check_model(server);
    client->silent_since = client->silent_since > 0 ? client->silent_since : os_seconds();
    Request *request = NULL;
    if (state == WORKER_READY) {
        request = read_body(client);
    } else if (!must_wait_for_model(server, state)) {
        rejection_set_unavailable(&connection->rejection);
    }
    if (request == NULL && connection->rejection.kind == NOT_REJECTED) {
        http_suspend(connection);
        return true;
    }
    http_drop_body(connection);
    if (request == NULL) {
        return send_text(client, NULL);
    }
    client->response = (Response){.dialect = client->route->dialect, .request = request};
    connection->request_id = request->choices->id;
    queue_submit(&server->queue, request);
    return send_answer_when_ready(client);
}

static bool on_respond(void *server, HttpConnection *connection) {
    Client *client = client_of(server, connection);
    if (client->response.request != NULL) {
        return send_answer_when_ready(client);
    }
    if (connection->rejection.kind != NOT_REJECTED) {
        return send_text(client, NULL);
    }
    if (is_preflight(connection)) {
        return http_send_preflight(connection);
    }
    if (client->route->handler == NULL && client->route->dialect != NULL) {
        return generate(client);
    }
    if (!client->server->queue.is_open) {
        rejection_set_unavailable(&connection->rejection);
        return send_text(client, NULL);
    }
    if (client->route->handler != NULL) {
        return send_text(client, client->route->handler);
    }
    const Asset *asset = find_asset(connection->path);
    return http_send_page_file(connection, asset->type,
                               (TextView){(const char *)asset->bytes, asset->length});
}

/* Writes the next bytes of a response. If one that is not streamed fails after its status 200 went
 * out, the error becomes the body, and the transfer is broken off so that the client notices. */
static ssize_t on_write_stream(void *server, HttpConnection *connection, char *data,
                               size_t capacity) {
    Client *client = client_of(server, connection);
    Response *response = &client->response;
    const bool streams = response->request->stream;
    const Rejection *late_failure = streams ? NULL : request_failure(response->request);
    if (client->sent_error) {
        return HTTP_STREAM_BROKEN;
    }
    Window window = {.data = data, .capacity = capacity};
    JsonWriter out = window_writer(&window);
    if (client->owes_keep_alive) {
        client->owes_keep_alive = false;
        write_raw(&out, streams ? response->dialect->stream_keep_alive : "\n");
    } else if (late_failure != NULL) {
        client->sent_error = true;
        response->dialect->write_error(&out, late_failure);
    } else if (response_is_ready(response)) {
        window.length = response_write(response, data, capacity);
    }
    if (window.length == 0) {
        return response_has_ended(response) ? HTTP_STREAM_ENDED : 0;
    }
    client->silent_since = os_seconds();
    return (ssize_t)size_min(window.length, capacity);
}

static double keep_alive_due(const Client *client) {
    const Request *request = client->response.request;
    if (request == NULL || !client->connection->suspended) {
        return INFINITY;
    }
    const bool holds_headers = !client->connection->responded && !request->stream;
    return client->silent_since +
           (holds_headers ? MAX_WAIT_FOR_HEADERS_SECONDS : KEEP_ALIVE_SECONDS);
}

double routes_next_keep_alive(const Server *server) {
    double earliest = INFINITY;
    EACH_CLIENT(server, client) {
        earliest = fmin(earliest, keep_alive_due(client));
    }
    return earliest;
}

/* Whether a request that has not been read yet waits for the model's files or for a loan. */
static bool must_wait_to_be_read(const Client *client) {
    const Server *server = client->server;
    const WorkerState state = atomic_load(&server->queue.worker.state);
    const LoanTicket ticket = size_max(client->connection->ticket, client->intake.ticket);
    return must_wait_for_model(server, state) ||
           (server->queue.is_open && state == WORKER_READY &&
            !request_memory_is_settled(&server->memory, ticket));
}

static bool can_resume(const Client *client) {
    const Response *response = &client->response;
    if (response->request == NULL) {
        return !must_wait_to_be_read(client);
    }
    return response_is_ready(response) &&
           (!client->connection->responded || !response->request->stream ||
            response_has_news(response));
}

void routes_resume_clients(Server *server, double now) {
    EACH_CLIENT(server, client) {
        HttpConnection *connection = client->connection;
        if (connection == NULL || !connection->suspended) {
            continue;
        }
        client->owes_keep_alive = keep_alive_due(client) <= now;
        if (!client->owes_keep_alive && !can_resume(client)) {
            continue;
        }
        if (!request_memory_is_settled(&server->memory, connection->ticket)) {
            http_drop_body(connection); /* there is no model to borrow from */
            connection->ticket = 0;
            rejection_set_unavailable(&connection->rejection);
        }
        http_resume(connection);
    }
}

/* ---- The end of a request ---- */

/* Logs one request. It shows the route's path, since the log must hold nothing a client wrote. */
static void log_request(const Client *client, const Rejection *failure) {
    const Request *request = client->response.request;
    char outcome[128] = "the connection closed";
    if (failure != NULL) {
        (void)snprintf(outcome, sizeof outcome, "%u %s", failure->http_status, failure->code);
    } else if (response_has_ended(&client->response)) {
        const TokenUsage usage = request_usage(request);
        (void)snprintf(outcome, sizeof outcome, "200, %zu prompt tokens (%zu cached) and %zu new",
                       usage.prompt_tokens, usage.cached_tokens, usage.new_tokens);
    }
    const bool has_cause = failure != NULL && rejection_is_logged(failure);
    server_log(client->server->http.log, "%s: %s, after %.2f s%s%s%s%s",
               client->route != NULL ? client->route->path : "an unknown path", outcome,
               os_seconds() - client->began_at, request != NULL ? ", id " : "",
               request != NULL ? request->choices->id : "", has_cause ? ": " : "",
               has_cause ? failure->message : "");
}

static void on_end(void *server, HttpConnection *connection) {
    Client *client = client_of(server, connection);
    Request *request = client->response.request;
    const Rejection *failure = request != NULL      ? request_failure(request)
                               : client->sent_error ? &connection->rejection
                                                    : NULL;
    if ((failure != NULL && rejection_is_logged(failure)) ||
        (client->server->logs_requests && (request != NULL || failure != NULL))) {
        log_request(client, failure);
    }
    if (request != NULL) {
        queue_release(&client->server->queue, request);
    }
    *client = (Client){0};
}

const HttpHandler routes_handler = {on_begin, on_respond, on_write_stream, on_end};
