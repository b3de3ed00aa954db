/* Finds the stored rows of a packed weight, and repacks them as rows of a grouped type. */
#include "base/size.h"
#include "format/packed/packed.h"
#include "quant/grouped.h"

#include <assert.h>
#include <inttypes.h>

static uint64_t value_bytes(const Tensor *part) {
    return type_find(part->type)->block_bytes;
}

/* Whether the tensor `part` (a PART_ constant) has the weight's rows on its last axis. */
static bool rows_run_across(Packing kind, uint32_t part) {
    return kind == PACKING_GPTQ_EARLY ? part == PART_CODES
                                      : kind != PACKING_COMPRESSED && kind != PACKING_FP8;
}

/* Returns the index, along the part's axis of rows, of the element that holds `row`. With
 * `round_up`, returns the index just past the elements that hold earlier rows. */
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

/* Returns the file region of tensor `part` for a range of rows, as one run per stored line. */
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
        const Extent lines = part_lines(weight, part, first, count);
        out[part] = lines.run_bytes == lines.pitch
                        ? extent_contiguous(lines.file, lines.offset, lines.runs * lines.pitch)
                        : lines;
    }
    return part;
}

/* One of a packed weight's tensors in memory, starting at the first row to be repacked. */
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

static inline float float_at(const PartView *part, size_t line, size_t index) {
    const uint8_t *bytes = part->start + line * part->pitch + index * part->width;
    if (part->type == TYPE_F16) {
        return load_f16(bytes);
    }
    return part->type == TYPE_BF16 ? bf16_to_float(load_u16(bytes)) : load_f32(bytes);
}

/* The scales and zero points of one group of columns, for up to 32 rows. */
typedef struct GroupValues {
    float scales[WEIGHT_ROW_STEP];
    uint8_t zeros[WEIGHT_ROW_STEP];
} GroupValues;

/* Unpacks the zero points of 32 rows from `words`. */
static inline void unpack_zeros(Packing kind, uint32_t bits, uint32_t words[8], uint8_t *zeros) {
    const uint32_t mask = (1U << bits) - 1;
    /* GPTQ v1 subtracts one from all fields of a word at once, so a borrow crosses fields. At three
     * bits, where fields straddle words, it subtracts from each field alone. */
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

/* Where the scales and zero points of up to 32 rows lie in the stored tensors. */
typedef struct GroupSource {
    Packing kind;
    GroupedLayout layout;
    PartView scales, zeros;
    uint32_t rows;
    uint32_t scale_rows, rows_into_scale;
} GroupSource;

static void read_group_across(const GroupSource *source, size_t group, GroupValues *values) {
    const uint8_t *scales = source->scales.start + group * source->scales.pitch;
    if (source->scales.type == TYPE_F16 && source->rows == WEIGHT_ROW_STEP) {
        const RowFormat format = {.type = TYPE_F16, .columns = WEIGHT_ROW_STEP};
        row_unpack(&format, scales, values->scales);
    } else {
        for (size_t row = 0; row < source->rows; row++) {
            values->scales[row] = float_at(&source->scales, group, row);
        }
    }
    const uint8_t *zeros = source->zeros.start + group * source->zeros.pitch;
    uint32_t words[8] = {0};
    for (size_t i = 0; 32 * i < (size_t)source->rows * source->layout.bits; i++) {
        words[i] = load_u32(zeros + 4 * i);
    }
    unpack_zeros(source->kind, source->layout.bits, words, values->zeros);
}

static void read_group_down(const GroupSource *source, size_t group, GroupValues *values) {
    const uint32_t bits = source->layout.bits;
    for (size_t row = 0, line = 0, into = source->rows_into_scale; row < source->rows; row++) {
        values->scales[row] = float_at(&source->scales, line, group);
        if (++into == source->scale_rows) {
            into = 0;
            line++;
        }
    }
    /* Signed values are stored plus half their range, which is the zero of a symmetric grid. */
    memset(values->zeros, 1 << (bits - 1), sizeof values->zeros);
    if (source->zeros.type == TYPE_I32) {
        uint32_t words[8] = {0};
        for (size_t i = 0; 32 * i < (size_t)source->rows * bits; i++) {
            words[i] = load_u32(source->zeros.start + i * source->zeros.pitch + 4 * group);
        }
        unpack_zeros(source->kind, bits, words, values->zeros);
    } else if (source->zeros.type == TYPE_I8) {
        for (size_t row = 0; row < source->rows; row++) {
            values->zeros[row] += source->zeros.start[row * source->zeros.pitch + group];
        }
    }
}

static void write_group(const GroupSource *source, const GroupValues *values, uint8_t *out,
                        uint64_t pitch) {
    const size_t rows = source->rows;
    if (source->layout.record_bytes == WIDE_RECORD_BYTES) {
        for (size_t row = 0; row < rows; row++) {
            const float offset = source->kind == PACKING_GPTQ_EARLY
                                     ? float_at(&source->zeros, row, 0)
                                     : values->scales[row] * (float)values->zeros[row];
            const GroupScale line = {values->scales[row], -offset};
            memcpy(out + row * pitch, &line, sizeof line);
        }
        return;
    }
    const uint32_t zero_mask = source->kind == PACKING_FP8 ? 0 : GROUP_ZERO_MASK;
    for (size_t row = 0; row < rows; row++) {
        store_u32(out + row * pitch,
                  float_to_bits(values->scales[row]) | (values->zeros[row] & zero_mask));
    }
}

static void repack_groups(const Weight *weight, const StoredRows *stored, uint32_t first,
                          uint32_t rows, uint8_t *out) {
    const GroupSource source = {.kind = weight->detail[DETAIL_PACKING],
                                .layout = grouped_layout_of(&weight->format),
                                .scales = view_part(weight, stored, PART_SCALES, first),
                                .zeros = view_part(weight, stored, PART_ZEROS, first),
                                .rows = rows,
                                .scale_rows = weight->detail[DETAIL_SCALE_ROWS],
                                .rows_into_scale = first % weight->detail[DETAIL_SCALE_ROWS]};
    const bool across = rows_run_across(source.kind, PART_SCALES);
    assert(source.scales.start && (source.zeros.start || !across)); /* packed_bind checks */
    GroupValues values = {0};
    for (size_t group = 0; group < source.layout.groups; group++) {
        if (across) {
            read_group_across(&source, group, &values);
        } else {
            read_group_down(&source, group, &values);
        }
        write_group(&source, &values, out + group * source.layout.record_bytes,
                    weight->format.bytes);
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
        repack_groups(weight, stored, first + row, (uint32_t)size_min(WEIGHT_ROW_STEP, count - row),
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

/* compressed-tensors fills weight_g_idx with −1 until the columns have been given an order. */
static bool order_is_unset(const Weight *weight, const void *column_groups) {
    for (size_t column = 0; column < weight->format.columns; column++) {
        if (group_of_column(weight->column_groups, column_groups, column) != -1) {
            return false;
        }
    }
    return weight->detail[DETAIL_PACKING] == PACKING_COMPRESSED;
}

/* This is a counting sort with known group sizes. `filled` counts each group's columns so far. */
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
