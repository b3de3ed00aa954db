/* Chooses the attention kernel, and with it the layout of a page. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ATTENTION_H
#define SNUG_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/kernels/attention_coded.h"
#include "backend/cpu/kernels/attention_float.h"

static const AttentionKernel *attention_kernel(CacheTypes types, uint32_t head_size) {
    static const AttentionKernel coded = {coded_store_key, coded_store_value, coded_load_query,
                                          coded_attend, attend_merge};
    static const AttentionKernel floats = {cache_store_key, cache_store_value, attend_load_query,
                                           attend_page, attend_merge};
    const bool is_quantised = types.key != TYPE_F16 || types.value != TYPE_F16;
    return is_quantised || (PAIRS_BEAT_FLOATS && head_size % RUN_VALUES == 0) ? &coded : &floats;
}

#endif
