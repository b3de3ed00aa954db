/* The event loop: it runs the connections, advances the queue, and reopens a replaced model. */
#include "server/server.h"

#include "server/routes.h"

#include <string.h>

#define SECONDS_BETWEEN_REOPENINGS 1.0

typedef struct EventLoop {
    ServerSetup *setup;
    Server server;
    OsEvent wakeup;          /* the worker sets this event to end the loop's wait */
    snug_error fatal_error;  /* why the model is lost for good, if it is */
    snug_error reopen_error; /* why the model's files did not open at the last attempt */
    double reopen_after;
} EventLoop;

static snug_status open_queue(EventLoop *loop, snug_error *error) {
    Server *server = &loop->server;
    return queue_open(&server->queue, server->registry.served, server->sizes, server->http.log,
                      loop->wakeup, error);
}

static bool has_requests(const Server *server) {
    EACH_CLIENT(server, client) {
        if (client->response.request != NULL) {
            return true;
        }
    }
    return server->queue.length > 0;
}

/* Connections stay open while the model is reopened. Files that do not open may be a copy that has
 * paused, so the loop tries again when a later request wakes it; no timer does. */
static void reopen_model(EventLoop *loop) {
    bool may_recover = false;
    snug_error cause = {0};
    loop->server.http.must_run = true;
    queue_close(&loop->server.queue);
    if (loop->setup->reopen(loop->setup->user, &may_recover, &cause) == SNUG_OK &&
        open_queue(loop, &cause) == SNUG_OK) {
        loop->reopen_error = (snug_error){0};
        return;
    }
    loop->reopen_after = os_seconds() + SECONDS_BETWEEN_REOPENINGS;
    if (!may_recover) {
        loop->fatal_error = cause;
    } else if (strcmp(cause.message, loop->reopen_error.message) != 0) {
        server_log(loop->server.http.log, "waiting for a model that opens: %s", cause.message);
    }
    loop->reopen_error = cause;
}

static void run_once(EventLoop *loop) {
    Server *server = &loop->server;
    HttpServer *http = &server->http;
    Queue *queue = &server->queue;
    http_wait(http, loop->wakeup, routes_next_keep_alive(server), loop->setup->stop_requested);
    queue_advance(queue);
    const WorkerState state = atomic_load(&queue->worker.state);
    if (state == WORKER_FAILED) {
        loop->fatal_error = queue->worker.failure;
    } else if (state == WORKER_REPLACED && !http->draining && !has_requests(server) &&
               http->polled_at >= loop->reopen_after) {
        reopen_model(loop);
    }
    /* Reopening and exiting wait for the open requests, so no stalled client may delay them. */
    http->closes_stalled = !queue->is_open || worker_has_ended(&queue->worker);
    routes_resume_clients(server, http->polled_at);
    http_run(http);
    const bool has_failed = loop->fatal_error.status != SNUG_OK;
    if (!http->draining && (loop->setup->stop_requested() || has_failed)) {
        http_drain(http);
        if (queue->length > 0 && !has_failed) {
            server_log(http->log, "finishing the open requests; a second signal stops at once");
        }
    }
}

static snug_status serve(EventLoop *loop, Ledger *tables, snug_error *error) {
    Server *server = &loop->server;
    TRY(open_queue(loop, error));
    ledger_init(tables, server->sizes->tables_bytes);
    server->clients = ledger_alloc(tables, server->sizes->connections * sizeof *server->clients);
    if (server->clients == NULL) {
        return FAIL_MEMORY(tables, "the connections", error);
    }
    TRY(http_start(&server->http, tables, error));
    while (!server->http.draining || server->http.connection_count > 0) {
        run_once(loop);
    }
    const snug_error *cause =
        loop->fatal_error.status != SNUG_OK ? &loop->fatal_error : &loop->reopen_error;
    return cause->status == SNUG_OK
               ? SNUG_OK
               : FAIL(error, cause->status, "the server has lost its model: %s", cause->message);
}

snug_status server_run(ServerSetup *setup, snug_error *error) {
    EventLoop loop = {.setup = setup};
    Server *server = &loop.server;
    *server = (Server){.registry = {&setup->served},
                       .sizes = &setup->sizes,
                       .logs_requests = setup->logs_requests};
    server->http = (HttpServer){.library = &setup->http,
                                .listener = &setup->listener,
                                .access = &setup->access,
                                .sizes = &setup->sizes,
                                .timeout_seconds = setup->timeout_seconds,
                                .log = {setup->write_log, setup->user},
                                .handler = &routes_handler,
                                .user = server};
    const int code = os_event_create(&loop.wakeup);
    if (code != 0) {
        return FAIL(error, SNUG_FAILED, "cannot start the server: %s", strerror(code));
    }
    Ledger tables;
    const snug_status status = serve(&loop, &tables, error);
    http_stop(&server->http);
    queue_close(&server->queue);
    ledger_free(server->clients);
    os_event_close(loop.wakeup);
    return status;
}
