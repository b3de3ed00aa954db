#include "plan/host/homes.h"

#include "plan/host/pieces.h"
#include "plan/sizes.h"

void homes_keep_all(const Graph *graph, Ring reader, Placement *placements) {
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op->kind == OP_MATMUL) {
            const Weight *weight = &graph->matrices[op->matmul.matrix];
            const bool by_columns = is_held_by_columns(graph, op);
            const bool mapped = weight->layout == NULL && !by_columns;
            placements[op->matmul.matrix] =
                (Placement){mapped, by_columns, weight->rows,
                            mapped ? weight->rows : piece_rows(weight, reader.slot_bytes)};
        }
    }
}

/* Makes more whole pieces resident, for at most `room` bytes. Returns the bytes that they take. */
static uint64_t keep_pieces(const Weight *weight, uint64_t room, Placement *placement) {
    const uint64_t before = owned_row_bytes(weight, placement->resident_rows);
    if (owned_row_bytes(weight, weight->rows) - before <= room) {
        placement->resident_rows = weight->rows;
    } else {
        const uint64_t rows = size_round_down(before + room, 64) / weight->format.bytes;
        placement->resident_rows = (uint32_t)size_round_down(rows, placement->piece_rows);
    }
    return owned_row_bytes(weight, placement->resident_rows) - before;
}

uint64_t homes_keep_share(const Graph *graph, Ring reader, uint64_t room, Placement *placements) {
    const Op *const end = graph->ops + graph->op_count;
    double total = 0;
    for (const Op *op = graph->ops; op < end; op++) {
        if (op->kind == OP_MATMUL) {
            const Weight *weight = &graph->matrices[op->matmul.matrix];
            placements[op->matmul.matrix] =
                (Placement){.by_columns = is_held_by_columns(graph, op),
                            .piece_rows = piece_rows(weight, reader.slot_bytes)};
            total += (double)owned_row_bytes(weight, weight->rows);
        }
    }
    /* The first sweep keeps pace with the share; the second spends what rounding left over. */
    uint64_t kept = 0;
    double passed = 0;
    for (int sweep = 0; sweep < 2; sweep++) {
        for (const Op *op = graph->ops; op < end; op++) {
            if (op->kind == OP_MATMUL) {
                const Weight *weight = &graph->matrices[op->matmul.matrix];
                passed += (double)owned_row_bytes(weight, weight->rows);
                const uint64_t due =
                    passed < total ? (uint64_t)(passed / total * (double)room) : room;
                kept += keep_pieces(weight, size_sub(size_min(due, room), kept),
                                    &placements[op->matmul.matrix]);
            }
        }
    }
    return kept;
}

uint64_t homes_streamed_bytes(const Graph *graph, const Placement *placements) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        const Weight *weight = &graph->matrices[i];
        if (placements[i].piece_rows == 0 || placements[i].resident_rows == weight->rows) {
            continue;
        }
        const uint32_t rows = weight->rows - placements[i].resident_rows;
        const uint32_t last_rows = rows % placements[i].piece_rows;
        const uint64_t whole = piece_measure(weight, 0, placements[i].piece_rows).read;
        bytes = size_add(bytes, size_mul(rows / placements[i].piece_rows, whole));
        if (last_rows != 0) {
            bytes =
                size_add(bytes, piece_measure(weight, weight->rows - last_rows, last_rows).read);
        }
    }
    return bytes;
}
