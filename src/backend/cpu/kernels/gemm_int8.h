/* Matmul kernels for quantised weights and int8 activations.
 *
 * Each SIMD lane holds a different weight row. A type's decoder turns a slice of stored blocks into
 * groups of 32 columns and emits each to a sink, which either multiplies it at once (fused) or
 * packs it into a panel. A part's dot product is an exact integer, and both ways scale and add the
 * parts in the same order, so they agree bit for bit. */
#ifndef SNUG_BACKEND_CPU_KERNELS_GEMM_INT8_H
#define SNUG_BACKEND_CPU_KERNELS_GEMM_INT8_H

#include "backend/cpu/kernels/int8_input.h"
#include "backend/cpu/kernels/words.h"

#define PANEL_VECTORS (PANEL_ROWS / LANES)
/* A byte dot product has a long latency, so the fused kernel overlaps this many tokens' chains. */
#if defined(HAS_BYTE_DOT) && LANES > 1
#define FUSED_TILE 4
#else
#define FUSED_TILE 1
#endif
/* The most bytes that a slice of one row takes in any type of whole blocks. */
#define MAX_STORED_SLICE (SLICE_GROUPS * sizeof(block_q8_0))

/* A group is 32 columns of LANES rows: weight = scale × (code − form.zero) + offset. With parts of
 * 16, scales[1] covers the last 16 columns. Unless the form is wide, the sum of |code − zero| over
 * a part must be at most 512, as sets without HAS_BYTE_DOT accumulate in two int16 halves. */
typedef struct WeightGroup {
    vu codes[GROUP_WORDS]; /* four columns in each lane */
    vf scales[2], offset;
} WeightGroup;

/* The integer offsets of a slice, two int16 in each lane of a word. They are worth `scale` each. */
typedef struct WeightMins {
    vu words[SLICE_GROUPS];
    vf scale;
} WeightMins;

/* A panel is [PANEL_VECTORS] packed slices. Each is the words of codes, and then these vectors. */
#define PACKED_SCALES SLICE_WORDS
#define PACKED_ORIGINS(form) (PACKED_SCALES + FORM_PARTS(form))
#define PACKED_OFFSETS(form) (PACKED_ORIGINS(form) + (dot_origin(form) ? FORM_PARTS(form) : 0))
#define PACKED_MINS(form) (PACKED_OFFSETS(form) + ((form).offsets ? FORM_PARTS(form) : 0))
#define PACKED_VECTORS(form) (PACKED_MINS(form) + ((form).mins ? min_words(form) + 1 : 0))
#define MAX_PACKED_VECTORS (SLICE_WORDS + 4 * SLICE_GROUPS)

/* ---- The arithmetic ----
 *
 * With a span of 32, each part is added to the output's sum. With one activation scale for the
 * slice, the parts are added to a partial sum, and the scale is applied once. */

INLINE bool has_partial_sums(InputForm form) {
    return form.span == PANEL_COLUMNS;
}

INLINE vi dot_begin(InputForm form, const uint8_t *input, uint64_t part) {
    return (vi)(form.zero ? input_word(input, INPUT_STARTS(form) + part)
                          : vu_splat(dot_origin(form)));
}

/* An accumulator that starts at ROUNDER_BITS is, as a float, ROUNDER + its dot product. So one FMA
 * with this term converts and scales it, and rounds once if the scale has at most 22 bits. */
INLINE vf scaled_origin(vf scale) {
    return scale * -ROUNDER;
}

typedef struct PartFactors {
    vf scale, origin, offset;
} PartFactors;

INLINE vf add_part(InputForm form, vf sum, vi dot, PartFactors factors, const uint8_t *input,
                   uint64_t part) {
    if (has_partial_sums(form)) {
        return vf_fma(vf_from_ints(dot_total(form, dot)), factors.scale, sum);
    }
    const vf scaled = dot_origin(form) ? vf_fma((vf)dot, factors.scale, factors.origin)
                                       : vf_from_ints(dot_total(form, dot)) * factors.scale;
    sum = vf_fma(scaled, (vf)input_word(input, INPUT_SCALES + part * form.part / form.span), sum);
    return form.offsets
               ? vf_fma(factors.offset, (vf)input_word(input, INPUT_SUMS(form) + part), sum)
               : sum;
}

INLINE vi dot_mins(InputForm form, const vu *mins, const uint8_t *input) {
    vi dot = {0};
    UNROLLED for (uint32_t word = 0; word < min_words(form); word++) {
        dot = dot_pairs(dot, mins[word], input_word(input, INPUT_SUMS(form) + word));
    }
    return dot;
}

/* Adds a slice's partial sum, and the dot product of its mins, to the output's sum. */
INLINE vf add_partial_sum(InputForm form, vf sum, vf partial, vi mins, vf min_scale,
                          const uint8_t *input) {
    if (form.mins) {
        partial = vf_fma(vf_from_ints(mins), min_scale, partial);
    }
    return vf_fma(partial, (vf)input_word(input, INPUT_SCALES), sum);
}

/* ---- Sinks ---- */

/* The consumer of one decoded slice. Once inlined, its first three fields are constants. A decoder
 * is compiled twice: for a single token, where its codes go straight into products, and for both
 * packing and several tokens, with a branch for each group. */
typedef struct GroupSink {
    InputForm form;
    uint32_t stored_bytes; /* of a whole slice of one row */
    bool is_single;        /* the sink multiplies one token */
    const RowSet *set;
    uint32_t column, groups; /* the slice's first column, and the groups that it has */
    uint64_t at;             /* where to prefetch, in bytes from the set's `ahead` */
    vf *packed;              /* NULL if the sink multiplies */
    const uint8_t *input;
    uint32_t tokens;
    vf *sums, *partials; /* [tokens] */
} GroupSink;

/* Emits each group of the slice at `from` in turn, and then calls sink_finish. */
typedef void SliceDecoder(RowCursor from, const GroupSink *sink);

#ifndef HAS_MATRIX_DOT
/* Stores a group's codes as panel_dots reads them. */
INLINE void pack_codes(const vu codes[GROUP_WORDS], vf *packed) {
    UNROLLED for (uint32_t word = 0; word < GROUP_WORDS; word++) {
        packed[word] = (vf)codes[word];
    }
}
#endif

INLINE uint32_t group_parts(InputForm form) {
    return form.part < BLOCK_VALUES ? 2 : 1;
}

INLINE void pack_group(InputForm form, uint64_t index, const WeightGroup *group, vf *packed) {
    pack_codes(group->codes, packed + index * GROUP_WORDS);
    UNROLLED for (uint32_t i = 0; i < group_parts(form); i++) {
        const uint64_t part = index * BLOCK_VALUES / form.part + i;
        packed[PACKED_SCALES + part] = group->scales[i];
        if (dot_origin(form)) {
            packed[PACKED_ORIGINS(form) + part] = scaled_origin(group->scales[i]);
        }
        if (form.offsets) {
            packed[PACKED_OFFSETS(form) + part] = group->offset;
        }
    }
}

/* Adds a group to the running sums of `tokens` tokens, whose chains of dot products then overlap.
 * Until a part of several groups ends, a sum holds an integer. */
INLINE void add_group(InputForm form, uint64_t index, const WeightGroup *group,
                      const uint8_t *input, uint32_t tokens, vf *sums) {
    const uint64_t stride = input_bytes(form);
    const uint32_t words = GROUP_WORDS / group_parts(form);
    const bool is_long = form.part == PANEL_COLUMNS;
    UNROLLED for (uint32_t i = 0; i < group_parts(form); i++) {
        const uint64_t part = index * BLOCK_VALUES / form.part + i;
        vi dots[FUSED_TILE];
        UNROLLED for (uint64_t t = 0; t < tokens; t++) {
            dots[t] = is_long ? (vi){0} : dot_begin(form, input + t * stride, part);
        }
        UNROLLED for (uint32_t word = i * words; word < (i + 1) * words; word++) {
            UNROLLED for (uint64_t t = 0; t < tokens; t++) {
                dots[t] = dot_step(form, dots[t], group->codes[word],
                                   input_word(input + t * stride, index * GROUP_WORDS + word));
                if (tokens > 1) {
                    IN_REGISTER(dots[t]);
                }
            }
        }
        const PartFactors factors = {group->scales[i], scaled_origin(group->scales[i]),
                                     form.offsets ? group->offset : (vf){0}};
        UNROLLED for (uint64_t t = 0; t < tokens; t++) {
            const uint8_t *own = input + t * stride;
            if (is_long) {
                const vi before = index ? (vi)sums[t] : dot_total(form, dot_begin(form, own, 0));
                const vi total = before + dot_total(form, dots[t]);
                sums[t] = index + 1 < SLICE_GROUPS
                              ? (vf)total
                              : vf_fma(vf_from_ints(total), factors.scale, (vf){0});
            } else {
                const vf sum = has_partial_sums(form) && part == 0 ? (vf){0} : sums[t];
                sums[t] = add_part(form, sum, dots[t], factors, own, part);
            }
        }
    }
}

/* Each group prefetches for its share of the rows, so that the requests are evenly spread. */
INLINE void prefetch_share(const GroupSink *sink, uint64_t index) {
    UNROLLED for (uint64_t row = index * LANES / SLICE_GROUPS;
                  row < (index + 1) * LANES / SLICE_GROUPS; row++) {
        UNROLLED for (uint32_t line = 0; line < sink->stored_bytes; line += CACHE_LINE) {
            __builtin_prefetch(sink->set->ahead[row] + sink->at + line);
        }
    }
}

INLINE void sink_emit(const GroupSink *sink, uint64_t index, const WeightGroup *group) {
    if (sink->packed) {
        pack_group(sink->form, index, group, sink->packed);
        return;
    }
    prefetch_share(sink, index);
    vf *sums = has_partial_sums(sink->form) ? sink->partials : sink->sums;
    const uint8_t *input = sink->input;
    if (sink->is_single) {
        add_group(sink->form, index, group, input, 1, sums);
        return;
    }
    uint32_t left = sink->tokens;
    _Pragma("GCC unroll 1") for (; left >= FUSED_TILE; left -= FUSED_TILE, sums += FUSED_TILE) {
        add_group(sink->form, index, group, input, FUSED_TILE, sums);
        input += FUSED_TILE * input_bytes(sink->form);
    }
#if FUSED_TILE > 1
    __asm__("" : "+r"(left)); /* or the compiler writes the next loop out in full */
    _Pragma("GCC unroll 1") for (; left > 0; left--, sums++) {
        add_group(sink->form, index, group, input, 1, sums);
        input += input_bytes(sink->form);
    }
#endif
}

/* `mins` is NULL unless the form has them. */
INLINE void sink_finish(const GroupSink *sink, const WeightMins *mins) {
    const InputForm form = sink->form;
    if (sink->packed && form.mins) {
        UNROLLED for (uint32_t word = 0; word < min_words(form); word++) {
            sink->packed[PACKED_MINS(form) + word] = (vf)mins->words[word];
        }
        sink->packed[PACKED_MINS(form) + min_words(form)] = mins->scale;
    }
    const uint64_t tokens = has_partial_sums(form) ? sink->tokens : 0;
    _Pragma("GCC unroll 1") for (uint64_t token = 0; token < tokens; token++) {
        const uint8_t *input = sink->input + token * input_bytes(form);
        sink->sums[token] = add_partial_sum(form, sink->sums[token], sink->partials[token],
                                            dot_mins(form, form.mins ? mins->words : NULL, input),
                                            form.mins ? mins->scale : (vf){0}, input);
    }
}

/* ---- The kernels of a type ---- */

typedef struct QgemmType {
    InputForm form;
    uint32_t stored_bytes, block_values; /* `block_values` is 0 for the grouped types */
    bool is_single;
} QgemmType;

/* A decoder reads ahead of its group, so a row's short last slice is decoded from a padded copy. */
typedef struct PaddedSlices {
    uint8_t bytes[LANES][MAX_STORED_SLICE];
    const uint8_t *rows[LANES];
} PaddedSlices;

static RowCursor pad_slices(const RowSet *set, uint64_t at, PaddedSlices *padded) {
    for (uint32_t row = 0; row < LANES; row++) {
        memcpy(padded->bytes[row], set->rows[row] + at, set->format->bytes - at);
        padded->rows[row] = padded->bytes[row];
    }
    return (RowCursor){padded->rows, 0};
}

/* Decodes columns [first, end), into `packed` or, if that is NULL, into a product with `input`. */
INLINE void qgemm_decode(QgemmType type, SliceDecoder *decode, const RowSet *set, uint32_t first,
                         uint32_t end, vf *packed, PreparedInput input, vf *sums) {
    const bool may_be_short = type.block_values < PANEL_COLUMNS;
    vf partials[FUSED_TOKENS];
    PaddedSlices padded;
    GroupSink sink = {type.form,
                      .is_single = type.is_single,
                      .stored_bytes = type.stored_bytes,
                      .set = set,
                      .packed = packed,
                      .input = input.slices,
                      .tokens = input.tokens,
                      .sums = sums,
                      .partials = partials};
    for (sink.column = first; sink.column < end; sink.column += PANEL_COLUMNS) {
        sink.groups = may_be_short
                          ? (uint32_t)size_min((end - sink.column) / BLOCK_VALUES, SLICE_GROUPS)
                          : SLICE_GROUPS;
        sink.at = (uint64_t)sink.column / PANEL_COLUMNS * type.stored_bytes;
        const bool pads = type.block_values && sink.groups < SLICE_GROUPS;
        decode(pads ? pad_slices(set, sink.at, &padded) : (RowCursor){set->rows, sink.at}, &sink);
        sink.input += input.pitch;
    }
}

/* ---- The panel's product ---- */

typedef vi TileDots[QGEMM_TOKENS][QGEMM_VECTORS];

#ifndef HAS_MATRIX_DOT
/* Adds `words` words from `first` on to a tile of `tokens` × QGEMM_VECTORS dot products. */
INLINE void panel_dots(InputForm form, const vf *packed, uint64_t packed_stride,
                       const uint8_t *input, uint64_t input_stride, uint32_t words, uint32_t tokens,
                       TileDots dots) {
    UNROLLED for (uint64_t word = 0; word < words; word++) {
        vu codes[QGEMM_VECTORS];
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            codes[v] = (vu)packed[v * packed_stride + word];
            IN_REGISTER(codes[v]);
        }
        UNROLLED for (uint64_t t = 0; t < tokens; t++) {
            const vu values = input_word(input + t * input_stride, word);
            UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
                dots[t][v] = dot_step(form, dots[t][v], codes[v], values);
                IN_REGISTER(dots[t][v]);
            }
        }
    }
}
#endif

INLINE PartFactors packed_factors(InputForm form, const vf *packed, uint64_t part) {
    PartFactors factors = {.scale = packed[PACKED_SCALES + part]};
    if (dot_origin(form)) {
        factors.origin = packed[PACKED_ORIGINS(form) + part];
    }
    if (form.offsets) {
        factors.offset = packed[PACKED_OFFSETS(form) + part];
    }
    return factors;
}

INLINE vf packed_min_scale(InputForm form, const vf *packed) {
    return form.mins ? packed[PACKED_MINS(form) + min_words(form)] : (vf){0};
}

#define EACH_OF_TILE(t, v, tokens)                                                                 \
    UNROLLED for (uint64_t t = 0; (t) < (tokens); (t)++)                                           \
        UNROLLED for (uint64_t v = 0; (v) < QGEMM_VECTORS; (v)++)

/* Computes one register tile over the panel's columns. It prefetches from `ahead`, a share of the
 * activations of a later tile, because a prefill batch's activations do not fit in L2. */
INLINE void qgemm_micro_kernel(InputForm form, const vf *packed, uint32_t columns,
                               const uint8_t *input, uint32_t tokens, const uint8_t *ahead,
                               vf *sums) {
    const uint64_t stride = input_bytes(form);
    const uint32_t run = form.part < BLOCK_VALUES ? form.part / 4 : GROUP_WORDS;
    const uint64_t step =
        size_div_up(tokens * stride * QGEMM_VECTORS / PANEL_VECTORS, SLICE_WORDS / run);
    const uint64_t parts = has_partial_sums(form) ? FORM_PARTS(form) : columns / form.part;
    vf running[QGEMM_TOKENS][QGEMM_VECTORS];
    EACH_OF_TILE(t, v, tokens) {
        running[t][v] = has_partial_sums(form) ? (vf){0} : sums[t * PANEL_VECTORS + v];
    }
    _Pragma("GCC unroll 1") for (uint64_t part = 0; part < parts; part++) {
        TileDots dots;
        EACH_OF_TILE(t, v, tokens) {
            dots[t][v] = dot_begin(form, input + t * stride, part);
        }
        _Pragma("GCC unroll 1") for (uint64_t word = part * form.part / 4, i = 0; i < form.part / 4;
                                     word += run, i += run) {
            UNROLLED for (uint32_t at = 0; at < step; at += CACHE_LINE) {
                __builtin_prefetch(ahead + at);
            }
            ahead += step;
            panel_dots(form, packed + word, PACKED_VECTORS(form), input + 4 * word, stride, run,
                       tokens, dots);
        }
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            const PartFactors factors =
                packed_factors(form, packed + v * PACKED_VECTORS(form), part);
            UNROLLED for (uint64_t t = 0; t < tokens; t++) {
                running[t][v] =
                    add_part(form, running[t][v], dots[t][v], factors, input + t * stride, part);
            }
        }
    }
    IN_MEMORY(packed);
    TileDots mins = {0};
    UNROLLED for (uint32_t word = 0; word < min_words(form); word++) {
        EACH_OF_TILE(t, v, tokens) {
            mins[t][v] = dot_pairs(mins[t][v],
                                   (vu)packed[v * PACKED_VECTORS(form) + PACKED_MINS(form) + word],
                                   input_word(input + t * stride, INPUT_SUMS(form) + word));
            IN_REGISTER(mins[t][v]);
        }
    }
    EACH_OF_TILE(t, v, tokens) {
        vf *sum = &sums[t * PANEL_VECTORS + v];
        const vf min_scale = packed_min_scale(form, packed + v * PACKED_VECTORS(form));
        *sum = has_partial_sums(form) ? add_partial_sum(form, *sum, running[t][v], mins[t][v],
                                                        min_scale, input + t * stride)
                                      : running[t][v];
    }
}

/* Computes as many whole tiles of `tokens` as fit from `token` on. Returns the first token left. */
INLINE uint64_t qgemm_band(InputForm form, const vf *panel, uint32_t columns, const uint8_t *slices,
                           uint64_t token, uint32_t end, uint32_t tokens, float *sums) {
    const uint64_t tile_bytes = tokens * input_bytes(form);
    for (; end - token >= tokens; token += tokens) {
        const uint8_t *input = slices + token * input_bytes(form);
        _Pragma("GCC unroll 1") for (uint64_t v = 0; v < PANEL_VECTORS; v += QGEMM_VECTORS) {
            qgemm_micro_kernel(form, panel + v * PACKED_VECTORS(form), columns, input, tokens,
                               input + 2 * tile_bytes + tile_bytes * v / PANEL_VECTORS,
                               (vf *)(sums + token * PANEL_ROWS) + v);
        }
    }
    return token;
}

#ifdef HAS_TILE_UNIT
#include "backend/cpu/x86/tiles.h"
#else
#define TILES_FORM(name)
#define TILES_PRODUCT(form) NULL
#endif

INLINE void qgemm_multiply(InputForm form, const vf *panel, uint32_t columns, const uint8_t *slices,
                           uint32_t tokens, float *sums) {
    uint64_t token = qgemm_band(form, panel, columns, slices, 0, tokens, QGEMM_TOKENS, sums);
    token = qgemm_band(form, panel, columns, slices, token, tokens, 2, sums);
    qgemm_band(form, panel, columns, slices, token, tokens, 1, sums);
}

/* Defines an InputForm, and the `prepare` and `multiply` that all types of that form share. */
#define QGEMM_FORM(name, part_values, span_values, zero_point, is_wide, has_offsets, min_values,   \
                   column_order)                                                                   \
    static const InputForm name = {is_wide,     has_offsets, zero_point,  min_values,              \
                                   part_values, span_values, column_order};                        \
    enum {                                                                                         \
        name##_BYTES = INPUT_BYTES(part_values, span_values, zero_point, has_offsets, min_values)  \
    };                                                                                             \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        quantise_slice(name, values, columns, slice);                                              \
    }                                                                                              \
    static void name##_multiply(const void *panel, uint32_t columns, const void *slices,           \
                                uint32_t tokens, float *sums) {                                    \
        qgemm_multiply(name, panel, columns, slices, tokens, sums);                                \
    }                                                                                              \
    TILES_FORM(name)

/* Defines <name>_kernel from decode_<name>. */
#define QGEMM_KERNEL(name, form, stored_bytes, block_values)                                       \
    __attribute__((noinline, noclone)) static void name##_run(                                     \
        const RowSet *set, uint32_t first, uint32_t end, vf *packed, const PreparedInput *input,   \
        vf *sums) {                                                                                \
        qgemm_decode((QgemmType){form, stored_bytes, block_values, false}, decode_##name, set,     \
                     first, end, packed, *input, sums);                                            \
    }                                                                                              \
    static void name##_fused(const RowSet *set, const PreparedInput *input, float *sums) {         \
        if (LANES > 1 && input->tokens == 1) {                                                     \
            vf sum = {0};                                                                          \
            qgemm_decode((QgemmType){form, stored_bytes, block_values, true}, decode_##name, set,  \
                         0, set->format->columns, NULL,                                            \
                         (PreparedInput){input->slices, input->pitch, 1}, &sum);                   \
            vf_store(sums, sum);                                                                   \
        } else {                                                                                   \
            memset(sums, 0, input->tokens * sizeof(vf));                                           \
            name##_run(set, 0, set->format->columns, NULL, input, (vf *)sums);                     \
        }                                                                                          \
    }                                                                                              \
    static void name##_pack(const RowSet *set, uint32_t first, uint32_t columns, void *panel,      \
                            uint32_t row) {                                                        \
        name##_run(set, first, first + columns,                                                    \
                   (vf *)panel + (uint64_t)row / LANES * PACKED_VECTORS(form),                     \
                   &(PreparedInput){panel, 0, 0}, NULL);                                           \
    }                                                                                              \
    static const MatmulKernel name##_kernel = {.slice_bytes = form##_BYTES,                        \
                                               .panel_bytes = sizeof(vf) * MAX_PACKED_VECTORS *    \
                                                              PANEL_VECTORS,                       \
                                               .set_rows = LANES,                                  \
                                               .fused_tokens = QGEMM_FUSED_TOKENS,                 \
                                               .burst_tokens = 2 * QGEMM_TOKENS,                   \
                                               .prepare = form##_prepare,                          \
                                               .fused = name##_fused,                              \
                                               .pack = name##_pack,                                \
                                               .multiply = form##_multiply,                        \
                                               .multiply_tiles = TILES_PRODUCT(form)}

/* Defines the kernel of a type that is stored as block_<name>, with `values` columns in each. */
#define BLOCK_KERNEL(name, form, values)                                                           \
    QGEMM_KERNEL(name, form, PANEL_COLUMNS / (values) * sizeof(block_##name), values)

#endif
