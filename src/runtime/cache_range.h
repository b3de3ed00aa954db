/* Checks that attention stays within the range of f16, which the KV cache has whatever its type. A
 * token that leaves the range is turned into NaN, which reaches only its own sequence's logits,
 * from that token on. So one request fails, and its cached prefix and all others are unharmed. */
#ifndef SNUG_RUNTIME_CACHE_RANGE_H
#define SNUG_RUNTIME_CACHE_RANGE_H

#include "runtime/runtime.h"

/* Call this before an attention op. `keys` and `values` are NULL if the op shares a KV cache. */
void cache_range_check_inputs(Runtime *runtime, const AttentionOp *attention, float *queries,
                              float *keys, float *values, uint32_t tokens);

/* Detects values that underflowed. Call this after attention's output matmul, before its bias. */
void cache_range_check_projection(Runtime *runtime, const Weight *matrix, const float *in,
                                  float *out, uint32_t tokens);

/* Returns SNUG_BAD_MODEL, with the likely cause of logits that are not finite at `position`. */
snug_status cache_range_explain_logits(const Runtime *runtime, size_t position, snug_error *error);

#endif
