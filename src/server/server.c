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
    server *host = user;
    client *peer = *context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        routes_forget(peer);
        peer->phase = CLIENT_ABSENT;
        host->client_count--;
        return;
    }
    for (peer = host->clients; peer->phase != CLIENT_ABSENT;) {
        peer++;
    }
    const union MHD_ConnectionInfo *info =
        host->setup->http.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    *peer = (client){.host = host, .connection = connection, .socket = info->connect_fd};
    routes_forget(peer);
    host->client_count++;
    *context = peer;
    /* No timeout. With epoll, only a connection whose timeout is not the daemon's is visited in
     * every run, and one that closes while its response is written would otherwise never be freed.
     */
    (void)host->setup->http.set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
}

static enum MHD_Result on_request(void *user, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *part,
                                  size_t *part_length, void **context) {
    (void)version;
    const server *host = user;
    *context =
        host->setup->http.get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)
            ->socket_context;
    return routes_handle(*context, path, method, part, part_length);
}

static void on_request_end(void *user, struct MHD_Connection *connection, void **context,
                           enum MHD_RequestTerminationCode cause) {
    (void)connection, (void)cause;
    ((server *)user)->must_run = true;
    if (*context != NULL) {
        routes_forget(*context);
        *context = NULL;
    }
}

static void resume(client *peer) {
    if (peer->suspended) {
        peer->suspended = false;
        peer->since = os_seconds();
        peer->host->must_run = true;
        peer->host->setup->http.resume_connection(peer->connection);
    }
}

static void cut(client *peer) {
    peer->cut = peer->host->must_run = true;
    os_socket_cut(peer->socket);
    resume(peer);
}

/* Nobody may keep a server waiting that has no model to offer. */
static bool lacks_model(const server *host) {
    return !host->line.is_open || atomic_load(&host->line.engine.state) >= WORKER_REPLACED;
}

static double deadline_of(const client *peer) {
    const server *host = peer->host;
    if (peer->phase == CLIENT_ABSENT || peer->suspended || peer->cut) {
        return INFINITY;
    }
    if (lacks_model(host) || (peer->phase == CLIENT_IDLE && host->draining)) {
        return eviction_due(peer);
    }
    const size_t kept_bytes = peer->body != NULL ? peer->received : 0;
    return peer->since + host->setup->timeout_seconds + upload_allowance_seconds(kept_bytes);
}

static bool is_full(const server *host) {
    return host->client_count == host->setup->offer.sizes.connections;
}

/* When a newcomer can have a place, if need be a stalled connection's. */
static double next_vacancy(const server *host) {
    if (host->draining) {
        return INFINITY;
    }
    if (!is_full(host)) {
        return host->accept_after;
    }
    const client *stalled = eviction_choose(host);
    return stalled != NULL ? eviction_due(stalled) : INFINITY;
}

static void pause_accepting(server *host, int code) {
    if (host->accept_after == 0 && code != ECONNABORTED) {
        char line[200];
        (void)snprintf(line, sizeof line, "cannot accept a connection for now: %s", strerror(code));
        host->setup->note(host->setup->user, line);
    }
    host->accept_after = os_seconds() + RETRY_SECONDS;
}

/* Returns false if there was no room for the first of the newcomers. */
static bool accept_clients(server *host) {
    const server_setup *setup = host->setup;
    bool any = false;
    for (; !is_full(host); any = true) {
        os_peer peer;
        const int code = os_accept(&setup->listener, &peer);
        if (code == EAGAIN) {
            host->accept_after = 0;
            return true;
        }
        if (code != 0) {
            pause_accepting(host, code);
            break;
        }
        (void)setup->http.add_connection(host->daemon, peer.descriptor,
                                         (struct sockaddr *)&peer.address, peer.address_length);
        host->must_run = true;
    }
    return any;
}

static bool daemon_has_work(const server *host) {
    MHD_UNSIGNED_LONG_LONG milliseconds;
    return host->must_run ||
           (host->setup->http.get_timeout(host->daemon, &milliseconds) == MHD_YES &&
            milliseconds == 0);
}

/* libmicrohttpd misses the end of a connection that is suspended, or that ends with its data. */
static bool is_watched(const client *peer) {
    return peer->phase != CLIENT_ABSENT && !peer->cut &&
           (peer->suspended || peer->phase != CLIENT_ANSWERED);
}

static void wait_for_events(server *host) {
    const server_setup *setup = host->setup;
    const double vacancy = next_vacancy(host);
    const double now = os_seconds();
    double until = daemon_has_work(host) ? now : vacancy > now ? vacancy : INFINITY;
    struct pollfd *next = host->watched;
    *next++ = (struct pollfd){.fd = host->bell, .events = POLLIN};
    *next++ = (struct pollfd){.fd = vacancy > now ? -1 : setup->listener.descriptor, POLLIN, 0};
    *next++ = (struct pollfd){.fd = host->daemon_events, .events = POLLIN};
    EACH_CLIENT(host, peer) {
        if (is_watched(peer)) {
            *next++ = (struct pollfd){.fd = peer->socket, .events = POLLRDHUP};
        }
        until = fmin(until, fmin(deadline_of(peer), respond_keep_alive_due(peer)));
    }
    os_wait(host->watched, (size_t)(next - host->watched), until - now,
            host->draining ? NULL : setup->stop_asked);
}

static void wake_clients(server *host, double now) {
    const struct pollfd *watch = host->watched + WATCH_CLIENTS;
    EACH_CLIENT(host, peer) {
        peer->hung_up = is_watched(peer) && (watch++)->revents != 0;
        if (peer->suspended && peer->hung_up) {
            cut(peer);
        } else if (respond_keep_alive_due(peer) <= now) {
            peer->owes_keep_alive = true;
            resume(peer);
        } else if (peer->suspended && routes_have_news(peer)) {
            resume(peer);
        }
    }
}

static void cut_late_clients(server *host, double now) {
    EACH_CLIENT(host, peer) {
        if (deadline_of(peer) <= now) {
            host->timed_out += peer->phase != CLIENT_IDLE;
            cut(peer);
        } else if (peer->hung_up && is_watched(peer) && !peer->suspended &&
                   !daemon_has_work(host) && !os_socket_has_unread(peer->socket)) {
            cut(peer);
        }
    }
}

static void start_draining(server *host) {
    server_setup *setup = host->setup;
    host->draining = host->must_run = true;
    os_socket_close(setup->listener.descriptor);
    setup->listener.descriptor = -1;
    EACH_CLIENT(host, peer) {
        if (peer->phase == CLIENT_IDLE) {
            cut(peer);
        }
    }
    if (host->line.length > 0 && host->failure.status == SNUG_OK) {
        setup->note(setup->user, "finishing the open requests; a second signal stops at once");
    }
}

static bool uses_model(const server *host) {
    EACH_CLIENT(host, peer) {
        if (peer->task != NULL) {
            return true;
        }
    }
    return host->line.length > 0;
}

/* Connections stay open meanwhile, and are answered afterwards. */
static snug_status reopen_model(server *host, bool *may_mend, snug_error *error) {
    server_setup *setup = host->setup;
    host->must_run = true;
    queue_close(&host->line);
    TRY(setup->reopen(setup->user, may_mend, error));
    host->bodies.limit = size_max(setup->offer.sizes.bodies_bytes, atomic_load(&host->bodies.used));
    return queue_open(&host->line, setup, host->bell, error);
}

/* A file that does not open may be a copy that has paused. No timer tries it again: requests do. */
static void try_to_reopen(server *host) {
    bool may_mend = false;
    snug_error cause = {0};
    if (reopen_model(host, &may_mend, &cause) != SNUG_OK) {
        host->reopen_after = os_seconds() + SECONDS_BETWEEN_REOPENINGS;
        if (!may_mend) {
            host->failure = cause;
        } else if (strcmp(cause.message, host->absence.message) != 0) {
            char line[sizeof cause.message + 64];
            (void)snprintf(line, sizeof line, "waiting for a model that opens: %s", cause.message);
            host->setup->note(host->setup->user, line);
        }
    }
    host->absence = cause;
}

static void follow_worker(server *host, double now) {
    const worker_state state = atomic_load(&host->line.engine.state);
    if (state == WORKER_FAILED) {
        host->failure = host->line.engine.failure;
    } else if (state == WORKER_REPLACED && !host->draining && !uses_model(host) &&
               now >= host->reopen_after) {
        try_to_reopen(host);
    }
}

static void turn(server *host) {
    wait_for_events(host);
    const double now = os_seconds();
    if (host->watched[WATCH_BELL].revents != 0) {
        os_bell_silence(host->bell);
    }
    queue_advance(&host->line);
    follow_worker(host, now);
    wake_clients(host, now);
    const bool lacks_room = host->watched[WATCH_LISTENER].revents != 0 && !accept_clients(host);
    const uint32_t clients_before = host->client_count;
    host->must_run = false;
    (void)host->setup->http.run(host->daemon);
    /* Only now, when whatever had arrived has been read. */
    cut_late_clients(host, now);
    client *stalled =
        lacks_room && host->client_count == clients_before ? eviction_choose(host) : NULL;
    if (stalled != NULL && eviction_due(stalled) <= os_seconds()) {
        host->timed_out += stalled->phase != CLIENT_IDLE;
        cut(stalled);
    }
    if (!host->draining && (host->setup->stop_asked() || host->failure.status != SNUG_OK)) {
        start_draining(host);
    }
}

static snug_status start_daemon(server *host, snug_error *error) {
    const server_setup *setup = host->setup;
    const uint32_t connections = setup->offer.sizes.connections;
    host->clients = ledger_alloc(&host->tables, connections * sizeof *host->clients);
    host->watched =
        ledger_alloc(&host->tables, (WATCH_CLIENTS + connections) * sizeof *host->watched);
    if (host->clients == NULL || host->watched == NULL) {
        return FAIL_MEMORY(&host->tables, "the connections", error);
    }
    /* epoll, since select takes no descriptor past 1023. No connection keeps this timeout. */
    host->daemon = setup->http.start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_request, host, MHD_OPTION_CONNECTION_TIMEOUT, setup->timeout_seconds,
        MHD_OPTION_CONNECTION_LIMIT, connections, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)CONNECTION_POOL_BYTES, MHD_OPTION_NOTIFY_CONNECTION, on_connection, host,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, host, MHD_OPTION_END);
    if (host->daemon == NULL) {
        return FAIL(error, SNUG_FAILED, "libmicrohttpd did not start: %s", strerror(errno));
    }
    host->daemon_events =
        setup->http.get_daemon_info(host->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    return SNUG_OK;
}

static snug_status serve(server *host, snug_error *error) {
    server_setup *setup = host->setup;
    TRY(queue_open(&host->line, setup, host->bell, error));
    const snug_status status = start_daemon(host, error);
    if (status == SNUG_OK) {
        while (!host->draining || host->client_count > 0) {
            turn(host);
        }
        setup->http.stop_daemon(host->daemon);
    }
    queue_close(&host->line);
    ledger_free(host->clients);
    ledger_free(host->watched);
    const snug_error *failure = host->failure.status != SNUG_OK ? &host->failure : &host->absence;
    return failure->status == SNUG_OK ? status
                                      : FAIL(error, failure->status,
                                             "the server has lost its model: %s", failure->message);
}

snug_status server_run(server_setup *setup, snug_error *error) {
    const server_sizes *sizes = &setup->offer.sizes;
    server host = {.setup = setup};
    ledger_init(&host.tables, sizes->tables_bytes);
    ledger_init(&host.bodies, sizes->bodies_bytes);
    const int code = os_bell_create(&host.bell);
    if (code != 0) {
        return FAIL(error, SNUG_FAILED, "cannot start the server: %s", strerror(code));
    }
    const snug_status status = serve(&host, error);
    os_socket_close(host.bell);
    return status;
}
