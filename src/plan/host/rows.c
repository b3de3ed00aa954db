#include "plan/host/rows.h"

#include "os/file.h"
#include "plan/sizes.h"

#define SMALLEST_SLOT_BYTES (512 * KIB)
#define BEST_SLOT_BYTES (8 * MIB)
#define BEST_RING_BYTES (128 * MIB)
#define MIN_READS_IN_FLIGHT 4
/* A matrix stored by columns is scanned whole for each read of rows, so it gets few such reads. */
#define MAX_GROUPS_WITH_GAPS 4
#define CUTOFF_RESOLUTION (UINT32_C(1) << 16)

uint64_t extent_slot_bytes(const Extent *extent) {
    return size_add(size_round_up(size_mul(extent->runs, extent->run_bytes), OS_DIRECT_ALIGNMENT),
                    OS_DIRECT_ALIGNMENT);
}

RowGroupSize row_group_measure(const Weight *weight, uint32_t first, uint32_t count) {
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t extent_count = weight_extents(weight, first, count, extents);
    RowGroupSize size = {0};
    for (const Extent *extent = extents; extent < extents + extent_count; extent++) {
        uint64_t read_per_run = extent->run_bytes;
        if (extent_has_gaps(extent)) {
            const uint64_t gap = size_sub(extent->pitch, extent->run_bytes);
            read_per_run += gap < SKIPPED_GAP_BYTES ? gap : OS_DIRECT_ALIGNMENT;
            size.has_gaps = true;
        } else {
            /* A direct read starts and ends at an aligned offset. */
            const uint64_t end = extent->offset + extent->runs * extent->run_bytes;
            size.read += extent->offset % OS_DIRECT_ALIGNMENT + (-end % OS_DIRECT_ALIGNMENT);
        }
        size.stored = size_add(size.stored, size_mul(extent->runs, extent->run_bytes));
        size.read = size_add(size.read, size_mul(extent->runs, read_per_run));
        size.slot = size_add(size.slot, extent_slot_bytes(extent));
    }
    if (weight->layout != NULL) {
        /* Where rows share scales, a later group can be up to a row larger than the first. */
        const uint64_t slack = size_round_up(weight->format.bytes, OS_DIRECT_ALIGNMENT);
        size.slot = size_add(size.slot, WINDOW_BYTES + slack);
    }
    return size;
}

static uint32_t rows_in_steps(const Weight *weight, uint64_t steps) {
    return (uint32_t)size_min(steps * WEIGHT_ROW_STEP, weight->rows);
}

uint32_t rows_per_group(const Weight *weight, uint64_t slot_bytes) {
    const uint64_t all_steps = size_div_up(weight->rows, WEIGHT_ROW_STEP);
    uint64_t fitting = 1;
    for (uint64_t most = all_steps; fitting < most;) {
        const uint64_t middle = (fitting + most + 1) / 2;
        if (row_group_measure(weight, 0, rows_in_steps(weight, middle)).slot <= slot_bytes) {
            fitting = middle;
        } else {
            most = middle - 1;
        }
    }
    return rows_in_steps(weight, size_div_up(all_steps, size_div_up(all_steps, fitting)));
}

void slot_range_add(SlotRange *range, const Weight *weight) {
    const RowGroupSize step = row_group_measure(weight, 0, rows_in_steps(weight, 1));
    const uint64_t whole = row_group_measure(weight, 0, weight->rows).slot;
    SlotRange needed = {size_max(step.slot, size_min(whole, SMALLEST_SLOT_BYTES)),
                        size_max(step.slot, size_min(whole, BEST_SLOT_BYTES))};
    if (step.has_gaps) {
        const uint64_t steps =
            size_div_up(weight->rows, (uint64_t)WEIGHT_ROW_STEP * MAX_GROUPS_WITH_GAPS);
        needed =
            (SlotRange){row_group_measure(weight, 0, rows_in_steps(weight, steps)).slot, whole};
    }
    range->least = size_max(range->least, needed.least);
    range->best = size_max(range->best, needed.best);
}

uint64_t ring_cost(Ring ring) {
    return mapped_bytes(0, size_mul(ring.slots, ring.slot_bytes));
}

Ring ring_choose(SlotRange range, uint64_t room) {
    if (range.best == 0) {
        return (Ring){0}; /* every matrix is on a device */
    }
    Ring ring = {(uint32_t)size_min(size_max(BEST_RING_BYTES / range.best, 3), RING_MAX_SLOTS),
                 range.best};
    /* Having a few reads in flight matters more than the size of each. */
    while (ring_cost(ring) > room && (ring.slots > 2 || ring.slot_bytes > range.least)) {
        if (ring.slots > MIN_READS_IN_FLIGHT || ring.slot_bytes == range.least) {
            ring.slots--;
        } else {
            const uint64_t smaller = size_round_down(ring.slot_bytes / 2, OS_DIRECT_ALIGNMENT);
            ring.slot_bytes = size_max(smaller, range.least);
        }
    }
    return ring;
}

/* The placement of an op's matrix before any row is resident. */
static Placement placement_start(const Graph *graph, const Op *op, Ring ring) {
    const Weight *weight = &graph->matrices[op_matrix(op)];
    const bool by_columns = is_held_by_columns(graph, op);
    return (Placement){.mapped = weight->layout == NULL && !by_columns,
                       .by_columns = by_columns,
                       .rows_per_group = rows_per_group(weight, ring.slot_bytes)};
}

void matrices_keep_all(const Graph *graph, Ring ring, Placement *placements) {
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_matrix(op) != NO_ID) {
            Placement *placement = &placements[op_matrix(op)];
            *placement = placement_start(graph, op, ring);
            placement->resident_rows = graph->matrices[op_matrix(op)].rows;
            if (placement->mapped) {
                placement->rows_per_group = placement->resident_rows;
            }
        }
    }
}

/* Mapped rows start part of the way into their first page. */
uint64_t pinned_bytes(const Weight *weight, uint32_t rows) {
    const uint64_t offset = weight->layout == NULL ? weight_offset(weight) : 0;
    return rows == 0 ? 0 : mapped_bytes(offset, size_mul(rows, weight->format.bytes));
}

/* Makes as many more row groups resident as `room` bytes hold. Returns the bytes added. */
static uint64_t pin_groups(const Weight *weight, uint64_t room, Placement *placement) {
    const uint64_t before = pinned_bytes(weight, placement->resident_rows);
    uint32_t rows = weight->rows;
    while (pinned_bytes(weight, rows) - before > room) {
        rows = (uint32_t)size_round_down(rows - 1, placement->rows_per_group);
    }
    placement->resident_rows = rows;
    return pinned_bytes(weight, rows) - before;
}

/* Pins the row groups of a pass whose priority is below `cutoff`, and returns the bytes that they
 * take. Priorities are multiples of the golden ratio, modulo 1, so any cutoff pins an even share of
 * every stretch of the pass. A higher cutoff only adds rows, so a resize reads few rows again. */
static uint64_t pin_below(const Graph *graph, uint32_t cutoff, bool pins_head,
                          Placement *placements) {
    uint64_t bytes = 0;
    uint32_t priority = 0;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_matrix(op) != NO_ID) {
            const Weight *weight = &graph->matrices[op_matrix(op)];
            Placement *placement = &placements[op_matrix(op)];
            const bool drafts = placement->draft_rows == DRAFT_ROWS_SHARED ||
                                (pins_head && graph_op_drafts(graph, (uint32_t)(op - graph->ops)));
            uint64_t rows = drafts ? weight->rows : 0;
            for (uint64_t first = 0; first < weight->rows; first += placement->rows_per_group) {
                rows += priority < cutoff ? placement->rows_per_group : 0;
                priority += GOLDEN_RATIO_FRACTION;
            }
            placement->resident_rows = (uint32_t)size_min(rows, weight->rows);
            bytes = size_add(bytes, pinned_bytes(weight, placement->resident_rows));
        }
    }
    return bytes;
}

uint64_t matrices_keep_share(const Graph *graph, Ring ring, uint64_t room, Placement *placements) {
    const Op *const end = graph->ops + graph->op_count;
    for (const Op *op = graph->ops; op < end; op++) {
        if (op_matrix(op) != NO_ID) {
            Placement *placement = &placements[op_matrix(op)];
            const uint8_t draft_rows = placement->draft_rows;
            *placement = placement_start(graph, op, ring);
            placement->draft_rows = draft_rows;
        }
    }
    /* A drafting head runs many times for each pass, and only while it is resident. */
    const bool pins_head =
        graph_has_draft_head(graph) && pin_below(graph, 0, true, placements) <= room;
    uint32_t cutoff = 0;
    for (uint32_t bit = UINT32_C(1) << 31; bit >= CUTOFF_RESOLUTION; bit >>= 1) {
        cutoff |= pin_below(graph, cutoff | bit, pins_head, placements) <= room ? bit : 0;
    }
    /* The next row group by priority did not fit, but smaller ones may fit the room left. */
    uint64_t kept = pin_below(graph, cutoff, pins_head, placements);
    for (const Op *op = graph->ops; op < end; op++) {
        if (op_matrix(op) != NO_ID) {
            kept += pin_groups(&graph->matrices[op_matrix(op)], room - kept,
                               &placements[op_matrix(op)]);
        }
    }
    return kept;
}

uint64_t matrices_mapped_bytes(const Graph *graph, const Placement *placements) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        if (placements[i].mapped) {
            bytes += pinned_bytes(&graph->matrices[i], placements[i].resident_rows);
        }
    }
    return bytes;
}

uint64_t matrices_streamed_bytes(const Graph *graph, const Placement *placements) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        const Weight *weight = &graph->matrices[i];
        const uint32_t group = placements[i].rows_per_group;
        if (group == 0 || placements[i].resident_rows == weight->rows) {
            continue;
        }
        const uint32_t rows = weight->rows - placements[i].resident_rows, last = rows % group;
        const uint64_t whole = row_group_measure(weight, 0, group).read;
        const uint64_t rest = last ? row_group_measure(weight, weight->rows - last, last).read : 0;
        bytes = size_add(bytes, size_add(size_mul(rows / group, whole), rest));
    }
    return bytes;
}
