/* Reads what a checkpoint declares about its quantisation. `settings` may be NULL in every call. */
#ifndef SNUG_FORMAT_PACKED_SETTINGS_H
#define SNUG_FORMAT_PACKED_SETTINGS_H

#include "format/tensor.h"

#define PACKING_ADVICE                                                                             \
    "use a GGUF, GPTQ, AWQ GEMM, pack-quantized, FP8 or unquantised copy of the model"

/* Refuses unsupported methods and layouts, and settings that it would be wrong to ignore. */
snug_status packing_check(const Value *settings, snug_error *error);

bool packing_is_awq(const Value *settings);

/* Whether every compressed-tensors scheme calls for zero points, or for a column order. */
bool packing_needs_zeros(const Value *settings);
bool packing_needs_order(const Value *settings);

typedef enum GroupAxis { AXIS_ROWS, AXIS_COLUMNS } GroupAxis;

/* Returns a declared group size that cuts `length` into `groups`, of which only the last may be
 * short. Overrides for single modules count too. Returns 0 if no declared size fits. */
uint32_t packing_group_size(const Value *settings, GroupAxis axis, uint32_t length,
                            uint64_t groups);

/* Returns the bit width at which `codes` fill `words` of 32 bits, or 0 if no supported one does. */
uint32_t packed_bits(uint64_t codes, uint64_t words);

/* Sets Checkpoint.gptq_v2. The label comes from the settings, or else from the quantiser's
 * `own_file`. Some published labels are wrong, so for a symmetric quantisation, whose zero points
 * are known, a few KiB of those are read and overrule the label. */
snug_status gptq_detect_version(Checkpoint *checkpoint, const Value *own_file, snug_error *error);

#endif
