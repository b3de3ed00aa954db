#include "weights/rows.h"

#include "base/size.h"
#include "os/file.h"

#define TASKS_PER_THREAD 2

snug_status rows_read_stored(const checkpoint *source, const weight *view, uint32_t first,
                             uint32_t count, uint8_t *staging, stored_rows *stored,
                             snug_error *error) {
    extent parts[WEIGHT_MAX_PARTS];
    const uint32_t part_count = weight_extents(view, first, count, parts);
    *stored = (stored_rows){.first = first, .count = count};
    uint8_t *out = view->layout != NULL ? staging + count * view->format.bytes : staging;
    for (uint32_t i = 0; i < part_count; i++) {
        const extent *part = &parts[i];
        stored->parts[i] = out;
        for (uint64_t run = 0; run < part->runs; run++, out += part->run_bytes) {
            TRY(file_read(source->files[part->file], part->offset + run * part->pitch, out,
                          part->run_bytes, error));
        }
    }
    return SNUG_OK;
}

snug_status rows_read(const checkpoint *source, const weight *view, uint32_t first, uint32_t count,
                      uint8_t *staging, snug_error *error) {
    stored_rows stored;
    TRY(rows_read_stored(source, view, first, count, staging, &stored, error));
    if (view->layout != NULL) {
        weight_repack(view, &stored, NULL, first, count, staging);
    }
    return SNUG_OK;
}

void rows_announce(const checkpoint *source, const weight *view, uint32_t row) {
    if (view->layout == NULL) {
        const tensor *values = view->parts[0];
        os_file_advise(source->files[values->file]->descriptor,
                       values->offset + row * view->format.bytes, view->format.bytes,
                       OS_ADVICE_NEEDED_SOON);
    }
}

typedef struct repack_job {
    const weight *view;
    const stored_rows *stored;
    const uint32_t *column_order;
    uint32_t first, count, task_rows;
    uint8_t *out;
} repack_job;

static void repack_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const repack_job *job = argument;
    const uint32_t done = task * job->task_rows;
    weight_repack(job->view, job->stored, job->column_order, job->first + done,
                  (uint32_t)size_min(job->task_rows, job->count - done),
                  job->out + done * job->view->format.bytes);
}

void rows_repack(pool *workers, const weight *view, const stored_rows *stored,
                 const uint32_t *column_order, uint32_t first, uint32_t count, uint8_t *out) {
    const uint64_t share = size_div_up(count, (uint64_t)pool_threads(workers) * TASKS_PER_THREAD);
    repack_job job = {view,  stored, column_order,
                      first, count,  (uint32_t)size_round_up(share, WEIGHT_ROW_STEP),
                      out};
    pool_run(workers, (uint32_t)size_div_up(count, job.task_rows), repack_task, &job);
}
