#include "weights/rows.h"

#include "base/size.h"
#include "os/file.h"

#define TASKS_PER_THREAD 2

snug_status rows_read_stored(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                             uint32_t count, uint8_t *staging, StoredRows *stored,
                             snug_error *error) {
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t extent_count = weight_extents(weight, first, count, extents);
    *stored = (StoredRows){.first = first, .count = count};
    uint8_t *out = weight->layout != NULL ? staging + count * weight->format.bytes : staging;
    for (uint32_t i = 0; i < extent_count; i++) {
        const Extent *extent = &extents[i];
        stored->parts[i] = out;
        for (uint64_t run = 0; run < extent->runs; run++, out += extent->run_bytes) {
            TRY(file_read(checkpoint->files[extent->file], extent->offset + run * extent->pitch,
                          out, extent->run_bytes, error));
        }
    }
    return SNUG_OK;
}

snug_status rows_read(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                      uint32_t count, uint8_t *staging, snug_error *error) {
    StoredRows stored;
    TRY(rows_read_stored(checkpoint, weight, first, count, staging, &stored, error));
    if (weight->layout != NULL) {
        weight_repack(weight, &stored, NULL, first, count, staging);
    }
    return SNUG_OK;
}

void rows_announce(const Checkpoint *checkpoint, const Weight *weight, uint32_t row) {
    if (weight->layout == NULL) {
        os_file_advise(checkpoint->files[weight->parts[0]->file]->handle,
                       weight_offset(weight) + row * weight->format.bytes, weight->format.bytes,
                       OS_ADVICE_NEEDED_SOON);
    }
}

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
    Repack repack = {weight, stored, column_order,
                     first,  count,  (uint32_t)size_round_up(share, WEIGHT_ROW_STEP),
                     out};
    pool_run(pool, (uint32_t)size_div_up(count, repack.task_rows), repack_task, &repack);
}
