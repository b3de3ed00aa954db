/* Reads rows of weights from the disk into the caller's memory, with direct I/O where the file
 * system allows it. A Reader knows no model and owns no buffer, so one serves every weight store of
 * an engine. Only one thread at a time may call it.
 *
 * Large reads (RowRead) run on the reader's threads and finish without further calls, so an idle
 * store cannot block another. Small reads (ScatterRead) are queued in the kernel by the caller. */
#ifndef SNUG_WEIGHTS_READER_H
#define SNUG_WEIGHTS_READER_H

#include "os/read_queue.h"
#include "weights/memory.h"

typedef struct Reader Reader;

/* Starts no thread. */
snug_status reader_create(Ledger *ledger, Reader **created, snug_error *error);
/* No read may be pending. Accepts NULL. */
void reader_destroy(Reader *reader);

/* One user's access to a checkpoint's files through a Reader. */
typedef struct ReadSource {
    Ledger *ledger;
    Reader *reader;
    const Checkpoint *checkpoint;
    uint64_t *read_bytes; /* the user's count of the bytes that were read past the page cache */
    struct DirectFile *direct; /* a second handle for each file, or NULL until one is needed */
} ReadSource;

/* Must precede a source's first row_read_start, and starts the reader's threads if none runs. */
snug_status read_source_open(ReadSource *source, bool bypass_cache, snug_error *error);
/* Closes the direct handles. No read may be pending. The source can be opened again. */
void read_source_close(ReadSource *source);

typedef struct ReadResult {
    uint64_t bytes;          /* what the disk delivered, alignment and gaps included */
    const File *failed_file; /* NULL if every read succeeded */
    int error_code;          /* an errno value, or 0 for a read that came up short */
} ReadResult;

/* ---- Row groups ---- */

/* A read of consecutive rows. The caller fills in the first group of fields, and must not touch the
 * struct between row_read_start and the end of row_read_wait. */
typedef struct RowRead {
    ReadSource *source;
    const Weight *weight;
    StoredRows rows;   /* the caller gives the range, and the reader sets the pointers */
    uint8_t *memory;   /* aligned for direct I/O, and as large as row_group_measure's `slot` */
    bool bypass_cache; /* leave nothing in the page cache; the source must be opened so */
    bool urgent;       /* a pass is waiting, so start before any read-ahead that is queued */

    ReadResult result;
    atomic_bool
        cancelled; /* set to skip the read if it has not started; it must still be awaited */
    _Atomic uint32_t done;
} RowRead;

/* Reads of equal urgency start in the order of these calls, and finish in any order. */
void row_read_start(RowRead *read);
snug_status row_read_wait(RowRead *read, snug_error *error);

static inline bool row_read_is_done(const RowRead *read) {
    return atomic_load(&read->done) != 0;
}

/* ---- Single rows ---- */

/* Reads single rows from all over a checkpoint, hundreds at a time, past the page cache. Rows that
 * lie close together share a read. */
typedef struct ScatterRead {
    ReadSource *source;
    RowBuffer buffer;
    uint64_t alignment; /* a row takes its own bytes of the buffer, plus at most twice this */
    uint64_t used;
    uint64_t gap_budget; /* bytes of the buffer that may still go to gaps between rows */
    ReadResult result;
    uint32_t count;
    OsRead reads[OS_QUEUED_READS];
    uint32_t files[OS_QUEUED_READS]; /* the file index of each read */
} ScatterRead;

/* Allocates a buffer of `bytes`, which the caller must free whether or not this succeeds. With 0
 * bytes, no row may be added. */
snug_status scatter_open(ScatterRead *scatter, ReadSource *source, uint64_t bytes,
                         snug_error *error);
/* Discards the earlier rows. The rows that will now be added take at most `bytes`. */
void scatter_begin(ScatterRead *scatter, uint64_t bytes);
/* Returns where a row of a plain weight will be. Add a matrix's rows in rising order. */
const uint8_t *scatter_add(ScatterRead *scatter, const Weight *weight, uint32_t row);
/* Waits until all rows have arrived. */
snug_status scatter_wait(ScatterRead *scatter, snug_error *error);

#endif
