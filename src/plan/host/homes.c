#include "plan/host/homes.h"

#include "plan/host/pieces.h"
#include "plan/sizes.h"

void homes_keep_all(const graph *model, ring reader, home *homes) {
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_MATMUL) {
            const weight *view = &model->matrices[step->matmul.matrix];
            const bool by_columns = is_held_by_columns(model, step);
            const bool mapped = view->layout == NULL && !by_columns;
            homes[step->matmul.matrix] =
                (home){mapped, by_columns, view->rows,
                       mapped ? view->rows : piece_rows(view, reader.slot_bytes)};
        }
    }
}

/* Makes more whole pieces resident, for at most `room` bytes. Returns the bytes that they take. */
static uint64_t keep_pieces(const weight *view, uint64_t room, home *place) {
    const uint64_t before = owned_row_bytes(view, place->resident_rows);
    if (owned_row_bytes(view, view->rows) - before <= room) {
        place->resident_rows = view->rows;
    } else {
        const uint64_t rows = size_round_down(before + room, 64) / view->format.bytes;
        place->resident_rows = (uint32_t)size_round_down(rows, place->piece_rows);
    }
    return owned_row_bytes(view, place->resident_rows) - before;
}

uint64_t homes_keep_share(const graph *model, ring reader, uint64_t room, home *homes) {
    const op *const end = model->ops + model->op_count;
    double total = 0;
    for (const op *step = model->ops; step < end; step++) {
        if (step->kind == OP_MATMUL) {
            const weight *view = &model->matrices[step->matmul.matrix];
            homes[step->matmul.matrix] = (home){.by_columns = is_held_by_columns(model, step),
                                                .piece_rows = piece_rows(view, reader.slot_bytes)};
            total += (double)owned_row_bytes(view, view->rows);
        }
    }
    /* The first sweep keeps pace with the share; the second spends what rounding left over. */
    uint64_t kept = 0;
    double passed = 0;
    for (int sweep = 0; sweep < 2; sweep++) {
        for (const op *step = model->ops; step < end; step++) {
            if (step->kind == OP_MATMUL) {
                const weight *view = &model->matrices[step->matmul.matrix];
                passed += (double)owned_row_bytes(view, view->rows);
                const uint64_t due =
                    passed < total ? (uint64_t)(passed / total * (double)room) : room;
                kept += keep_pieces(view, size_sub(size_min(due, room), kept),
                                    &homes[step->matmul.matrix]);
            }
        }
    }
    return kept;
}

uint64_t homes_streamed_bytes(const graph *model, const home *homes) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < model->matrix_count; i++) {
        const weight *view = &model->matrices[i];
        if (homes[i].piece_rows == 0 || homes[i].resident_rows == view->rows) {
            continue;
        }
        const uint32_t rows = view->rows - homes[i].resident_rows;
        const uint32_t last_rows = rows % homes[i].piece_rows;
        const uint64_t whole = piece_measure(view, 0, homes[i].piece_rows).read;
        bytes = size_add(bytes, size_mul(rows / homes[i].piece_rows, whole));
        if (last_rows != 0) {
            bytes = size_add(bytes, piece_measure(view, view->rows - last_rows, last_rows).read);
        }
    }
    return bytes;
}
