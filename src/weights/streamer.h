/* Reads pieces of weights into a fixed ring, on threads of its own. Pieces come back in the order
 * in which they were asked for. One thread drives it. */
#ifndef SNUG_WEIGHTS_STREAMER_H
#define SNUG_WEIGHTS_STREAMER_H

#include "plan/plan.h"

typedef struct Streamer Streamer;

typedef struct Piece {
    MatrixId matrix;
    uint32_t first, count;
} Piece;

/* `bypass_cache` is the fetcher's. */
snug_status streamer_create(Ledger *ledger, const Checkpoint *checkpoint, const Graph *graph,
                            Ring shape, bool bypass_cache, Streamer **created, snug_error *error);
/* Accepts NULL. */
void streamer_destroy(Streamer *streamer);

/* Pieces that were asked for and not yet released. */
uint32_t streamer_pending(const Streamer *streamer);
bool streamer_has_room(const Streamer *streamer);
void streamer_request(Streamer *streamer, Piece wanted);

/* Waits for the oldest pending piece, which stays valid until it is released. */
snug_status streamer_wait(Streamer *streamer, Piece *arrived, StoredRows *rows, snug_error *error);
void streamer_release(Streamer *streamer);

/* What the disk delivered for the pieces released so far. */
uint64_t streamer_read_bytes(const Streamer *streamer);

#endif
