/* Matmul kernels for quantised weights and int8 activations.
 *
 * Each SIMD lane holds a different weight row. A type's decoder (decoders.h) turns stored blocks
 * into groups of 32 columns and emits each to a sink, which either multiplies it at once (fused) or
 * packs it into a panel. Both add the same terms in the same order, so they agree bit for bit. */
#ifndef SNUG_BACKEND_CPU_KERNELS_GEMM_INT8_H
#define SNUG_BACKEND_CPU_KERNELS_GEMM_INT8_H

#include "backend/cpu/kernels/vector_math.h"

#define GROUP_WORDS (BLOCK_VALUES / 4)
#define SLICE_GROUPS (PANEL_COLUMNS / BLOCK_VALUES)
#define PANEL_VECTORS (PANEL_ROWS / LANES)

/* A group is 32 columns of LANES rows: weight = scale × (code − form.zero) + offset. With
 * form.halves, index 1 covers the last 16 columns. Unless the form is wide, the sum of |code −
 * zero| under one scale must be at most 512, as AVX2 accumulates in two int16 halves. */
typedef struct WeightGroup {
    vu codes[GROUP_WORDS]; /* four columns in each lane */
    vf scales[2], offsets[2];
} WeightGroup;

/* 32 quantised activations of one token: activation = scale × code. */
typedef struct InputGroup {
    int8_t codes[BLOCK_VALUES];
    float scale;
    int32_t starts[2]; /* per weight scale: an initial sum that cancels the weights' zero point */
    float sums[2];     /* per weight scale: the activations' sum, to multiply by the offset */
} InputGroup;

typedef InputGroup QuantisedSlice[SLICE_GROUPS];

INLINE uint32_t form_parts(InputForm form) {
    return form.halves ? 2 : 1;
}

/* ---- Activation quantisation ---- */

INLINE void quantise_group(InputForm form, const float *values, InputGroup *group) {
    vf largest = vf_splat(0);
    vf poison = vf_splat(0); /* NaN if a value is not finite, which a maximum could lose */
    UNROLLED for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
        largest = vf_max(vf_abs(vf_load(values + i)), largest);
        poison = vf_fma(vf_load(values + i), vf_splat(0), poison);
    }
    const float magnitude = vf_reduce_max(largest);
    const float inverse = magnitude > 1e-30F ? 127 / magnitude : 0;
    const float scale = magnitude * (1.0F / 127) + vf_reduce_add(poison);
    const uint32_t columns = BLOCK_VALUES / form_parts(form);
    group->scale = scale;
    UNROLLED for (uint32_t part = 0; part < form_parts(form); part++) {
        vi sum = {0};
        UNROLLED for (uint32_t i = part * columns; i < (part + 1) * columns; i += LANES) {
            const vi codes = vf_round(vf_load(values + i) * inverse);
            vi_store_i8(group->codes + i, codes);
            sum = (vi)((vu)sum + (vu)codes);
        }
        if (form.zero) {
            group->starts[part] = dot_start(form, group->codes + (size_t)part * columns, columns);
        }
        if (form.offsets) {
            group->sums[part] = scale * vf_reduce_add(vf_from_ints(sum));
        }
    }
}

INLINE void quantise_slice(InputForm form, const float *values, uint32_t columns,
                           InputGroup *slice) {
    for (uint32_t first = 0; first < columns; first += BLOCK_VALUES) {
        quantise_group(form, values + first, slice++);
    }
}

INLINE vi dot_begin(InputForm form, const InputGroup *input, uint32_t part) {
    return (vi)vu_splat(form.zero ? (uint32_t)input->starts[part] : DOT_ORIGIN);
}

/* Broadcasts four int8 activations to every lane. */
INLINE vu input_word(const InputGroup *input, uint64_t word) {
    return vu_splat(load_u32(input->codes + 4 * word));
}

INLINE vf add_part(InputForm form, vf sum, vi dot, const WeightGroup *group,
                   const InputGroup *input, uint32_t part) {
    sum = vf_fma(dot_finish(form, dot, group->scales[part]), vf_splat(input->scale), sum);
    return form.offsets ? vf_fma(group->offsets[part], vf_splat(input->sums[part]), sum) : sum;
}

/* ---- Sinks ---- */

typedef enum SinkKind { SINK_ONE_TOKEN, SINK_TOKENS, SINK_PANEL } SinkKind;

/* The consumer of decoded groups. Once inlined, `kind` and `form` are compile-time constants. */
typedef struct GroupSink {
    vf sum;
    float *sums;
    vf *panel;
    PreparedInput input;
    SinkKind kind;
    uint32_t group; /* index of the next group */
    InputForm form;
} GroupSink;

/* Decodes block number `block` of each row. */
typedef void BlockDecoder(const RowSet *rows, uint64_t block, GroupSink *sink);

/* A panel is [groups][PANEL_VECTORS][packed_vectors]: the codes, then scales and any offsets. */
INLINE uint64_t packed_vectors(InputForm form) {
    return GROUP_WORDS + form_parts(form) * (form.offsets ? 2 : 1);
}

INLINE void pack_group(InputForm form, const WeightGroup *group, vf *packed) {
    UNROLLED for (uint32_t word = 0; word < GROUP_WORDS; word++) {
        *packed++ = (vf)group->codes[word];
    }
    UNROLLED for (uint32_t part = 0; part < form_parts(form); part++) {
        *packed++ = group->scales[part];
        if (form.offsets) {
            *packed++ = group->offsets[part];
        }
    }
}

INLINE vf add_group(InputForm form, vf sum, const WeightGroup *group, const InputGroup *input) {
    const uint32_t words = GROUP_WORDS / form_parts(form);
    UNROLLED for (uint32_t part = 0; part < form_parts(form); part++) {
        vi dot = dot_begin(form, input, part);
        UNROLLED for (uint32_t word = part * words; word < (part + 1) * words; word++) {
            dot = dot_step(form, dot, group->codes[word], input_word(input, word));
        }
        sum = add_part(form, sum, dot, group, input, part);
    }
    return sum;
}

INLINE void sink_emit(GroupSink *sink, const WeightGroup *group) {
    const uint64_t index = sink->group++;
    if (sink->kind == SINK_PANEL) {
        pack_group(sink->form, group,
                   sink->panel + index * PANEL_VECTORS * packed_vectors(sink->form));
        return;
    }
    const InputGroup *input =
        (const InputGroup *)(sink->input.slices + index / SLICE_GROUPS * sink->input.pitch) +
        index % SLICE_GROUPS;
    if (sink->kind == SINK_ONE_TOKEN) {
        sink->sum = add_group(sink->form, sink->sum, group, input);
        return;
    }
    for (uint64_t token = 0; token < sink->input.tokens; token++) {
        float *sums = sink->sums + token * LANES;
        vf_store(sums, add_group(sink->form, vf_load(sums), group, input + token * SLICE_GROUPS));
    }
}

/* ---- The kernels of a type ---- */

typedef struct QgemmType {
    InputForm form;
    uint32_t block_values;
} QgemmType;

INLINE void decode_columns(QgemmType type, BlockDecoder *decode, RowSet rows, uint32_t first,
                           uint32_t columns, GroupSink *sink) {
    const uint32_t groups = type.block_values / BLOCK_VALUES;
    sink->form = type.form;
    for (uint32_t block = 0; block < columns / type.block_values; block++) {
        sink->group = block * groups;
        decode(&rows, first / type.block_values + block, sink);
    }
}

INLINE void qgemm_fused(QgemmType type, BlockDecoder *decode, const RowSet *rows,
                        const PreparedInput *input, float *sums) {
    if (input->tokens == 1) {
        GroupSink sink = {.kind = SINK_ONE_TOKEN, .input = *input};
        decode_columns(type, decode, *rows, 0, rows->format->columns, &sink);
        vf_store(sums, sink.sum);
    } else {
        GroupSink sink = {.kind = SINK_TOKENS, .input = *input, .sums = sums};
        memset(sums, 0, input->tokens * sizeof(vf));
        decode_columns(type, decode, *rows, 0, rows->format->columns, &sink);
    }
}

INLINE void qgemm_pack(QgemmType type, BlockDecoder *decode, RowSet rows, uint32_t count,
                       uint32_t first, uint32_t columns, vf *panel) {
    for (uint64_t vector = 0; vector < count / LANES; vector++) {
        GroupSink sink = {.kind = SINK_PANEL, .panel = panel + vector * packed_vectors(type.form)};
        decode_columns(type, decode, rows, first, columns, &sink);
        rows.first += LANES * rows.stride;
    }
}

/* ---- The panel's product ---- */

/* Accumulates one group into a tile of `tokens` × QGEMM_VECTORS vectors of rows. */
INLINE void multiply_group(InputForm form, const vf *packed, const InputGroup *input,
                           uint32_t tokens, vf (*sums)[QGEMM_VECTORS]) {
    const uint32_t words = GROUP_WORDS / form_parts(form);
    UNROLLED for (uint32_t part = 0; part < form_parts(form); part++) {
        vi dots[QGEMM_TOKENS][QGEMM_VECTORS];
        UNROLLED for (uint32_t word = part * words; word < (part + 1) * words; word++) {
            vu codes[QGEMM_VECTORS];
            UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
                codes[v] = (vu)packed[v * packed_vectors(form) + word];
                IN_REGISTER(codes[v]);
            }
            UNROLLED for (uint64_t t = 0; t < tokens; t++) {
                const InputGroup *token_input = input + t * SLICE_GROUPS;
                UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
                    const vi dot = word % words ? dots[t][v] : dot_begin(form, token_input, part);
                    dots[t][v] = dot_step(form, dot, codes[v], input_word(token_input, word));
                    IN_REGISTER(dots[t][v]);
                }
            }
        }
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            const vf *factors = packed + v * packed_vectors(form) + GROUP_WORDS +
                                (size_t)part * (form.offsets ? 2 : 1);
            WeightGroup group;
            group.scales[part] = factors[0];
            group.offsets[part] = factors[form.offsets];
            UNROLLED for (uint64_t t = 0; t < tokens; t++) {
                sums[t][v] =
                    add_part(form, sums[t][v], dots[t][v], &group, input + t * SLICE_GROUPS, part);
            }
        }
    }
}

/* Computes one register tile over the panel's columns. It prefetches a share of the activations of
 * the tile after next, because a prefill batch's activations do not fit in L2. */
INLINE void qgemm_micro_kernel(InputForm form, const vf *panel, uint32_t columns,
                               const InputGroup *input, uint32_t tokens, uint64_t vector,
                               vf *sums) {
    const uint32_t step = tokens * sizeof *input * QGEMM_VECTORS / PANEL_VECTORS;
    const uint8_t *ahead = (const uint8_t *)(input + 2UL * tokens * SLICE_GROUPS) +
                           vector / QGEMM_VECTORS * SLICE_GROUPS * step;
    vf accumulators[QGEMM_TOKENS][QGEMM_VECTORS];
    UNROLLED for (uint64_t t = 0; t < tokens; t++) {
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            accumulators[t][v] = sums[t * PANEL_VECTORS + vector + v];
        }
    }
    for (uint64_t group = 0; group < columns / BLOCK_VALUES; group++) {
        UNROLLED for (uint32_t at = 0; at < step; at += CACHE_LINE) {
            __builtin_prefetch(ahead + group * step + at);
        }
        multiply_group(form, panel + (group * PANEL_VECTORS + vector) * packed_vectors(form),
                       input + group, tokens, accumulators);
    }
    UNROLLED for (uint64_t t = 0; t < tokens; t++) {
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            sums[t * PANEL_VECTORS + vector + v] = accumulators[t][v];
        }
    }
}

/* Computes as many whole tiles of `tokens` as fit from `token` on. Returns the first token left. */
INLINE uint64_t qgemm_band(InputForm form, const vf *panel, uint32_t columns,
                           const InputGroup *slices, uint64_t token, uint32_t end, uint32_t tokens,
                           float *sums) {
    for (; end - token >= tokens; token += tokens) {
        for (uint64_t vector = 0; vector < PANEL_VECTORS; vector += QGEMM_VECTORS) {
            qgemm_micro_kernel(form, panel, columns, slices + token * SLICE_GROUPS, tokens, vector,
                               (vf *)(sums + token * PANEL_ROWS));
        }
    }
    return token;
}

INLINE void qgemm_multiply(InputForm form, const vf *panel, uint32_t columns,
                           const InputGroup *slices, uint32_t tokens, float *sums) {
    uint64_t token = qgemm_band(form, panel, columns, slices, 0, tokens, QGEMM_TOKENS, sums);
    token = qgemm_band(form, panel, columns, slices, token, tokens, 2, sums);
    qgemm_band(form, panel, columns, slices, token, tokens, 1, sums);
}

/* Defines `prepare` and `multiply`, which depend on the form alone and not on the stored type. */
#define QGEMM_FORM(name)                                                                           \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        quantise_slice(name, values, columns, slice);                                              \
    }                                                                                              \
    static void name##_multiply(const void *panel, uint32_t columns, const void *slices,           \
                                uint32_t tokens, float *sums) {                                    \
        qgemm_multiply(name, panel, columns, slices, tokens, sums);                                \
    }

/* Defines <name>_kernel from decode_<name>, which takes blocks of `values` columns. */
#define QGEMM_KERNEL(name, form_name, values)                                                      \
    static void name##_fused(const RowSet *rows, const PreparedInput *input, float *sums) {        \
        qgemm_fused((QgemmType){form_name, values}, decode_##name, rows, input, sums);             \
    }                                                                                              \
    static void name##_pack(const RowSet *rows, uint32_t count, uint32_t first, uint32_t columns,  \
                            void *panel) {                                                         \
        qgemm_pack((QgemmType){form_name, values}, decode_##name, *rows, count, first, columns,    \
                   panel);                                                                         \
    }                                                                                              \
    static const MatmulKernel name##_kernel = {.slice_bytes = sizeof(QuantisedSlice),              \
                                               .panel_bytes = sizeof(WeightGroup) * SLICE_GROUPS * \
                                                              PANEL_VECTORS,                       \
                                               .fused_rows = LANES,                                \
                                               .panel_row_step = LANES,                            \
                                               .burst_tokens = QGEMM_TOKENS,                       \
                                               .prepare = form_name##_prepare,                     \
                                               .fused = name##_fused,                              \
                                               .pack = name##_pack,                                \
                                               .multiply = form_name##_multiply}

#endif
