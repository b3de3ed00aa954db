/* Recognises a packing (GPTQ, AWQ and the like) by its tensors, and checks their shapes. The
 * settings decide only what shapes cannot show, as they may be missing or overridden per module. */
#include "base/size.h"
#include "format/packed/packed.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A tensor with one of these suffixes identifies an unsupported packing. */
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

typedef struct Binding {
    const Checkpoint *checkpoint;
    const char *module;
    uint32_t rows, columns;
    Weight *bound;
    snug_error *error;
} Binding;

static const char *foreign_packing(const Checkpoint *checkpoint, const char *module) {
    for (size_t i = 0; i < COUNT_OF(foreign_packings); i++) {
        if (checkpoint_find_part(checkpoint, module, foreign_packings[i].suffix)) {
            return foreign_packings[i].name;
        }
    }
    return NULL;
}

static bool is_float(WeightType type) {
    return type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_F32;
}

bool packed_exists(const Checkpoint *checkpoint, const char *module) {
    if (checkpoint->format == FORMAT_GGUF) {
        return false;
    }
    if (checkpoint_find_part(checkpoint, module, ".qweight") ||
        checkpoint_find_part(checkpoint, module, ".weight_packed") ||
        foreign_packing(checkpoint, module)) {
        return true;
    }
    const Tensor *values = checkpoint_find_part(checkpoint, module, ".weight");
    if (!values || is_float(values->type) || values->type == TYPE_F64) {
        return false;
    }
    return checkpoint->packing || checkpoint_find_part(checkpoint, module, ".weight_scale_inv") ||
           checkpoint_find_part(checkpoint, module, ".weight_scale");
}

static const Tensor *find(const Binding *binding, const char *suffix) {
    return checkpoint_find_part(binding->checkpoint, binding->module, suffix);
}

/* Finds the module's tensor with `suffix`: contiguous, and of `type`. F32 admits F16 and BF16. */
static snug_status bind_part(const Binding *binding, const char *suffix, WeightType type,
                             const Tensor **found) {
    const Tensor *part = find(binding, suffix);
    *found = part;
    if (!part) {
        return FAIL(binding->error, SNUG_BAD_MODEL,
                    "tensor %s%s is missing, and the packed weight needs it; the checkpoint is "
                    "incomplete",
                    binding->module, suffix);
    }
    if (type == TYPE_F32 ? !is_float(part->type) : part->type != type) {
        return FAIL(binding->error, SNUG_BAD_MODEL,
                    "tensor %s has type %s, and only %s is supported there; " PACKING_ADVICE,
                    part->name, type_find(part->type)->name,
                    type == TYPE_F32 ? "F16, BF16 or F32" : type_find(type)->name);
    }
    if (!tensor_is_dense(part)) {
        return FAIL(binding->error, SNUG_BAD_MODEL,
                    "tensor %s is a strided view, which is not supported in a packed weight; save "
                    "it with .contiguous()",
                    part->name);
    }
    return SNUG_OK;
}

/* Returns the length of an axis. A vector or a scalar counts as a matrix with one column. */
static uint64_t length_of(const Tensor *part, uint32_t axis) {
    return axis < part->rank ? part->shape[axis] : 1;
}

static snug_status check_shape(const Binding *binding, const Tensor *part, uint64_t lines,
                               uint64_t length) {
    if (part->rank > 2 || length_of(part, 0) != lines || length_of(part, 1) != length) {
        return FAIL(binding->error, SNUG_BAD_MODEL,
                    "tensor %s has shape %s, but a packed weight of %u outputs and %u inputs needs "
                    "[%" PRIu64 ", %" PRIu64 "]; check that config.json belongs to these weights",
                    part->name, tensor_shape_format(part).text, binding->rows, binding->columns,
                    lines, length);
    }
    return SNUG_OK;
}

static uint64_t words_for(uint64_t codes, uint32_t bits) {
    return size_div_up(codes * bits, 32);
}

static snug_status find_bits(const Binding *binding, uint32_t axis, uint32_t *bits) {
    const Tensor *codes = binding->bound->parts[PART_CODES];
    *bits = packed_bits(binding->columns, length_of(codes, axis));
    if (*bits != 0) {
        return SNUG_OK;
    }
    return FAIL(binding->error, SNUG_BAD_MODEL,
                "tensor %s has shape %s, which is not %u inputs at 2, 3, 4 or 8 bits; other widths "
                "are not supported, so check the bits and the sizes in config.json",
                codes->name, tensor_shape_format(codes).text, binding->columns);
}

/* Finds how many rows or columns share a scale, given that the axis has `groups` scales. */
static snug_status find_group(const Binding *binding, GroupAxis axis, uint64_t groups,
                              uint32_t *size) {
    const uint32_t length = axis == AXIS_ROWS ? binding->rows : binding->columns;
    const Tensor *scales = binding->bound->parts[PART_SCALES];
    *size = groups == 1 ? length
                        : packing_group_size(binding->checkpoint->packing, axis, length, groups);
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
        return FAIL(binding->error, SNUG_BAD_MODEL,
                    "tensor %s has shape %s, and the settings give no group size that cuts %u %s "
                    "into %" PRIu64 " groups; correct group_size in quantization_config",
                    scales->name, tensor_shape_format(scales).text, length,
                    axis == AXIS_ROWS ? "outputs" : "inputs", groups);
    }
    return SNUG_OK;
}

static snug_status set_row_format(const Binding *binding, Packing kind, uint32_t bits,
                                  uint64_t groups) {
    static const WeightType integer_types[][2] = {[2] = {TYPE_INT2, TYPE_INT2_WIDE},
                                                  [3] = {TYPE_INT3, TYPE_INT3_WIDE},
                                                  [4] = {TYPE_INT4, TYPE_INT4_WIDE},
                                                  [8] = {TYPE_INT8, TYPE_INT8_WIDE}};
    Weight *bound = binding->bound;
    uint32_t group;
    TRY(find_group(binding, AXIS_COLUMNS, groups, &group));
    const bool wide = kind == PACKING_GPTQ_EARLY || bound->parts[PART_SCALES]->type == TYPE_F32;
    row_format_make(kind == PACKING_FP8 ? TYPE_F8_SCALED : integer_types[bits][wide],
                    binding->columns, group, &bound->format);
    bound->name = bound->parts[PART_CODES]->name;
    bound->detail[DETAIL_PACKING] = kind;
    return SNUG_OK;
}

static snug_status bind_column_groups(const Binding *binding, const char *suffix) {
    const Tensor *part = find(binding, suffix);
    const WeightType type = part && part->type == TYPE_I64 ? TYPE_I64 : TYPE_I32;
    TRY(bind_part(binding, suffix, type, &binding->bound->column_groups));
    return check_shape(binding, binding->bound->column_groups, binding->columns, 1);
}

/* Binds the scales and zero points of GPTQ or AWQ, which have a row for each group. */
static snug_status bind_scales_and_zeros(const Binding *binding, Packing kind, uint32_t bits) {
    const Tensor **parts = binding->bound->parts;
    TRY(bind_part(binding, ".scales", TYPE_F32, &parts[PART_SCALES]));
    TRY(bind_part(binding, ".qzeros", TYPE_I32, &parts[PART_ZEROS]));
    const uint64_t groups = length_of(parts[PART_SCALES], 0);
    TRY(check_shape(binding, parts[PART_SCALES], groups, binding->rows));
    TRY(check_shape(binding, parts[PART_ZEROS], groups, words_for(binding->rows, bits)));
    return set_row_format(binding, kind, bits, groups);
}

static snug_status bind_gptq(const Binding *binding) {
    const Tensor **parts = binding->bound->parts;
    uint32_t bits;
    TRY(find_bits(binding, 0, &bits));
    TRY(check_shape(binding, parts[PART_CODES], words_for(binding->columns, bits), binding->rows));
    if (find(binding, ".zeros") && !find(binding, ".qzeros")) {
        TRY(bind_part(binding, ".scales", TYPE_F32, &parts[PART_SCALES]));
        TRY(bind_part(binding, ".zeros", TYPE_F32, &parts[PART_ZEROS]));
        TRY(check_shape(binding, parts[PART_SCALES], binding->rows, 1));
        TRY(check_shape(binding, parts[PART_ZEROS], binding->rows, 1));
        return set_row_format(binding, PACKING_GPTQ_EARLY, bits, 1);
    }
    if (find(binding, ".g_idx")) {
        TRY(bind_column_groups(binding, ".g_idx"));
    }
    return bind_scales_and_zeros(
        binding, binding->checkpoint->gptq_v2 ? PACKING_GPTQ_V2 : PACKING_GPTQ, bits);
}

/* In models with GELU, AutoAWQ divides the activation by a vector stored beside the module. */
static snug_status refuse_scaled_activation(const Binding *binding) {
    static const char *const siblings[] = {".act.scales", ".gelu_impl.scales"};
    const char *last_dot = strrchr(binding->module, '.');
    char parent[256];
    (void)snprintf(parent, sizeof parent, "%.*s", last_dot ? (int)(last_dot - binding->module) : 0,
                   binding->module);
    for (size_t i = 0; i < COUNT_OF(siblings); i++) {
        const Tensor *scales = checkpoint_find_part(binding->checkpoint, parent, siblings[i]);
        if (scales) {
            return FAIL(binding->error, SNUG_BAD_MODEL,
                        "tensor %s holds AWQ's scales for an activation function, which are not "
                        "supported; use a GPTQ or GGUF copy of the model",
                        scales->name);
        }
    }
    return SNUG_OK;
}

static snug_status bind_awq(const Binding *binding) {
    const Tensor *codes = binding->bound->parts[PART_CODES];
    TRY(refuse_scaled_activation(binding));
    if (binding->rows % 8 != 0 || binding->columns % 8 != 0) {
        return FAIL(binding->error, SNUG_BAD_MODEL,
                    "tensor %s is an AWQ weight of %u outputs and %u inputs, but both must be "
                    "multiples of 8",
                    codes->name, binding->rows, binding->columns);
    }
    TRY(check_shape(binding, codes, binding->columns, binding->rows / 8));
    return bind_scales_and_zeros(binding, PACKING_AWQ, 4);
}

/* Binds the scales of compressed-tensors or FP8, which have a row for each output, for each block
 * of outputs or for the whole matrix. */
static snug_status bind_row_scales(const Binding *binding, const char *suffix, uint64_t *groups) {
    const Tensor **scales = &binding->bound->parts[PART_SCALES];
    TRY(bind_part(binding, suffix, TYPE_F32, scales));
    const uint64_t lines = length_of(*scales, 0);
    *groups = length_of(*scales, 1);
    TRY(check_shape(binding, *scales, lines, *groups));
    return find_group(binding, AXIS_ROWS, lines, &binding->bound->detail[DETAIL_SCALE_ROWS]);
}

static snug_status bind_compressed(const Binding *binding) {
    const Tensor **parts = binding->bound->parts;
    uint32_t bits;
    uint64_t groups;
    TRY(bind_part(binding, ".weight_packed", TYPE_I32, &parts[PART_CODES]));
    TRY(find_bits(binding, 1, &bits));
    TRY(check_shape(binding, parts[PART_CODES], binding->rows, words_for(binding->columns, bits)));
    TRY(bind_row_scales(binding, ".weight_scale", &groups));
    const Tensor *zeros = find(binding, ".weight_zero_point");
    if (zeros || packing_needs_zeros(binding->checkpoint->packing)) {
        const bool packed = !zeros || zeros->type != TYPE_I8;
        TRY(bind_part(binding, ".weight_zero_point", packed ? TYPE_I32 : TYPE_I8,
                      &parts[PART_ZEROS]));
        TRY(check_shape(binding, parts[PART_ZEROS],
                        packed ? words_for(binding->rows, bits) : binding->rows, groups));
    }
    if (find(binding, ".weight_g_idx") ||
        (groups > 1 && packing_needs_order(binding->checkpoint->packing))) {
        TRY(bind_column_groups(binding, ".weight_g_idx"));
    }
    return set_row_format(binding, PACKING_COMPRESSED, bits, groups);
}

static snug_status bind_fp8(const Binding *binding) {
    const Tensor **codes = &binding->bound->parts[PART_CODES];
    uint64_t groups;
    TRY(bind_part(binding, ".weight", TYPE_F8_E4M3, codes));
    TRY(check_shape(binding, *codes, binding->rows, binding->columns));
    TRY(bind_row_scales(
        binding, find(binding, ".weight_scale") ? ".weight_scale" : ".weight_scale_inv", &groups));
    return set_row_format(binding, PACKING_FP8, 8, groups);
}

snug_status packed_bind(const Checkpoint *checkpoint, const char *module, uint32_t rows,
                        uint32_t columns, Weight *bound, snug_error *error) {
    const char *foreign = foreign_packing(checkpoint, module);
    if (foreign) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is stored in the %s layout, which is not supported; " PACKING_ADVICE,
                    module, foreign);
    }
    TRY(packing_check(checkpoint->packing, error));

    *bound = (Weight){.rows = rows, .layout = &packed_layout, .detail[DETAIL_SCALE_ROWS] = 1};
    const Binding binding = {checkpoint, module, rows, columns, bound, error};
    if (!find(&binding, ".qweight")) {
        return find(&binding, ".weight_packed") ? bind_compressed(&binding) : bind_fp8(&binding);
    }
    TRY(bind_part(&binding, ".qweight", TYPE_I32, &bound->parts[PART_CODES]));
    const bool is_awq = checkpoint->packing ? packing_is_awq(checkpoint->packing)
                                            : length_of(bound->parts[PART_CODES], 0) == columns;
    return is_awq ? bind_awq(&binding) : bind_gptq(&binding);
}
