/* The HTTP server. The calling thread runs every connection, and one more runs the model. */
#ifndef SNUG_SERVER_SERVER_H
#define SNUG_SERVER_SERVER_H

#include "os/socket.h"
#include "server/http/access.h"
#include "server/http/libmicrohttpd.h"
#include "server/served.h"

typedef struct ServerSetup {
    Libmicrohttpd http;
    OsListener listener; /* the server closes it, and sets its descriptor to -1, to drain */
    AccessRules access;
    ServedModel served;
    snug_session *session;
    uint32_t timeout_seconds;
    bool logs_requests;
    int (*stop_asked)(void);                    /* by a signal */
    void (*note)(void *user, const char *line); /* from either thread */
    /* Closes the model, and fills `offer` and `session` anew, with as many connections. After a
     * failure, `may_mend` says that the files hold no model, so a later call may find one. */
    snug_status (*reopen)(void *user, bool *may_mend, snug_error *error);
    void *user;
} ServerSetup;

/* Returns once it has been asked to stop, or has lost its model for good, and has answered every
 * request that it had taken. */
snug_status server_run(ServerSetup *setup, snug_error *error);

#endif
