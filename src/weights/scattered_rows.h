/* Reads single rows from all over a checkpoint, hundreds at a time and past the page cache. Rows
 * that lie close together share a read. */
#ifndef SNUG_WEIGHTS_SCATTERED_ROWS_H
#define SNUG_WEIGHTS_SCATTERED_ROWS_H

#include "format/weight.h"

typedef struct scattered_reader scattered_reader;

/* The rows arrive in `memory`, which it borrows. */
snug_status scattered_create(ledger *book, const checkpoint *source, uint8_t *memory,
                             uint64_t bytes, scattered_reader **created, snug_error *error);
/* Accepts NULL. */
void scattered_destroy(scattered_reader *reader);

/* A row takes its bytes and at most twice this of the capacity. */
uint64_t scattered_alignment(const scattered_reader *reader);
uint64_t scattered_capacity(const scattered_reader *reader);

/* Forgets the earlier rows. The caller will ask for rows that take at most `bytes`. */
void scattered_begin(scattered_reader *reader, uint64_t bytes);
/* Says where a row of a plain weight will be. Ask for a matrix's rows by rising number. */
const uint8_t *scattered_request(scattered_reader *reader, const weight *view, uint32_t row);
/* Returns when all rows are there. */
snug_status scattered_finish(scattered_reader *reader, snug_error *error);

/* What the disk has delivered so far. */
uint64_t scattered_read_bytes(const scattered_reader *reader);

#endif
