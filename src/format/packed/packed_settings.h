/* What a checkpoint declares about its quantisation. `settings` may be NULL throughout. */
#ifndef SNUG_FORMAT_PACKED_PACKED_SETTINGS_H
#define SNUG_FORMAT_PACKED_PACKED_SETTINGS_H

#include "base/error.h"
#include "base/value.h"

#define PACKING_ADVICE                                                                             \
    "use a GGUF, GPTQ, AWQ GEMM, pack-quantized, FP8 or unquantised copy of the model"

/* Refuses, by name, methods and layouts that we do not read and settings that we would ignore at
 * the cost of wrong answers. */
snug_status packing_check(const Value *settings, snug_error *error);

bool packing_is_awq(const Value *settings);
/* By the label. The quantiser's `own_file` counts where `settings` name no format. */
bool packing_is_gptq_v2(const Value *settings, const Value *own_file);

/* Whether each of compressed-tensors' schemes calls for zero points, or for an order of columns. */
bool packing_needs_zeros(const Value *settings);
bool packing_needs_order(const Value *settings);

typedef enum GroupAxis { AXIS_ROWS, AXIS_COLUMNS } GroupAxis;

/* A size declared anywhere, overrides for single modules included, that cuts `length` into `groups`
 * with only the last one short. Zero if there is none. */
uint32_t packing_group_size(const Value *settings, GroupAxis axis, uint32_t length,
                            uint64_t groups);

#endif
