#include "weights/rows.h"

#include "base/size.h"

#define TASKS_PER_THREAD 2

typedef struct Repack {
    const Weight *weight;
    const StoredRows *stored;
    const uint32_t *column_order;
    uint32_t first, count, task_rows;
    uint8_t *out;
} Repack;

static void repack_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const Repack *repack = argument;
    const uint32_t done = task * repack->task_rows;
    weight_repack(repack->weight, repack->stored, repack->column_order, repack->first + done,
                  (uint32_t)size_min(repack->task_rows, repack->count - done),
                  repack->out + done * repack->weight->format.bytes);
}

void rows_repack(Pool *pool, const Weight *weight, const StoredRows *stored,
                 const uint32_t *column_order, uint32_t first, uint32_t count, uint8_t *out) {
    const uint64_t share = size_div_up(count, (uint64_t)pool_threads(pool) * TASKS_PER_THREAD);
    const uint32_t task_rows = (uint32_t)size_round_up(share, WEIGHT_ROW_STEP);
    Repack repack = {weight, stored, column_order, first, count, task_rows, out};
    pool_run(pool, (uint32_t)size_div_up(count, repack.task_rows), repack_task, &repack);
}

snug_status rows_read_stored(const Checkpoint *checkpoint, const Weight *weight, StoredRows *stored,
                             uint8_t *out, snug_error *error) {
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t extent_count = weight_extents(weight, stored->first, stored->count, extents);
    for (uint32_t i = 0; i < extent_count; i++) {
        const Extent *extent = &extents[i];
        const uint64_t runs_per_read = extent->run_bytes == extent->pitch ? extent->runs : 1;
        stored->parts[i] = out;
        for (uint64_t run = 0; run < extent->runs; run += runs_per_read) {
            TRY(file_read(checkpoint->files[extent->file], extent->offset + run * extent->pitch,
                          out, runs_per_read * extent->run_bytes, error));
            out += runs_per_read * extent->run_bytes;
        }
    }
    return SNUG_OK;
}

snug_status rows_load(const Checkpoint *checkpoint, Pool *pool, const Weight *weight,
                      const uint32_t *column_order, uint32_t first, uint32_t count,
                      uint8_t *staging, snug_error *error) {
    StoredRows stored = {.first = first, .count = count};
    /* Rows that need repacking are read in after the room that their repacked form will take. */
    uint8_t *out = weight->layout != NULL ? staging + count * weight->format.bytes : staging;
    TRY(rows_read_stored(checkpoint, weight, &stored, out, error));
    if (weight->layout != NULL) {
        rows_repack(pool, weight, &stored, column_order, first, count, staging);
    }
    return SNUG_OK;
}

snug_status rows_load_order(Ledger *ledger, const Checkpoint *checkpoint, const Weight *weight,
                            void *staging, uint32_t **order, snug_error *error) {
    const Tensor *groups = weight->column_groups;
    TRY(file_read(checkpoint->files[groups->file], groups->offset, staging, groups->bytes, error));
    bool reordered;
    TRY(weight_order_columns(ledger, weight, staging, *order, &reordered, error));
    *order = reordered ? *order : NULL;
    return SNUG_OK;
}
