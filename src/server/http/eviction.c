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
static double last_heard(const client *peer) {
    if (os_socket_has_unread(peer->socket)) {
        return INFINITY;
    }
    return peer->received > SHORT_BODY_BYTES
               ? peer->received_at
               : os_seconds() - os_socket_silent_seconds(peer->socket);
}

double eviction_due(const client *peer) {
    if (peer->phase == CLIENT_ABSENT || peer->suspended || peer->cut) {
        return INFINITY;
    }
    if (peer->phase == CLIENT_ANSWERED) {
        return peer->since + READER_GRACE_SECONDS;
    }
    const double behind_since = peer->since + upload_allowance_seconds(peer->received);
    return fmin(behind_since, last_heard(peer)) + SENDER_GRACE_SECONDS;
}

client *eviction_choose(const server *host) {
    client *found = NULL;
    double earliest = INFINITY;
    EACH_CLIENT(host, peer) {
        if (peer->phase != CLIENT_ABSENT && peer->cut) {
            return NULL;
        }
        const double due = eviction_due(peer);
        if (due < earliest) {
            found = peer;
            earliest = due;
        }
    }
    return found;
}
