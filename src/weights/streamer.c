#include "weights/streamer.h"

#include "os/file.h"
#include "os/pages.h"
#include "plan/host/pieces.h"
#include "weights/fetcher.h"

#include <string.h>

struct streamer {
    const graph *model;
    ring shape;
    fetcher *disk;
    uint8_t *memory;
    fetch slots[RING_MAX_SLOTS];
    uint64_t requested, released; /* pieces so far */
    uint64_t read_bytes;
};

static snug_status make_slots(streamer *reader, ledger *book, snug_error *error) {
    const uint64_t bytes = reader->shape.slots * reader->shape.slot_bytes;
    reader->memory = ledger_alloc(book, bytes + OS_DIRECT_ALIGNMENT);
    if (reader->memory == NULL) {
        return FAIL_MEMORY(book, "the buffer that weights are read through", error);
    }
    uint8_t *aligned = fetch_align(reader->memory);
    /* Huge pages reach the disk as fewer segments, and cost less to pin for each read. */
    os_pages_prefer_huge(aligned, bytes);
    memset(aligned, 0, bytes);
    for (uint32_t i = 0; i < reader->shape.slots; i++) {
        reader->slots[i].memory = aligned + i * reader->shape.slot_bytes;
        reader->slots[i].capacity = reader->shape.slot_bytes;
    }
    return SNUG_OK;
}

snug_status streamer_create(ledger *book, const checkpoint *source, const graph *model, ring shape,
                            bool bypass_cache, streamer **created, snug_error *error) {
    *created = NULL;
    streamer *reader = ledger_alloc(book, sizeof *reader);
    if (reader == NULL) {
        return FAIL_MEMORY(book, "reading weights", error);
    }
    reader->model = model;
    reader->shape = shape;
    snug_status status = make_slots(reader, book, error);
    if (status == SNUG_OK) {
        status = fetcher_create(book, source, shape.slots, bypass_cache, &reader->disk, error);
    }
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
    fetcher_destroy(reader->disk);
    ledger_free(reader->memory);
    ledger_free(reader);
}

uint32_t streamer_pending(const streamer *reader) {
    return (uint32_t)(reader->requested - reader->released);
}

bool streamer_has_room(const streamer *reader) {
    return streamer_pending(reader) < reader->shape.slots;
}

void streamer_request(streamer *reader, piece wanted) {
    fetch *into = &reader->slots[reader->requested++ % reader->shape.slots];
    into->view = &reader->model->matrices[wanted.matrix];
    into->rows = (stored_rows){.first = wanted.first, .count = wanted.count};
    fetcher_start(reader->disk, into);
}

snug_status streamer_wait(streamer *reader, piece *arrived, stored_rows *rows, snug_error *error) {
    fetch *oldest = &reader->slots[reader->released % reader->shape.slots];
    TRY(fetch_wait(oldest, error));
    *rows = oldest->rows;
    *arrived =
        (piece){(matrix_id)(oldest->view - reader->model->matrices), rows->first, rows->count};
    return SNUG_OK;
}

void streamer_release(streamer *reader) {
    reader->read_bytes += reader->slots[reader->released++ % reader->shape.slots].read_bytes;
}

uint64_t streamer_read_bytes(const streamer *reader) {
    return reader->read_bytes;
}
