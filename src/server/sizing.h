/* How much the server may hold. Each size is a constant plus so much a token of context, so the
 * planner can count the server while it chooses the context. */
#ifndef SNUG_SERVER_SIZING_H
#define SNUG_SERVER_SIZING_H

#include "base/size.h"

#include <stdbool.h>

/* Above 32 KiB, libmicrohttpd maps a connection's memory, so it cannot fragment the heap. */
#define CONNECTION_POOL_BYTES (36 * KIB)
/* Each turn of the event loop visits them all. */
#define MAX_CONNECTIONS 800
#define RESPONSE_BLOCK_BYTES (4 * KIB)
#define STATUS_TEXT_BYTES (16 * KIB)
#define WORKER_STACK_BYTES MIB
/* Bodies longer than the first leave the second free, so they cannot shut short ones out. */
#define SHORT_BODY_BYTES (32 * KIB)
#define SHORT_BODIES_RESERVE MIB

typedef struct ServerOptions {
    uint32_t slots;
    bool lean;            /* memory is short */
    int32_t queue;        /* or negative */
    uint32_t connections; /* or 0 */
    uint64_t body_bytes;  /* or 0 */
} ServerOptions;

typedef struct ServerSizes {
    uint32_t slots, queue, connections;
    uint64_t body_bytes;    /* one request's body */
    uint64_t working_bytes; /* turning one body into a prompt */
    uint64_t request_bytes; /* one request's prompt, schema and options */
    uint64_t text_bytes;    /* one answer, without its log probabilities */
    uint64_t bodies_bytes, requests_bytes, answers_bytes; /* all of each kind together */
    uint64_t tables_bytes;
    uint64_t total_bytes;
} ServerSizes;

ServerSizes server_sizes_for(const ServerOptions *options, uint32_t context);
/* Makes do with `connections`, and keeps some of them from requests that wait for the model. */
void server_sizes_limit_connections(ServerSizes *sizes, uint32_t connections);

#endif
