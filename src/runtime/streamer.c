#include "runtime/streamer.h"

#include "base/size.h"
#include "os/file.h"
#include "os/pages.h"
#include "os/thread.h"
#include "plan/pieces.h"

#include <errno.h>
#include <string.h>

typedef struct slot {
    uint8_t *memory;
    piece wanted;
    stored_rows rows;
    uint64_t read_bytes;
    const file *failed; /* or NULL */
    int failure;        /* an errno value, or 0 for a read that came up short */
    _Atomic uint32_t ready;
} slot;

typedef struct direct_file {
    int descriptor; /* -1 if it could not be opened so */
    atomic_bool refused;
} direct_file;

struct streamer {
    const checkpoint *source;
    const graph *model;
    ring shape;
    bool bypass_cache;
    uint8_t *memory;
    slot slots[RING_MAX_SLOTS];
    _Atomic uint64_t requested, claimed; /* pieces so far */
    uint64_t released;
    uint64_t read_bytes;
    _Atomic uint32_t news; /* changes whenever the threads should look again */
    atomic_bool closing;
    os_thread threads[READER_THREADS];
    uint32_t thread_count;
    direct_file files[];
};

/* Reads from an aligned offset to an aligned address. What follows `bytes` may be overwritten, up
 * to the next alignment. */
static bool read_aligned(streamer *reader, slot *into, uint32_t index, uint64_t offset,
                         uint8_t *out, uint64_t bytes) {
    const file *source = reader->source->files[index];
    direct_file *direct = &reader->files[index];
    const uint64_t capacity = size_round_up(bytes, OS_DIRECT_ALIGNMENT);
    size_t got = 0;
    int code = EINVAL;
    if (!atomic_load(&direct->refused)) {
        code = os_file_read(direct->descriptor, offset, out, bytes, capacity, &got);
    }
    if (code == EINVAL) {
        /* Some file systems open a file for direct reads and then refuse them. */
        atomic_store(&direct->refused, true);
        code = os_file_read(source->descriptor, offset, out, bytes, capacity, &got);
        if (reader->bypass_cache) {
            os_file_advise(source->descriptor, offset, capacity, OS_ADVICE_DROP_CACHE);
        }
    }
    into->read_bytes += got;
    if (code != 0 || got < bytes) {
        into->failed = source;
        into->failure = code;
    }
    return into->failed == NULL;
}

static void gather_runs(streamer *reader, slot *into, const extent *part, uint8_t *out) {
    uint8_t *window = into->memory + reader->shape.slot_bytes - WINDOW_BYTES;
    const bool skips_gaps = size_sub(part->pitch, part->run_bytes) >= SKIPPED_GAP_BYTES;
    const uint64_t last_end = part->offset + (part->runs - 1) * part->pitch + part->run_bytes;
    uint64_t window_start = 0;
    uint64_t window_end = 0;
    for (uint64_t run = 0; run < part->runs; run++) {
        uint64_t at = part->offset + run * part->pitch;
        const uint64_t run_end = at + part->run_bytes;
        while (at < run_end) {
            if (at < window_start || at >= window_end) {
                window_start = size_round_down(at, OS_DIRECT_ALIGNMENT);
                window_end = size_min(window_start + WINDOW_BYTES, skips_gaps ? run_end : last_end);
                if (!read_aligned(reader, into, part->file, window_start, window,
                                  window_end - window_start)) {
                    return;
                }
            }
            const uint64_t bytes = size_min(run_end, window_end) - at;
            memcpy(out, window + (at - window_start), bytes);
            out += bytes;
            at += bytes;
        }
    }
}

static void fill_slot(streamer *reader, slot *into) {
    const piece wanted = into->wanted;
    extent parts[WEIGHT_MAX_PARTS];
    const uint32_t count =
        weight_extents(&reader->model->matrices[wanted.matrix], wanted.first, wanted.count, parts);
    into->rows = (stored_rows){.first = wanted.first, .count = wanted.count};
    into->read_bytes = 0;
    into->failed = NULL;
    uint8_t *out = into->memory;
    for (uint32_t i = 0; i < count && into->failed == NULL; i++) {
        const extent *part = &parts[i];
        const uint64_t lead = extent_has_gaps(part) ? 0 : part->offset % OS_DIRECT_ALIGNMENT;
        into->rows.parts[i] = out + lead;
        if (extent_has_gaps(part)) {
            gather_runs(reader, into, part, out);
        } else {
            (void)read_aligned(reader, into, part->file, part->offset - lead, out,
                               lead + part->runs * part->run_bytes);
        }
        out += extent_slot_bytes(part);
    }
}

static void *run_reader(void *argument) {
    streamer *reader = argument;
    for (;;) {
        const uint32_t news = atomic_load(&reader->news);
        if (atomic_load(&reader->closing)) {
            return NULL;
        }
        uint64_t next = atomic_load(&reader->claimed);
        if (next == atomic_load(&reader->requested)) {
            os_sleep_on(&reader->news, news);
        } else if (atomic_compare_exchange_strong(&reader->claimed, &next, next + 1)) {
            slot *into = &reader->slots[next % reader->shape.slots];
            fill_slot(reader, into);
            atomic_store(&into->ready, 1);
            os_wake(&into->ready, 1);
        }
    }
}

static void announce(streamer *reader, uint32_t threads) {
    atomic_fetch_add(&reader->news, 1);
    os_wake(&reader->news, threads);
}

static void open_direct_files(streamer *reader) {
    for (uint32_t i = 0; i < reader->source->file_count; i++) {
        const int descriptor = reader->source->files[i]->descriptor;
        direct_file *direct = &reader->files[i];
        direct->descriptor = -1;
        if (reader->bypass_cache) {
            (void)os_file_reopen_direct(descriptor, &direct->descriptor);
            os_file_advise(descriptor, 0, 0, OS_ADVICE_NO_READAHEAD);
        }
        atomic_init(&direct->refused, direct->descriptor < 0);
    }
}

static snug_status start(streamer *reader, ledger *book, snug_error *error) {
    const uint64_t bytes = reader->shape.slots * reader->shape.slot_bytes;
    reader->memory = ledger_alloc(book, bytes + OS_DIRECT_ALIGNMENT);
    if (reader->memory == NULL) {
        return FAIL_MEMORY(book, "the buffer that weights are read through", error);
    }
    uint8_t *aligned = reader->memory + (-(uintptr_t)reader->memory & (OS_DIRECT_ALIGNMENT - 1));
    /* Huge pages reach the disk as fewer segments, and cost less to pin for each read. */
    os_pages_prefer_huge(aligned, bytes);
    memset(aligned, 0, bytes);
    for (uint32_t i = 0; i < reader->shape.slots; i++) {
        reader->slots[i].memory = aligned + i * reader->shape.slot_bytes;
    }
    for (; reader->thread_count < READER_THREADS; reader->thread_count++) {
        const int code = os_thread_start(&reader->threads[reader->thread_count], READER_STACK_BYTES,
                                         run_reader, reader);
        if (code != 0) {
            return FAIL(error, SNUG_FAILED, "cannot start a thread to read weights: %s",
                        strerror(code));
        }
    }
    return SNUG_OK;
}

snug_status streamer_create(ledger *book, const checkpoint *source, const graph *model, ring shape,
                            bool bypass_cache, streamer **created, snug_error *error) {
    *created = NULL;
    streamer *reader =
        ledger_alloc(book, sizeof *reader + source->file_count * sizeof(direct_file));
    if (reader == NULL) {
        return FAIL_MEMORY(book, "reading weights", error);
    }
    reader->source = source;
    reader->model = model;
    reader->shape = shape;
    reader->bypass_cache = bypass_cache;
    open_direct_files(reader);
    const snug_status status = start(reader, book, error);
    if (status != SNUG_OK) {
        streamer_destroy(reader);
        return status;
    }
    *created = reader;
    return SNUG_OK;
}

void streamer_destroy(streamer *reader) {
    if (reader == NULL) {
        return;
    }
    atomic_store(&reader->closing, true);
    announce(reader, READER_THREADS);
    for (uint32_t i = 0; i < reader->thread_count; i++) {
        os_thread_join(reader->threads[i]);
    }
    for (uint32_t i = 0; i < reader->source->file_count; i++) {
        if (reader->files[i].descriptor >= 0) {
            os_file_close(reader->files[i].descriptor);
        }
    }
    ledger_free(reader->memory);
    ledger_free(reader);
}

uint32_t streamer_pending(const streamer *reader) {
    return (uint32_t)(atomic_load(&reader->requested) - reader->released);
}

bool streamer_has_room(const streamer *reader) {
    return streamer_pending(reader) < reader->shape.slots;
}

void streamer_request(streamer *reader, piece wanted) {
    slot *into = &reader->slots[atomic_load(&reader->requested) % reader->shape.slots];
    into->wanted = wanted;
    atomic_store(&into->ready, 0);
    atomic_fetch_add(&reader->requested, 1);
    announce(reader, 1);
}

snug_status streamer_wait(streamer *reader, piece *arrived, stored_rows *rows, snug_error *error) {
    slot *oldest = &reader->slots[reader->released % reader->shape.slots];
    while (atomic_load(&oldest->ready) == 0) {
        os_sleep_on(&oldest->ready, 0);
    }
    *arrived = oldest->wanted;
    *rows = oldest->rows;
    return oldest->failed == NULL ? SNUG_OK
                                  : file_explain_read(oldest->failed, oldest->failure, error);
}

void streamer_release(streamer *reader) {
    reader->read_bytes += reader->slots[reader->released++ % reader->shape.slots].read_bytes;
}

uint64_t streamer_read_bytes(const streamer *reader) {
    return reader->read_bytes;
}
