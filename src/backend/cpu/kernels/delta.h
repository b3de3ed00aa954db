/* The gated delta rule for one head, token by token.
 *
 * The columns of the state do not affect each other, so a few of them stay in L1 for a whole chunk.
 * One pass over them updates them for a token, and reads them with its query and the next key. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DELTA_H
#define SNUG_BACKEND_CPU_KERNELS_DELTA_H

#include "backend/cpu/kernels/rowwise.h"

#if PRODUCT_VECTORS * LANES > DELTA_STRIP
#define DELTA_VECTORS (DELTA_STRIP / LANES)
#else
#define DELTA_VECTORS PRODUCT_VECTORS
#endif
/* Added to each update and each sum, where it costs no instruction. A state that only decays comes
 * to rest here, far below what can be seen and far above the subnormals, which are slow. */
#define DELTA_FLOOR 0x1p-60F
#define DELTA_EPSILON 1e-6F

/* Some columns of one strip of the state. */
typedef struct DeltaTile {
    float *state;
    uint64_t stride;
    uint32_t column;
    uint32_t vectors, lanes; /* only a single vector may be short of lanes */
} DeltaTile;

INLINE void delta_normalise(const float *in, float length, uint32_t size, float *out) {
    const float squares = row_mean(in, 0, true, size) * (float)size;
    row_map(in, 0, length / sqrtf(squares + DELTA_EPSILON), NULL, NULL, out, size);
}

/* What the state holds for the first key: the same sums as delta_step gives for a later one. */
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

INLINE void delta_step(const DeltaChunk *chunk, DeltaTile tile, uint64_t token, vf *recalled) {
    const uint64_t size = chunk->key_size;
    const float *key = chunk->scratch + token * 2 * size;
    const float *query = key + size;
    const float *next_key = token + 1 < chunk->tokens ? query + size : key;
    const float *values = chunk->values + token * chunk->in_stride + tile.column;
    const vf decay = vf_splat(chunk->decays[token]);
    const vf least = vf_splat(DELTA_FLOOR);
    vf change[DELTA_VECTORS];
    vf read[DELTA_VECTORS];
    UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
        const vf error = vf_fma(recalled[v], -decay, vf_load_some(values + v * LANES, tile.lanes));
        change[v] = vf_fma(error, vf_splat(chunk->rates[token]), least);
        read[v] = recalled[v] = least;
    }
    _Pragma("GCC unroll 2") for (uint64_t row = 0; row < size; row++) {
        float *cells = tile.state + row * tile.stride;
        const vf factors[] = {vf_splat(key[row]), vf_splat(query[row]), vf_splat(next_key[row])};
        UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
            const vf kept = vf_fma(vf_load_some(cells + v * LANES, tile.lanes), decay, least);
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
    for (uint64_t token = 0; token < chunk->tokens; token++) {
        delta_step(chunk, tile, token, recalled);
    }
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
