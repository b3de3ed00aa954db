/* A first-in, first-out queue of reads, each with a slot of one buffer to arrive in. Streamed row
 * groups, experts and rows that are being loaded all pass through such a ring. */
#ifndef SNUG_WEIGHTS_RING_H
#define SNUG_WEIGHTS_RING_H

#include "plan/host/rows.h"
#include "weights/reader.h"

/* One row group of a matrix, or all matrices of an expert. */
typedef struct RingEntry {
    uint32_t id; /* of the matrix or the expert */
    uint32_t read_count;
    uint8_t *ring_slot;
    RowRead reads[EXPERT_MATRICES];
} RingEntry;

/* A ring that is all zeros is closed, and has no room. */
typedef struct ReadRing {
    ReadSource *source;
    Ring shape;
    bool bypass_cache;
    RowBuffer buffer;
    uint64_t pushed, popped; /* running totals */
    RingEntry entries[RING_MAX_SLOTS];
} ReadRing;

/* A shape without slots leaves the ring closed. Close the ring whether or not this succeeds. */
snug_status ring_open(ReadRing *ring, ReadSource *source, Ring shape, bool bypass_cache,
                      snug_error *error);
/* Waits for the reads that have started, abandons the others, and frees the buffer. */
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
/* Starts to read an expert into `destination`, or into the ring's slot if that is NULL. */
void ring_push_expert(ReadRing *ring, uint32_t id, const GraphExpert *expert, uint8_t *destination);

bool ring_entry_has_arrived(const RingEntry *entry);
snug_status ring_entry_wait(RingEntry *entry, snug_error *error);
/* Frees the slot of the oldest entry, which must have arrived. */
void ring_pop(ReadRing *ring);

#endif
