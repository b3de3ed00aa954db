#include "tools/convert/recoder.h"

#include "base/size.h"
#include "quant/quantize.h"

#include <math.h>
#include <string.h>

#define ROWS_A_TASK 4
/* Reordering keeps rows within a head, so a batch of two heads reads each about once. */
#define LEAST_REORDERED_ROWS 256
#define NO_ROW UINT32_MAX

/* ---- Dividing the space ---- */

/* Offsets into the space. */
typedef struct Division {
    uint64_t values, value_pitch; /* each thread has two rows of f32 */
    uint64_t column_groups, column_order;
    uint64_t stored, repacked, recoded;
    uint64_t end;
} Division;

static uint64_t reserve(Division *parts, uint64_t bytes) {
    const uint64_t start = parts->end;
    parts->end = size_add(start, size_round_up(bytes, 64));
    return start;
}

/* A range that starts inside a block of scales can touch one more of them than the first does. */
static uint64_t bound_stored_bytes(const Weight *weight, uint32_t rows) {
    Extent where[WEIGHT_MAX_PARTS];
    const uint32_t parts = weight_extents(weight, 0, rows, where);
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < parts; i++) {
        bytes = size_add(bytes, size_mul(size_mul(where[i].runs, where[i].run_bytes), i ? 2 : 1));
    }
    return bytes;
}

static Division divide(const Weight *weight, const RowFormat *target, uint32_t threads,
                       uint32_t rows) {
    const uint64_t columns = weight->format.columns;
    Division parts = {.value_pitch = size_round_up(2 * columns * sizeof(float), 64)};
    parts.values = reserve(&parts, threads * parts.value_pitch);
    if (weight->column_groups) {
        parts.column_groups = reserve(&parts, weight->column_groups->bytes);
        parts.column_order = reserve(&parts, columns * sizeof(uint32_t));
    }
    parts.stored = reserve(&parts, bound_stored_bytes(weight, rows));
    parts.repacked =
        weight->layout ? reserve(&parts, size_mul(rows, weight->format.bytes)) : parts.stored;
    parts.recoded = reserve(&parts, size_mul(rows, target->bytes));
    return parts;
}

static uint32_t least_rows(const ExportTensor *entry) {
    return (uint32_t)size_min(entry->order ? LEAST_REORDERED_ROWS : WEIGHT_ROW_STEP,
                              entry->source.rows);
}

uint64_t recoder_need(const ExportTensor *entry, const RowFormat *target, uint32_t threads) {
    return entry->values ? 0 : divide(&entry->source, target, threads, least_rows(entry)).end;
}

static uint32_t most_rows(const Recoder *recoder, const ExportTensor *entry,
                          const RowFormat *target) {
    const uint32_t threads = pool_threads(recoder->pool);
    uint32_t rows = least_rows(entry);
    while (rows < entry->source.rows) {
        const uint32_t more = (uint32_t)size_min((uint64_t)rows * 2, entry->source.rows);
        if (divide(&entry->source, target, threads, more).end > recoder->space_bytes) {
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
    uint8_t *space;
    Division parts;
    const uint32_t *column_order; /* or NULL */
    uint32_t first, count;        /* of the tensor's rows */
    StoredRows stored;            /* the source's rows that they come from */
    _Atomic uint32_t bad_row;
} Batch;

static uint32_t source_row(const ExportTensor *entry, uint32_t row) {
    return entry->order ? entry->order[row] : row;
}

/* Takes rows for as long as they, and the source's rows between them, are at most `capacity`. */
static void extend(Batch *job, uint32_t capacity) {
    const ExportTensor *entry = job->entry;
    uint64_t low = UINT64_MAX, high = 0;
    for (job->count = 0; job->count < size_min(capacity, entry->rows - job->first); job->count++) {
        const uint64_t row = source_row(entry, job->first + job->count);
        low = size_min(low, size_round_down(row, WEIGHT_ROW_STEP));
        high =
            size_max(high, size_min(size_round_up(row + 1, WEIGHT_ROW_STEP), entry->source.rows));
        if (high - low > capacity) {
            return;
        }
        job->stored.first = (uint32_t)low;
        job->stored.count = (uint32_t)(high - low);
    }
}

static snug_status fetch(const Checkpoint *checkpoint, Batch *job, snug_error *error) {
    Extent where[WEIGHT_MAX_PARTS];
    const uint32_t parts =
        weight_extents(&job->entry->source, job->stored.first, job->stored.count, where);
    uint8_t *next = job->space + job->parts.stored;
    for (uint32_t part = 0; part < parts; part++) {
        const Extent *runs = &where[part];
        const uint64_t joined = runs->run_bytes == runs->pitch ? runs->runs : 1;
        job->stored.parts[part] = next;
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
    const Batch *job = user;
    const Weight *weight = &job->entry->source;
    const uint32_t done = task * WEIGHT_ROW_STEP;
    weight_repack(weight, &job->stored, job->column_order, job->stored.first + done,
                  (uint32_t)size_min(WEIGHT_ROW_STEP, job->stored.count - done),
                  job->space + job->parts.repacked + done * weight->format.bytes);
}

static void scale_to_unit(float *values, uint32_t count) {
    double squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    const float scale = (float)(1 / fmax(sqrt(squares), 1e-12)); /* the floor is PyTorch's */
    for (uint32_t i = 0; i < count; i++) {
        values[i] *= scale;
    }
}

/* `values` has room for two rows, and the result is in one of them. */
static float *unpack_in_order(const Batch *job, const uint8_t *in, float *values) {
    const ExportTensor *entry = job->entry;
    const RowFormat *from = &entry->source.format;
    float *other = values + from->columns;
    row_unpack(from, in, job->column_order ? other : values);
    for (uint32_t i = 0; job->column_order && i < from->columns; i++) {
        values[job->column_order[i]] = other[i];
    }
    for (uint32_t i = 0; entry->column_order && i < entry->columns; i++) {
        other[i] = values[entry->column_order[i]];
    }
    return entry->column_order ? other : values;
}

static bool recode_row(const Batch *job, const uint8_t *in, float *values, uint8_t *out) {
    const ExportTensor *entry = job->entry;
    const bool is_mapped = entry->plus_one || entry->negative_exp;
    if (entry->source.format.type == job->target->type && !entry->column_order &&
        !entry->unit_rows && !is_mapped) {
        memcpy(out, in, job->target->bytes);
        return true;
    }
    float *row = unpack_in_order(job, in, values);
    for (uint32_t i = 0; is_mapped && i < entry->columns; i++) {
        row[i] = entry->plus_one ? row[i] + 1 : -expf(row[i]);
    }
    if (entry->unit_rows) {
        scale_to_unit(row, entry->columns);
    }
    return (job->target->type != TYPE_F16 || fits_f16(row, entry->columns)) &&
           row_quantize(job->target, row, out);
}

static void recode_rows(void *user, uint32_t task, uint32_t thread) {
    Batch *job = user;
    const Division *parts = &job->parts;
    float *values = (float *)(job->space + parts->values + thread * parts->value_pitch);
    const uint64_t end = size_min((uint64_t)(task + 1) * ROWS_A_TASK, job->count);
    for (uint32_t i = task * ROWS_A_TASK; i < end; i++) {
        const uint32_t row = source_row(job->entry, job->first + i);
        const uint64_t in = (row - job->stored.first) * job->entry->source.format.bytes;
        if (!recode_row(job, job->space + parts->repacked + in, values,
                        job->space + parts->recoded + i * job->target->bytes)) {
            job->bad_row = row;
        }
    }
}

static snug_status order_columns(const Recoder *recoder, Batch *job, snug_error *error) {
    const Weight *weight = &job->entry->source;
    const Tensor *groups = weight->column_groups;
    if (!groups) {
        return SNUG_OK;
    }
    uint8_t *bytes = job->space + job->parts.column_groups;
    uint32_t *order = (uint32_t *)(job->space + job->parts.column_order);
    bool reordered;
    TRY(file_read(recoder->checkpoint->files[groups->file], groups->offset, bytes, groups->bytes,
                  error));
    TRY(weight_order_columns(recoder->ledger, weight, bytes, order, &reordered, error));
    job->column_order = reordered ? order : NULL;
    return SNUG_OK;
}

snug_status recoder_run(const Recoder *recoder, const ExportTensor *entry, const RowFormat *target,
                        RecoderSink *sink, void *user, snug_error *error) {
    if (entry->values) {
        return sink(user, entry->values, target->bytes, error);
    }
    const Weight *weight = &entry->source;
    const uint32_t capacity = most_rows(recoder, entry, target);
    Batch job = {.entry = entry,
                 .target = target,
                 .space = recoder->space,
                 .parts = divide(weight, target, pool_threads(recoder->pool), capacity),
                 .bad_row = NO_ROW};
    TRY(order_columns(recoder, &job, error));
    for (; job.first < entry->rows; job.first += job.count) {
        extend(&job, capacity);
        TRY(fetch(recoder->checkpoint, &job, error));
        if (weight->layout) {
            pool_run(recoder->pool, (uint32_t)size_div_up(job.stored.count, WEIGHT_ROW_STEP),
                     repack_rows, &job);
        }
        pool_run(recoder->pool, (uint32_t)size_div_up(job.count, ROWS_A_TASK), recode_rows, &job);
        if (job.bad_row != NO_ROW) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "row %u of tensor %s has a value that is not finite or is too large for "
                        "%s; convert to BF16 or, if the checkpoint is damaged, download it again",
                        job.bad_row, weight->name, type_find(target->type)->name);
        }
        TRY(sink(user, job.space + job.parts.recoded, job.count * target->bytes, error));
    }
    return SNUG_OK;
}
