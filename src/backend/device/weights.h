/* Puts rows that ggml has no type for into one that it has.
 *
 * Integer codes keep their values: a block of Q4_0, Q5_0 or Q8_0 is a scale times code − zero, in
 * the narrowest that holds every such difference. Floats only ever round to 16 bits. */
#ifndef SNUG_BACKEND_DEVICE_WEIGHTS_H
#define SNUG_BACKEND_DEVICE_WEIGHTS_H

#include "format/weight.h"
#include "quant/types.h"

#define RECODE_NO_TYPE TYPE_COUNT

/* Whether a checkpoint's settings promise that every zero lies in the middle of its codes. */
bool recode_is_symmetric(const Checkpoint *checkpoint);

/* The type that `weight` takes on a device which multiplies `types`, or RECODE_NO_TYPE. */
WeightType recode_choose(const Weight *weight, bool symmetric, uint64_t types);

/* False if a scale or a code is beyond `to`, which recode_choose gave. */
bool recode_row(const RowFormat *from, const uint8_t *row, WeightType to, uint8_t *out);

/* For whole blocks of a GGUF type. Reads only their scales. */
bool weight_check_finite(WeightType type, const uint8_t *blocks, uint64_t bytes);

/* Whether the row's products with normalised inputs stay within the range of f16. NaN passes. */
bool weight_check_gain(const RowFormat *format, const void *row);

#endif
