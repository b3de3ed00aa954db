/* Matmul kernels for F16, BF16 and FP8 weights, on sets whose int16 products are faster than f32's.
 *
 * A slice of weights or of activations is rounded to int16, scaled so that its length as a vector
 * just fits. No dot product of two such slices can overflow, and each is an exact integer, so every
 * way of computing it gives the same bits. The rounding error is about 1.4e-4 of a slice's root
 * mean square, which is a twelfth of what rounding to BF16 would cost. */
#ifndef SNUG_BACKEND_CPU_KERNELS_GEMM_INT16_H
#define SNUG_BACKEND_CPU_KERNELS_GEMM_INT16_H

#include "backend/cpu/kernels/matmul_f32.h"
#include "backend/cpu/kernels/pairs.h"

#ifdef INT16_TOKENS

#define SHORT_WORDS (PANEL_COLUMNS / 2)
#define SHORT_VECTORS (SHORT_WORDS / LANES)
/* For more tokens than this, transposing the weights costs less than adding up each dot's lanes. */
#define ALONG_ROW_TOKENS 2
#define SHORT_LENGTH 32760.0F

/* value = scale × code. Of a run of 2 × LANES columns, lane i has columns i and i + LANES. For BF16
 * it has columns 2i and 2i + 1, which one word holds as they are stored. */
typedef struct ShortSlice {
    uint32_t words[SHORT_WORDS];
    _Alignas(CACHE_LINE) float scale;
} ShortSlice;

/* LANES rows of a panel, a row in each lane. */
typedef struct PackedShorts {
    vu words[SHORT_WORDS];
    vf scales;
} PackedShorts;

/* ---- Rounding a slice ---- */

/* A slice's values as F32, F16 or BF16 and, for TYPE_F8_SCALED, the factor of each 32. */
typedef struct FloatSource {
    const uint8_t *values;
    const float *factors;
} FloatSource;

INLINE void source_load(WeightType type, FloatSource source, uint64_t run, vf values[2]) {
    if (type == TYPE_BF16) {
        vu pairs = (vu)vf_load(source.values + run * sizeof(vu));
        IN_REGISTER(pairs);
        values[0] = (vf)(pairs << 16);
        values[1] = (vf)(pairs & 0xFFFF0000);
        return;
    }
    UNROLLED for (uint64_t half = 0, at = 2 * run * LANES; half < 2; half++, at += LANES) {
        values[half] = float_load(type == TYPE_F32 ? type : TYPE_F16, source.values, at);
        if (type == TYPE_F8_SCALED) {
            values[half] *= source.factors[at / BLOCK_VALUES];
        }
    }
}

/* Returns lanes that add up to the sum of the slice's squares. */
INLINE vf source_squares(WeightType type, FloatSource source) {
    vf squares[2] = {vf_splat(1e-30F), vf_splat(0)}; /* tiny values' squares may underflow */
    UNROLLED for (uint64_t run = 0; run < SHORT_VECTORS; run++) {
        vf values[2];
        source_load(type, source, run, values);
        squares[0] = vf_fma(values[0], values[0], squares[0]);
        squares[1] = vf_fma(values[1], values[1], squares[1]);
    }
    return squares[0] + squares[1];
}

INLINE void round_shorts(WeightType type, FloatSource source, float inverse,
                         vu words[SHORT_VECTORS]) {
    UNROLLED for (uint64_t run = 0; run < SHORT_VECTORS; run++) {
        vf values[2];
        source_load(type, source, run, values);
        words[run] = vu_join_halves(pairs_round(values[0], vf_splat(inverse)),
                                    pairs_round(values[1], vf_splat(inverse)));
    }
}

static void shorts_prepare(const float *values, uint32_t columns, void *out) {
    FloatSlice padded;
    if (columns < PANEL_COLUMNS) {
        memset(padded, 0, sizeof padded);
        values = memcpy(padded, values, columns * sizeof *values);
    }
    ShortSlice *slice = out;
    const FloatSource source = {(const uint8_t *)values, NULL};
    const float length = sqrtf(vf_reduce_add(source_squares(TYPE_F32, source)));
    round_shorts(TYPE_F32, source, SHORT_LENGTH / length, (vu *)slice->words);
    slice->scale = length / SHORT_LENGTH;
}

static void adjacent_shorts_prepare(const float *values, uint32_t columns, void *out) {
    FloatSlice apart;
    for (uint64_t run = 0; run < columns; run += 2UL * LANES) {
        for (uint64_t i = 0; i < LANES; i++) {
            apart[run + i] = values[run + 2 * i];
            apart[run + LANES + i] = values[run + 2 * i + 1];
        }
    }
    shorts_prepare(apart, columns, out);
}

/* ---- LANES slices of weights. All are measured before any is rounded, to hide the latency. ----
 */

typedef struct SliceBatch {
    vs copies[LANES][SHORT_VECTORS]; /* FP8 as f16, or a short slice with its padding */
    vu squares[LANES];
    float factors[LANES][PANEL_COLUMNS / BLOCK_VALUES];
    FloatSource sources[LANES];
    float inverses[LANES];
    vf scales;
} SliceBatch;

/* An E5M2 code is the top of an f16. An E4M3 code goes one bit lower, which makes it 256 times too
 * small and puts a copy of its sign on top of the exponent. Adding 1 flips that copy only for NaN,
 * so the XOR leaves the bit set just then. */
INLINE void widen_f8(WeightType type, const uint8_t *codes, uint32_t columns, vs *halves) {
    _Pragma("GCC unroll 4") for (uint64_t run = 0; run < columns / (2 * LANES); run++) {
        const vs moved = vs_load_i8(codes + run * 2 * LANES) << 7;
        halves[run] = type == TYPE_F8_E5M2 ? moved << 1 : moved ^ ((moved + 0x80) & 0x4000);
    }
}

/* Makes the slice of `row` that starts at column `first` item `item` of the batch. */
INLINE void batch_add(WeightType type, const RowFormat *format, const uint8_t *row, uint32_t first,
                      uint32_t item, SliceBatch *batch) {
    const uint32_t columns = (uint32_t)size_min(format->columns - first, PANEL_COLUMNS);
    FloatSource source = {row + format->bytes - (format->columns - first) * float_bytes(type),
                          batch->factors[item]};
    if (columns < PANEL_COLUMNS) {
        memset(batch->copies[item], 0, sizeof *batch->copies);
        memset(batch->factors[item], 0, sizeof *batch->factors);
    }
    if (type == TYPE_F8_SCALED) {
        const uint8_t *record = row + sizeof(float) * (first / format->group);
        for (uint32_t i = 0, used = first % format->group; i < columns / BLOCK_VALUES; i++) {
            batch->factors[item][i] = load_f32(record);
            used += BLOCK_VALUES;
            record += used == format->group ? sizeof(float) : 0;
            used = used == format->group ? 0 : used;
        }
    }
    if (float_bytes(type) == 1) {
        widen_f8(type, source.values, columns, batch->copies[item]);
        source.values = (const uint8_t *)batch->copies[item];
    } else if (columns < PANEL_COLUMNS) {
        source.values = memcpy(batch->copies[item], source.values, columns * sizeof(uint16_t));
    }
    batch->squares[item] = (vu)source_squares(type, source);
    batch->sources[item] = source;
}

INLINE void batch_measure(WeightType type, SliceBatch *batch) {
    vu words[LANES];
    transpose_square(batch->squares, words);
    UNROLLED for (uint32_t i = LANES - 1; i > 0; i--) {
        words[i / 2] = (vu)((vf)words[i / 2] + (vf)words[i]);
    }
    const vf lengths = vf_sqrt((vf)words[0]);
    const float unit = type == TYPE_F8_E4M3 || type == TYPE_F8_SCALED ? 256 : 1;
    vf_store(batch->inverses, SHORT_LENGTH / lengths);
    batch->scales = lengths * (unit / SHORT_LENGTH);
}

INLINE vf scale_dots(vi dots, vf scales) {
    return vf_from_ints(dots) * scales;
}

/* ---- Fused: lanes run along a row, and are added up after each slice ---- */

/* A batch is the next few slices of a few rows. More rows would compete for the same sets of L1. */
#define BATCH_ROWS (LANES < 4 ? LANES : 4)

/* Measuring and rounding each prefetch half of a slice, so that memory is never left idle. */
INLINE void prefetch_half(WeightType type, const RowSet *set, uint32_t row, uint64_t first,
                          uint64_t item, uint64_t half) {
    const uint64_t column = first + item / BATCH_ROWS * PANEL_COLUMNS + half * PANEL_COLUMNS / 2;
    const uint8_t *ahead = set->ahead[row + item % BATCH_ROWS] + column * float_bytes(type);
    UNROLLED for (uint64_t at = 0; at < PANEL_COLUMNS / 2 * float_bytes(type); at += CACHE_LINE) {
        __builtin_prefetch(ahead + at);
    }
}

INLINE void shorts_fused_batch(WeightType type, const RowSet *set, uint32_t row, uint32_t first,
                               PreparedInput input, float *sums) {
    const uint32_t items = (uint32_t)size_min(
        BATCH_ROWS * size_div_up(set->format->columns - first, PANEL_COLUMNS), LANES);
    SliceBatch batch;
    vu dots[ALONG_ROW_TOKENS][LANES];
    _Pragma("GCC unroll 1") for (uint32_t i = 0; i < items; i++) {
        prefetch_half(type, set, row, first, i, 0);
        batch_add(type, set->format, set->rows[row + i % BATCH_ROWS],
                  first + i / BATCH_ROWS * PANEL_COLUMNS, i, &batch);
    }
    for (uint32_t i = items; i < LANES; i++) {
        batch.squares[i] = (vu)vf_splat(1);
    }
    batch_measure(type, &batch);
    input.slices += first / PANEL_COLUMNS * input.pitch;
    _Pragma("GCC unroll 1") for (uint64_t i = 0; i < items; i++) {
        prefetch_half(type, set, row, first, i, 1);
        const ShortSlice *slices = (const void *)(input.slices + i / BATCH_ROWS * input.pitch);
        vu words[SHORT_VECTORS];
        round_shorts(type, batch.sources[i], batch.inverses[i], words);
        _Pragma("GCC unroll 1") for (uint64_t token = 0; token < input.tokens; token++) {
            vi halves[2] = {0};
            UNROLLED for (uint32_t run = 0; run < SHORT_VECTORS; run++) {
                halves[run % 2] =
                    dot_pairs(halves[run % 2], words[run], ((const vu *)slices[token].words)[run]);
            }
            dots[token][i] = (vu)halves[0] + (vu)halves[1];
        }
    }
    for (uint64_t token = 0; token < input.tokens; token++) {
        for (uint32_t i = items; i < LANES; i++) {
            dots[token][i] = (vu){0};
        }
        vu words[LANES];
        transpose_square(dots[token], words);
        UNROLLED for (uint32_t i = 1; i < LANES; i++) {
            words[0] += words[i];
        }
        /* Only the first BATCH_ROWS lanes count from here on. */
        float terms[2 * LANES] = {0};
        vf_store(terms, scale_dots((vi)words[0], batch.scales));
        float *own = sums + token * LANES + row;
        vf sum = vf_load_some(own, BATCH_ROWS);
        for (uint64_t i = 0; i < items; i += BATCH_ROWS) {
            const ShortSlice *slices = (const void *)(input.slices + i / BATCH_ROWS * input.pitch);
            sum = vf_fma(vf_load_some(terms + i, BATCH_ROWS), vf_splat(slices[token].scale), sum);
        }
        vf_store_some(own, sum, BATCH_ROWS);
    }
}

INLINE void shorts_along_rows(WeightType type, const RowSet *set, PreparedInput input,
                              float *sums) {
    for (uint32_t row = 0; row < LANES; row += BATCH_ROWS) {
        for (uint32_t first = 0; first < set->format->columns;
             first += LANES / BATCH_ROWS * PANEL_COLUMNS) {
            shorts_fused_batch(type, set, row, first, input, sums);
        }
    }
}

/* ---- Panels ---- */

/* Prefetches a stream of weights a few lines at a time. In bursts, most would be dropped. */
typedef struct Trickle {
    const uint8_t *next;
    uint64_t step; /* bytes from one prefetch to the next, or 0 to have none */
} Trickle;

INLINE void trickle(Trickle *ahead, uint32_t count) {
    UNROLLED for (uint32_t i = 0; i < count; i++, ahead->next += ahead->step) {
        __builtin_prefetch(ahead->next, 0, 2);
    }
}

/* Makes PACK_PREFETCHES prefetches. */
#define PACK_PREFETCHES (2 * (2 * LANES + SHORT_WORDS / 8))
INLINE void shorts_pack(WeightType type, const RowSet *set, uint32_t first, PackedShorts *packed,
                        Trickle *stream) {
    Trickle ahead = *stream;
    SliceBatch batch;
    _Pragma("GCC unroll 1") for (uint32_t row = 0; row < LANES; row++) {
        trickle(&ahead, 2);
        batch_add(type, set->format, set->rows[row], first, row, &batch);
    }
    batch_measure(type, &batch);
    packed->scales = batch.scales;
    vu rounded[LANES][SHORT_VECTORS];
    const uint8_t *rows[LANES];
    _Pragma("GCC unroll 1") for (uint32_t row = 0; row < LANES; row++) {
        trickle(&ahead, 2);
        round_shorts(type, batch.sources[row], batch.inverses[row], rounded[row]);
        rows[row] = (const uint8_t *)rounded[row];
    }
    _Pragma("GCC unroll 1") for (uint64_t word = 0; word < SHORT_WORDS; word += 8) {
        trickle(&ahead, 2);
        read_words((RowCursor){rows, 4 * word}, 0, 8, packed->words + word);
    }
    *stream = ahead;
}

INLINE void shorts_micro_kernel(const PackedShorts *packed, uint32_t columns,
                                const ShortSlice *input, uint32_t tokens, vf *sums) {
    vi dots[INT16_TOKENS][GEMM_VECTORS] = {0};
    _Pragma("GCC unroll 1") for (uint64_t first = 0; first < columns / 2; first += 2) {
        __builtin_prefetch((const uint8_t *)(input + tokens) + first * tokens * 4);
        UNROLLED for (uint64_t word = first; word < first + 2; word++) {
            vu codes[GEMM_VECTORS];
            UNROLLED for (uint64_t v = 0; v < GEMM_VECTORS; v++) {
                codes[v] = packed[v].words[word];
                IN_REGISTER(codes[v]);
            }
            UNROLLED for (uint64_t t = 0; t < tokens; t++) {
                const vu values = vu_splat(input[t].words[word]);
                UNROLLED for (uint64_t v = 0; v < GEMM_VECTORS; v++) {
                    dots[t][v] = dot_pairs(dots[t][v], codes[v], values);
                    IN_REGISTER(dots[t][v]);
                }
            }
        }
    }
    UNROLLED for (uint64_t t = 0; t < tokens; t++) {
        UNROLLED for (uint64_t v = 0; v < GEMM_VECTORS; v++) {
            vf *sum = sums + t * (PANEL_ROWS / LANES) + v;
            *sum = vf_fma(scale_dots(dots[t][v], packed[v].scales), vf_splat(input[t].scale), *sum);
        }
    }
}

/* Computes as many whole tiles of `tokens` as fit from `token` on. Returns the first token left. */
INLINE uint64_t shorts_band(const PackedShorts *panel, uint32_t columns, const ShortSlice *slices,
                            uint64_t token, uint32_t end, uint32_t tokens, float *sums) {
    for (; end - token >= tokens; token += tokens) {
        _Pragma("GCC unroll 1") for (uint64_t v = 0; v < PANEL_ROWS / LANES; v += GEMM_VECTORS) {
            shorts_micro_kernel(panel + v, columns, slices + token, tokens,
                                (vf *)(sums + token * PANEL_ROWS) + v);
        }
    }
    return token;
}

static void shorts_multiply(const void *panel, uint32_t columns, const void *slices,
                            uint32_t tokens, float *sums) {
    uint64_t token = shorts_band(panel, columns, slices, 0, tokens, INT16_TOKENS, sums);
    token = shorts_band(panel, columns, slices, token, tokens, 2, sums);
    shorts_band(panel, columns, slices, token, tokens, 1, sums);
}

/* ---- Fused, for more tokens: packs one vector of rows, and multiplies it at once ---- */

#define DOT_CHAINS 8
#define DOT_PREFETCHES (SHORT_WORDS / 8 * 3)

INLINE void packed_dots(const PackedShorts *packed, const ShortSlice *slices, uint32_t tokens,
                        float *sums, Trickle *ahead) {
    /* Few tokens split their sums, so that no product waits for the one before. */
    const uint32_t chains = tokens > DOT_CHAINS / 2 + 1 ? 1 : tokens > 2 ? 2 : 4;
    vi dots[DOT_CHAINS][4] = {0};
    _Pragma("GCC unroll 1") for (uint64_t first = 0; first < SHORT_WORDS; first += 8) {
        trickle(ahead, 3);
        UNROLLED for (uint64_t i = 0; i < 8; i++) {
            vu codes = packed->words[first + i];
            IN_REGISTER(codes);
            UNROLLED for (uint64_t t = 0; t < tokens; t++) {
                vi *dot = &dots[t][i % chains];
                *dot = dot_pairs(*dot, codes, vu_splat(slices[t].words[first + i]));
                IN_REGISTER(*dot);
            }
        }
    }
    UNROLLED for (uint64_t t = 0; t < tokens; t++) {
        UNROLLED for (uint32_t i = 1; i < chains; i++) {
            dots[t][0] = (vi)((vu)dots[t][0] + (vu)dots[t][i]);
        }
        vf_store(sums + t * LANES, vf_fma(scale_dots(dots[t][0], packed->scales),
                                          vf_splat(slices[t].scale), vf_load(sums + t * LANES)));
    }
}

static void packed_multiply(const PackedShorts *packed, const ShortSlice *slices, uint32_t tokens,
                            float *sums, Trickle *stream) {
    Trickle ahead = *stream;
    for (uint64_t done = 0; done < tokens; done += DOT_CHAINS) {
        UNROLLED for (uint32_t count = 1; count <= DOT_CHAINS; count++) {
            if (count == size_min(tokens - done, DOT_CHAINS)) {
                packed_dots(packed, slices + done, count, sums + done * LANES, &ahead);
            }
        }
    }
    *stream = ahead;
}

typedef void ShortsPacker(const RowSet *set, uint32_t first, PackedShorts *packed, Trickle *stream);

INLINE void shorts_fused(WeightType type, ShortsPacker *pack, const RowSet *set,
                         PreparedInput input, float *sums) {
    memset(sums, 0, input.tokens * sizeof(vf));
    if (input.tokens <= ALONG_ROW_TOKENS) {
        shorts_along_rows(type, set, input, sums);
        return;
    }
    /* The next set's rows are prefetched in order, evenly over all of this set's work. */
    const uint64_t slices = size_div_up(set->format->columns, PANEL_COLUMNS);
    const uint64_t prefetches =
        PACK_PREFETCHES + DOT_PREFETCHES * size_div_up(input.tokens, DOT_CHAINS);
    Trickle ahead = {set->rows[LANES - 1] + set->format->bytes,
                     size_div_up(LANES * set->format->bytes, slices * prefetches)};
    for (uint32_t first = 0; first < set->format->columns;
         first += PANEL_COLUMNS, input.slices += input.pitch) {
        PackedShorts packed;
        pack(set, first, &packed, &ahead);
        packed_multiply(&packed, (const void *)input.slices, input.tokens, sums, &ahead);
    }
}

#define INT16_KERNEL(name, type)                                                                   \
    static __attribute__((noinline)) void name##_pack_rows(                                        \
        const RowSet *set, uint32_t first, PackedShorts *packed, Trickle *stream) {                \
        shorts_pack(type, set, first, packed, stream);                                             \
    }                                                                                              \
    static void name##_fused(const RowSet *set, const PreparedInput *input, float *sums) {         \
        shorts_fused(type, name##_pack_rows, set, *input, sums);                                   \
    }                                                                                              \
    static void name##_pack(const RowSet *set, uint32_t first, uint32_t columns, void *panel,      \
                            uint32_t row) {                                                        \
        (void)columns;                                                                             \
        name##_pack_rows(set, first, (PackedShorts *)panel + row / LANES,                          \
                         &(Trickle){set->rows[0], 0});                                             \
    }                                                                                              \
    static const MatmulKernel name##_kernel = {                                                    \
        .slice_bytes = sizeof(ShortSlice),                                                         \
        .panel_bytes = PANEL_ROWS / LANES * sizeof(PackedShorts),                                  \
        .set_rows = LANES,                                                                         \
        .fused_tokens = QGEMM_FUSED_TOKENS,                                                        \
        .rows_ahead = BATCH_ROWS,                                                                  \
        .burst_tokens = INT16_TOKENS,                                                              \
        .prepare = (type) == TYPE_BF16 ? adjacent_shorts_prepare : shorts_prepare,                 \
        .fused = name##_fused,                                                                     \
        .pack = name##_pack,                                                                       \
        .multiply = shorts_multiply}

INT16_KERNEL(f16, TYPE_F16);
INT16_KERNEL(bf16, TYPE_BF16);
INT16_KERNEL(f8_e4m3, TYPE_F8_E4M3);
INT16_KERNEL(f8_e5m2, TYPE_F8_E5M2);
INT16_KERNEL(f8_scaled, TYPE_F8_SCALED);

#endif

#endif
