/* Prepares weights for a device: recodes rows that ggml has no type for, and checks their range.
 * Integer codes keep their exact values in the narrowest of Q4_0, Q4_1, Q5_0 and Q8_0 that holds
 * them, or else 8-bit ones are dequantised to F16. FP8 becomes F16, and F64 becomes F32. */
#ifndef SNUG_BACKEND_DEVICE_WEIGHTS_H
#define SNUG_BACKEND_DEVICE_WEIGHTS_H

#include "format/weight.h"
#include "quant/types.h"

#define RECODE_NO_TYPE TYPE_COUNT

/* Whether a checkpoint's settings promise symmetric quantisation, with every zero point centred. */
bool recode_is_symmetric(const Checkpoint *checkpoint);

/* Picks a type for `weight` from the device's bit set `types`, or returns RECODE_NO_TYPE. */
WeightType recode_choose(const Weight *weight, bool symmetric, uint64_t types);

/* Converts a row to the type `to` from recode_choose. Returns false if a number does not fit it. */
bool recode_row(const RowFormat *from, const uint8_t *row, WeightType to, uint8_t *out);

/* Returns whether whole blocks of a GGUF type are finite. In a quantised type only the scales
 * count. ggml rounds a matmul's input to 8 or 16 bits, which turns NaN and overflow into ordinary
 * numbers, so damage that the CPU would notice in a pass must be found in the weights instead. */
bool weight_check_finite(WeightType type, const uint8_t *blocks, uint64_t bytes);

/* Whether the row's products with normalised inputs stay within the range of f16. NaN passes. */
bool weight_check_gain(const RowFormat *format, const void *row);

#endif
