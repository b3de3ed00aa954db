/* Reads rows of weights from the disk into the caller's memory, with direct I/O where the file
 * system allows it. A Reader knows no model and owns no buffer, so one serves every weight store of
 * an engine. Only one thread at a time may call it.
 *
 * Large reads (RowRead) run on the reader's threads and finish without further calls, so an idle
 * store cannot block another. Small reads (ScatterRead) are queued in the kernel by the caller. */
#ifndef SNUG_WEIGHTS_READER_H
#define SNUG_WEIGHTS_READER_H

#include "format/weight.h"
#include "os/read_queue.h"

typedef struct Reader Reader;

/* Starts no thread. */
snug_status reader_create(Ledger *ledger, Reader **created, snug_error *error);
/* No read may be pending. Accepts NULL. */
void reader_destroy(Reader *reader);
/* Must precede the first reader_submit. Does nothing if the threads are running. */
snug_status reader_start_threads(Reader *reader, snug_error *error);

/* A checkpoint's files as a Reader reads them. */
typedef struct ReadSource {
    const Checkpoint *checkpoint;
    struct DirectFile *direct; /* a second handle for each file, or NULL until one is needed */
} ReadSource;

/* Prepares for reads that bypass the page cache. May be called again. */
snug_status read_source_open_direct(ReadSource *source, Ledger *ledger, snug_error *error);
void read_source_close_direct(ReadSource *source);

typedef struct ReadResult {
    uint64_t bytes;          /* what the disk delivered, alignment and gaps included */
    const File *failed_file; /* NULL if every read succeeded */
    int error_code;          /* an errno value, or 0 for a read that came up short */
} ReadResult;

/* ---- Row groups ---- */

/* A read of consecutive rows. The caller fills in the first group of fields, and must not touch the
 * struct between reader_submit and the end of row_read_wait. */
typedef struct RowRead {
    ReadSource *source;
    const Weight *weight;
    StoredRows rows;   /* the caller gives the range, and the reader sets the pointers */
    uint8_t *memory;   /* aligned for direct I/O, and as large as row_group_measure's `slot` */
    bool bypass_cache; /* leave nothing in the page cache; needs read_source_open_direct */
    bool urgent;       /* a pass is waiting, so start before any read-ahead that is queued */

    ReadResult result;
    atomic_bool cancelled;
    _Atomic uint32_t done;
} RowRead;

/* Reads of equal urgency start in the order of these calls, and finish in any order. */
void reader_submit(Reader *reader, RowRead *read);
snug_status row_read_wait(RowRead *read, snug_error *error);

static inline bool row_read_is_done(const RowRead *read) {
    return atomic_load(&read->done) != 0;
}

/* Skips the read if it has not started. The caller must still wait for it. */
static inline void row_read_cancel(RowRead *read) {
    atomic_store(&read->cancelled, true);
}

/* ---- Single rows ---- */

/* Reads single rows from all over a checkpoint, hundreds at a time, past the page cache. Rows that
 * lie close together share a read. */
typedef struct ScatterRead {
    Reader *reader;
    ReadSource *source;
    uint8_t *memory;
    uint64_t capacity;
    uint64_t alignment; /* a row takes its own bytes of the capacity, plus at most twice this */
    uint64_t used;
    uint64_t gap_budget; /* bytes of the capacity that may still go to gaps between rows */
    ReadResult result;
    uint32_t count;
    OsRead reads[OS_QUEUED_READS];
    uint32_t files[OS_QUEUED_READS]; /* the file index of each read */
} ScatterRead;

/* The source's direct handles must be open. `memory` is borrowed, and aligned for direct I/O. */
void scatter_init(ScatterRead *scatter, Reader *reader, ReadSource *source, uint8_t *memory,
                  uint64_t capacity);
/* Discards the earlier rows. The rows that will now be added take at most `bytes`. */
void scatter_begin(ScatterRead *scatter, uint64_t bytes);
/* Returns where a row of a plain weight will be. Add a matrix's rows in rising order. */
const uint8_t *scatter_add(ScatterRead *scatter, const Weight *weight, uint32_t row);
/* Waits until all rows have arrived, and adds what the disk delivered to `*read_bytes`. */
snug_status scatter_wait(ScatterRead *scatter, uint64_t *read_bytes, snug_error *error);

#endif
