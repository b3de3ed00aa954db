/* Puts weights on the NUMA nodes whose threads will read them: a buffer is cut into the same shares
 * as the rows of a product. Where the system refuses, pages stay where they are. */
#ifndef SNUG_WEIGHTS_NODES_H
#define SNUG_WEIGHTS_NODES_H

#include "base/pool_seats.h"
#include "weights/memory.h"

/* Calls `body` on the node that the buffer's byte `at` belongs to, so that it can read that in. */
void nodes_run_at(const Pool *pool, const RowBuffer *buffer, uint64_t at, void (*body)(void *),
                  void *argument);

/* This is os_pages_move, except in tests. */
typedef bool PageMover(void *memory, uint64_t bytes, uint32_t node);

/* Moves the buffer's pages to their nodes, on the pool's threads. */
void nodes_spread(Pool *pool, const RowBuffer *buffer, PageMover *move);

#endif
