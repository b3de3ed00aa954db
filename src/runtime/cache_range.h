/* The KV cache has the range of f16, whatever its type. A token whose attention needs more is
 * turned into NaN, which reaches the logits of its own sequence alone, from that token on. So one
 * request fails, and the others and the cached tokens before it are unharmed. */
#ifndef SNUG_RUNTIME_CACHE_RANGE_H
#define SNUG_RUNTIME_CACHE_RANGE_H

#include "runtime/runtime.h"

/* Before an attention op. `keys` and `values` are NULL if it borrows its cache. */
void cache_range_check_inputs(Runtime *runtime, const AttentionOp *attention, float *queries,
                              float *keys, float *values, uint32_t tokens);

/* After the matrix that projects an attention op's result, and before its bias. */
void cache_range_check_projection(Runtime *runtime, const Weight *matrix, const float *in,
                                  float *out, uint32_t tokens);

/* The SNUG_BAD_MODEL for logits that are not finite. */
snug_status cache_range_explain_logits(const Runtime *runtime, size_t position, snug_error *error);

#endif
