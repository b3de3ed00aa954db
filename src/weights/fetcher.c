#include "weights/fetcher.h"

#include "base/size.h"
#include "os/file.h"
#include "os/thread.h"
#include "plan/host/pieces.h"

#include <errno.h>
#include <string.h>

typedef struct DirectFile {
    int descriptor; /* -1 if it could not be opened so */
    atomic_bool refused;
} DirectFile;

struct Fetcher {
    const Checkpoint *checkpoint;
    bool bypass_cache;
    _Atomic(Fetch *) *queue;
    uint32_t capacity;
    _Atomic uint64_t requested, claimed; /* fetches so far */
    _Atomic uint32_t news;               /* changes whenever the threads should look again */
    atomic_bool closing;
    OsThread threads[READER_THREADS];
    uint32_t thread_count;
    DirectFile files[];
};

/* Reads from an aligned offset to an aligned address. What follows `bytes` may be overwritten, up
 * to the next alignment. */
static bool read_aligned(Fetcher *fetcher, Fetch *into, uint32_t index, uint64_t offset,
                         uint8_t *out, uint64_t bytes) {
    const File *file = fetcher->checkpoint->files[index];
    DirectFile *direct = &fetcher->files[index];
    const uint64_t capacity = size_round_up(bytes, OS_DIRECT_ALIGNMENT);
    size_t got = 0;
    int code = EINVAL;
    if (!atomic_load(&direct->refused)) {
        code = os_file_read(direct->descriptor, offset, out, bytes, capacity, &got);
    }
    if (code == EINVAL) {
        /* Some file systems open a file for direct reads and then refuse them. */
        atomic_store(&direct->refused, true);
        code = os_file_read(file->descriptor, offset, out, bytes, capacity, &got);
        if (fetcher->bypass_cache) {
            os_file_advise(file->descriptor, offset, capacity, OS_ADVICE_DROP_CACHE);
        }
    }
    into->read_bytes += got;
    if (code != 0 || got < bytes) {
        into->failed = file;
        into->failure = code;
    }
    return into->failed == NULL;
}

static void gather_runs(Fetcher *fetcher, Fetch *into, const Extent *part, uint8_t *out) {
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
                if (!read_aligned(fetcher, into, part->file, window_start, window,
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

static void carry_out(Fetcher *fetcher, Fetch *into) {
    Extent parts[WEIGHT_MAX_PARTS];
    const uint32_t count = weight_extents(into->weight, into->rows.first, into->rows.count, parts);
    into->read_bytes = 0;
    into->failed = NULL;
    uint8_t *out = into->memory;
    for (uint32_t i = 0; i < count && into->failed == NULL; i++) {
        const Extent *part = &parts[i];
        const uint64_t lead = extent_has_gaps(part) ? 0 : part->offset % OS_DIRECT_ALIGNMENT;
        into->rows.parts[i] = out + lead;
        if (extent_has_gaps(part)) {
            gather_runs(fetcher, into, part, out);
        } else {
            (void)read_aligned(fetcher, into, part->file, part->offset - lead, out,
                               lead + part->runs * part->run_bytes);
        }
        out += extent_slot_bytes(part);
    }
}

static void *run_reader(void *argument) {
    Fetcher *fetcher = argument;
    for (;;) {
        const uint32_t news = atomic_load(&fetcher->news);
        if (atomic_load(&fetcher->closing)) {
            return NULL;
        }
        uint64_t next = atomic_load(&fetcher->claimed);
        if (next == atomic_load(&fetcher->requested)) {
            os_sleep_on(&fetcher->news, news);
            continue;
        }
        /* Read before the claim, after which its place in the queue may be used again. */
        Fetch *into = atomic_load(&fetcher->queue[next % fetcher->capacity]);
        if (atomic_compare_exchange_strong(&fetcher->claimed, &next, next + 1)) {
            carry_out(fetcher, into);
            atomic_store(&into->ready, 1);
            os_wake(&into->ready, 1);
        }
    }
}

static void announce(Fetcher *fetcher, uint32_t threads) {
    atomic_fetch_add(&fetcher->news, 1);
    os_wake(&fetcher->news, threads);
}

static void open_direct_files(Fetcher *fetcher) {
    for (uint32_t i = 0; i < fetcher->checkpoint->file_count; i++) {
        const int descriptor = fetcher->checkpoint->files[i]->descriptor;
        DirectFile *direct = &fetcher->files[i];
        direct->descriptor = -1;
        if (fetcher->bypass_cache) {
            (void)os_file_reopen_direct(descriptor, &direct->descriptor);
            os_file_advise(descriptor, 0, 0, OS_ADVICE_NO_READAHEAD);
        }
        atomic_init(&direct->refused, direct->descriptor < 0);
    }
}

static snug_status start_threads(Fetcher *fetcher, snug_error *error) {
    for (; fetcher->thread_count < READER_THREADS; fetcher->thread_count++) {
        const int code = os_thread_start(&fetcher->threads[fetcher->thread_count],
                                         READER_STACK_BYTES, run_reader, fetcher);
        if (code != 0) {
            return FAIL(error, SNUG_FAILED, "cannot start a thread to read weights: %s",
                        strerror(code));
        }
    }
    return SNUG_OK;
}

snug_status fetcher_create(Ledger *ledger, const Checkpoint *checkpoint, uint32_t most_pending,
                           bool bypass_cache, Fetcher **created, snug_error *error) {
    *created = NULL;
    Fetcher *fetcher =
        ledger_alloc(ledger, sizeof *fetcher + checkpoint->file_count * sizeof(DirectFile));
    if (fetcher == NULL) {
        return FAIL_MEMORY(ledger, "reading weights", error);
    }
    fetcher->checkpoint = checkpoint;
    fetcher->bypass_cache = bypass_cache;
    fetcher->capacity = most_pending;
    fetcher->queue = ledger_alloc(ledger, most_pending * sizeof *fetcher->queue);
    open_direct_files(fetcher);
    const snug_status status = fetcher->queue != NULL
                                   ? start_threads(fetcher, error)
                                   : FAIL_MEMORY(ledger, "reading weights", error);
    if (status != SNUG_OK) {
        fetcher_destroy(fetcher);
        return status;
    }
    *created = fetcher;
    return SNUG_OK;
}

void fetcher_destroy(Fetcher *fetcher) {
    if (fetcher == NULL) {
        return;
    }
    atomic_store(&fetcher->closing, true);
    announce(fetcher, READER_THREADS);
    for (uint32_t i = 0; i < fetcher->thread_count; i++) {
        os_thread_join(fetcher->threads[i]);
    }
    for (uint32_t i = 0; i < fetcher->checkpoint->file_count; i++) {
        if (fetcher->files[i].descriptor >= 0) {
            os_file_close(fetcher->files[i].descriptor);
        }
    }
    ledger_free((void *)fetcher->queue);
    ledger_free(fetcher);
}

void fetcher_start(Fetcher *fetcher, Fetch *wanted) {
    atomic_store(&wanted->ready, 0);
    atomic_store(&fetcher->queue[atomic_load(&fetcher->requested) % fetcher->capacity], wanted);
    atomic_fetch_add(&fetcher->requested, 1);
    announce(fetcher, 1);
}

snug_status fetch_wait(Fetch *started, snug_error *error) {
    while (!fetch_is_done(started)) {
        os_sleep_on(&started->ready, 0);
    }
    return started->failed == NULL ? SNUG_OK
                                   : file_explain_read(started->failed, started->failure, error);
}

uint8_t *fetch_align(uint8_t *memory) {
    return memory == NULL ? NULL : memory + (-(uintptr_t)memory & (OS_DIRECT_ALIGNMENT - 1));
}
