/* Reads rows of a weight through the page cache, and repacks them into the form that kernels take.
 * These calls serve vectors, embedding rows, uploads and conversion, which need no Reader. */
#ifndef SNUG_WEIGHTS_ROWS_H
#define SNUG_WEIGHTS_ROWS_H

#include "base/pool.h"
#include "graph/graph.h"

/* Reads the rows that `stored` names to `out` in their stored form, and sets `stored->parts`. */
snug_status rows_read_stored(const Checkpoint *checkpoint, const Weight *weight, StoredRows *stored,
                             uint8_t *out, snug_error *error);
/* Reads and repacks rows to the start of `staging`, which must also hold their stored form. */
snug_status rows_load(const Checkpoint *checkpoint, Pool *pool, const Weight *weight,
                      const uint32_t *column_order, uint32_t first, uint32_t count,
                      uint8_t *staging, snug_error *error);

/* Copies or repacks rows [first, first + count) of `stored` to `out`, on every thread. */
void rows_repack(Pool *pool, const Weight *weight, const StoredRows *stored,
                 const uint32_t *column_order, uint32_t first, uint32_t count, uint8_t *out);

/* Fills `*order` with the column order of a GPTQ matrix, or sets it to NULL if the columns are in
 * order already. `staging` must hold the matrix's `column_groups`. */
snug_status rows_load_order(Ledger *ledger, const Checkpoint *checkpoint, const Weight *weight,
                            void *staging, uint32_t **order, snug_error *error);

#endif
