/* ggml rounds a product's input to 8 or 16 bits, and that turns NaN and overflow into ordinary
 * numbers. So what the CPU notices in a pass has to be found in the weights that go to a device. */
#ifndef SNUG_BACKEND_DEVICE_WEIGHT_CHECK_H
#define SNUG_BACKEND_DEVICE_WEIGHT_CHECK_H

#include "quant/types.h"

/* For whole blocks of a GGUF type. Reads only their scales. */
bool weight_check_finite(WeightType type, const uint8_t *blocks, uint64_t bytes);

/* Whether the row's products with normalised inputs stay within the range of f16. NaN passes. */
bool weight_check_gain(const RowFormat *format, const void *row);

#endif
