/* Reads rows of weights from the disk into the caller's memory, with direct I/O where the file
 * system allows it. A Reader knows no model and owns no buffer, so one serves every weight store of
 * an engine. Only one thread at a time may call it.
 *
 * Large reads (ReadRing) run on the reader's threads and finish without further calls, so an idle
 * store cannot block another. Small reads (ScatterRead) are queued in the kernel by the caller. */
#ifndef SNUG_WEIGHTS_READER_H
#define SNUG_WEIGHTS_READER_H

#include "os/read_queue.h"
#include "plan/host/rows.h"
#include "weights/memory.h"

typedef struct Reader Reader;

/* Creates a reader without threads. The first ring_open that has slots starts them. */
snug_status reader_create(Ledger *ledger, Reader **created, snug_error *error);
/* No read may be pending. Accepts NULL. */
void reader_destroy(Reader *reader);

/* A job for the reader's threads, which belongs to them from its submission until it is awaited. */
typedef struct ReaderTask {
    void (*run)(struct ReaderTask *task);
    atomic_bool cancelled; /* skips the task if it has not started; it must still be awaited */
    _Atomic uint32_t done;
} ReaderTask;

/* Starts the threads, unless they run already. */
snug_status reader_start(Reader *reader, snug_error *error);
/* Tasks start in the order of these calls, the urgent ones first, and finish in any order. */
void reader_submit(Reader *reader, ReaderTask *task, bool is_urgent);
void reader_await(ReaderTask *task);

/* One user's access to a checkpoint's files through a Reader. */
typedef struct ReadSource {
    Ledger *ledger;
    Reader *reader;
    const Checkpoint *checkpoint;
    uint64_t *read_bytes; /* the user's count of the bytes that were read past the page cache */
    struct DirectFile *direct; /* a second handle for each file, or NULL until one is needed */
} ReadSource;

/* Closes the direct handles. No read may be pending. The source can be opened again. */
void read_source_close(ReadSource *source);

typedef struct ReadResult {
    uint64_t bytes;          /* what the disk delivered, alignment and gaps included */
    const File *failed_file; /* NULL if every read succeeded */
    int error_code;          /* an errno value, or 0 for a read that came up short */
} ReadResult;

/* ---- Row groups ---- */

/* A read of consecutive rows. */
typedef struct RowRead {
    ReaderTask task;
    const struct ReadRing *ring;
    const Weight *weight;
    StoredRows rows; /* the reader thread sets its pointers */
    uint8_t *memory; /* aligned for direct I/O, and as large as row_group_measure's `slot` */
    ReadResult result;
} RowRead;

/* One row group of a matrix, or all matrices of an expert. */
typedef struct RingEntry {
    uint32_t id; /* the matrix's or the expert's number */
    uint32_t read_count;
    uint8_t *ring_slot;
    RowRead reads[EXPERT_MATRICES];
} RingEntry;

/* A first-in, first-out queue of reads, each with a slot of one buffer to arrive in. Streamed row
 * groups, experts and rows that are being loaded pass through one. All zeros is a closed ring. */
typedef struct ReadRing {
    ReadSource *source;
    Ring shape;
    bool bypass_cache; /* its reads leave nothing in the page cache */
    RowBuffer buffer;
    uint64_t pushed, popped; /* running totals */
    RingEntry entries[RING_MAX_SLOTS];
} ReadRing;

/* Opens a closed ring, which may have kept a buffer. A shape without slots leaves it closed. Close
 * the ring whether or not this succeeds. */
snug_status ring_open(ReadRing *ring, ReadSource *source, Ring shape, bool bypass_cache,
                      snug_error *error);
/* Empties the ring: waits for the reads that have started, and cancels the others. */
void ring_abandon(ReadRing *ring);
/* Empties and closes the ring, but keeps as much of its buffer as the `next` shape can use. */
void ring_shrink(ReadRing *ring, Ring next);
/* Empties and closes the ring, and frees its buffer. */
void ring_close(ReadRing *ring);

static inline uint32_t ring_pending(const ReadRing *ring) {
    return (uint32_t)(ring->pushed - ring->popped);
}

static inline bool ring_has_room(const ReadRing *ring) {
    return ring_pending(ring) < ring->shape.slots;
}

/* Index 0 is the oldest pending entry. */
static inline RingEntry *ring_at(ReadRing *ring, uint32_t index) {
    return &ring->entries[(ring->popped + index) % ring->shape.slots];
}

/* Starts to read up to `count` rows from `first` on. Returns the row after the last one read. */
uint32_t ring_push_rows(ReadRing *ring, uint32_t id, const Weight *weight, uint32_t first,
                        uint32_t count);
/* Starts to read an expert into `destination`, or into the ring's slot if that is NULL. A pass is
 * waiting for it, so the read overtakes all row groups that are queued. */
void ring_push_expert(ReadRing *ring, uint32_t id, const GraphExpert *expert, uint8_t *destination);

bool ring_entry_has_arrived(const RingEntry *entry);
snug_status ring_entry_wait(RingEntry *entry, snug_error *error);
/* Frees the slot of the oldest entry, which must have arrived. */
void ring_pop(ReadRing *ring);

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

/* Grows the buffer to `bytes`, and the caller must free it whether or not this succeeds. `scatter`
 * starts as all zeros. With 0 bytes, no row may be added. */
snug_status scatter_open(ScatterRead *scatter, ReadSource *source, uint64_t bytes,
                         snug_error *error);
/* Discards the earlier rows. The rows that will now be added take at most `bytes`. */
void scatter_begin(ScatterRead *scatter, uint64_t bytes);
/* Returns where a row of a plain weight will be. Add a matrix's rows in rising order. */
const uint8_t *scatter_add(ScatterRead *scatter, const Weight *weight, uint32_t row);
/* Waits until all rows have arrived. */
snug_status scatter_wait(ScatterRead *scatter, snug_error *error);

#endif
