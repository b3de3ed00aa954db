/* Routing: finds a request's route, checks its headers, and sends its response. */
#ifndef SNUG_SERVER_ROUTES_H
#define SNUG_SERVER_ROUTES_H

#include "server/intake.h"
#include "server/server.h"

/* What the routes know about the request on one connection. It is all zeros between requests. */
typedef struct Client {
    Server *server;
    HttpConnection *connection;
    const struct Route *route; /* NULL for an unknown path */
    uint64_t scope;            /* a hash of the client's API key, or 0 */
    Response response;         /* `response.request` is NULL until the request is queued */
    IntakeProgress intake;
    double began_at;
    double silent_since; /* when the request was complete, or the client was last sent any bytes */
    bool owes_keep_alive;
    bool sent_error;
} Client;

#define EACH_CLIENT(server, client)                                                                \
    for (Client * (client) = (server)->clients;                                                    \
         (client) < (server)->clients + (server)->sizes.connections; (client)++)

/* The handler's functions take the Server as their `user`. */
extern const HttpHandler routes_handler;

/* Returns when the next waiting client has to be sent a keep-alive, which may be INFINITY. */
double routes_next_keep_alive(const Server *server);
/* Resumes the suspended clients that can go on, and those whose keep-alive is due. */
void routes_resume_clients(Server *server, double now);

/* status.c has the handlers of /plan and /metrics. Neither waits for the model. */
void status_write_plan(Client *client, JsonWriter *out);
void status_write_metrics(Client *client, JsonWriter *out);

#endif
