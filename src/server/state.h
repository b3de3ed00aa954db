/* What the parts of a running server share. Only the HTTP thread sees it. */
#ifndef SNUG_SERVER_STATE_H
#define SNUG_SERVER_STATE_H

#include "server/dialects/completion.h"
#include "server/queue.h"
#include "server/server.h"

typedef struct Server Server;

typedef enum ClientPhase {
    CLIENT_ABSENT,
    CLIENT_IDLE, /* or still sending a request's headers */
    CLIENT_SENDING,
    CLIENT_ANSWERED /* or waiting to be */
} ClientPhase;

/* A connection, and the request that is on it. */
typedef struct Client {
    Server *server;
    struct MHD_Connection *connection;
    int socket;
    ClientPhase phase;
    double since;   /* when the phase began, or the response last moved */
    bool suspended; /* until its exchange has news */
    bool hung_up;   /* it will send no more */
    bool cut;

    const struct Route *route;
    uint32_t key;        /* the number of its API key, or 0 */
    Rejection rejection; /* held until the body has passed */
    char *body;
    size_t received;
    double received_at; /* the last of that */
    Exchange *exchange; /* its first choice */
    double asked_at;
    double silent_since; /* when its request was whole, or it was last sent something */
    bool owes_keep_alive;
    unsigned status;  /* of its response, once that has begun */
    const char *code; /* of an error */
} Client;

struct Server {
    ServerSetup *setup;
    struct MHD_Daemon *daemon;
    int bell, daemon_events; /* descriptors */
    Queue queue;
    Ledger tables, bodies;
    Client *clients; /* one for each connection that there may be */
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
    for (Client * (peer) = (host)->clients;                                                        \
         (peer) < (host)->clients + (host)->setup->served.sizes.connections; (peer)++)

#endif
