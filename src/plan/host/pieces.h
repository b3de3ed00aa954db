/* A piece is the range of a matrix's rows that one slot of the ring holds. */
#ifndef SNUG_PLAN_HOST_PIECES_H
#define SNUG_PLAN_HOST_PIECES_H

#include "plan/plan.h"

#define RING_MAX_SLOTS 16
/* Enough to keep a disk busy. A larger ring also bridges the times when the compute is held up. */
#define AMPLE_RING_BYTES (UINT64_C(33) << 20)
#define READER_THREADS 8
#define READER_STACK_BYTES 65536
/* Runs with gaps between them are read through a window of this size at the slot's end. */
#define WINDOW_BYTES (UINT64_C(256) << 10)
/* A gap shorter than this is quicker to read than to skip. */
#define SKIPPED_GAP_BYTES (UINT64_C(64) << 10)

static inline bool extent_has_gaps(const Extent *bytes) {
    return bytes->runs > 1 && bytes->pitch != bytes->run_bytes;
}

/* The part of a slot that an extent takes, with room to align a direct read. */
uint64_t extent_slot_bytes(const Extent *bytes);

typedef struct PieceSize {
    uint64_t stored; /* the rows' own bytes in the file */
    uint64_t read;   /* with the gaps that are read along with them */
    uint64_t slot;
    bool has_gaps;
} PieceSize;

PieceSize piece_measure(const Weight *weight, uint32_t first, uint32_t count);

/* The most rows that fit a slot, evened out over the matrix. */
uint32_t piece_rows(const Weight *weight, uint64_t slot_bytes);

/* The smallest slot that works for a model, and the one that is fastest. */
typedef struct SlotRange {
    uint64_t least, best;
} SlotRange;

/* Widens `range` to serve this matrix too. */
void slot_range_add(SlotRange *range, const Weight *weight);

/* The fastest ring within `room` bytes, or else the smallest one that works. */
Ring ring_choose(SlotRange range, uint64_t room);
/* What a ring is charged. */
uint64_t ring_cost(Ring reader);

#endif
