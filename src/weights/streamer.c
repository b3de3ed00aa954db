#include "weights/streamer.h"

#include "os/file.h"
#include "os/pages.h"
#include "plan/host/pieces.h"
#include "weights/fetcher.h"

#include <string.h>

struct Streamer {
    const Graph *graph;
    Ring shape;
    Fetcher *disk;
    uint8_t *memory;
    Fetch slots[RING_MAX_SLOTS];
    uint64_t requested, released; /* pieces so far */
    uint64_t read_bytes;
};

static snug_status make_slots(Streamer *streamer, Ledger *ledger, snug_error *error) {
    const uint64_t bytes = streamer->shape.slots * streamer->shape.slot_bytes;
    streamer->memory = ledger_alloc(ledger, bytes + OS_DIRECT_ALIGNMENT);
    if (streamer->memory == NULL) {
        return FAIL_MEMORY(ledger, "the buffer that weights are read through", error);
    }
    uint8_t *aligned = fetch_align(streamer->memory);
    /* Huge pages reach the disk as fewer segments, and cost less to pin for each read. */
    os_pages_prefer_huge(aligned, bytes);
    memset(aligned, 0, bytes);
    for (uint32_t i = 0; i < streamer->shape.slots; i++) {
        streamer->slots[i].memory = aligned + i * streamer->shape.slot_bytes;
        streamer->slots[i].capacity = streamer->shape.slot_bytes;
    }
    return SNUG_OK;
}

snug_status streamer_create(Ledger *ledger, const Checkpoint *checkpoint, const Graph *graph,
                            Ring shape, bool bypass_cache, Streamer **created, snug_error *error) {
    *created = NULL;
    Streamer *streamer = ledger_alloc(ledger, sizeof *streamer);
    if (streamer == NULL) {
        return FAIL_MEMORY(ledger, "reading weights", error);
    }
    streamer->graph = graph;
    streamer->shape = shape;
    snug_status status = make_slots(streamer, ledger, error);
    if (status == SNUG_OK) {
        status =
            fetcher_create(ledger, checkpoint, shape.slots, bypass_cache, &streamer->disk, error);
    }
    if (status != SNUG_OK) {
        streamer_destroy(streamer);
        return status;
    }
    *created = streamer;
    return SNUG_OK;
}

void streamer_destroy(Streamer *streamer) {
    if (streamer == NULL) {
        return;
    }
    fetcher_destroy(streamer->disk);
    ledger_free(streamer->memory);
    ledger_free(streamer);
}

uint32_t streamer_pending(const Streamer *streamer) {
    return (uint32_t)(streamer->requested - streamer->released);
}

bool streamer_has_room(const Streamer *streamer) {
    return streamer_pending(streamer) < streamer->shape.slots;
}

void streamer_request(Streamer *streamer, Piece wanted) {
    Fetch *into = &streamer->slots[streamer->requested++ % streamer->shape.slots];
    into->weight = &streamer->graph->matrices[wanted.matrix];
    into->rows = (StoredRows){.first = wanted.first, .count = wanted.count};
    fetcher_start(streamer->disk, into);
}

snug_status streamer_wait(Streamer *streamer, Piece *arrived, StoredRows *rows, snug_error *error) {
    Fetch *oldest = &streamer->slots[streamer->released % streamer->shape.slots];
    TRY(fetch_wait(oldest, error));
    *rows = oldest->rows;
    *arrived =
        (Piece){(MatrixId)(oldest->weight - streamer->graph->matrices), rows->first, rows->count};
    return SNUG_OK;
}

void streamer_release(Streamer *streamer) {
    streamer->read_bytes +=
        streamer->slots[streamer->released++ % streamer->shape.slots].read_bytes;
}

uint64_t streamer_read_bytes(const Streamer *streamer) {
    return streamer->read_bytes;
}
