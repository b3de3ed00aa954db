/* The gated delta rule for one head: S = αS + βk(v − αSᵀk)ᵀ and out = Sᵀq, token by token.
 *
 * The columns of the state S are independent, so a tile of them stays in L1 for a whole chunk. One
 * pass over the tile updates it for a token, and multiplies it by that query and the next key. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DELTA_H
#define SNUG_BACKEND_CPU_KERNELS_DELTA_H

#include "backend/cpu/kernels/rowwise.h"

#if GEMM_VECTORS * LANES > DELTA_STRIP
#define DELTA_VECTORS (DELTA_STRIP / LANES)
#else
#define DELTA_VECTORS GEMM_VECTORS
#endif
/* DELTA_FLOOR replaces 0 as the addend of FMAs, which costs nothing. A state that only decays then
 * levels off near it: too small to affect results, but far above the slow subnormals. */
#define DELTA_FLOOR 0x1p-60F
#define DELTA_EPSILON 1e-6F

/* A tile of the state matrix: all rows of up to DELTA_VECTORS × LANES adjacent columns. */
typedef struct DeltaTile {
    float *state;
    uint64_t stride;
    uint32_t column;
    uint32_t vectors, lanes; /* `lanes` is below LANES only if `vectors` is 1 */
} DeltaTile;

INLINE void delta_normalise(const float *in, float length, uint32_t size, float *out) {
    const float squares = row_mean(in, 0, true, size) * (float)size;
    row_map(in, 0, length / sqrtf(squares + DELTA_EPSILON), NULL, NULL, out, size);
}

/* Computes Sᵀk for the chunk's first key, with the same rounding as delta_step for later keys. */
INLINE void delta_recall(const DeltaChunk *chunk, DeltaTile tile, vf *recalled) {
    const uint64_t size = chunk->key_size;
    UNROLLED for (uint32_t v = 0; v < tile.vectors; v++) {
        recalled[v] = vf_splat(DELTA_FLOOR);
    }
    for (uint64_t row = 0; row < size; row++) {
        const float *cells = tile.state + row * tile.stride;
        UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
            recalled[v] = vf_fma(vf_load_some(cells + v * LANES, tile.lanes),
                                 vf_splat(chunk->scratch[row]), recalled[v]);
        }
    }
}

INLINE void delta_step(const DeltaChunk *chunk, DeltaTile tile, uint64_t token, bool is_last,
                       vf *recalled) {
    const uint64_t size = chunk->key_size;
    const float *key = chunk->scratch + token * 2 * size;
    const float *query = key + size;
    const float *next_key = is_last ? key : query + size;
    const float *values = chunk->values + token * chunk->in_stride + tile.column;
    const vf decay = vf_splat(chunk->decays[token]);
    const vf epsilon = vf_splat(DELTA_FLOOR);
    vf change[DELTA_VECTORS];
    vf read[DELTA_VECTORS];
    UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
        const vf error = vf_fma(recalled[v], -decay, vf_load_some(values + v * LANES, tile.lanes));
        change[v] = vf_fma(error, vf_splat(chunk->rates[token]), epsilon);
        read[v] = recalled[v] = epsilon;
    }
    _Pragma("GCC unroll 2") for (uint64_t row = 0; row < size; row++) {
        float *cells = tile.state + row * tile.stride;
        /* The next strip, or the next head's first, is read straight after this one. */
        const uintptr_t next = (uintptr_t)cells + size * tile.stride * sizeof(float);
        for (uint64_t at = 0; is_last && at < tile.vectors * sizeof(vf); at += CACHE_LINE) {
            __builtin_prefetch((const void *)(next + at), 0, 3);
        }
        const vf factors[] = {vf_splat(key[row]), vf_splat(query[row]), vf_splat(next_key[row])};
        UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
            const vf kept = vf_fma(vf_load_some(cells + v * LANES, tile.lanes), decay, epsilon);
            const vf updated = vf_fma(factors[0], change[v], kept);
            vf_store_some(cells + v * LANES, updated, tile.lanes);
            read[v] = vf_fma(updated, factors[1], read[v]);
            recalled[v] = vf_fma(updated, factors[2], recalled[v]);
        }
    }
    UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
        vf_store_some(chunk->out + token * chunk->out_stride + tile.column + v * LANES, read[v],
                      tile.lanes);
    }
}

INLINE void delta_run_tile(const DeltaChunk *chunk, DeltaTile tile) {
    vf recalled[DELTA_VECTORS];
    delta_recall(chunk, tile, recalled);
    for (uint64_t token = 0; token + 1 < chunk->tokens; token++) {
        delta_step(chunk, tile, token, false, recalled);
    }
    delta_step(chunk, tile, chunk->tokens - 1, true, recalled);
}

static void delta_rule(const DeltaChunk *chunk) {
    const uint32_t size = chunk->key_size;
    for (uint64_t token = 0; token < chunk->tokens; token++) {
        float *key = chunk->scratch + token * 2 * size;
        delta_normalise(chunk->keys + token * chunk->in_stride, 1, size, key);
        delta_normalise(chunk->queries + token * chunk->in_stride, 1 / sqrtf((float)size), size,
                        key + size);
    }
    for (uint32_t first = 0; first < chunk->value_size; first += DELTA_STRIP) {
        const uint32_t width = (uint32_t)size_min(chunk->value_size - first, DELTA_STRIP);
        float *strip = chunk->state + (uint64_t)first * size;
        for (uint32_t i = 0; width == DELTA_STRIP && i < width; i += DELTA_VECTORS * LANES) {
            delta_run_tile(chunk,
                           (DeltaTile){strip + i, DELTA_STRIP, first + i, DELTA_VECTORS, LANES});
        }
        for (uint32_t i = 0; width < DELTA_STRIP && i < width; i += LANES) {
            delta_run_tile(chunk, (DeltaTile){strip + i, width, first + i, 1, width - i});
        }
    }
}

#endif
