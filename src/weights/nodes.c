#include "weights/nodes.h"

#include "base/size.h"

/* A huge page, which can only move whole. */
#define BLOCK_BYTES (2 * MIB)

static NodeShare share_at(const Pool *pool, const RowBuffer *buffer, uint64_t at) {
    NodeShare share = pool_node_share(pool, 0, buffer->bytes);
    for (uint32_t i = 1; i < pool_nodes(pool) && share.end <= at; i++) {
        share = pool_node_share(pool, i, buffer->bytes);
    }
    return share;
}

void nodes_run_at(const Pool *pool, const RowBuffer *buffer, uint64_t at, void (*body)(void *),
                  void *argument) {
    if (pool_nodes(pool) > 1) {
        os_run_on_node(share_at(pool, buffer, at).node, body, argument);
    } else {
        body(argument);
    }
}

typedef struct Spread {
    const Pool *pool;
    const RowBuffer *buffer;
    uint64_t lead; /* how far into a block the buffer starts */
    PageMover *move;
    atomic_bool was_refused;
} Spread;

/* Only the share that has the middle of a block moves its part. If all did, a huge page that two
 * shares or two matrices divide would go back and forth on every load. */
static void spread_block(void *argument, uint32_t block, uint32_t thread) {
    (void)thread;
    Spread *spread = argument;
    const uint64_t start = block * BLOCK_BYTES, middle = start + BLOCK_BYTES / 2;
    if (middle < spread->lead || middle - spread->lead >= spread->buffer->bytes ||
        atomic_load(&spread->was_refused)) {
        return;
    }
    const NodeShare share = share_at(spread->pool, spread->buffer, middle - spread->lead);
    const uint64_t first = size_max(size_sub(start, spread->lead), share.first);
    const uint64_t end = size_min(start + BLOCK_BYTES - spread->lead, share.end);
    if (!spread->move(spread->buffer->data + first, end - first, share.node)) {
        atomic_store(&spread->was_refused, true);
    }
}

void nodes_spread(Pool *pool, const RowBuffer *buffer, PageMover *move) {
    Spread spread = {pool, buffer, (uintptr_t)buffer->data % BLOCK_BYTES, move, false};
    pool_run(pool, (uint32_t)size_div_up(spread.lead + buffer->bytes, BLOCK_BYTES), spread_block,
             &spread);
}
