/* The event loop. libmicrohttpd speaks HTTP, but accepting, waiting and timing are done here: it
 * does not watch a suspended connection, and its timeout lets a sender drip bytes for ever. */
#include "server/http/eviction.h"
#include "server/http/respond.h"
#include "server/routes.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define RETRY_SECONDS 0.02
#define SECONDS_BETWEEN_REOPENINGS 1.0

enum { WATCH_BELL, WATCH_LISTENER, WATCH_DAEMON, WATCH_CLIENTS };

static void on_connection(void *user, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode event) {
    Server *server = user;
    Client *client = *context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        routes_forget(client);
        client->phase = CLIENT_ABSENT;
        server->client_count--;
        return;
    }
    for (client = server->clients; client->phase != CLIENT_ABSENT;) {
        client++;
    }
    const union MHD_ConnectionInfo *info =
        server->setup->http.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    *client = (Client){.server = server, .connection = connection, .socket = info->connect_fd};
    routes_forget(client);
    server->client_count++;
    *context = client;
    /* No timeout. With epoll, only a connection whose timeout is not the daemon's is visited in
     * every run, and one that closes while its response is written would otherwise never be freed.
     */
    (void)server->setup->http.set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
}

static enum MHD_Result on_request(void *user, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *part,
                                  size_t *part_length, void **context) {
    (void)version;
    const Server *server = user;
    *context =
        server->setup->http.get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)
            ->socket_context;
    return routes_handle(*context, path, method, part, part_length);
}

static void on_request_end(void *user, struct MHD_Connection *connection, void **context,
                           enum MHD_RequestTerminationCode cause) {
    (void)connection, (void)cause;
    ((Server *)user)->must_run = true;
    if (*context != NULL) {
        routes_forget(*context);
        *context = NULL;
    }
}

static void resume(Client *client) {
    if (client->suspended) {
        client->suspended = false;
        client->since = os_seconds();
        client->server->must_run = true;
        client->server->setup->http.resume_connection(client->connection);
    }
}

static void cut(Client *client) {
    client->cut = client->server->must_run = true;
    os_socket_cut(client->socket);
    resume(client);
}

/* Nobody may keep a server waiting that has no model to offer. */
static bool lacks_model(const Server *server) {
    return !server->queue.is_open || atomic_load(&server->queue.engine.state) >= WORKER_REPLACED;
}

static double deadline_of(const Client *client) {
    const Server *server = client->server;
    if (client->phase == CLIENT_ABSENT || client->suspended || client->cut) {
        return INFINITY;
    }
    if (lacks_model(server) || (client->phase == CLIENT_IDLE && server->draining)) {
        return eviction_due(client);
    }
    const size_t kept_bytes = client->body != NULL ? client->received : 0;
    return client->since + server->setup->timeout_seconds + upload_allowance_seconds(kept_bytes);
}

static bool is_full(const Server *server) {
    return server->client_count == server->setup->served.sizes.connections;
}

/* When a newcomer can have a place, if need be a stalled connection's. */
static double next_vacancy(const Server *server) {
    if (server->draining) {
        return INFINITY;
    }
    if (!is_full(server)) {
        return server->accept_after;
    }
    const Client *stalled = eviction_choose(server);
    return stalled != NULL ? eviction_due(stalled) : INFINITY;
}

static void pause_accepting(Server *server, int code) {
    if (server->accept_after == 0 && code != ECONNABORTED) {
        char line[200];
        (void)snprintf(line, sizeof line, "cannot accept a connection for now: %s", strerror(code));
        server->setup->note(server->setup->user, line);
    }
    server->accept_after = os_seconds() + RETRY_SECONDS;
}

/* Returns false if there was no room for the first of the newcomers. */
static bool accept_clients(Server *server) {
    const ServerSetup *setup = server->setup;
    bool any = false;
    for (; !is_full(server); any = true) {
        OsPeer peer;
        const int code = os_accept(&setup->listener, &peer);
        if (code == EAGAIN) {
            server->accept_after = 0;
            return true;
        }
        if (code != 0) {
            pause_accepting(server, code);
            break;
        }
        (void)setup->http.add_connection(server->daemon, peer.descriptor,
                                         (struct sockaddr *)&peer.address, peer.address_length);
        server->must_run = true;
    }
    return any;
}

static bool daemon_has_work(const Server *server) {
    MHD_UNSIGNED_LONG_LONG milliseconds;
    return server->must_run ||
           (server->setup->http.get_timeout(server->daemon, &milliseconds) == MHD_YES &&
            milliseconds == 0);
}

/* libmicrohttpd misses the end of a connection that is suspended, or that ends with its data. */
static bool is_watched(const Client *client) {
    return client->phase != CLIENT_ABSENT && !client->cut &&
           (client->suspended || client->phase != CLIENT_ANSWERED);
}

static void wait_for_events(Server *server) {
    const ServerSetup *setup = server->setup;
    const double vacancy = next_vacancy(server);
    const double now = os_seconds();
    double until = daemon_has_work(server) ? now : vacancy > now ? vacancy : INFINITY;
    struct pollfd *next = server->watched;
    *next++ = (struct pollfd){.fd = server->bell, .events = POLLIN};
    *next++ = (struct pollfd){.fd = vacancy > now ? -1 : setup->listener.descriptor, POLLIN, 0};
    *next++ = (struct pollfd){.fd = server->daemon_events, .events = POLLIN};
    EACH_CLIENT(server, client) {
        if (is_watched(client)) {
            *next++ = (struct pollfd){.fd = client->socket, .events = POLLRDHUP};
        }
        until = fmin(until, fmin(deadline_of(client), respond_keep_alive_due(client)));
    }
    os_wait(server->watched, (size_t)(next - server->watched), until - now,
            server->draining ? NULL : setup->stop_asked);
}

static void wake_clients(Server *server, double now) {
    const struct pollfd *watch = server->watched + WATCH_CLIENTS;
    EACH_CLIENT(server, client) {
        client->hung_up = is_watched(client) && (watch++)->revents != 0;
        if (client->suspended && client->hung_up) {
            cut(client);
        } else if (respond_keep_alive_due(client) <= now) {
            client->owes_keep_alive = true;
            resume(client);
        } else if (client->suspended && routes_have_news(client)) {
            resume(client);
        }
    }
}

static void cut_late_clients(Server *server, double now) {
    EACH_CLIENT(server, client) {
        if (deadline_of(client) <= now) {
            server->timed_out += client->phase != CLIENT_IDLE;
            cut(client);
        } else if (client->hung_up && is_watched(client) && !client->suspended &&
                   !daemon_has_work(server) && !os_socket_has_unread(client->socket)) {
            cut(client);
        }
    }
}

static void start_draining(Server *server) {
    ServerSetup *setup = server->setup;
    server->draining = server->must_run = true;
    os_socket_close(setup->listener.descriptor);
    setup->listener.descriptor = -1;
    EACH_CLIENT(server, client) {
        if (client->phase == CLIENT_IDLE) {
            cut(client);
        }
    }
    if (server->queue.length > 0 && server->failure.status == SNUG_OK) {
        setup->note(setup->user, "finishing the open requests; a second signal stops at once");
    }
}

static bool uses_model(const Server *server) {
    EACH_CLIENT(server, client) {
        if (client->exchange != NULL) {
            return true;
        }
    }
    return server->queue.length > 0;
}

/* Connections stay open meanwhile, and are answered afterwards. */
static snug_status reopen_model(Server *server, bool *may_mend, snug_error *error) {
    ServerSetup *setup = server->setup;
    server->must_run = true;
    queue_close(&server->queue);
    TRY(setup->reopen(setup->user, may_mend, error));
    server->bodies.limit =
        size_max(setup->served.sizes.bodies_bytes, atomic_load(&server->bodies.used));
    return queue_open(&server->queue, setup, server->bell, error);
}

/* A file that does not open may be a copy that has paused. No timer tries it again: requests do. */
static void try_to_reopen(Server *server) {
    bool may_mend = false;
    snug_error cause = {0};
    if (reopen_model(server, &may_mend, &cause) != SNUG_OK) {
        server->reopen_after = os_seconds() + SECONDS_BETWEEN_REOPENINGS;
        if (!may_mend) {
            server->failure = cause;
        } else if (strcmp(cause.message, server->absence.message) != 0) {
            char line[sizeof cause.message + 64];
            (void)snprintf(line, sizeof line, "waiting for a model that opens: %s", cause.message);
            server->setup->note(server->setup->user, line);
        }
    }
    server->absence = cause;
}

static void follow_worker(Server *server, double now) {
    const WorkerState state = atomic_load(&server->queue.engine.state);
    if (state == WORKER_FAILED) {
        server->failure = server->queue.engine.failure;
    } else if (state == WORKER_REPLACED && !server->draining && !uses_model(server) &&
               now >= server->reopen_after) {
        try_to_reopen(server);
    }
}

static void turn(Server *server) {
    wait_for_events(server);
    const double now = os_seconds();
    if (server->watched[WATCH_BELL].revents != 0) {
        os_bell_silence(server->bell);
    }
    queue_advance(&server->queue);
    follow_worker(server, now);
    wake_clients(server, now);
    const bool lacks_room = server->watched[WATCH_LISTENER].revents != 0 && !accept_clients(server);
    const uint32_t clients_before = server->client_count;
    server->must_run = false;
    (void)server->setup->http.run(server->daemon);
    /* Only now, when whatever had arrived has been read. */
    cut_late_clients(server, now);
    Client *stalled =
        lacks_room && server->client_count == clients_before ? eviction_choose(server) : NULL;
    if (stalled != NULL && eviction_due(stalled) <= os_seconds()) {
        server->timed_out += stalled->phase != CLIENT_IDLE;
        cut(stalled);
    }
    if (!server->draining && (server->setup->stop_asked() || server->failure.status != SNUG_OK)) {
        start_draining(server);
    }
}

static snug_status start_daemon(Server *server, snug_error *error) {
    const ServerSetup *setup = server->setup;
    const uint32_t connections = setup->served.sizes.connections;
    server->clients = ledger_alloc(&server->tables, connections * sizeof *server->clients);
    server->watched =
        ledger_alloc(&server->tables, (WATCH_CLIENTS + connections) * sizeof *server->watched);
    if (server->clients == NULL || server->watched == NULL) {
        return FAIL_MEMORY(&server->tables, "the connections", error);
    }
    /* epoll, since select takes no descriptor past 1023. No connection keeps this timeout. */
    server->daemon = setup->http.start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_request, server, MHD_OPTION_CONNECTION_TIMEOUT, setup->timeout_seconds,
        MHD_OPTION_CONNECTION_LIMIT, connections, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)CONNECTION_POOL_BYTES, MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, server, MHD_OPTION_END);
    if (server->daemon == NULL) {
        return FAIL(error, SNUG_FAILED, "libmicrohttpd did not start: %s", strerror(errno));
    }
    server->daemon_events =
        setup->http.get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    return SNUG_OK;
}

static snug_status serve(Server *server, snug_error *error) {
    ServerSetup *setup = server->setup;
    TRY(queue_open(&server->queue, setup, server->bell, error));
    const snug_status status = start_daemon(server, error);
    if (status == SNUG_OK) {
        while (!server->draining || server->client_count > 0) {
            turn(server);
        }
        setup->http.stop_daemon(server->daemon);
    }
    queue_close(&server->queue);
    ledger_free(server->clients);
    ledger_free(server->watched);
    const snug_error *failure =
        server->failure.status != SNUG_OK ? &server->failure : &server->absence;
    return failure->status == SNUG_OK ? status
                                      : FAIL(error, failure->status,
                                             "the server has lost its model: %s", failure->message);
}

snug_status server_run(ServerSetup *setup, snug_error *error) {
    const ServerSizes *sizes = &setup->served.sizes;
    Server server = {.setup = setup};
    ledger_init(&server.tables, sizes->tables_bytes);
    ledger_init(&server.bodies, sizes->bodies_bytes);
    const int code = os_bell_create(&server.bell);
    if (code != 0) {
        return FAIL(error, SNUG_FAILED, "cannot start the server: %s", strerror(code));
    }
    const snug_status status = serve(&server, error);
    os_socket_close(server.bell);
    return status;
}
