#include "weights/fetcher.h"

#include "base/size.h"
#include "os/file.h"
#include "os/thread.h"
#include "plan/host/pieces.h"

#include <errno.h>
#include <string.h>

typedef struct direct_file {
    int descriptor; /* -1 if it could not be opened so */
    atomic_bool refused;
} direct_file;

struct fetcher {
    const checkpoint *source;
    bool bypass_cache;
    _Atomic(fetch *) *queue;
    uint32_t capacity;
    _Atomic uint64_t requested, claimed; /* fetches so far */
    _Atomic uint32_t news;               /* changes whenever the threads should look again */
    atomic_bool closing;
    os_thread threads[READER_THREADS];
    uint32_t thread_count;
    direct_file files[];
};

/* Reads from an aligned offset to an aligned address. What follows `bytes` may be overwritten, up
 * to the next alignment. */
static bool read_aligned(fetcher *reader, fetch *into, uint32_t index, uint64_t offset,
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

static void gather_runs(fetcher *reader, fetch *into, const extent *part, uint8_t *out) {
    uint8_t *window = into->memory + into->capacity - WINDOW_BYTES;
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

static void carry_out(fetcher *reader, fetch *into) {
    extent parts[WEIGHT_MAX_PARTS];
    const uint32_t count = weight_extents(into->view, into->rows.first, into->rows.count, parts);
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
    fetcher *reader = argument;
    for (;;) {
        const uint32_t news = atomic_load(&reader->news);
        if (atomic_load(&reader->closing)) {
            return NULL;
        }
        uint64_t next = atomic_load(&reader->claimed);
        if (next == atomic_load(&reader->requested)) {
            os_sleep_on(&reader->news, news);
            continue;
        }
        /* Read before the claim, after which its place in the queue may be used again. */
        fetch *into = atomic_load(&reader->queue[next % reader->capacity]);
        if (atomic_compare_exchange_strong(&reader->claimed, &next, next + 1)) {
            carry_out(reader, into);
            atomic_store(&into->ready, 1);
            os_wake(&into->ready, 1);
        }
    }
}

static void announce(fetcher *reader, uint32_t threads) {
    atomic_fetch_add(&reader->news, 1);
    os_wake(&reader->news, threads);
}

static void open_direct_files(fetcher *reader) {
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

static snug_status start_threads(fetcher *reader, snug_error *error) {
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

snug_status fetcher_create(ledger *book, const checkpoint *source, uint32_t most_pending,
                           bool bypass_cache, fetcher **created, snug_error *error) {
    *created = NULL;
    fetcher *reader = ledger_alloc(book, sizeof *reader + source->file_count * sizeof(direct_file));
    if (reader == NULL) {
        return FAIL_MEMORY(book, "reading weights", error);
    }
    reader->source = source;
    reader->bypass_cache = bypass_cache;
    reader->capacity = most_pending;
    reader->queue = ledger_alloc(book, most_pending * sizeof *reader->queue);
    open_direct_files(reader);
    const snug_status status = reader->queue != NULL ? start_threads(reader, error)
                                                     : FAIL_MEMORY(book, "reading weights", error);
    if (status != SNUG_OK) {
        fetcher_destroy(reader);
        return status;
    }
    *created = reader;
    return SNUG_OK;
}

void fetcher_destroy(fetcher *reader) {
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
    ledger_free((void *)reader->queue);
    ledger_free(reader);
}

void fetcher_start(fetcher *reader, fetch *wanted) {
    atomic_store(&wanted->ready, 0);
    atomic_store(&reader->queue[atomic_load(&reader->requested) % reader->capacity], wanted);
    atomic_fetch_add(&reader->requested, 1);
    announce(reader, 1);
}

snug_status fetch_wait(fetch *started, snug_error *error) {
    while (!fetch_is_done(started)) {
        os_sleep_on(&started->ready, 0);
    }
    return started->failed == NULL ? SNUG_OK
                                   : file_explain_read(started->failed, started->failure, error);
}

uint8_t *fetch_align(uint8_t *memory) {
    return memory == NULL ? NULL : memory + (-(uintptr_t)memory & (OS_DIRECT_ALIGNMENT - 1));
}
