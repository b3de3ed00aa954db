/* The server's memory limits. Each is a constant plus a number of bytes for each token of context,
 * so the planner can count the server while it chooses the context. */
#ifndef SNUG_SERVER_SIZING_H
#define SNUG_SERVER_SIZING_H

#include "base/size.h"

#include <stdbool.h>

/* libmicrohttpd's buffer per connection. Above 32 KiB it is mmapped, which spares the heap. */
#define CONNECTION_POOL_BYTES (36 * KIB)
/* The event loop visits every connection on each iteration, which bounds their number. */
#define MAX_CONNECTIONS 800
/* The longest response that is written to a buffer at once: an error, a status or the metrics. */
#define STATUS_TEXT_BYTES (16 * KIB)
#define WORKER_STACK_BYTES MIB
/* The memory for request bodies has SHORT_BODIES_RESERVE extra bytes. A body longer than
 * SHORT_BODY_BYTES may not take the last half of that reserve, which is kept for short bodies. */
#define SHORT_BODY_BYTES (32 * KIB)
#define SHORT_BODIES_RESERVE MIB

typedef struct ServerOptions {
    uint32_t slots;       /* the number of choices that run at once */
    bool lean;            /* selects the smaller limits, for a tight budget */
    int32_t queue;        /* the number of choices that may wait; negative selects the default */
    uint32_t connections; /* 0 selects the default */
    uint64_t body_bytes;  /* the limit on one body; 0 selects the default */
} ServerOptions;

typedef struct ServerSizes {
    uint32_t slots, queue, connections;
    uint64_t body_bytes;    /* the limit on one request's body */
    uint64_t working_bytes; /* scratch for parsing one body and building a prompt from it */
    uint64_t request_bytes; /* the limit on one choice's prompt, compiled tools and schema */
    uint64_t text_bytes;    /* the room for one answer's output, without its logprobs */
    uint64_t bodies_bytes, requests_bytes, answers_bytes; /* each shared by all requests */
    uint64_t tables_bytes; /* the arrays that have an entry for each connection */
    uint64_t total_bytes;
} ServerSizes;

ServerSizes server_sizes_for(const ServerOptions *options, uint32_t context);
/* Sets the number of connections, and caps slots plus queue at 3/4 of that number. */
void server_sizes_limit_connections(ServerSizes *sizes, uint32_t connections);

#endif
