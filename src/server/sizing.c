#include "server/sizing.h"

#include "server/answer.h"
#include "server/assets.h"

enum { DEFAULT_QUEUE = 64, SPARE_CONNECTIONS = 24 };
/* A token takes about 5 bytes of JSON, or 12 where the client escapes every character. */
#define BODY_BYTES_PER_TOKEN 16
#define TEXT_BYTES_PER_TOKEN 32
#define WORKING_BYTES_PER_BODY_BYTE 8
/* Covers libmicrohttpd's structs, one buffered response, and the heap pages that they pin. */
#define CONNECTION_EXTRA_BYTES (STATUS_TEXT_BYTES + 8 * KIB)
/* Covers the code that only the server runs, and the stack of the most deeply nested template. */
#define PROGRAM_BYTES MIB
#define ROUNDING_BYTES (64 * KIB)

static uint64_t working_bytes_for(uint64_t body_bytes) {
    return 2 * MIB + body_bytes * WORKING_BYTES_PER_BODY_BYTE;
}

/* A request needs the most while it is parsed. Its prompt and its answer's text take less. */
static uint64_t least_loan_for(uint64_t tokens) {
    const uint64_t body_bytes = 128 * KIB + tokens * BODY_BYTES_PER_TOKEN;
    return body_bytes + working_bytes_for(body_bytes);
}

ServerSizes server_sizes_for(const ServerOptions *options, uint32_t context) {
    const uint64_t tokens = context;
    ServerSizes sizes = {.slots = options->slots};
    sizes.queue = options->queue >= 0 ? (uint32_t)options->queue : DEFAULT_QUEUE;
    const uint32_t requests = sizes.slots + sizes.queue;
    sizes.connections = options->connections != 0
                            ? options->connections
                            : (uint32_t)size_min(requests + SPARE_CONNECTIONS, MAX_CONNECTIONS);
    sizes.body_bytes = options->body_bytes != 0 ? size_min(options->body_bytes, GIB)
                                                : MIB + tokens * BODY_BYTES_PER_TOKEN;
    sizes.bodies_bytes = 3 * sizes.body_bytes;
    sizes.working_bytes = working_bytes_for(sizes.body_bytes);
    sizes.request_bytes = 2 * MIB + tokens * sizeof(int32_t);

    sizes.least_loan_bytes = least_loan_for(options->owns_context ? 0 : tokens);
    sizes.own_bytes = SHORT_REQUESTS_BYTES + MIB + least_loan_for(tokens) - sizes.least_loan_bytes;
    /* Each request may hold the tokens of a prompt and of a prediction. */
    sizes.most_loan_bytes =
        size_max(sizes.bodies_bytes + sizes.working_bytes, sizes.least_loan_bytes) +
        sizes.request_bytes + requests * (64 * KIB + 2 * tokens * sizeof(int32_t)) +
        sizes.slots * tokens * (TEXT_BYTES_PER_TOKEN + answer_logprob_bytes(MAX_TOP_LOGPROBS));
    sizes.first_logs_bytes = sizes.slots * ledger_cost(FIRST_LOG_BYTES);
    sizes.tables_bytes = sizes.connections * 2 * KIB + ROUNDING_BYTES;
    sizes.fixed_bytes = PROGRAM_BYTES + server_assets_bytes + sizes.tables_bytes +
                        WORKER_STACK_BYTES +
                        sizes.connections * (CONNECTION_POOL_BYTES + CONNECTION_EXTRA_BYTES) +
                        sizes.own_bytes + sizes.first_logs_bytes;
    return sizes;
}

void server_sizes_limit_connections(ServerSizes *sizes, uint32_t connections) {
    const uint64_t requests = size_max(connections - size_div_up(connections, 4), 1);
    sizes->connections = connections;
    sizes->slots = (uint32_t)size_min(sizes->slots, requests);
    sizes->queue = (uint32_t)size_min(sizes->queue, requests - sizes->slots);
}
