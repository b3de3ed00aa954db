#include "server/sizing.h"

#include "server/answer.h"
#include "server/assets.h"

/* A token takes about 5 bytes of JSON, or 12 where the client escapes every character. */
#define BODY_BYTES_PER_TOKEN 16
#define TEXT_BYTES_PER_TOKEN 32
#define WORKING_BYTES_PER_BODY_BYTE 8
/* Covers libmicrohttpd's structs, one buffered response, and the heap pages that they pin. */
#define CONNECTION_EXTRA_BYTES (STATUS_TEXT_BYTES + 8 * KIB)
/* Covers the code that only the server runs, and the stack of the most deeply nested template. */
#define PROGRAM_BYTES MIB
#define ROUNDING_BYTES (64 * KIB)

ServerSizes server_sizes_for(const ServerOptions *options, uint32_t context) {
    const bool lean = options->lean;
    const uint64_t tokens = context;
    ServerSizes sizes = {.slots = options->slots};
    sizes.queue = options->queue >= 0 ? (uint32_t)options->queue : lean ? 32 : 64;
    const uint32_t requests = sizes.slots + sizes.queue;
    sizes.connections = options->connections != 0
                            ? options->connections
                            : (uint32_t)size_min(requests + (lean ? 8 : 24), MAX_CONNECTIONS);
    sizes.body_bytes = options->body_bytes != 0
                           ? size_min(options->body_bytes, GIB)
                           : (lean ? 128 * KIB : MIB) + tokens * BODY_BYTES_PER_TOKEN;
    sizes.working_bytes = 2 * MIB + sizes.body_bytes * WORKING_BYTES_PER_BODY_BYTE;
    sizes.request_bytes = (lean ? 512 * KIB : 2 * MIB) + tokens * sizeof(int32_t);
    sizes.text_bytes = 32 * KIB + tokens * TEXT_BYTES_PER_TOKEN;

    sizes.bodies_bytes = SHORT_BODIES_RESERVE + (lean ? 1 : 3) * sizes.body_bytes;
    sizes.requests_bytes =
        sizes.request_bytes + requests * ((lean ? 32 : 64) * KIB + tokens * sizeof(int32_t));
    sizes.answers_bytes = sizes.slots * (sizes.text_bytes + ROUNDING_BYTES) +
                          (lean ? 1 : 2) * tokens * answer_logprob_bytes(MAX_TOP_LOGPROBS);
    sizes.tables_bytes = sizes.connections * 2 * KIB + ROUNDING_BYTES;
    sizes.total_bytes =
        PROGRAM_BYTES + server_assets_bytes + sizes.tables_bytes + WORKER_STACK_BYTES +
        sizes.connections * (CONNECTION_POOL_BYTES + CONNECTION_EXTRA_BYTES) + sizes.working_bytes +
        sizes.bodies_bytes + sizes.requests_bytes + sizes.answers_bytes;
    return sizes;
}

void server_sizes_limit_connections(ServerSizes *sizes, uint32_t connections) {
    const uint64_t requests = size_max(connections - size_div_up(connections, 4), 1);
    sizes->connections = connections;
    sizes->slots = (uint32_t)size_min(sizes->slots, requests);
    sizes->queue = (uint32_t)size_min(sizes->queue, requests - sizes->slots);
}
