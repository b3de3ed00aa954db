/* Whether a GPTQ checkpoint stores its zero points as they are (v2) or less one (v1). */
#ifndef SNUG_FORMAT_PACKED_GPTQ_ZEROS_H
#define SNUG_FORMAT_PACKED_GPTQ_ZEROS_H

#include "format/checkpoint.h"

/* Some published labels are wrong, so for a symmetric quantisation, whose zero
 * points are known, this reads a few KiB of them. Otherwise `*gptq_v2` keeps the label's value. */
snug_status gptq_zeros_detect(const Checkpoint *checkpoint, bool *gptq_v2, snug_error *error);

#endif
