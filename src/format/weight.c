#include "format/weight.h"

#include "format/packed.h"
#include "format/strided.h"

#include <string.h>

bool weight_exists(const checkpoint *source, const char *module) {
    return packed_exists(source, module) || checkpoint_find_part(source, module, ".weight");
}

static snug_status refuse_missing(const checkpoint *source, const char *name, const char *suffix,
                                  snug_error *error) {
    return FAIL(error, SNUG_BAD_MODEL,
                "tensor %s%s is missing from %s; the checkpoint is incomplete or does not match "
                "its settings, so download it again",
                name, suffix, source->path);
}

static snug_status refuse_shape(const checkpoint *source, const tensor *found, const tensor *wanted,
                                snug_error *error) {
    return FAIL(error, SNUG_BAD_MODEL,
                "tensor %s of %s has shape %s, but the settings call for %s; check that %s",
                found->name, source->path, tensor_shape_format(found).text,
                tensor_shape_format(wanted).text,
                source->format == FORMAT_GGUF ? "the file was converted correctly"
                                              : "config.json belongs to these weights");
}

/* Finds the axis of `found` for each of `wanted`. Axes of size 1 come and go between formats. */
static bool match_axes(const tensor *found, const tensor *wanted, uint32_t axes[]) {
    uint32_t axis = 0;
    for (uint32_t i = 0; i <= wanted->rank; i++) {
        while (axis < found->rank && found->shape[axis] == 1) {
            axis++;
        }
        if (i < wanted->rank && wanted->shape[i] != 1) {
            if (axis == found->rank || found->shape[axis] != wanted->shape[i]) {
                return false;
            }
            axes[i] = axis++;
        }
    }
    return axis == found->rank;
}

/* `wanted` is a vector, or a matrix as it is stored. */
static snug_status bind_plain(const checkpoint *source, const tensor *found, const tensor *wanted,
                              bool transposed, weight *bound, snug_error *error) {
    const type_traits *traits = type_find(found->type);
    if (!traits->unpack) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s has type %s, which cannot be run as a weight; use a BF16, "
                    "GPTQ, AWQ or GGUF version of the model",
                    found->name, source->path, traits->name);
    }
    uint32_t axes[2] = {0};
    if (!match_axes(found, wanted, axes) || found->bytes == 0) {
        return refuse_shape(source, found, wanted, error);
    }
    const uint32_t down = transposed ? 1 : 0, across = transposed ? 0 : wanted->rank - 1;
    *bound = (weight){.name = found->name,
                      .rows = wanted->rank == 2 ? (uint32_t)wanted->shape[down] : 1,
                      .parts = {found}};
    const uint32_t columns = (uint32_t)wanted->shape[across];
    const bool is_row_major = (columns == 1 || found->strides[axes[across]] == 1) &&
                              (bound->rows == 1 || found->strides[axes[down]] == columns);
    if (!row_format_make(found->type, columns, 0, &bound->format) ||
        (!is_row_major && traits->block_values > 1)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s has %s blocks that do not run along its rows of %u values; "
                    "convert the model again",
                    found->name, source->path, traits->name, columns);
    }
    if (!is_row_major) {
        bound->layout = &strided_layout;
        bound->detail[STRIDED_ROW_AXIS] = axes[down];
        bound->detail[STRIDED_COLUMN_AXIS] = axes[across];
    }
    return SNUG_OK;
}

snug_status weight_bind(const checkpoint *source, const char *module, uint32_t rows,
                        uint32_t columns, unsigned flags, weight *bound, snug_error *error) {
    if (packed_exists(source, module)) {
        if (flags & BIND_PLAIN) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s of %s is a packed embedding table, which is not supported; use a "
                        "version of the model that leaves its embeddings unquantised",
                        module, source->path);
        }
        return packed_bind(source, module, rows, columns, bound, error);
    }
    const tensor *found = checkpoint_find_part(source, module, ".weight");
    if (!found) {
        return refuse_missing(source, module, ".weight", error);
    }
    const bool transposed = (flags & BIND_TRANSPOSED) != 0;
    const tensor wanted = {.rank = 2,
                           .shape = {transposed ? columns : rows, transposed ? rows : columns}};
    return bind_plain(source, found, &wanted, transposed, bound, error);
}

snug_status weight_bind_vector(const checkpoint *source, const char *name, uint32_t length,
                               weight *bound, snug_error *error) {
    const tensor *found = checkpoint_find(source, name);
    if (!found) {
        return refuse_missing(source, name, "", error);
    }
    const tensor wanted = {.rank = 1, .shape = {length}};
    return bind_plain(source, found, &wanted, false, bound, error);
}

uint32_t weight_extents(const weight *view, uint32_t first, uint32_t count,
                        extent out[WEIGHT_MAX_PARTS]) {
    if (view->layout) {
        return view->layout->extents(view, first, count, out);
    }
    const uint64_t bytes = count * view->format.bytes;
    out[0] = (extent){.file = view->parts[0]->file,
                      .offset = view->parts[0]->offset + first * view->format.bytes,
                      .run_bytes = bytes,
                      .runs = 1,
                      .pitch = bytes};
    return 1;
}

void weight_repack(const weight *view, const stored_rows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out) {
    if (view->layout) {
        view->layout->repack(view, stored, column_order, first, count, out);
    } else {
        memcpy(out, stored->parts[0] + (first - stored->first) * view->format.bytes,
               count * view->format.bytes);
    }
}
