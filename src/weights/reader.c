#include "weights/reader.h"

#include "base/size.h"
#include "os/file.h"
#include "os/thread.h"

#include <errno.h>
#include <string.h>

/* Each of a reader's two queues has room for all reads that one model can have pending. */
#define QUEUE_CAPACITY 64
#define SECTOR_BYTES 512
/* Between two single rows, a gap shorter than this is quicker to read than to skip. */
#define SCATTER_GAP_BYTES (20 * KIB)
#define SCATTER_LONGEST_READ_BYTES (512 * KIB)

typedef struct DirectFile {
    OsFile handle; /* OS_NO_FILE if the file did not open for direct I/O */
    /* Some file systems open a file for direct I/O and then refuse the reads. */
    atomic_bool refused;
} DirectFile;

/* A lock-free queue with one producer, whose consumers are the reader threads. */
typedef struct RequestQueue {
    _Atomic(ReaderTask *) tasks[QUEUE_CAPACITY];
    _Atomic uint64_t submitted, claimed; /* running totals */
} RequestQueue;

struct Reader {
    RequestQueue urgent, read_ahead;
    _Atomic uint32_t wakeups; /* idle threads sleep until this changes */
    atomic_bool closing;
    OsThread threads[READER_THREADS];
    uint32_t thread_count;
    OsReadQueue kernel_queue; /* opened for the first ScatterRead */
};

static snug_status open_direct_files(ReadSource *source, snug_error *error) {
    if (source->direct != NULL) {
        return SNUG_OK;
    }
    source->direct =
        ledger_alloc(source->ledger, source->checkpoint->file_count * sizeof(DirectFile));
    if (source->direct == NULL) {
        return FAIL_MEMORY(source->ledger, "reading weights", error);
    }
    for (uint32_t i = 0; i < source->checkpoint->file_count; i++) {
        const File *file = source->checkpoint->files[i];
        DirectFile *direct = &source->direct[i];
        atomic_init(&direct->refused, os_file_reopen_direct(file->handle, &direct->handle) != 0);
        os_file_advise(file->handle, 0, 0, OS_ADVICE_NO_READAHEAD);
    }
    return SNUG_OK;
}

void read_source_close(ReadSource *source) {
    for (uint32_t i = 0; source->direct != NULL && i < source->checkpoint->file_count; i++) {
        os_file_close(source->direct[i].handle);
    }
    ledger_free(source->direct);
    source->direct = NULL;
}

static void result_add(ReadResult *result, const File *file, int code, uint64_t got,
                       uint64_t needed) {
    result->bytes += got;
    if (code != 0 || got < needed) {
        result->failed_file = file;
        result->error_code = code;
    }
}

static snug_status result_check(const ReadResult *result, snug_error *error) {
    return result->failed_file == NULL
               ? SNUG_OK
               : file_explain_read(result->failed_file, result->error_code, error);
}

/* ---- Row groups ---- */

/* Reads from an aligned offset to an aligned address. Memory after `bytes` may be overwritten, up
 * to the next alignment. */
static void read_aligned(RowRead *read, uint32_t file_index, uint64_t offset, uint8_t *out,
                         uint64_t bytes) {
    const ReadSource *source = read->ring->source;
    const File *file = source->checkpoint->files[file_index];
    DirectFile *direct = read->ring->bypass_cache ? &source->direct[file_index] : NULL;
    const uint64_t capacity = size_round_up(bytes, OS_DIRECT_ALIGNMENT);
    size_t got = 0;
    int code = EINVAL;
    if (direct != NULL && !atomic_load(&direct->refused)) {
        code = os_file_read(direct->handle, offset, out, bytes, capacity, &got);
    }
    if (code == EINVAL) {
        code = os_file_read(file->handle, offset, out, bytes, capacity, &got);
        if (direct != NULL) {
            atomic_store(&direct->refused, true);
            os_file_advise(file->handle, offset, capacity, OS_ADVICE_DROP_CACHE);
        }
    }
    result_add(&read->result, file, code, got, bytes);
}

/* Reads an extent's evenly spaced byte runs via the buffer `window`, and packs them into `out`. */
static void gather_runs(RowRead *read, const Extent *extent, uint8_t *window, uint8_t *out) {
    const bool skips_gaps = size_sub(extent->pitch, extent->run_bytes) >= SKIPPED_GAP_BYTES;
    const uint64_t end = extent->offset + (extent->runs - 1) * extent->pitch + extent->run_bytes;
    uint64_t window_start = 0;
    uint64_t window_end = 0;
    for (uint64_t run = 0; run < extent->runs; run++) {
        uint64_t offset = extent->offset + run * extent->pitch;
        const uint64_t run_end = offset + extent->run_bytes;
        while (offset < run_end) {
            if (offset < window_start || offset >= window_end) {
                window_start = size_round_down(offset, OS_DIRECT_ALIGNMENT);
                window_end = size_min(window_start + WINDOW_BYTES, skips_gaps ? run_end : end);
                read_aligned(read, extent->file, window_start, window, window_end - window_start);
                if (read->result.failed_file != NULL) {
                    return;
                }
            }
            const uint64_t bytes = size_min(run_end, window_end) - offset;
            memcpy(out, window + (offset - window_start), bytes);
            out += bytes;
            offset += bytes;
        }
    }
}

static void read_row_group(ReaderTask *task) {
    RowRead *read = (RowRead *)task;
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t count =
        weight_extents(read->weight, read->rows.first, read->rows.count, extents);
    uint8_t *window = read->memory;
    for (uint32_t i = 0; i < count; i++) {
        window += extent_slot_bytes(&extents[i]);
    }
    uint8_t *out = read->memory;
    for (uint32_t i = 0; i < count && read->result.failed_file == NULL; i++) {
        const Extent *extent = &extents[i];
        const uint64_t lead = extent_has_gaps(extent) ? 0 : extent->offset % OS_DIRECT_ALIGNMENT;
        read->rows.parts[i] = out + lead;
        if (extent_has_gaps(extent)) {
            gather_runs(read, extent, window, out);
        } else {
            read_aligned(read, extent->file, extent->offset - lead, out,
                         lead + extent->runs * extent->run_bytes);
        }
        out += extent_slot_bytes(extent);
    }
}

/* ---- The threads ---- */

/* Takes the oldest task from a queue, or returns NULL if the queue is empty. */
static ReaderTask *queue_claim(RequestQueue *queue) {
    uint64_t next = atomic_load(&queue->claimed);
    while (next != atomic_load(&queue->submitted)) {
        /* The entry is loaded first, because the producer may reuse it once it is claimed. */
        ReaderTask *task = atomic_load(&queue->tasks[next % QUEUE_CAPACITY]);
        if (atomic_compare_exchange_strong(&queue->claimed, &next, next + 1)) {
            return task;
        }
    }
    return NULL;
}

static void *run_reader_thread(void *argument) {
    Reader *reader = argument;
    for (;;) {
        const uint32_t wakeups = atomic_load(&reader->wakeups);
        if (atomic_load(&reader->closing)) {
            return NULL;
        }
        ReaderTask *task = queue_claim(&reader->urgent);
        task = task != NULL ? task : queue_claim(&reader->read_ahead);
        if (task == NULL) {
            os_futex_wait(&reader->wakeups, wakeups);
            continue;
        }
        if (!atomic_load(&task->cancelled)) {
            task->run(task);
        }
        atomic_store(&task->done, 1);
        os_futex_wake(&task->done, 1);
    }
}

static void wake_threads(Reader *reader, uint32_t count) {
    atomic_fetch_add(&reader->wakeups, 1);
    os_futex_wake(&reader->wakeups, count);
}

snug_status reader_create(Ledger *ledger, Reader **created, snug_error *error) {
    *created = ledger_alloc(ledger, sizeof **created);
    return *created != NULL ? SNUG_OK : FAIL_MEMORY(ledger, "reading weights", error);
}

void reader_destroy(Reader *reader) {
    if (reader == NULL) {
        return;
    }
    atomic_store(&reader->closing, true);
    wake_threads(reader, READER_THREADS);
    for (uint32_t i = 0; i < reader->thread_count; i++) {
        os_thread_join(reader->threads[i]);
    }
    os_read_queue_close(reader->kernel_queue);
    ledger_free(reader);
}

snug_status reader_start(Reader *reader, snug_error *error) {
    for (; reader->thread_count < READER_THREADS; reader->thread_count++) {
        const int code = os_thread_start(&reader->threads[reader->thread_count], READER_STACK_BYTES,
                                         run_reader_thread, reader);
        if (code != 0) {
            return FAIL(error, SNUG_FAILED, "cannot start a thread to read weights: %s",
                        strerror(code));
        }
    }
    return SNUG_OK;
}

void reader_await(ReaderTask *task) {
    while (atomic_load(&task->done) == 0) {
        os_futex_wait(&task->done, 0);
    }
}

void reader_submit(Reader *reader, ReaderTask *task, bool is_urgent) {
    RequestQueue *queue = is_urgent ? &reader->urgent : &reader->read_ahead;
    const uint64_t submitted = atomic_load(&queue->submitted);
    _Atomic(ReaderTask *) *entry = &queue->tasks[submitted % QUEUE_CAPACITY];
    if (submitted - atomic_load(&queue->claimed) == QUEUE_CAPACITY) {
        /* Several models have filled the queue. The entry is free once its task has finished. */
        reader_await(atomic_load(entry));
    }
    atomic_store(entry, task);
    atomic_fetch_add(&queue->submitted, 1);
    wake_threads(reader, 1);
}

/* ---- Rings ---- */

snug_status ring_open(ReadRing *ring, ReadSource *source, Ring shape, bool bypass_cache,
                      snug_error *error) {
    const RowBuffer kept = ring->buffer;
    *ring = (ReadRing){source, shape, bypass_cache, .buffer = kept};
    TRY(row_buffer_grow(&ring->buffer, source->ledger, shape.slots * shape.slot_bytes,
                        REGION_TRANSIT, error));
    if (ring->buffer.bytes > kept.bytes) {
        /* Touching the pages now keeps page faults out of the first reads and their timing. */
        memset(ring->buffer.data + kept.bytes, 0, ring->buffer.bytes - kept.bytes);
    }
    TRY(shape.slots > 0 ? reader_start(source->reader, error) : SNUG_OK);
    return shape.slots > 0 && bypass_cache ? open_direct_files(source, error) : SNUG_OK;
}

void ring_abandon(ReadRing *ring) {
    for (uint32_t i = 0; i < ring_pending(ring) * EXPERT_MATRICES; i++) {
        atomic_store(&ring_at(ring, i / EXPERT_MATRICES)->reads[i % EXPERT_MATRICES].task.cancelled,
                     true);
    }
    for (; ring_pending(ring) > 0; ring->popped++) {
        (void)ring_entry_wait(ring_at(ring, 0), NULL);
    }
}

void ring_shrink(ReadRing *ring, Ring next) {
    ring_abandon(ring);
    row_buffer_shrink(&ring->buffer, next.slots * next.slot_bytes);
    ring->shape = (Ring){0};
}

void ring_close(ReadRing *ring) {
    ring_shrink(ring, (Ring){0});
}

static RingEntry *push_entry(ReadRing *ring, uint32_t id, uint32_t read_count) {
    const uint64_t index = ring->pushed++ % ring->shape.slots;
    RingEntry *entry = &ring->entries[index];
    entry->id = id;
    entry->read_count = read_count;
    entry->ring_slot =
        ring->buffer.bytes > 0 ? ring->buffer.data + index * ring->shape.slot_bytes : NULL;
    return entry;
}

uint32_t ring_push_rows(ReadRing *ring, uint32_t id, const Weight *weight, uint32_t first,
                        uint32_t count) {
    RingEntry *entry = push_entry(ring, id, 1);
    const StoredRows rows = {first, (uint32_t)size_min(count, weight->rows - first), {NULL}};
    entry->reads[0] =
        (RowRead){{.run = read_row_group}, ring, weight, rows, .memory = entry->ring_slot};
    reader_submit(ring->source->reader, &entry->reads[0].task, false);
    return first + rows.count;
}

void ring_push_expert(ReadRing *ring, uint32_t id, const GraphExpert *expert,
                      uint8_t *destination) {
    RingEntry *entry = push_entry(ring, id, EXPERT_MATRICES);
    uint8_t *memory = destination != NULL ? destination : entry->ring_slot;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        const Weight *weight = &expert->matrices[i];
        entry->reads[i] = (RowRead){
            {.run = read_row_group}, ring, weight, .rows.count = weight->rows, .memory = memory};
        reader_submit(ring->source->reader, &entry->reads[i].task, true);
        memory += row_group_measure(weight, 0, weight->rows).slot;
    }
}

bool ring_entry_has_arrived(const RingEntry *entry) {
    bool arrived = true;
    for (uint32_t i = 0; i < entry->read_count; i++) {
        arrived &= atomic_load(&entry->reads[i].task.done) != 0;
    }
    return arrived;
}

snug_status ring_entry_wait(RingEntry *entry, snug_error *error) {
    /* Every read is awaited even after a failure, so that none writes to the slot later. */
    snug_status status = SNUG_OK;
    for (uint32_t i = 0; i < entry->read_count; i++) {
        reader_await(&entry->reads[i].task);
        status = status == SNUG_OK ? result_check(&entry->reads[i].result, error) : status;
    }
    return status;
}

void ring_pop(ReadRing *ring) {
    const RingEntry *entry = ring_at(ring, 0);
    for (uint32_t i = 0; ring->bypass_cache && i < entry->read_count; i++) {
        *ring->source->read_bytes += entry->reads[i].result.bytes;
    }
    ring->popped++;
}

/* ---- Single rows ---- */

static bool accepts_alignment(const DirectFile *direct, uint8_t *memory, uint64_t alignment) {
    size_t got;
    return !atomic_load(&direct->refused) &&
           os_file_read(direct->handle, alignment, memory + alignment, alignment, alignment,
                        &got) != EINVAL;
}

snug_status scatter_open(ScatterRead *scatter, ReadSource *source, uint64_t bytes,
                         snug_error *error) {
    *scatter =
        (ScatterRead){.source = source, .buffer = scatter->buffer, .alignment = SECTOR_BYTES};
    if (bytes == 0) {
        return SNUG_OK;
    }
    TRY(row_buffer_grow(&scatter->buffer, source->ledger, bytes, REGION_NEURON_READS, error));
    TRY(open_direct_files(source, error));
    uint8_t *memory = scatter->buffer.data;
    if (source->reader->kernel_queue == 0) {
        source->reader->kernel_queue = os_read_queue_open();
    }
    for (uint32_t i = 0; i < source->checkpoint->file_count; i++) {
        DirectFile *direct = &source->direct[i];
        if (!accepts_alignment(direct, memory, SECTOR_BYTES)) {
            scatter->alignment = OS_DIRECT_ALIGNMENT;
            atomic_store(&direct->refused, !accepts_alignment(direct, memory, OS_DIRECT_ALIGNMENT));
        }
    }
    return SNUG_OK;
}

void scatter_begin(ScatterRead *scatter, uint64_t bytes) {
    scatter->used = 0;
    scatter->gap_budget = scatter->buffer.bytes - bytes;
}

/* Repeats a read through the page cache if the kernel's queue did not complete it. */
static void scatter_complete(ScatterRead *scatter, const OsRead *read, const File *file) {
    const uint64_t needed = size_min(read->bytes, file->size - read->offset);
    size_t got = read->result > 0 ? (size_t)read->result : 0;
    int code = 0;
    if (got < needed) {
        code = os_file_read(file->handle, read->offset, read->out, needed, read->bytes, &got);
        os_file_advise(file->handle, read->offset, read->bytes, OS_ADVICE_DROP_CACHE);
    }
    result_add(&scatter->result, file, code, got, needed);
}

static void scatter_flush(ScatterRead *scatter) {
    File *const *files = scatter->source->checkpoint->files;
    os_read_queue_run(&scatter->source->reader->kernel_queue, scatter->reads, scatter->count);
    /* Without a kernel queue or direct I/O, announcing the reads keeps many of them in flight. */
    for (uint32_t i = 0; i < scatter->count; i++) {
        const OsRead *read = &scatter->reads[i];
        if (read->result <= 0) {
            os_file_advise(files[scatter->files[i]]->handle, read->offset, read->bytes,
                           OS_ADVICE_NEEDED_SOON);
        }
    }
    for (uint32_t i = 0; i < scatter->count && scatter->result.failed_file == NULL; i++) {
        scatter_complete(scatter, &scatter->reads[i], files[scatter->files[i]]);
    }
    scatter->count = 0;
}

/* Returns the read that will cover bytes [start, end) of a file: the last one, if the range is
 * close behind it, or else a new one. */
static OsRead *scatter_find_read(ScatterRead *scatter, uint32_t file, uint64_t start,
                                 uint64_t end) {
    if (scatter->count > 0 && scatter->files[scatter->count - 1] == file) {
        OsRead *last = &scatter->reads[scatter->count - 1];
        const uint64_t gap = size_sub(start, last->offset + last->bytes);
        if (start >= last->offset && end - last->offset <= SCATTER_LONGEST_READ_BYTES &&
            gap <= size_min(scatter->gap_budget, SCATTER_GAP_BYTES)) {
            scatter->gap_budget -= gap;
            return last;
        }
    }
    if (scatter->count == OS_QUEUED_READS) {
        scatter_flush(scatter);
    }
    const DirectFile *direct = &scatter->source->direct[file];
    scatter->files[scatter->count] = file;
    scatter->reads[scatter->count] =
        (OsRead){.file = atomic_load(&direct->refused) ? OS_NO_FILE : direct->handle,
                 .offset = start,
                 .out = scatter->buffer.data + scatter->used};
    return &scatter->reads[scatter->count++];
}

const uint8_t *scatter_add(ScatterRead *scatter, const Weight *weight, uint32_t row) {
    const uint64_t offset = weight_offset(weight) + row * weight->format.bytes;
    const uint64_t start = size_round_down(offset, scatter->alignment);
    const uint64_t end = size_round_up(offset + weight->format.bytes, scatter->alignment);
    OsRead *read = scatter_find_read(scatter, weight->parts[0]->file, start, end);
    const uint64_t growth = size_sub(end - read->offset, read->bytes);
    read->bytes += (uint32_t)growth;
    scatter->used += growth;
    return read->out + (offset - read->offset);
}

snug_status scatter_wait(ScatterRead *scatter, snug_error *error) {
    scatter_flush(scatter);
    *scatter->source->read_bytes += scatter->result.bytes;
    scatter->result.bytes = 0;
    return result_check(&scatter->result, error);
}
