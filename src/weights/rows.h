/* Reads rows of a weight through the page cache, and repacks them into the form that kernels take.
 * These calls serve vectors, embedding rows and uploads to devices, which need no Reader. */
#ifndef SNUG_WEIGHTS_ROWS_H
#define SNUG_WEIGHTS_ROWS_H

#include "base/pool.h"
#include "format/weight.h"

/* Reads and repacks a few rows, to the start of `staging`, which the plan has sized. */
snug_status rows_read(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                      uint32_t count, uint8_t *staging, snug_error *error);

/* Reads rows as they are stored. If they need repacking, they are placed after the room that the
 * repacked rows will take at the start of `staging`. */
snug_status rows_read_stored(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                             uint32_t count, uint8_t *staging, StoredRows *stored,
                             snug_error *error);

/* Lets the disk start on a row that rows_read will soon want. */
void rows_announce(const Checkpoint *checkpoint, const Weight *weight, uint32_t row);

/* Copies or repacks rows [first, first + count) of `stored` to `out`, on every thread. */
void rows_repack(Pool *pool, const Weight *weight, const StoredRows *stored,
                 const uint32_t *column_order, uint32_t first, uint32_t count, uint8_t *out);

#endif
