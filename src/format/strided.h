/* The layout of a plain matrix that is transposed, or is a view with strides of its own. */
#ifndef SNUG_FORMAT_STRIDED_H
#define SNUG_FORMAT_STRIDED_H

#include "format/layout.h"

/* Indexes into `detail`, which holds the tensor's axis for each, and its steps along that. */
enum { STRIDED_ROW_AXIS, STRIDED_COLUMN_AXIS, STRIDED_ROW_STEP, STRIDED_COLUMN_STEP };

/* For types without blocks. It takes any range of rows. */
extern const struct WeightLayout strided_layout;

#endif
