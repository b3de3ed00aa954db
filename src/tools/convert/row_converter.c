#include "tools/convert/row_converter.h"

#include "base/size.h"
#include "quant/quantize.h"

#include <math.h>
#include <string.h>

#define ROWS_PER_TASK 4
/* Rows are permuted only within a head, so a batch of two heads reads each row about once. */
#define MIN_REORDERED_ROWS 256
#define NO_ROW UINT32_MAX

/* ---- Laying out the scratch ---- */

/* The offset of each region within the scratch buffer. */
typedef struct ScratchRegions {
    uint64_t values, value_pitch; /* each thread has two rows of f32 */
    uint64_t column_groups, column_order;
    uint64_t stored, repacked, converted;
    uint64_t end;
} ScratchRegions;

static uint64_t reserve(ScratchRegions *regions, uint64_t bytes) {
    const uint64_t start = regions->end;
    regions->end = size_add(start, size_round_up(bytes, 64));
    return start;
}

/* Scales and zeros count twice, since a range of rows that starts inside a block of scales can
 * touch one more block than the first range does. */
static uint64_t bound_stored_bytes(const Weight *weight, uint32_t rows) {
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t extent_count = weight_extents(weight, 0, rows, extents);
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < extent_count; i++) {
        bytes =
            size_add(bytes, size_mul(size_mul(extents[i].runs, extents[i].run_bytes), i ? 2 : 1));
    }
    return bytes;
}

static ScratchRegions lay_out_scratch(const Weight *weight, const RowFormat *target,
                                      uint32_t threads, uint32_t rows) {
    const uint64_t columns = weight->format.columns;
    ScratchRegions regions = {.value_pitch = size_round_up(2 * columns * sizeof(float), 64)};
    regions.values = reserve(&regions, threads * regions.value_pitch);
    if (weight->column_groups) {
        regions.column_groups = reserve(&regions, weight->column_groups->bytes);
        regions.column_order = reserve(&regions, columns * sizeof(uint32_t));
    }
    regions.stored = reserve(&regions, bound_stored_bytes(weight, rows));
    regions.repacked =
        weight->layout ? reserve(&regions, size_mul(rows, weight->format.bytes)) : regions.stored;
    regions.converted = reserve(&regions, size_mul(rows, target->bytes));
    return regions;
}

static uint32_t min_batch_rows(const ExportTensor *entry) {
    return (uint32_t)size_min(entry->order ? MIN_REORDERED_ROWS : WEIGHT_ROW_STEP,
                              entry->source.rows);
}

uint64_t row_converter_min_scratch(const ExportTensor *entry, const RowFormat *target,
                                   uint32_t threads) {
    return entry->values
               ? 0
               : lay_out_scratch(&entry->source, target, threads, min_batch_rows(entry)).end;
}

static uint32_t max_batch_rows(const RowConverter *converter, const ExportTensor *entry,
                               const RowFormat *target) {
    const uint32_t threads = pool_threads(converter->pool);
    uint32_t rows = min_batch_rows(entry);
    while (rows < entry->source.rows) {
        const uint32_t more = (uint32_t)size_min((uint64_t)rows * 2, entry->source.rows);
        if (lay_out_scratch(&entry->source, target, threads, more).end > converter->scratch_bytes) {
            break;
        }
        rows = more;
    }
    return rows;
}

/* ---- One batch ---- */

typedef struct Batch {
    const ExportTensor *entry;
    const RowFormat *target;
    uint8_t *scratch;
    ScratchRegions regions;
    const uint32_t *column_order; /* from weight_order_columns, or NULL */
    uint32_t first, count;        /* the batch's rows of the output tensor */
    StoredRows stored;            /* the rows of the source that the batch comes from */
    _Atomic uint32_t bad_row;
} Batch;

static uint32_t source_row(const ExportTensor *entry, uint32_t row) {
    return entry->order ? entry->order[row] : row;
}

/* Grows the batch for as long as it, and the range of source rows that it spans, fit `capacity`. */
static void select_rows(Batch *batch, uint32_t capacity) {
    const ExportTensor *entry = batch->entry;
    uint64_t low = UINT64_MAX, high = 0;
    for (batch->count = 0; batch->count < size_min(capacity, entry->rows - batch->first);
         batch->count++) {
        const uint64_t row = source_row(entry, batch->first + batch->count);
        low = size_min(low, size_round_down(row, WEIGHT_ROW_STEP));
        high =
            size_max(high, size_min(size_round_up(row + 1, WEIGHT_ROW_STEP), entry->source.rows));
        if (high - low > capacity) {
            return;
        }
        batch->stored.first = (uint32_t)low;
        batch->stored.count = (uint32_t)(high - low);
    }
}

static snug_status read_source_rows(const Checkpoint *checkpoint, Batch *batch, snug_error *error) {
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t extent_count =
        weight_extents(&batch->entry->source, batch->stored.first, batch->stored.count, extents);
    uint8_t *next = batch->scratch + batch->regions.stored;
    for (uint32_t part = 0; part < extent_count; part++) {
        const Extent *runs = &extents[part];
        const uint64_t joined = runs->run_bytes == runs->pitch ? runs->runs : 1;
        batch->stored.parts[part] = next;
        for (uint64_t run = 0; run < runs->runs; run += joined) {
            TRY(file_read(checkpoint->files[runs->file], runs->offset + run * runs->pitch, next,
                          joined * runs->run_bytes, error));
            next += joined * runs->run_bytes;
        }
    }
    return SNUG_OK;
}

static void repack_rows(void *user, uint32_t task, uint32_t thread) {
    (void)thread;
    const Batch *batch = user;
    const Weight *weight = &batch->entry->source;
    const uint32_t done = task * WEIGHT_ROW_STEP;
    weight_repack(weight, &batch->stored, batch->column_order, batch->stored.first + done,
                  (uint32_t)size_min(WEIGHT_ROW_STEP, batch->stored.count - done),
                  batch->scratch + batch->regions.repacked + done * weight->format.bytes);
}

static void scale_to_unit(float *values, uint32_t count) {
    double squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    const float scale =
        (float)(1 / fmax(sqrt(squares), 1e-12)); /* PyTorch's normalize uses 1e-12 too */
    for (uint32_t i = 0; i < count; i++) {
        values[i] *= scale;
    }
}

/* Unpacks a row to f32 in the output's column order. `values` has room for two rows, and the result
 * points to one of them. */
static float *unpack_in_order(const Batch *batch, const uint8_t *in, float *values) {
    const ExportTensor *entry = batch->entry;
    const RowFormat *from = &entry->source.format;
    float *other = values + from->columns;
    row_unpack(from, in, batch->column_order ? other : values);
    for (uint32_t i = 0; batch->column_order && i < from->columns; i++) {
        values[batch->column_order[i]] = other[i];
    }
    for (uint32_t i = 0; entry->column_order && i < entry->columns; i++) {
        other[i] = values[entry->column_order[i]];
    }
    return entry->column_order ? other : values;
}

static bool convert_row(const Batch *batch, const uint8_t *in, float *values, uint8_t *out) {
    const ExportTensor *entry = batch->entry;
    const bool is_mapped = entry->plus_one || entry->negative_exp;
    if (entry->source.format.type == batch->target->type && !entry->column_order &&
        !entry->unit_rows && !is_mapped) {
        memcpy(out, in, batch->target->bytes);
        return true;
    }
    float *row = unpack_in_order(batch, in, values);
    for (uint32_t i = 0; is_mapped && i < entry->columns; i++) {
        row[i] = entry->plus_one ? row[i] + 1 : -expf(row[i]);
    }
    if (entry->unit_rows) {
        scale_to_unit(row, entry->columns);
    }
    return (batch->target->type != TYPE_F16 || fits_f16(row, entry->columns)) &&
           row_quantize(batch->target, row, out);
}

static void convert_rows(void *user, uint32_t task, uint32_t thread) {
    Batch *batch = user;
    const ScratchRegions *regions = &batch->regions;
    float *values = (float *)(batch->scratch + regions->values + thread * regions->value_pitch);
    const uint64_t end = size_min((uint64_t)(task + 1) * ROWS_PER_TASK, batch->count);
    for (uint32_t i = task * ROWS_PER_TASK; i < end; i++) {
        const uint32_t row = source_row(batch->entry, batch->first + i);
        const uint64_t in = (row - batch->stored.first) * batch->entry->source.format.bytes;
        if (!convert_row(batch, batch->scratch + regions->repacked + in, values,
                         batch->scratch + regions->converted + i * batch->target->bytes)) {
            batch->bad_row = row;
        }
    }
}

static snug_status order_columns(const RowConverter *converter, Batch *batch, snug_error *error) {
    const Weight *weight = &batch->entry->source;
    const Tensor *groups = weight->column_groups;
    if (!groups) {
        return SNUG_OK;
    }
    uint8_t *bytes = batch->scratch + batch->regions.column_groups;
    uint32_t *order = (uint32_t *)(batch->scratch + batch->regions.column_order);
    bool reordered;
    TRY(file_read(converter->checkpoint->files[groups->file], groups->offset, bytes, groups->bytes,
                  error));
    TRY(weight_order_columns(converter->ledger, weight, bytes, order, &reordered, error));
    batch->column_order = reordered ? order : NULL;
    return SNUG_OK;
}

snug_status row_converter_run(const RowConverter *converter, const ExportTensor *entry,
                              const RowFormat *target, RowSink *sink, void *user,
                              snug_error *error) {
    if (entry->values) {
        return sink(user, entry->values, target->bytes, error);
    }
    const Weight *weight = &entry->source;
    const uint32_t capacity = max_batch_rows(converter, entry, target);
    Batch batch = {.entry = entry,
                   .target = target,
                   .scratch = converter->scratch,
                   .regions =
                       lay_out_scratch(weight, target, pool_threads(converter->pool), capacity),
                   .bad_row = NO_ROW};
    TRY(order_columns(converter, &batch, error));
    for (; batch.first < entry->rows; batch.first += batch.count) {
        select_rows(&batch, capacity);
        TRY(read_source_rows(converter->checkpoint, &batch, error));
        if (weight->layout) {
            pool_run(converter->pool, (uint32_t)size_div_up(batch.stored.count, WEIGHT_ROW_STEP),
                     repack_rows, &batch);
        }
        pool_run(converter->pool, (uint32_t)size_div_up(batch.count, ROWS_PER_TASK), convert_rows,
                 &batch);
        if (batch.bad_row != NO_ROW) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "row %u of tensor %s has a value that is not finite or is too large for "
                        "%s; convert to BF16 or, if the checkpoint is damaged, download it again",
                        batch.bad_row, weight->name, type_find(target->type)->name);
        }
        TRY(sink(user, batch.scratch + batch.regions.converted, batch.count * target->bytes,
                 error));
    }
    return SNUG_OK;
}
