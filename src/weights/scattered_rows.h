/* Reads single rows from all over a checkpoint, hundreds at a time and past the page cache. Rows
 * that lie close together share a read. */
#ifndef SNUG_WEIGHTS_SCATTERED_ROWS_H
#define SNUG_WEIGHTS_SCATTERED_ROWS_H

#include "format/weight.h"

typedef struct ScatteredReader ScatteredReader;

/* The rows arrive in `memory`, which it borrows. */
snug_status scattered_create(Ledger *ledger, const Checkpoint *checkpoint, uint8_t *memory,
                             uint64_t bytes, ScatteredReader **created, snug_error *error);
/* Accepts NULL. */
void scattered_destroy(ScatteredReader *reader);

/* A row takes its bytes and at most twice this of the capacity. */
uint64_t scattered_alignment(const ScatteredReader *reader);
uint64_t scattered_capacity(const ScatteredReader *reader);

/* Forgets the earlier rows. The caller will ask for rows that take at most `bytes`. */
void scattered_begin(ScatteredReader *reader, uint64_t bytes);
/* Says where a row of a plain weight will be. Ask for a matrix's rows by rising number. */
const uint8_t *scattered_request(ScatteredReader *reader, const Weight *weight, uint32_t row);
/* Returns when all rows are there. */
snug_status scattered_finish(ScatteredReader *reader, snug_error *error);

/* What the disk has delivered so far. */
uint64_t scattered_read_bytes(const ScatteredReader *reader);

#endif
