/* Which connection gives way when others need its place or its memory. One that waits for the model
 * never does. */
#ifndef SNUG_SERVER_HTTP_EVICTION_H
#define SNUG_SERVER_HTTP_EVICTION_H

#include "server/state.h"

/* The time that a slow line may take for so much of a body. */
double upload_allowance_seconds(size_t bytes);

/* From when a client counts as stalled, unless it moves on. May be infinite. */
double eviction_due(const Client *client);
/* The client that is due first. NULL if none ever is, or if one that was cut is still to leave. */
Client *eviction_choose(const Server *server);

#endif
