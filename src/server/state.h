/* What the parts of a running server share. Only the HTTP thread sees it. */
#ifndef SNUG_SERVER_STATE_H
#define SNUG_SERVER_STATE_H

#include "server/dialects/completion.h"
#include "server/queue.h"
#include "server/server.h"

typedef struct server server;

typedef enum client_phase {
    CLIENT_ABSENT,
    CLIENT_IDLE, /* or still sending a request's headers */
    CLIENT_SENDING,
    CLIENT_ANSWERED /* or waiting to be */
} client_phase;

/* A connection, and the request that is on it. */
typedef struct client {
    server *host;
    struct MHD_Connection *connection;
    int socket;
    client_phase phase;
    double since;   /* when the phase began, or the response last moved */
    bool suspended; /* until its exchange has news */
    bool hung_up;   /* it will send no more */
    bool cut;

    const struct route *route;
    uint32_t key;  /* the number of its API key, or 0 */
    rejection why; /* held until the body has passed */
    char *body;
    size_t received;
    double received_at; /* the last of that */
    exchange *task;     /* its first choice */
    double asked_at;
    double silent_since; /* when its request was whole, or it was last sent something */
    bool owes_keep_alive;
    unsigned status;  /* of its response, once that has begun */
    const char *code; /* of an error */
} client;

struct server {
    server_setup *setup;
    struct MHD_Daemon *daemon;
    int bell, daemon_events; /* descriptors */
    queue line;
    ledger tables, bodies;
    client *clients; /* one for each connection that there may be */
    uint32_t client_count;
    struct pollfd *watched;
    double accept_after; /* a pause, once the system had no descriptor to give */
    bool must_run;       /* libmicrohttpd has work that no descriptor shows */
    bool draining;
    snug_error failure; /* why the model is lost for good, if it is */
    snug_error absence; /* why its files do not open, until they do */
    double reopen_after;
    uint64_t refused, turned_away, timed_out;
};

#define EACH_CLIENT(host, peer)                                                                    \
    for (client * (peer) = (host)->clients;                                                        \
         (peer) < (host)->clients + (host)->setup->offer.sizes.connections; (peer)++)

#endif
