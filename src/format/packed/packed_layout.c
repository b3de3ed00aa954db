/* Where the rows of a packed weight are stored, and how they become rows of a grouped type. */
#include "format/packed/packed_layout.h"

#include "base/size.h"
#include "quant/grouped.h"

#include <assert.h>
#include <inttypes.h>

static uint64_t value_bytes(const Tensor *part) {
    return type_find(part->type)->block_bytes;
}

/* Whether the weight's rows run along the part's last axis rather than its first. */
static bool rows_run_across(Packing kind, uint32_t part) {
    return kind == PACKING_GPTQ_EARLY ? part == PART_CODES
                                      : kind != PACKING_COMPRESSED && kind != PACKING_FP8;
}

/* The first index on that axis that belongs to `row`, or with `round_up` the first after the rows
 * before it. */
static uint64_t index_of_row(const Weight *weight, uint32_t part, uint64_t row, bool round_up) {
    uint64_t divisor = part == PART_SCALES ? weight->detail[DETAIL_SCALE_ROWS] : 1;
    const bool rows_share_words =
        part == PART_ZEROS ? weight->parts[part]->type == TYPE_I32
                           : part == PART_CODES && weight->detail[DETAIL_PACKING] == PACKING_AWQ;
    if (rows_share_words) {
        row *= grouped_layout_of(&weight->format).bits;
        divisor = 32;
    }
    return round_up ? size_div_up(row, divisor) : row / divisor;
}

/* The part's bytes for a range of rows, with one run for each line of the stored matrix. */
static Extent part_lines(const Weight *weight, uint32_t part, uint32_t first, uint32_t count) {
    const Tensor *stored = weight->parts[part];
    const uint64_t width = value_bytes(stored);
    const uint64_t begin = index_of_row(weight, part, first, false);
    const uint64_t length = index_of_row(weight, part, (uint64_t)first + count, true) - begin;
    const uint64_t pitch = stored->rank == 2 ? stored->shape[1] * width : width;
    if (rows_run_across(weight->detail[DETAIL_PACKING], part)) {
        return (Extent){stored->file, stored->offset + begin * width, length * width,
                        stored->rank > 0 ? stored->shape[0] : 1, pitch};
    }
    return (Extent){stored->file, stored->offset + begin * pitch, pitch, length, pitch};
}

static uint32_t packed_extents(const Weight *weight, uint32_t first, uint32_t count,
                               Extent out[WEIGHT_MAX_PARTS]) {
    uint32_t part = 0;
    for (; part < WEIGHT_MAX_PARTS && weight->parts[part]; part++) {
        Extent lines = part_lines(weight, part, first, count);
        if (lines.run_bytes == lines.pitch) {
            lines.run_bytes = lines.pitch = lines.runs * lines.pitch;
            lines.runs = 1;
        }
        out[part] = lines;
    }
    return part;
}

/* A part in memory, from the first row to be repacked. */
typedef struct PartView {
    const uint8_t *start; /* NULL if the weight has no such part */
    uint64_t pitch, width;
    WeightType type;
} PartView;

static PartView view_part(const Weight *weight, const StoredRows *stored, uint32_t part,
                          uint32_t first) {
    if (!weight->parts[part]) {
        return (PartView){0};
    }
    const uint64_t pitch = part_lines(weight, part, stored->first, stored->count).run_bytes;
    const uint64_t width = value_bytes(weight->parts[part]);
    const uint64_t skipped =
        index_of_row(weight, part, first, false) - index_of_row(weight, part, stored->first, false);
    const uint64_t step = rows_run_across(weight->detail[DETAIL_PACKING], part) ? width : pitch;
    return (PartView){stored->parts[part] + skipped * step, pitch, width,
                      weight->parts[part]->type};
}

static inline float read_float(WeightType type, const uint8_t *bytes) {
    if (type == TYPE_F16) {
        return load_f16(bytes);
    }
    return type == TYPE_BF16 ? bf16_to_float(load_u16(bytes)) : load_f32(bytes);
}

static inline float float_at(const PartView *part, size_t line, size_t index) {
    return read_float(part->type, part->start + line * part->pitch + index * part->width);
}

/* One group of up to 32 rows. */
typedef struct GroupStep {
    float scales[WEIGHT_ROW_STEP];
    uint8_t zeros[WEIGHT_ROW_STEP];
} GroupStep;

/* `words` holds the zeros of 32 rows. */
static inline void split_zeros(Packing kind, uint32_t bits, uint32_t words[8], uint8_t *zeros) {
    const uint32_t mask = (1U << bits) - 1;
    /* Writers take one from each field of a whole word, borrowing across fields, except at three
     * bits, where fields straddle words. */
    const bool adds_to_words = kind == PACKING_GPTQ && bits != 3;
    const uint32_t adds_to_fields = kind == PACKING_GPTQ && bits == 3;
    for (uint32_t i = 0; adds_to_words && i < bits; i++) {
        words[i] += UINT32_MAX / mask;
    }
    if (bits == 4) {
        for (uint32_t word = 0; word < 4; word++) {
#pragma GCC unroll 8
            for (uint32_t i = 0; i < 8; i++) {
                zeros[8 * word + i] =
                    words[word] >> 4 * (kind == PACKING_AWQ ? awq_nibble(i) : i) & 15;
            }
        }
        return;
    }
    for (uint32_t row = 0; row < WEIGHT_ROW_STEP; row++) {
        zeros[row] =
            (uint8_t)((bit_field_at((const uint8_t *)words, row, bits) + adds_to_fields) & mask);
    }
}

/* Repacking the scales and zeros of up to 32 rows. */
typedef struct GroupJob {
    Packing kind;
    GroupedLayout layout;
    PartView scales, zeros;
    uint32_t rows;
    uint32_t scale_rows, rows_into_scale;
} GroupJob;

static void read_step_across(const GroupJob *job, size_t group, GroupStep *step) {
    const uint8_t *scales = job->scales.start + group * job->scales.pitch;
    if (job->scales.type == TYPE_F16 && job->rows == WEIGHT_ROW_STEP) {
        const RowFormat format = {.type = TYPE_F16, .columns = WEIGHT_ROW_STEP};
        row_unpack(&format, scales, step->scales);
    } else {
        for (size_t row = 0; row < job->rows; row++) {
            step->scales[row] = float_at(&job->scales, group, row);
        }
    }
    const uint8_t *zeros = job->zeros.start + group * job->zeros.pitch;
    uint32_t words[8] = {0};
    for (size_t i = 0; 32 * i < (size_t)job->rows * job->layout.bits; i++) {
        words[i] = load_u32(zeros + 4 * i);
    }
    split_zeros(job->kind, job->layout.bits, words, step->zeros);
}

static void read_step_down(const GroupJob *job, size_t group, GroupStep *step) {
    const uint32_t bits = job->layout.bits;
    for (size_t row = 0, line = 0, into = job->rows_into_scale; row < job->rows; row++) {
        step->scales[row] = float_at(&job->scales, line, group);
        if (++into == job->scale_rows) {
            into = 0;
            line++;
        }
    }
    /* Signed values are stored plus half their range, which is then the zero of a symmetric grid.
     */
    memset(step->zeros, 1 << (bits - 1), sizeof step->zeros);
    if (job->zeros.type == TYPE_I32) {
        uint32_t words[8] = {0};
        for (size_t i = 0; 32 * i < (size_t)job->rows * bits; i++) {
            words[i] = load_u32(job->zeros.start + i * job->zeros.pitch + 4 * group);
        }
        split_zeros(job->kind, bits, words, step->zeros);
    } else if (job->zeros.type == TYPE_I8) {
        for (size_t row = 0; row < job->rows; row++) {
            step->zeros[row] += job->zeros.start[row * job->zeros.pitch + group];
        }
    }
}

static void write_step(const GroupJob *job, const GroupStep *step, uint8_t *out, uint64_t pitch) {
    const size_t rows = job->rows;
    if (job->layout.record_bytes == WIDE_RECORD_BYTES) {
        for (size_t row = 0; row < rows; row++) {
            const float offset = job->kind == PACKING_GPTQ_EARLY
                                     ? float_at(&job->zeros, row, 0)
                                     : step->scales[row] * (float)step->zeros[row];
            const GroupLine line = {step->scales[row], -offset};
            memcpy(out + row * pitch, &line, sizeof line);
        }
        return;
    }
    const uint32_t zero_mask = job->kind == PACKING_FP8 ? 0 : GROUP_ZERO_MASK;
    for (size_t row = 0; row < rows; row++) {
        store_u32(out + row * pitch,
                  float_to_bits(step->scales[row]) | (step->zeros[row] & zero_mask));
    }
}

static void move_groups(const Weight *weight, const StoredRows *stored, uint32_t first,
                        uint32_t rows, uint8_t *out) {
    const GroupJob job = {.kind = weight->detail[DETAIL_PACKING],
                          .layout = grouped_layout_of(&weight->format),
                          .scales = view_part(weight, stored, PART_SCALES, first),
                          .zeros = view_part(weight, stored, PART_ZEROS, first),
                          .rows = rows,
                          .scale_rows = weight->detail[DETAIL_SCALE_ROWS],
                          .rows_into_scale = first % weight->detail[DETAIL_SCALE_ROWS]};
    const bool across = rows_run_across(job.kind, PART_SCALES);
    assert(job.scales.start && (job.zeros.start || !across)); /* binding requires them */
    GroupStep step = {0};
    for (size_t group = 0; group < job.layout.groups; group++) {
        if (across) {
            read_step_across(&job, group, &step);
        } else {
            read_step_down(&job, group, &step);
        }
        write_step(&job, &step, out + group * job.layout.record_bytes, weight->format.bytes);
    }
}

static void packed_repack(const Weight *weight, const StoredRows *stored,
                          const uint32_t *column_order, uint32_t first, uint32_t count, void *out) {
    const GroupedLayout layout = grouped_layout_of(&weight->format);
    const uint64_t pitch = weight->format.bytes;
    uint8_t *rows = out;
    const PartView part = view_part(weight, stored, PART_CODES, first);
    const StoredCodes codes = {weight->detail[DETAIL_PACKING], layout.bits, weight->format.columns,
                               part.start, part.pitch};
    packed_move_codes(&codes, column_order, count, rows + layout.codes_offset, pitch);
    const uint64_t used =
        layout.codes_offset + 4 * size_div_up((uint64_t)codes.columns * codes.bits, 32);
    for (size_t row = 0; used < pitch && row < count; row++) {
        memset(rows + row * pitch + used, 0, pitch - used);
    }
    for (uint32_t row = 0; row < count; row += WEIGHT_ROW_STEP) {
        move_groups(weight, stored, first + row, (uint32_t)size_min(WEIGHT_ROW_STEP, count - row),
                    rows + row * pitch);
    }
}

const struct WeightLayout packed_layout = {packed_extents, packed_repack};

static int64_t group_of_column(const Tensor *tensor, const uint8_t *bytes, size_t column) {
    if (tensor->type == TYPE_I32) {
        return (int32_t)load_u32(bytes + 4 * column);
    }
    int64_t group;
    memcpy(&group, bytes + 8 * column, sizeof group);
    return group;
}

/* compressed-tensors fills the tensor with −1 until the columns have been given an order. */
static bool order_is_unset(const Weight *weight, const void *column_groups) {
    for (size_t column = 0; column < weight->format.columns; column++) {
        if (group_of_column(weight->column_groups, column_groups, column) != -1) {
            return false;
        }
    }
    return weight->detail[DETAIL_PACKING] == PACKING_COMPRESSED;
}

/* A counting sort whose counts are known: `filled` says how many columns each group has so far. */
static snug_status sort_columns(const Weight *weight, const void *column_groups, uint32_t *filled,
                                uint32_t *order, bool *reordered, snug_error *error) {
    const RowFormat *format = &weight->format;
    const uint32_t groups = grouped_layout_of(format).groups;
    for (uint32_t column = 0; column < format->columns; column++) {
        const int64_t group = group_of_column(weight->column_groups, column_groups, column);
        if (group < 0 || group >= groups) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "tensor %s puts column %u in group %" PRId64
                        ", but the groups are 0 to %u; the file is damaged",
                        weight->column_groups->name, column, group, groups - 1);
        }
        const uint64_t place = (uint64_t)group * format->group + filled[group];
        if (filled[group] == format->group || place >= format->columns) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "tensor %s puts more than %u columns in group %" PRId64
                        ", and groups of uneven size are not supported; check that group_size "
                        "is %u",
                        weight->column_groups->name, filled[group], group, format->group);
        }
        filled[group]++;
        order[place] = column;
        *reordered |= place != column;
    }
    return SNUG_OK;
}

snug_status weight_order_columns(Ledger *ledger, const Weight *weight, const void *column_groups,
                                 uint32_t *order, bool *reordered, snug_error *error) {
    *reordered = false;
    if (order_is_unset(weight, column_groups)) {
        return SNUG_OK;
    }
    uint32_t *filled =
        ledger_alloc(ledger, sizeof *filled * grouped_layout_of(&weight->format).groups);
    if (!filled) {
        return FAIL_MEMORY(ledger, "the order of a weight's columns", error);
    }
    const snug_status status = sort_columns(weight, column_groups, filled, order, reordered, error);
    ledger_free(filled);
    return status;
}
