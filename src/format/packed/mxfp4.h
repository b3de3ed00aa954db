/* MXFP4 as safetensors holds it: codes [matrices, rows, blocks, 16] with neighbours in one byte,
 * and exponents [matrices, rows, blocks]. Rows are repacked into GGUF's blocks, bit for bit. */
#ifndef SNUG_FORMAT_PACKED_MXFP4_H
#define SNUG_FORMAT_PACKED_MXFP4_H

#include "format/layout.h"

/* As weight_bind_cut, where `name`_blocks exists. Only the rows may be cut. */
snug_status mxfp4_bind(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                       uint32_t columns, const TensorCut *cut, Weight *bound, snug_error *error);

#endif
