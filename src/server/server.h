/* The server. The calling thread serves every connection, and one more thread runs the model. */
#ifndef SNUG_SERVER_SERVER_H
#define SNUG_SERVER_SERVER_H

#include "server/http/http.h"
#include "server/queue.h"

typedef struct Server {
    /* The caller sets this first group; in `http`, only the listener, access, timeout and log. */
    HttpServer http;
    ModelRegistry registry;
    ServerSizes sizes; /* the limits that the model's plan has counted */
    bool logs_requests;
    int (*stop_requested)(void); /* returns nonzero once a signal has arrived */
    /* Closes the model, opens it again, and refills `registry` and `sizes`, keeping the number of
     * connections. After a failure, `*may_recover` says whether a later call may succeed. */
    snug_status (*reopen)(void *user, bool *may_recover, snug_error *error);
    void *user;

    struct Client *clients; /* has one entry for each entry of `http.connections` */
    RequestMemory memory;
    Queue queue;
    uint64_t turned_away, refused; /* the numbers of 429 responses and of other error responses */
    OsEvent wakeup;                /* the worker sets this event to end the event loop's wait */
    snug_error fatal_error;        /* why the model is lost for good, if it is */
    snug_error reopen_error;       /* why the model's files did not open at the last attempt */
    double reopen_after;
} Server;

/* Serves until a signal arrives or the model is lost for good. It then answers the requests that it
 * has accepted, and returns. */
snug_status server_run(Server *server, snug_error *error);

#endif
