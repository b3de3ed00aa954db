/* Binds weights stored in several tensors: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4. */
#ifndef SNUG_FORMAT_PACKED_PACKED_H
#define SNUG_FORMAT_PACKED_PACKED_H

#include "format/layout.h"

/* Whether `module` is stored packed, even in a layout that packed_bind refuses. Ask this before
 * looking for `module`.weight, because some packings have a tensor of that name too. */
bool packed_exists(const Checkpoint *checkpoint, const char *module);

/* Binds a module for which packed_exists is true. Errors name the tensor or the setting. */
snug_status packed_bind(const Checkpoint *checkpoint, const char *module, uint32_t rows,
                        uint32_t columns, Weight *bound, snug_error *error);

/* Implements weight_bind_cut for the pair `name`_blocks and `name`_scales. Only rows may be cut. */
snug_status mxfp4_bind(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                       uint32_t columns, const TensorCut *cut, Weight *bound, snug_error *error);

#endif
