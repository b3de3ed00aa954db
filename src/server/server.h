/* The server as its front end sees it. The calling thread serves every connection, and one more
 * thread runs the model. */
#ifndef SNUG_SERVER_SERVER_H
#define SNUG_SERVER_SERVER_H

#include "server/http/http.h"
#include "server/registry.h"

typedef struct ServerSetup {
    Libmicrohttpd http;
    OsListener listener; /* when it stops, the server closes the socket and sets OS_NO_SOCKET */
    AccessRules access;
    ServedModel served;
    ServerSizes sizes; /* the limits that the model's plan has counted */
    uint32_t timeout_seconds;
    bool logs_requests;
    int (*stop_requested)(void);                     /* returns nonzero once a signal has arrived */
    void (*write_log)(void *user, const char *line); /* writes to the log, from either thread */
    /* Closes the model, opens it again, and refills `served` and `sizes`, keeping the number of
     * connections. After a failure, `*may_recover` says whether a later call may succeed. */
    snug_status (*reopen)(void *user, bool *may_recover, snug_error *error);
    void *user;
} ServerSetup;

/* Serves until a signal arrives or the model is lost for good. It then answers the requests that it
 * has accepted, and returns. */
snug_status server_run(ServerSetup *setup, snug_error *error);

#endif
