#include "plan/host/pieces.h"

#include "base/size.h"
#include "os/file.h"

#define SMALLEST_SLOT_BYTES (512 * KIB)
#define BEST_SLOT_BYTES (8 * MIB)
#define BEST_RING_BYTES (128 * MIB)
#define LEAST_READS_IN_FLIGHT 4
/* A matrix stored by columns is scanned whole for each piece, so it is cut into only a few. */
#define MOST_PIECES_WITH_GAPS 4

uint64_t extent_slot_bytes(const Extent *bytes) {
    return size_add(size_round_up(size_mul(bytes->runs, bytes->run_bytes), OS_DIRECT_ALIGNMENT),
                    OS_DIRECT_ALIGNMENT);
}

PieceSize piece_measure(const Weight *weight, uint32_t first, uint32_t count) {
    Extent parts[WEIGHT_MAX_PARTS];
    const uint32_t part_count = weight_extents(weight, first, count, parts);
    PieceSize size = {0};
    for (const Extent *part = parts; part < parts + part_count; part++) {
        uint64_t read_per_run = part->run_bytes;
        if (extent_has_gaps(part)) {
            const uint64_t gap = size_sub(part->pitch, part->run_bytes);
            read_per_run += gap < SKIPPED_GAP_BYTES ? gap : OS_DIRECT_ALIGNMENT;
            size.has_gaps = true;
        } else {
            /* A read starts and ends on a boundary. */
            const uint64_t end = part->offset + part->runs * part->run_bytes;
            size.read += part->offset % OS_DIRECT_ALIGNMENT + (-end % OS_DIRECT_ALIGNMENT);
        }
        size.stored = size_add(size.stored, size_mul(part->runs, part->run_bytes));
        size.read = size_add(size.read, size_mul(part->runs, read_per_run));
        size.slot = size_add(size.slot, extent_slot_bytes(part));
    }
    if (weight->layout != NULL) {
        /* Scales that blocks of rows share make a later piece up to a row larger than the first. */
        const uint64_t slack = size_round_up(weight->format.bytes, OS_DIRECT_ALIGNMENT);
        size.slot = size_add(size.slot, WINDOW_BYTES + slack);
    }
    return size;
}

static uint32_t rows_in_steps(const Weight *weight, uint64_t steps) {
    return (uint32_t)size_min(steps * WEIGHT_ROW_STEP, weight->rows);
}

uint32_t piece_rows(const Weight *weight, uint64_t slot_bytes) {
    const uint64_t all_steps = size_div_up(weight->rows, WEIGHT_ROW_STEP);
    uint64_t fitting = 1;
    for (uint64_t most = all_steps; fitting < most;) {
        const uint64_t middle = (fitting + most + 1) / 2;
        if (piece_measure(weight, 0, rows_in_steps(weight, middle)).slot <= slot_bytes) {
            fitting = middle;
        } else {
            most = middle - 1;
        }
    }
    return rows_in_steps(weight, size_div_up(all_steps, size_div_up(all_steps, fitting)));
}

void slot_range_add(SlotRange *range, const Weight *weight) {
    const PieceSize step = piece_measure(weight, 0, rows_in_steps(weight, 1));
    const uint64_t whole = piece_measure(weight, 0, weight->rows).slot;
    SlotRange needed = {size_max(step.slot, size_min(whole, SMALLEST_SLOT_BYTES)),
                        size_max(step.slot, size_min(whole, BEST_SLOT_BYTES))};
    if (step.has_gaps) {
        const uint64_t steps =
            size_div_up(weight->rows, (uint64_t)WEIGHT_ROW_STEP * MOST_PIECES_WITH_GAPS);
        needed = (SlotRange){piece_measure(weight, 0, rows_in_steps(weight, steps)).slot, whole};
    }
    range->least = size_max(range->least, needed.least);
    range->best = size_max(range->best, needed.best);
}

uint64_t ring_cost(Ring reader) {
    const uint64_t bytes = size_add(size_mul(reader.slots, reader.slot_bytes), OS_DIRECT_ALIGNMENT);
    return reader.slots == 0 ? 0 : ledger_cost(bytes);
}

Ring ring_choose(SlotRange range, uint64_t room) {
    if (range.best == 0) {
        return (Ring){0}; /* every matrix is on a device */
    }
    Ring reader = {(uint32_t)size_min(size_max(BEST_RING_BYTES / range.best, 3), RING_MAX_SLOTS),
                   range.best};
    /* A few reads in flight matter more than their size. */
    while (ring_cost(reader) > room && (reader.slots > 2 || reader.slot_bytes > range.least)) {
        if (reader.slots > LEAST_READS_IN_FLIGHT || reader.slot_bytes == range.least) {
            reader.slots--;
        } else {
            const uint64_t smaller = size_round_down(reader.slot_bytes / 2, OS_DIRECT_ALIGNMENT);
            reader.slot_bytes = size_max(smaller, range.least);
        }
    }
    return reader;
}
