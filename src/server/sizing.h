/* The server's memory limits: what it holds for good, and what it may borrow for requests. */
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
/* A request with a body of up to SHORT_BODY_BYTES needs no loan. Longer uploads, and answers with
 * logprobs, leave SHORT_REQUESTS_BYTES of the requests' memory free for it and for plain answers.
 */
#define SHORT_BODY_BYTES (32 * KIB)
#define SHORT_REQUESTS_BYTES (2560 * KIB)

typedef struct ServerOptions {
    uint32_t slots;       /* the number of choices that run at once */
    int32_t queue;        /* the number of choices that may wait; negative selects the default */
    uint32_t connections; /* 0 selects the default */
    uint64_t body_bytes;  /* the limit on one body; 0 selects the default */
    /* The planner chooses the context by memory, so the least loan is not known beforehand. The
     * server then owns what the context adds to it, which is little beside the KV cache. */
    bool owns_context;
} ServerOptions;

typedef struct ServerSizes {
    uint32_t slots, queue, connections;
    uint64_t body_bytes;    /* the limit on one request's body */
    uint64_t bodies_bytes;  /* the limit on all long bodies together */
    uint64_t working_bytes; /* the limit on scratch for parsing one body and building a prompt */
    uint64_t request_bytes; /* the limit on one choice's prompt, compiled tools and schema */

    uint64_t own_bytes;        /* the part of the requests' memory that is never given back */
    uint64_t least_loan_bytes; /* is enough for one request that fills the context */
    uint64_t most_loan_bytes;  /* is enough for such a request in each slot and place */
    uint64_t first_logs_bytes; /* a log for each slot's answer to start in */
    uint64_t tables_bytes;     /* the arrays that have an entry for each connection */
    uint64_t fixed_bytes;      /* all that the server holds beside its loan */
} ServerSizes;

ServerSizes server_sizes_for(const ServerOptions *options, uint32_t context);
/* Sets the number of connections, and caps slots plus queue at 3/4 of that number. */
void server_sizes_limit_connections(ServerSizes *sizes, uint32_t connections);

#endif
