/* Plans the dense matrices: which rows stay resident, and how the others are cut into row groups. A
 * row group is the range of a matrix's rows that one slot of the read ring holds. */
#ifndef SNUG_PLAN_HOST_ROWS_H
#define SNUG_PLAN_HOST_ROWS_H

#include "plan/plan.h"

#define RING_MAX_SLOTS 16
/* A ring of this size keeps a disk busy. A larger one also bridges stalls in the compute. */
#define AMPLE_RING_BYTES (33 * MIB)
#define READER_THREADS 8
#define READER_STACK_BYTES (64 * KIB)
/* Rows that lie scattered in a file are read through a buffer of this size, placed after them. */
#define WINDOW_BYTES (256 * KIB)
/* A gap in a file that is shorter than this is quicker to read than to skip. */
#define SKIPPED_GAP_BYTES (64 * KIB)

typedef struct FileRange {
    uint32_t file;
    uint64_t offset, bytes;
} FileRange;

/* Returns the range of a file that holds a weight. The weight must need no repacking. */
static inline FileRange plain_file_range(const Weight *weight) {
    return (FileRange){weight->parts[0]->file, weight_offset(weight),
                       size_mul(weight->rows, weight->format.bytes)};
}

static inline bool extent_has_gaps(const Extent *extent) {
    return extent->runs > 1 && extent->pitch != extent->run_bytes;
}

/* The bytes that a region of a file takes in a read buffer, with room to align a direct read. */
uint64_t extent_slot_bytes(const Extent *extent);

/* The sizes of a row group, in bytes. */
typedef struct RowGroupSize {
    uint64_t stored; /* the rows themselves, in the file */
    uint64_t read;   /* what the disk delivers, with alignment and short gaps */
    uint64_t slot;   /* the memory that reading the group needs */
    bool has_gaps;
} RowGroupSize;

RowGroupSize row_group_measure(const Weight *weight, uint32_t first, uint32_t count);

/* The rows in a group: the most that fit a slot, evened out over the matrix. */
uint32_t rows_per_group(const Weight *weight, uint64_t slot_bytes);

/* The size of the smallest ring slot that works for a model, and of the fastest one. */
typedef struct SlotRange {
    uint64_t least, best;
} SlotRange;

/* Widens `range` to serve this matrix too. */
void slot_range_add(SlotRange *range, const Weight *weight);

/* The fastest ring within `room` bytes, or else the smallest one that works. */
Ring ring_choose(SlotRange range, uint64_t room);
uint64_t ring_cost(Ring ring);

/* Makes every matrix resident: mapped if the file has its rows as kernels use them, else copied. */
void matrices_keep_all(const Graph *graph, Ring ring, Placement *placements);

/* 0.618 × 2^32. Its multiples, as priorities, spread evenly over every stretch of a pass. */
#define GOLDEN_RATIO_FRACTION UINT32_C(0x9E3779B9)

/* The memory for a matrix's first `rows` rows, in whole pages. */
uint64_t pinned_bytes(const Weight *weight, uint32_t rows);

/* Makes up to `room` bytes of rows resident, and returns their size. They are spread evenly over
 * the pass, so that the disk is never idle. An LRU cache would do worse, as passes are cyclic.
 * Matrices that are marked DRAFT_ROWS_SHARED stay whole, and `room` must hold them. */
uint64_t matrices_keep_share(const Graph *graph, Ring ring, uint64_t room, Placement *placements);

/* The part of the resident rows that is mapped, which the kernel can take back by itself. */
uint64_t matrices_mapped_bytes(const Graph *graph, const Placement *placements);

/* The bytes of matrices that each pass reads from the disk. */
uint64_t matrices_streamed_bytes(const Graph *graph, const Placement *placements);

#endif
