/* Turns rows of f32 into stored types. */
#ifndef SNUG_QUANT_QUANTIZE_H
#define SNUG_QUANT_QUANTIZE_H

#include "quant/types.h"

/* For F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K and Q6_K.
 * Writes format->bytes to `row`, at any alignment. Thread-safe. False if a quantised type was given
 * a value that is not finite or too large for its f16 scales; `row` is then unspecified. */
bool row_quantize(const RowFormat *format, const float *values, void *row);

/* Whether all the values stay finite as F16. */
bool fits_f16(const float *values, uint32_t count);

#endif
