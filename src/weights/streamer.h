/* Reads pieces of weights into a fixed ring, on threads of its own. Pieces come back in the order
 * in which they were asked for. One thread drives it. */
#ifndef SNUG_WEIGHTS_STREAMER_H
#define SNUG_WEIGHTS_STREAMER_H

#include "plan/plan.h"

typedef struct streamer streamer;

typedef struct piece {
    matrix_id matrix;
    uint32_t first, count;
} piece;

/* `bypass_cache` is the fetcher's. */
snug_status streamer_create(ledger *book, const checkpoint *source, const graph *model, ring shape,
                            bool bypass_cache, streamer **created, snug_error *error);
/* Accepts NULL. */
void streamer_destroy(streamer *reader);

/* Pieces that were asked for and not yet released. */
uint32_t streamer_pending(const streamer *reader);
bool streamer_has_room(const streamer *reader);
void streamer_request(streamer *reader, piece wanted);

/* Waits for the oldest pending piece, which stays valid until it is released. */
snug_status streamer_wait(streamer *reader, piece *arrived, stored_rows *rows, snug_error *error);
void streamer_release(streamer *reader);

/* What the disk delivered for the pieces released so far. */
uint64_t streamer_read_bytes(const streamer *reader);

#endif
