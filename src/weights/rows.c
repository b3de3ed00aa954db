#include "weights/rows.h"

#include "plan/plan.h"
#include "quant/half.h"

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
    Repack repack = {weight, stored, column_order,
                     first,  count,  (uint32_t)size_round_up(share, WEIGHT_ROW_STEP),
                     out};
    pool_run(pool, (uint32_t)size_div_up(count, repack.task_rows), repack_task, &repack);
}

snug_status rows_load(const Checkpoint *checkpoint, Pool *pool, const Weight *weight,
                      const uint32_t *column_order, uint32_t first, uint32_t count,
                      uint8_t *staging, snug_error *error) {
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t extent_count = weight_extents(weight, first, count, extents);
    StoredRows stored = {.first = first, .count = count};
    /* Rows that need repacking are read to behind the room that their repacked form will take. */
    uint8_t *out = weight->layout != NULL ? staging + count * weight->format.bytes : staging;
    for (uint32_t i = 0; i < extent_count; i++) {
        const Extent *extent = &extents[i];
        stored.parts[i] = out;
        for (uint64_t run = 0; run < extent->runs; run++, out += extent->run_bytes) {
            TRY(file_read(checkpoint->files[extent->file], extent->offset + run * extent->pitch,
                          out, extent->run_bytes, error));
        }
    }
    if (weight->layout != NULL) {
        rows_repack(pool, weight, &stored, column_order, first, count, staging);
    }
    return SNUG_OK;
}

/* ---- Hot neurons ---- */

static snug_status read_hot_row(const HotNeurons *layer, const Weight *weight, uint32_t index,
                                uint64_t skip, uint64_t bytes, uint8_t *out, snug_error *error) {
    const uint64_t row = weight_offset(weight) + hot_neuron_id(layer, index) * weight->format.bytes;
    return file_read(layer->checkpoint->files[weight->parts[0]->file], row + skip, out, bytes,
                     error);
}

snug_status rows_gather_hot(const HotNeurons *layer, size_t matrix, uint32_t first, uint32_t count,
                            uint8_t *out, snug_error *error) {
    const Weight *weight = &layer->neurons->matrices[matrix];
    for (uint32_t i = 0; i < count; i++) {
        TRY(read_hot_row(layer, weight, first + i, 0, weight->format.bytes,
                         out + i * weight->format.bytes, error));
    }
    return SNUG_OK;
}

typedef struct Transpose {
    const HotNeurons *layer;
    WeightType type;
    uint32_t first, count;
    uint8_t *out;
    atomic_bool failed;
    snug_error cause; /* the error of the first task that failed */
} Transpose;

static snug_status transpose_block(const Transpose *transpose, uint32_t first, uint32_t end,
                                   snug_error *error) {
    const Weight *weight = &transpose->layer->neurons->matrices[NEURON_DOWN];
    RowFormat before, part;
    (void)row_format_make(weight->format.type, transpose->first, 0, &before);
    (void)row_format_make(weight->format.type, transpose->count, 0, &part);
    float values[NEURON_BLOCK][TRANSPOSED_OUTPUTS];
    for (uint32_t i = first; i < end; i++) {
        uint8_t stored[TRANSPOSED_OUTPUTS * sizeof(double)];
        TRY(read_hot_row(transpose->layer, weight, i, transpose->first > 0 ? before.bytes : 0,
                         part.bytes, stored, error));
        row_unpack(&part, stored, values[i - first]);
    }
    for (uint64_t row = 0; row < transpose->count; row++) {
        for (uint64_t i = first; i < end; i++) {
            const uint64_t index = row * transpose->layer->hot + i;
            if (transpose->type == TYPE_F16) {
                store_f16(transpose->out + index * sizeof(uint16_t), values[i - first][row]);
            } else {
                memcpy(transpose->out + index * sizeof(float), &values[i - first][row],
                       sizeof(float));
            }
        }
    }
    return SNUG_OK;
}

static void transpose_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    Transpose *transpose = argument;
    const uint32_t first = task * NEURON_BLOCK;
    snug_error cause;
    if (transpose_block(transpose, first,
                        (uint32_t)size_min(first + NEURON_BLOCK, transpose->layer->hot),
                        &cause) != SNUG_OK &&
        !atomic_exchange(&transpose->failed, true)) {
        transpose->cause = cause;
    }
}

snug_status rows_transpose_hot(const HotNeurons *layer, WeightType type, uint32_t first,
                               uint32_t count, uint8_t *out, snug_error *error) {
    Transpose transpose = {.layer = layer, .type = type, .first = first, .count = count};
    transpose.out = out;
    pool_run(layer->pool, (uint32_t)size_div_up(layer->hot, NEURON_BLOCK), transpose_task,
             &transpose);
    return atomic_load(&transpose.failed)
               ? FAIL(error, transpose.cause.status, "%s", transpose.cause.message)
               : SNUG_OK;
}
