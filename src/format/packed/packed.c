/* Recognises a packing by its tensors and checks their shapes. Settings are only asked what shapes
 * cannot tell, since they may be overridden for single modules or missing altogether. */
#include "format/packed/packed.h"

#include "base/size.h"
#include "format/packed/packed_layout.h"
#include "format/packed/packed_settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Tensors that give away a packing which we do not read. */
static const struct {
    const char *suffix, *name;
} foreign_packings[] = {
    {".B", "Marlin"},
    {".B_24", "Marlin 2:4"},
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".biases", "MLX"},
    {".q_weight", "EXL2"},
    {".trellis", "EXL3"},
    {".W_q", "HQQ"},
    {".codebooks", "AQLM"},
    {".Qidxs", "QuIP#"},
    {".lookup_table", "SqueezeLLM"},
    {".weight._data", "Quanto"},
    {".weight_scales", "EETQ"},
    {".weight_global_scale", "NVFP4"},
    {".weight_scale_2", "NVFP4"},
    {".bitmask", "sparse bitmask"},
    {".pre_quant_scale", "activation-scaled"},
};

typedef struct binding {
    const checkpoint *source;
    const char *module;
    uint32_t rows, columns;
    weight *bound;
    snug_error *error;
} binding;

static const char *foreign_packing(const checkpoint *source, const char *module) {
    for (size_t i = 0; i < COUNT_OF(foreign_packings); i++) {
        if (checkpoint_find_part(source, module, foreign_packings[i].suffix)) {
            return foreign_packings[i].name;
        }
    }
    return NULL;
}

static bool is_float(weight_type type) {
    return type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_F32;
}

bool packed_exists(const checkpoint *source, const char *module) {
    if (source->format == FORMAT_GGUF) {
        return false;
    }
    if (checkpoint_find_part(source, module, ".qweight") ||
        checkpoint_find_part(source, module, ".weight_packed") || foreign_packing(source, module)) {
        return true;
    }
    const tensor *values = checkpoint_find_part(source, module, ".weight");
    if (!values || is_float(values->type) || values->type == TYPE_F64) {
        return false;
    }
    return source->packing || checkpoint_find_part(source, module, ".weight_scale_inv") ||
           checkpoint_find_part(source, module, ".weight_scale");
}

static const tensor *find(const binding *job, const char *suffix) {
    return checkpoint_find_part(job->source, job->module, suffix);
}

/* TYPE_F32 stands for any of the usual floating-point types. */
static snug_status check_type(const binding *job, const tensor *part, weight_type type) {
    if (type == TYPE_F32 ? !is_float(part->type) : part->type != type) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "tensor %s has type %s, and only %s is supported there; " PACKING_ADVICE,
                    part->name, type_find(part->type)->name,
                    type == TYPE_F32 ? "F16, BF16 or F32" : type_find(type)->name);
    }
    if (!tensor_is_dense(part)) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "tensor %s is a strided view, which is not supported in a packed weight; save "
                    "it with .contiguous()",
                    part->name);
    }
    return SNUG_OK;
}

static snug_status take_part(const binding *job, const char *suffix, weight_type type,
                             const tensor **part) {
    *part = find(job, suffix);
    if (!*part) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "tensor %s%s is missing, and the packed weight needs it; the checkpoint is "
                    "incomplete",
                    job->module, suffix);
    }
    return check_type(job, *part, type);
}

/* A vector counts as a matrix with one column, and so does a single number. */
static uint64_t length_of(const tensor *part, uint32_t axis) {
    return axis < part->rank ? part->shape[axis] : 1;
}

static snug_status check_shape(const binding *job, const tensor *part, uint64_t lines,
                               uint64_t length) {
    if (part->rank > 2 || length_of(part, 0) != lines || length_of(part, 1) != length) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "tensor %s has shape %s, but a packed weight of %u outputs and %u inputs needs "
                    "[%" PRIu64 ", %" PRIu64 "]; check that config.json belongs to these weights",
                    part->name, tensor_shape_format(part).text, job->rows, job->columns, lines,
                    length);
    }
    return SNUG_OK;
}

static uint64_t words_for(uint64_t codes, uint32_t bits) {
    return size_div_up(codes * bits, 32);
}

uint32_t packed_bits(uint64_t codes, uint64_t words) {
    static const uint32_t widths[] = {4, 8, 2, 3};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        if (words == words_for(codes, widths[i])) {
            return widths[i];
        }
    }
    return 0;
}

static snug_status find_bits(const binding *job, uint32_t axis, uint32_t *bits) {
    const tensor *codes = job->bound->parts[PART_CODES];
    *bits = packed_bits(job->columns, length_of(codes, axis));
    if (*bits != 0) {
        return SNUG_OK;
    }
    return FAIL(job->error, SNUG_BAD_MODEL,
                "tensor %s has shape %s, which is not %u inputs at 2, 3, 4 or 8 bits; other widths "
                "are not supported, so check the bits and the sizes in config.json",
                codes->name, tensor_shape_format(codes).text, job->columns);
}

/* How many rows or columns share a scale, given that there are `groups` scales along that axis. */
static snug_status find_group(const binding *job, group_axis axis, uint64_t groups,
                              uint32_t *size) {
    const uint32_t length = axis == AXIS_ROWS ? job->rows : job->columns;
    const tensor *scales = job->bound->parts[PART_SCALES];
    *size = groups == 1 ? length : packing_group_size(job->source->packing, axis, length, groups);
    if (*size > 0) {
        return SNUG_OK;
    }
    const uint32_t even = groups > 0 && length % groups == 0 ? (uint32_t)(length / groups) : 0;
    uint32_t power = 0;
    for (uint64_t tried = 1; tried < length; tried *= 2) {
        power = size_div_up(length, tried) == groups ? (uint32_t)tried : power;
    }
    *size = power ? power : even;
    if (*size == 0 || (even && even != *size)) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "tensor %s has shape %s, and the settings give no group size that cuts %u %s "
                    "into %" PRIu64 " groups; correct group_size in quantization_config",
                    scales->name, tensor_shape_format(scales).text, length,
                    axis == AXIS_ROWS ? "outputs" : "inputs", groups);
    }
    return SNUG_OK;
}

static snug_status finish(const binding *job, packing kind, uint32_t bits, uint64_t groups) {
    static const weight_type integer_types[][2] = {[2] = {TYPE_INT2, TYPE_INT2_WIDE},
                                                   [3] = {TYPE_INT3, TYPE_INT3_WIDE},
                                                   [4] = {TYPE_INT4, TYPE_INT4_WIDE},
                                                   [8] = {TYPE_INT8, TYPE_INT8_WIDE}};
    weight *bound = job->bound;
    uint32_t group;
    TRY(find_group(job, AXIS_COLUMNS, groups, &group));
    const bool wide = kind == PACKING_GPTQ_EARLY || bound->parts[PART_SCALES]->type == TYPE_F32;
    row_format_make(kind == PACKING_FP8 ? TYPE_F8_SCALED : integer_types[bits][wide], job->columns,
                    group, &bound->format);
    bound->name = bound->parts[PART_CODES]->name;
    bound->detail[DETAIL_PACKING] = kind;
    return SNUG_OK;
}

static snug_status take_column_groups(const binding *job, const char *suffix) {
    const tensor *part = find(job, suffix);
    const weight_type type = part && part->type == TYPE_I64 ? TYPE_I64 : TYPE_I32;
    TRY(take_part(job, suffix, type, &job->bound->column_groups));
    return check_shape(job, job->bound->column_groups, job->columns, 1);
}

/* GPTQ's and AWQ's, which have a line for each group. */
static snug_status take_scales_and_zeros(const binding *job, packing kind, uint32_t bits) {
    const tensor **parts = job->bound->parts;
    TRY(take_part(job, ".scales", TYPE_F32, &parts[PART_SCALES]));
    TRY(take_part(job, ".qzeros", TYPE_I32, &parts[PART_ZEROS]));
    const uint64_t groups = length_of(parts[PART_SCALES], 0);
    TRY(check_shape(job, parts[PART_SCALES], groups, job->rows));
    TRY(check_shape(job, parts[PART_ZEROS], groups, words_for(job->rows, bits)));
    return finish(job, kind, bits, groups);
}

static snug_status bind_gptq(const binding *job) {
    const tensor **parts = job->bound->parts;
    uint32_t bits;
    TRY(find_bits(job, 0, &bits));
    TRY(check_shape(job, parts[PART_CODES], words_for(job->columns, bits), job->rows));
    if (find(job, ".zeros") && !find(job, ".qzeros")) {
        TRY(take_part(job, ".scales", TYPE_F32, &parts[PART_SCALES]));
        TRY(take_part(job, ".zeros", TYPE_F32, &parts[PART_ZEROS]));
        TRY(check_shape(job, parts[PART_SCALES], job->rows, 1));
        TRY(check_shape(job, parts[PART_ZEROS], job->rows, 1));
        return finish(job, PACKING_GPTQ_EARLY, bits, 1);
    }
    if (find(job, ".g_idx")) {
        TRY(take_column_groups(job, ".g_idx"));
    }
    return take_scales_and_zeros(job, job->source->gptq_v2 ? PACKING_GPTQ_V2 : PACKING_GPTQ, bits);
}

/* In models with GELU, AutoAWQ divides the activation by a vector that lies beside the module. */
static snug_status refuse_scaled_activation(const binding *job) {
    static const char *const siblings[] = {".act.scales", ".gelu_impl.scales"};
    const char *last_dot = strrchr(job->module, '.');
    char parent[256];
    (void)snprintf(parent, sizeof parent, "%.*s", last_dot ? (int)(last_dot - job->module) : 0,
                   job->module);
    for (size_t i = 0; i < COUNT_OF(siblings); i++) {
        const tensor *scales = checkpoint_find_part(job->source, parent, siblings[i]);
        if (scales) {
            return FAIL(job->error, SNUG_BAD_MODEL,
                        "tensor %s holds AWQ's scales for an activation function, which are not "
                        "supported; use a GPTQ or GGUF copy of the model",
                        scales->name);
        }
    }
    return SNUG_OK;
}

static snug_status bind_awq(const binding *job) {
    const tensor *codes = job->bound->parts[PART_CODES];
    TRY(refuse_scaled_activation(job));
    if (job->rows % 8 != 0 || job->columns % 8 != 0) {
        return FAIL(job->error, SNUG_BAD_MODEL,
                    "tensor %s is an AWQ weight of %u outputs and %u inputs, but both must be "
                    "multiples of 8",
                    codes->name, job->rows, job->columns);
    }
    TRY(check_shape(job, codes, job->columns, job->rows / 8));
    return take_scales_and_zeros(job, PACKING_AWQ, 4);
}

/* compressed-tensors' and FP8's, which have a line for each row, block of rows or whole matrix. */
static snug_status take_row_scales(const binding *job, const char *suffix, uint64_t *groups) {
    const tensor **scales = &job->bound->parts[PART_SCALES];
    TRY(take_part(job, suffix, TYPE_F32, scales));
    const uint64_t lines = length_of(*scales, 0);
    *groups = length_of(*scales, 1);
    TRY(check_shape(job, *scales, lines, *groups));
    return find_group(job, AXIS_ROWS, lines, &job->bound->detail[DETAIL_SCALE_ROWS]);
}

static snug_status bind_compressed(const binding *job) {
    const tensor **parts = job->bound->parts;
    uint32_t bits;
    uint64_t groups;
    TRY(take_part(job, ".weight_packed", TYPE_I32, &parts[PART_CODES]));
    TRY(find_bits(job, 1, &bits));
    TRY(check_shape(job, parts[PART_CODES], job->rows, words_for(job->columns, bits)));
    TRY(take_row_scales(job, ".weight_scale", &groups));
    const tensor *zeros = find(job, ".weight_zero_point");
    if (zeros || packing_needs_zeros(job->source->packing)) {
        const bool packed = !zeros || zeros->type != TYPE_I8;
        TRY(take_part(job, ".weight_zero_point", packed ? TYPE_I32 : TYPE_I8, &parts[PART_ZEROS]));
        TRY(check_shape(job, parts[PART_ZEROS], packed ? words_for(job->rows, bits) : job->rows,
                        groups));
    }
    if (find(job, ".weight_g_idx") || (groups > 1 && packing_needs_order(job->source->packing))) {
        TRY(take_column_groups(job, ".weight_g_idx"));
    }
    return finish(job, PACKING_COMPRESSED, bits, groups);
}

static snug_status bind_fp8(const binding *job) {
    const tensor **codes = &job->bound->parts[PART_CODES];
    uint64_t groups;
    TRY(take_part(job, ".weight", TYPE_F8_E4M3, codes));
    TRY(check_shape(job, *codes, job->rows, job->columns));
    TRY(take_row_scales(job, find(job, ".weight_scale") ? ".weight_scale" : ".weight_scale_inv",
                        &groups));
    return finish(job, PACKING_FP8, 8, groups);
}

snug_status packed_bind(const checkpoint *source, const char *module, uint32_t rows,
                        uint32_t columns, weight *bound, snug_error *error) {
    const char *foreign = foreign_packing(source, module);
    if (foreign) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is stored in the %s layout, which is not supported; " PACKING_ADVICE,
                    module, foreign);
    }
    TRY(packing_check(source->packing, error));

    *bound = (weight){.rows = rows, .layout = &packed_layout, .detail[DETAIL_SCALE_ROWS] = 1};
    const binding job = {source, module, rows, columns, bound, error};
    if (!find(&job, ".qweight")) {
        return find(&job, ".weight_packed") ? bind_compressed(&job) : bind_fp8(&job);
    }
    TRY(take_part(&job, ".qweight", TYPE_I32, &bound->parts[PART_CODES]));
    const bool is_awq = source->packing ? packing_is_awq(source->packing)
                                        : length_of(bound->parts[PART_CODES], 0) == columns;
    return is_awq ? bind_awq(&job) : bind_gptq(&job);
}
