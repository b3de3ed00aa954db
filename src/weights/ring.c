#include "weights/ring.h"

#include "base/size.h"

#include <string.h>

snug_status ring_open(ReadRing *ring, ReadSource *source, Ring shape, bool bypass_cache,
                      snug_error *error) {
    *ring = (ReadRing){.source = source, .shape = shape, .bypass_cache = bypass_cache};
    TRY(row_buffer_grow(&ring->buffer, source->ledger, shape.slots * shape.slot_bytes,
                        REGION_TRANSIT, error));
    if (ring->buffer.bytes > 0) {
        /* Touching the pages now keeps page faults out of the first reads and their timing. */
        memset(ring->buffer.data, 0, ring->buffer.bytes);
    }
    return shape.slots > 0 ? read_source_open(source, bypass_cache, error) : SNUG_OK;
}

void ring_close(ReadRing *ring) {
    for (uint32_t i = 0; i < ring_pending(ring) * EXPERT_MATRICES; i++) {
        atomic_store(&ring_at(ring, i / EXPERT_MATRICES)->reads[i % EXPERT_MATRICES].cancelled,
                     true);
    }
    for (; ring_pending(ring) > 0; ring->popped++) {
        (void)ring_entry_wait(ring_at(ring, 0), NULL);
    }
    row_buffer_shrink(&ring->buffer, 0);
    ring->shape = (Ring){0};
}

static RingEntry *push_entry(ReadRing *ring, uint32_t id) {
    const uint64_t index = ring->pushed++ % ring->shape.slots;
    RingEntry *entry = &ring->entries[index];
    entry->id = id;
    entry->read_count = 0;
    entry->ring_slot =
        ring->buffer.bytes > 0 ? ring->buffer.data + index * ring->shape.slot_bytes : NULL;
    return entry;
}

static void submit(const ReadRing *ring, RingEntry *entry, RowRead request) {
    request.source = ring->source;
    request.bypass_cache = ring->bypass_cache;
    entry->reads[entry->read_count] = request;
    row_read_start(&entry->reads[entry->read_count++]);
}

uint32_t ring_push_rows(ReadRing *ring, uint32_t id, const Weight *weight, uint32_t first,
                        uint32_t count) {
    RingEntry *entry = push_entry(ring, id);
    const StoredRows rows = {first, (uint32_t)size_min(count, weight->rows - first), {NULL}};
    submit(ring, entry, (RowRead){.weight = weight, .rows = rows, .memory = entry->ring_slot});
    return first + rows.count;
}

void ring_push_expert(ReadRing *ring, uint32_t id, const GraphExpert *expert,
                      uint8_t *destination) {
    RingEntry *entry = push_entry(ring, id);
    RowRead request = {.urgent = true};
    request.memory = destination != NULL ? destination : entry->ring_slot;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        request.weight = &expert->matrices[i];
        request.rows.count = request.weight->rows;
        submit(ring, entry, request);
        request.memory += row_group_measure(request.weight, 0, request.rows.count).slot;
    }
}

bool ring_entry_has_arrived(const RingEntry *entry) {
    bool arrived = true;
    for (uint32_t i = 0; i < entry->read_count; i++) {
        arrived &= row_read_is_done(&entry->reads[i]);
    }
    return arrived;
}

snug_status ring_entry_wait(RingEntry *entry, snug_error *error) {
    /* Every read is awaited even after a failure, so that none writes to the slot later. */
    snug_status status = SNUG_OK;
    for (uint32_t i = 0; i < entry->read_count; i++) {
        const snug_status waited = row_read_wait(&entry->reads[i], error);
        status = waited != SNUG_OK ? waited : status;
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
