/* Weights that a quantiser stored in several tensors: GPTQ, AWQ, compressed-tensors and FP8. */
#ifndef SNUG_FORMAT_PACKED_PACKED_H
#define SNUG_FORMAT_PACKED_PACKED_H

#include "format/weight.h"

/* Whether `module` is stored packed, in a layout that we run or in one that packed_bind refuses by
 * name. Ask this first: some packings also have a tensor `module`.weight. */
bool packed_exists(const Checkpoint *checkpoint, const char *module);

/* The width at which `codes` fill `words` of 32 bits, or 0 if none that we read does. */
uint32_t packed_bits(uint64_t codes, uint64_t words);

/* Binds a module for which packed_exists is true. Errors name the tensor or the setting. */
snug_status packed_bind(const Checkpoint *checkpoint, const char *module, uint32_t rows,
                        uint32_t columns, Weight *bound, snug_error *error);

#endif
