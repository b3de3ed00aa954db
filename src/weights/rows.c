#include "weights/rows.h"

#include "base/size.h"
#include "os/file.h"

#define TASKS_PER_THREAD 2

snug_status rows_read_stored(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                             uint32_t count, uint8_t *staging, StoredRows *stored,
                             snug_error *error) {
    Extent parts[WEIGHT_MAX_PARTS];
    const uint32_t part_count = weight_extents(weight, first, count, parts);
    *stored = (StoredRows){.first = first, .count = count};
    uint8_t *out = weight->layout != NULL ? staging + count * weight->format.bytes : staging;
    for (uint32_t i = 0; i < part_count; i++) {
        const Extent *part = &parts[i];
        stored->parts[i] = out;
        for (uint64_t run = 0; run < part->runs; run++, out += part->run_bytes) {
            TRY(file_read(checkpoint->files[part->file], part->offset + run * part->pitch, out,
                          part->run_bytes, error));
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
        const Tensor *values = weight->parts[0];
        os_file_advise(checkpoint->files[values->file]->descriptor,
                       values->offset + row * weight->format.bytes, weight->format.bytes,
                       OS_ADVICE_NEEDED_SOON);
    }
}

typedef struct RepackJob {
    const Weight *weight;
    const StoredRows *stored;
    const uint32_t *column_order;
    uint32_t first, count, task_rows;
    uint8_t *out;
} RepackJob;

static void repack_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const RepackJob *job = argument;
    const uint32_t done = task * job->task_rows;
    weight_repack(job->weight, job->stored, job->column_order, job->first + done,
                  (uint32_t)size_min(job->task_rows, job->count - done),
                  job->out + done * job->weight->format.bytes);
}

void rows_repack(Pool *pool, const Weight *weight, const StoredRows *stored,
                 const uint32_t *column_order, uint32_t first, uint32_t count, uint8_t *out) {
    const uint64_t share = size_div_up(count, (uint64_t)pool_threads(pool) * TASKS_PER_THREAD);
    RepackJob job = {weight, stored, column_order,
                     first,  count,  (uint32_t)size_round_up(share, WEIGHT_ROW_STEP),
                     out};
    pool_run(pool, (uint32_t)size_div_up(count, job.task_rows), repack_task, &job);
}
