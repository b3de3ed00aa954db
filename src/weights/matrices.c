/* The pinning policy: the first rows of each dense matrix stay resident, and the other rows are
 * streamed through a ring on every pass. */
#include "weights/store_parts.h"

#include "base/size.h"
#include "os/file.h"
#include "plan/sizes.h"
#include "weights/rows.h"

/* Resident rows are delivered between the streamed groups in multiples of this. */
#define INTERLEAVED_ROWS 256

/* ---- Resizing ---- */

static uint64_t planned_bytes(const WeightStore *store, uint32_t id) {
    return store->plan->placements[id].resident_rows * store->graph->matrices[id].format.bytes;
}

static RowBuffer *copy_scales(const WeightStore *store) {
    return &store->buffers[2 * (uint64_t)store->graph->matrix_count];
}

void matrices_shrink(WeightStore *store, bool was_shed) {
    if (!plan_has_copy(store->plan)) {
        row_buffer_shrink(copy_scales(store), 0);
    }
    for (uint32_t id = 0; id < store->graph->matrix_count; id++) {
        const Placement *placement = &store->plan->placements[id];
        ResidentMatrix *matrix = &store->matrices[id];
        /* A transposed matrix must be reloaded if its number of resident rows changes. */
        const bool changes_form =
            placement->by_columns && placement->resident_rows != matrix->loaded_rows;
        const bool is_lost = changes_form || (was_shed && !placement->mapped);
        matrix->loaded_rows =
            is_lost ? 0 : (uint32_t)size_min(matrix->loaded_rows, placement->resident_rows);
        row_buffer_evict(&store->buffers[id],
                         matrix->loaded_rows * store->graph->matrices[id].format.bytes);
        if (was_shed || placement->draft_rows != DRAFT_ROWS_COPIED) {
            matrix->is_copied = false;
            matrix->copy_samples = 0;
            matrix->copy_scales = NULL;
            row_buffer_shrink(weight_store_copy(store, (MatrixId)id), 0);
        }
    }
}

static snug_status grow_copy(WeightStore *store, snug_error *error) {
    const Graph *graph = store->graph;
    TRY(row_buffer_grow(copy_scales(store), store->ledger, copy_scale_bytes(graph), REGION_COPY,
                        error));
    float *scales = (float *)copy_scales(store)->data;
    for (uint32_t id = 0; id < graph->matrix_count; id++) {
        if (store->plan->placements[id].draft_rows == DRAFT_ROWS_COPIED) {
            TRY(row_buffer_grow(weight_store_copy(store, (MatrixId)id), store->ledger,
                                copy_bytes(&graph->matrices[id]), REGION_COPY, error));
            store->matrices[id].copy_scales = scales;
        }
        scales += graph->matrices[id].format.columns;
    }
    return SNUG_OK;
}

snug_status matrices_grow(WeightStore *store, snug_error *error) {
    for (uint32_t id = 0; id < store->graph->matrix_count; id++) {
        RowBuffer *buffer = &store->buffers[id];
        store->bytes_to_load += planned_bytes(store, id) - buffer->bytes;
        if (!store->plan->placements[id].mapped) {
            TRY(row_buffer_grow(buffer, store->ledger, planned_bytes(store, id), REGION_OWNED,
                                error));
        }
    }
    return plan_has_copy(store->plan) ? grow_copy(store, error) : SNUG_OK;
}

/* Copies or repacks the oldest row group of the ring into its matrix's buffer. */
static snug_status store_oldest_group(WeightStore *store, snug_error *error) {
    RingEntry *entry = ring_at(&store->stream, 0);
    TRY(ring_entry_wait(entry, error));
    const Weight *weight = entry->reads[0].weight;
    const StoredRows *stored = &entry->reads[0].rows;
    uint8_t *rows = store->buffers[entry->id].data;
    const Placement *placement = &store->plan->placements[entry->id];
    if (placement->by_columns) {
        cpu_store_column_major(store->pool, &weight->format, stored->parts[0], stored->first,
                               stored->count, placement->resident_rows, rows);
    } else {
        rows_repack(store->pool, weight, stored, store->matrices[entry->id].column_order,
                    stored->first, stored->count, rows + stored->first * weight->format.bytes);
    }
    ring_pop(&store->stream);
    return store_report_loaded(store, stored->count * weight->format.bytes, error);
}

/* Maps a matrix's planned rows, or starts to read those that its buffer lacks. */
static snug_status load_missing_rows(WeightStore *store, uint32_t id, snug_error *error) {
    const Placement *placement = &store->plan->placements[id];
    const Weight *weight = &store->graph->matrices[id];
    const uint64_t unmapped = planned_bytes(store, id) - store->buffers[id].bytes;
    if (placement->mapped && unmapped > 0) {
        FileRange range = plain_file_range(weight);
        range.bytes = planned_bytes(store, id);
        TRY(store_map_range(store, &store->buffers[id], range, error));
        return store_report_loaded(store, unmapped, error);
    }
    for (uint32_t row = store->matrices[id].loaded_rows; row < placement->resident_rows;) {
        if (!ring_has_room(&store->stream)) {
            TRY(store_oldest_group(store, error));
        }
        const uint64_t count = size_min(placement->rows_per_group, placement->resident_rows - row);
        row = ring_push_rows(&store->stream, id, weight, row, (uint32_t)count);
    }
    return SNUG_OK;
}

snug_status matrices_load(WeightStore *store, snug_error *error) {
    const bool streams = plan_streams_matrices(store->plan);
    if (streams || store->bytes_to_load > 0) {
        TRY(ring_open(&store->stream, &store->source, store->plan->memory.ring, streams, error));
    }
    for (uint32_t id = 0; id < store->graph->matrix_count; id++) {
        TRY(load_missing_rows(store, id, error));
        store->matrices[id].loaded_rows = store->plan->placements[id].resident_rows;
    }
    while (ring_pending(&store->stream) > 0) {
        TRY(store_oldest_group(store, error));
    }
    if (!streams) {
        ring_close(&store->stream);
    }
    return SNUG_OK;
}

/* ---- Passes ---- */

/* Fills the ring with the next streamed row groups. A closed ring has no room. */
static void read_ahead(WeightStore *store) {
    const Graph *graph = store->graph;
    ReadCursor *cursor = &store->read_ahead;
    while (ring_has_room(&store->stream)) {
        /* The next pass may want no logits, so reading stops short of its output ops. */
        if (cursor->op >= (cursor->in_next_pass ? graph->first_output_op : cursor->pass_op_count)) {
            if (cursor->in_next_pass) {
                return;
            }
            *cursor = (ReadCursor){.in_next_pass = true};
            continue;
        }
        if (op_matrix(&graph->ops[cursor->op]) != NO_ID) {
            const MatrixId id = op_matrix(&graph->ops[cursor->op]);
            const Placement *placement = &store->plan->placements[id];
            const uint32_t first = (uint32_t)size_max(cursor->row, placement->resident_rows);
            if (first < graph->matrices[id].rows) {
                cursor->row = ring_push_rows(&store->stream, (uint32_t)id, &graph->matrices[id],
                                             first, placement->rows_per_group);
                continue;
            }
        }
        cursor->op++;
        cursor->row = 0;
    }
}

void weight_store_begin_pass(WeightStore *store, uint32_t first_op, uint32_t op_count) {
    if (first_op > 0) {
        ring_abandon(&store->stream);
        store->read_ahead = (ReadCursor){.op = first_op};
    }
    store->read_ahead.in_next_pass = false;
    store->read_ahead.pass_op_count = op_count;
    read_ahead(store);
}

/* How many resident rows should be done before the scan takes its next streamed rows. Spreading
 * them between the streamed groups frees the ring's slots at an even pace. */
static uint32_t resident_rows_due(const Placement *placement, uint32_t rows,
                                  const MatrixScan *scan) {
    const uint32_t streamed = rows - placement->resident_rows;
    const uint32_t streamed_done = scan->done - scan->resident_done;
    if (placement->by_columns || streamed_done == streamed) {
        return placement->resident_rows;
    }
    const uint64_t groups = size_div_up(streamed, placement->rows_per_group);
    const uint64_t groups_done = streamed_done / placement->rows_per_group;
    return (uint32_t)size_round_down(placement->resident_rows * (groups_done + 1) / (groups + 1),
                                     INTERLEAVED_ROWS);
}

snug_status weight_store_acquire_rows(WeightStore *store, MatrixScan *scan, snug_error *error) {
    const Weight *weight = &store->graph->matrices[scan->matrix];
    const Placement *placement = &store->plan->placements[scan->matrix];
    const uint32_t due = resident_rows_due(placement, weight->rows, scan);
    scan->by_columns = placement->by_columns && due > scan->resident_done;
    if (due > scan->resident_done) {
        scan->first = scan->resident_done;
        scan->count = due - scan->first;
        scan->rows = store->buffers[scan->matrix].data + scan->first * weight->format.bytes;
        return SNUG_OK;
    }
    RingEntry *entry = ring_at(&store->stream, 0);
    TRY(ring_entry_wait(entry, error));
    const StoredRows *stored = &entry->reads[0].rows;
    scan->first = placement->resident_rows + scan->done - scan->resident_done;
    scan->count = stored->first + stored->count - scan->first;
    scan->rows = stored->parts[0];
    if (weight->layout != NULL) {
        /* A group whose repacked rows exceed the staging buffer is delivered in several parts. */
        const uint64_t fitting = store->plan->memory.regions[REGION_STAGING] / weight->format.bytes;
        if (fitting < scan->count) {
            scan->count = (uint32_t)size_round_down(fitting, WEIGHT_ROW_STEP);
        }
        rows_repack(store->pool, weight, stored, store->matrices[scan->matrix].column_order,
                    scan->first, scan->count, store->staging);
        scan->rows = store->staging;
    }
    return SNUG_OK;
}

void weight_store_release_rows(WeightStore *store, MatrixScan *scan) {
    scan->done += scan->count;
    if (scan->first < store->matrices[scan->matrix].loaded_rows) {
        scan->resident_done += scan->count;
        return;
    }
    const StoredRows *stored = &ring_at(&store->stream, 0)->reads[0].rows;
    if (scan->first + scan->count == stored->first + stored->count) {
        ring_pop(&store->stream);
        read_ahead(store);
    }
}

bool weight_store_has_copy(const WeightStore *store) {
    if (store->plan == NULL || !plan_has_copy(store->plan) || weight_store_was_shed(store)) {
        return false;
    }
    for (uint32_t id = 0; id < store->graph->matrix_count; id++) {
        if (store->plan->placements[id].draft_rows == DRAFT_ROWS_COPIED &&
            !store->matrices[id].is_copied) {
            return false;
        }
    }
    return true;
}

void weight_store_prefetch_row(const WeightStore *store, MatrixId table, uint32_t row) {
    const Weight *weight = &store->graph->matrices[table];
    if (row >= store->matrices[table].loaded_rows) {
        os_file_advise(store->checkpoint->files[weight->parts[0]->file]->handle,
                       weight_offset(weight) + row * weight->format.bytes, weight->format.bytes,
                       OS_ADVICE_NEEDED_SOON);
    }
}

snug_status weight_store_acquire_row(const WeightStore *store, MatrixId table, uint32_t row,
                                     const uint8_t **data, snug_error *error) {
    const Weight *weight = &store->graph->matrices[table];
    if (row < store->matrices[table].loaded_rows) {
        *data = store->buffers[table].data + row * weight->format.bytes;
        return SNUG_OK;
    }
    *data = store->staging;
    return rows_load(store->checkpoint, store->pool, weight, NULL, row, 1, store->staging, error);
}
