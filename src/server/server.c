#include "server/server.h"

#include "server/routes.h"

#include <string.h>

#define SECONDS_BETWEEN_REOPENINGS 1.0

static snug_status open_queue(Server *server, snug_error *error) {
    return queue_open(&server->queue, server->registry.served, &server->memory, server->http.log,
                      server->wakeup, error);
}

static bool has_requests(const Server *server) {
    EACH_CLIENT(server, client) {
        if (client->response.request != NULL) {
            return true;
        }
    }
    return server->queue.length > 0;
}

/* Reopens the model while connections stay open. Files that do not open may still be being copied,
 * so the event loop tries again when a later request wakes it; there is no timer. */
static void reopen_model(Server *server) {
    bool may_recover = false;
    snug_error cause = {0};
    server->http.must_run = true;
    queue_close(&server->queue);
    if (server->reopen(server->user, &may_recover, &cause) == SNUG_OK &&
        open_queue(server, &cause) == SNUG_OK) {
        server->reopen_error = (snug_error){0};
        return;
    }
    server->reopen_after = os_seconds() + SECONDS_BETWEEN_REOPENINGS;
    if (!may_recover) {
        server->fatal_error = cause;
    } else if (strcmp(cause.message, server->reopen_error.message) != 0) {
        server_log(server->http.log, "waiting for a model that opens: %s", cause.message);
    }
    server->reopen_error = cause;
}

static void run_once(Server *server) {
    HttpServer *http = &server->http;
    Queue *queue = &server->queue;
    http_wait(http, server->wakeup, routes_next_keep_alive(server), server->stop_requested);
    queue_advance(queue);
    const WorkerState state = atomic_load(&queue->worker.state);
    if (state == WORKER_FAILED) {
        server->fatal_error = queue->worker.failure;
    } else if (state == WORKER_REPLACED && !http->draining && !has_requests(server) &&
               http->polled_at >= server->reopen_after) {
        reopen_model(server);
    }
    /* A reopening of the model, or an exit, must not wait long for a stalled client. */
    http->closes_stalled = !queue->is_open || worker_has_ended(&queue->worker);
    routes_resume_clients(server, http->polled_at);
    http_run(http);
    if (queue->is_open && request_memory_is_asked(&server->memory)) {
        worker_wake(&queue->worker);
    }
    const bool has_failed = server->fatal_error.status != SNUG_OK;
    if (!http->draining && (server->stop_requested() || has_failed)) {
        http_drain(http);
        if (queue->length > 0 && !has_failed) {
            server_log(http->log, "finishing the open requests; a second signal stops at once");
        }
    }
}

static snug_status serve(Server *server, Ledger *tables, snug_error *error) {
    TRY(open_queue(server, error));
    ledger_init(tables, server->sizes.tables_bytes);
    server->clients = ledger_alloc(tables, server->sizes.connections * sizeof *server->clients);
    if (server->clients == NULL) {
        return FAIL_MEMORY(tables, "the connections", error);
    }
    TRY(http_start(&server->http, tables, error));
    while (!server->http.draining || server->http.connection_count > 0) {
        run_once(server);
    }
    const snug_error *cause =
        server->fatal_error.status != SNUG_OK ? &server->fatal_error : &server->reopen_error;
    return cause->status == SNUG_OK
               ? SNUG_OK
               : FAIL(error, cause->status, "the server has lost its model: %s", cause->message);
}

snug_status server_run(Server *server, snug_error *error) {
    request_memory_init(&server->memory, &server->sizes);
    server->http.sizes = &server->sizes;
    server->http.memory = &server->memory;
    server->http.handler = &routes_handler;
    server->http.user = server;
    const int code = os_event_create(&server->wakeup);
    if (code != 0) {
        return FAIL(error, SNUG_FAILED, "cannot start the server: %s", strerror(code));
    }
    Ledger tables;
    const snug_status status = serve(server, &tables, error);
    http_stop(&server->http);
    queue_close(&server->queue);
    ledger_free(server->clients);
    os_event_close(server->wakeup);
    return status;
}
