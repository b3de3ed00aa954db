#include "tools/convert/row_converter.h"

#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "quant/types.h"
#include "weights/rows.h"

#include <math.h>
#include <string.h>

#define ROWS_PER_TASK 4
/* Reordered rows stay within their attention head, so this batch reads each row about once. */
#define MIN_REORDERED_ROWS 256
#define NO_ROW UINT32_MAX

/* A batch of one tensor's rows, with the regions of the scratch that it passes through. */
typedef struct Batch {
    const ExportTensor *entry;
    RowFormat target;
    uint8_t *values; /* two rows of f32 for each thread, `value_pitch` bytes apart */
    uint64_t value_pitch;
    uint8_t *column_groups;
    uint32_t *column_order; /* from rows_load_order, or NULL */
    uint8_t *raw, *repacked, *converted;
    uint32_t first, count; /* the batch's rows of the output tensor */
    StoredRows stored;     /* the rows of the source that the batch comes from */
    _Atomic uint32_t bad_row;
} Batch;

/* An upper bound on the stored size of any `rows` consecutive rows. Scales and zeros count twice,
 * since a range that starts inside a block of scales can touch one more block. */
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

/* Gives the batch regions for up to `rows` rows, and returns their total size. */
static uint64_t lay_out(Batch *batch, Bump scratch, uint32_t threads, uint32_t rows) {
    const Weight *weight = &batch->entry->source;
    const uint64_t columns = weight->format.columns;
    batch->value_pitch = size_round_up(2 * columns * sizeof(float), 64);
    batch->values = bump_alloc(&scratch, threads * batch->value_pitch);
    if (weight->column_groups) {
        batch->column_groups = bump_alloc(&scratch, weight->column_groups->bytes);
        batch->column_order = bump_alloc(&scratch, columns * sizeof(uint32_t));
    }
    batch->raw = bump_alloc(&scratch, bound_stored_bytes(weight, rows));
    batch->repacked =
        weight->layout ? bump_alloc(&scratch, size_mul(rows, weight->format.bytes)) : batch->raw;
    batch->converted = bump_alloc(&scratch, size_mul(rows, batch->target.bytes));
    return scratch.bytes;
}

static uint32_t min_batch_rows(const ExportTensor *entry) {
    return (uint32_t)size_min(entry->order ? MIN_REORDERED_ROWS : WEIGHT_ROW_STEP,
                              entry->source.rows);
}

uint64_t row_converter_min_scratch(const ExportTensor *entry, WeightType type, uint32_t threads) {
    Batch batch = {entry, .target = row_format_of(type, entry->columns)};
    return entry->values ? 0 : lay_out(&batch, (Bump){0}, threads, min_batch_rows(entry));
}

/* Lays the batch out for as many rows as the converter's scratch holds, and returns that number. */
static uint32_t lay_out_largest(const RowConverter *converter, Batch *batch) {
    const uint32_t threads = pool_threads(converter->pool), all_rows = batch->entry->source.rows;
    uint32_t rows = min_batch_rows(batch->entry);
    while (rows < all_rows) {
        const uint32_t more = (uint32_t)size_min((uint64_t)rows * 2, all_rows);
        if (lay_out(batch, (Bump){0}, threads, more) > converter->scratch_bytes) {
            break;
        }
        rows = more;
    }
    lay_out(batch, (Bump){.base = converter->scratch}, threads, rows);
    return rows;
}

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

static void scale_to_unit(float *values, uint32_t count) {
    double squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    const float scale = (float)(1 / fmax(sqrt(squares), 1e-12)); /* as PyTorch's normalize does */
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
    if (entry->source.format.type == batch->target.type && !entry->column_order &&
        !entry->unit_rows && !is_mapped) {
        memcpy(out, in, batch->target.bytes);
        return true;
    }
    float *row = unpack_in_order(batch, in, values);
    for (uint32_t i = 0; is_mapped && i < entry->columns; i++) {
        row[i] = entry->plus_one ? row[i] + 1 : -expf(row[i]);
    }
    if (entry->unit_rows) {
        scale_to_unit(row, entry->columns);
    }
    return (batch->target.type != TYPE_F16 || fits_f16(row, entry->columns)) &&
           row_quantize(&batch->target, row, out);
}

static void convert_rows(void *user, uint64_t first, uint64_t end, uint32_t thread) {
    Batch *batch = user;
    float *values = (float *)(batch->values + thread * batch->value_pitch);
    for (uint32_t i = (uint32_t)first; i < end; i++) {
        const uint32_t row = source_row(batch->entry, batch->first + i);
        const uint64_t in = (row - batch->stored.first) * batch->entry->source.format.bytes;
        if (!convert_row(batch, batch->repacked + in, values,
                         batch->converted + i * batch->target.bytes)) {
            batch->bad_row = row;
        }
    }
}

snug_status row_converter_run(const RowConverter *converter, const ExportTensor *entry,
                              WeightType type, RowSink *sink, void *user, snug_error *error) {
    Batch batch = {entry, row_format_of(type, entry->columns), .bad_row = NO_ROW};
    if (entry->values) {
        return sink(user, entry->values, batch.target.bytes, error);
    }
    const uint32_t capacity = lay_out_largest(converter, &batch);
    const Weight *source = &entry->source;
    if (source->column_groups) {
        TRY(rows_load_order(converter->ledger, converter->checkpoint, source, batch.column_groups,
                            &batch.column_order, error));
    }
    for (; batch.first < entry->rows; batch.first += batch.count) {
        select_rows(&batch, capacity);
        TRY(rows_read_stored(converter->checkpoint, source, &batch.stored, batch.raw, error));
        if (source->layout) {
            rows_repack(converter->pool, source, &batch.stored, batch.column_order,
                        batch.stored.first, batch.stored.count, batch.repacked);
        }
        cpu_run_ranges(converter->pool, batch.count, ROWS_PER_TASK, convert_rows, &batch);
        if (batch.bad_row != NO_ROW) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "row %u of tensor %s has a value that is not finite or is too large for "
                        "%s; convert to BF16 or, if the checkpoint is damaged, download it again",
                        batch.bad_row, source->name, type_find(type)->name);
        }
        TRY(sink(user, batch.converted, batch.count * batch.target.bytes, error));
    }
    return SNUG_OK;
}
