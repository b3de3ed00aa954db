#include "server/http/eviction.h"

#include <math.h>

#define SLOWEST_UPLOAD_BYTES_PER_SECOND 16384.0
/* A connection that has been silent for less is probably about to be used. */
#define SENDER_GRACE_SECONDS 1.0
/* Longer, since a reader that is cut loses an answer that took work. */
#define READER_GRACE_SECONDS 5.0

double upload_allowance_seconds(size_t bytes) {
    return (double)bytes / SLOWEST_UPLOAD_BYTES_PER_SECOND;
}

/* The kernel's figure includes the wait to be accepted, so a long line of stalled clients does not
 * cost a grace each. It does not suit a long body, which may have paused for a full buffer. */
static double last_heard(const Client *client) {
    if (os_socket_has_unread(client->socket)) {
        return INFINITY;
    }
    return client->received > SHORT_BODY_BYTES
               ? client->received_at
               : os_seconds() - os_socket_silent_seconds(client->socket);
}

double eviction_due(const Client *client) {
    if (client->phase == CLIENT_ABSENT || client->suspended || client->cut) {
        return INFINITY;
    }
    if (client->phase == CLIENT_ANSWERED) {
        return client->since + READER_GRACE_SECONDS;
    }
    const double behind_since = client->since + upload_allowance_seconds(client->received);
    return fmin(behind_since, last_heard(client)) + SENDER_GRACE_SECONDS;
}

Client *eviction_choose(const Server *server) {
    Client *found = NULL;
    double earliest = INFINITY;
    EACH_CLIENT(server, client) {
        if (client->phase != CLIENT_ABSENT && client->cut) {
            return NULL;
        }
        const double due = eviction_due(client);
        if (due < earliest) {
            found = client;
            earliest = due;
        }
    }
    return found;
}
