/* The table of stored types, and the portable unpackers that dequantise them to f32. */
#include "quant/types.h"

#include "base/size.h"
#include "quant/grouped.h"
#include "quant/unpack.h"

#include <math.h>

/* ---- Float types ---- */

/* Defines unpack_<type> for values that are stored as `Stored` and widened by `convert`. */
#define DEFINE_FLOAT_UNPACKER(type, Stored, convert)                                               \
    static inline float read_##type(const uint8_t *in, size_t index) {                             \
        Stored stored;                                                                             \
        memcpy(&stored, in + index * sizeof stored, sizeof stored);                                \
        return convert(stored);                                                                    \
    }                                                                                              \
    static inline void widen_##type(const uint8_t *restrict in, float *restrict out) {             \
        for (size_t i = 0; i < 16; i++) {                                                          \
            out[i] = read_##type(in, i);                                                           \
        }                                                                                          \
    }                                                                                              \
    static void unpack_##type(const RowFormat *format, const void *row, uint32_t first,            \
                              uint32_t count, float *out) {                                        \
        (void)format;                                                                              \
        const uint8_t *in = (const uint8_t *)row + (size_t)first * sizeof(Stored);                 \
        size_t i = 0;                                                                              \
        for (; i + 16 <= count; i += 16) {                                                         \
            widen_##type(in + i * sizeof(Stored), out + i);                                        \
        }                                                                                          \
        for (; i < count; i++) {                                                                   \
            out[i] = read_##type(in, i);                                                           \
        }                                                                                          \
    }

DEFINE_FLOAT_UNPACKER(f32, float, (float))
DEFINE_FLOAT_UNPACKER(f16, uint16_t, f16_to_float)
DEFINE_FLOAT_UNPACKER(bf16, uint16_t, bf16_to_float)
DEFINE_FLOAT_UNPACKER(f64, double, (float))
DEFINE_FLOAT_UNPACKER(f8_e4m3, uint8_t, f8_e4m3_to_float)
DEFINE_FLOAT_UNPACKER(f8_e5m2, uint8_t, f8_e5m2_to_float)

/* ---- Types with blocks of 32 values, IQ4_XS and NVFP4 ---- */

const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
const int8_t mxfp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static inline void split_nibbles(const uint8_t *restrict packed, int zero, int8_t *restrict codes) {
    for (int i = 0; i < 16; i++) {
        codes[i] = (int8_t)((packed[i] & 15) - zero);
        codes[i + 16] = (int8_t)((packed[i] >> 4) - zero);
    }
}

static inline void add_fifth_bits(const uint8_t high[4], int8_t *restrict codes) {
    static const uint16_t bit[16] = {0x1,   0x2,   0x4,   0x8,   0x10,   0x20,   0x40,   0x80,
                                     0x100, 0x200, 0x400, 0x800, 0x1000, 0x2000, 0x4000, 0x8000};
    const uint16_t first = load_u16(high);
    const uint16_t second = load_u16(high + 2);
    for (int i = 0; i < 16; i++) {
        codes[i] = (int8_t)(codes[i] + ((first & bit[i]) ? 16 : 0));
        codes[i + 16] = (int8_t)(codes[i + 16] + ((second & bit[i]) ? 16 : 0));
    }
}

/* Writes 16 values of scale × code + offset. */
static inline void expand_offset(const int8_t *restrict codes, float scale, float offset,
                                 float *restrict out) {
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)codes[i] + offset;
    }
}

static inline void expand_scaled_block(const int8_t *codes, float scale, float *out) {
    expand_scaled(codes, scale, out);
    expand_scaled(codes + 16, scale, out + 16);
}

static inline void expand_offset_block(const int8_t *codes, float scale, float offset, float *out) {
    expand_offset(codes, scale, offset, out);
    expand_offset(codes + 16, scale, offset, out + 16);
}

static inline void expand_levels(const uint8_t packed[16], const int8_t levels[16], float scale,
                                 float *restrict out) {
    float scaled[16];
    expand_scaled(levels, scale, scaled);
    for (int i = 0; i < 16; i++) {
        out[i] = scaled[packed[i] & 15];
        out[i + 16] = scaled[packed[i] >> 4];
    }
}

static inline void decode_q4_0(const block_q4_0 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 8, codes);
    expand_scaled_block(codes, load_f16(block->scale), out);
}

static inline void decode_q4_1(const block_q4_1 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 0, codes);
    expand_offset_block(codes, load_f16(block->scale), load_f16(block->offset), out);
}

static inline void decode_q5_0(const block_q5_0 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 16, codes);
    add_fifth_bits(block->high, codes);
    expand_scaled_block(codes, load_f16(block->scale), out);
}

static inline void decode_q5_1(const block_q5_1 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 0, codes);
    add_fifth_bits(block->high, codes);
    expand_offset_block(codes, load_f16(block->scale), load_f16(block->offset), out);
}

static inline void decode_q8_0(const block_q8_0 *block, float *out) {
    expand_scaled_block(block->codes, load_f16(block->scale), out);
}

static inline void decode_iq4_nl(const block_iq4_nl *block, float *out) {
    expand_levels(block->codes, iq4_levels, load_f16(block->scale), out);
}

static inline void decode_mxfp4(const block_mxfp4 *block, float *out) {
    expand_levels(block->codes, mxfp4_levels, mxfp4_scale(block->exponent), out);
}

static inline void decode_iq4_xs(const block_iq4_xs *block, float *out) {
    const float scale = load_f16(block->scale);
    for (size_t group = 0; group < 8; group++) {
        expand_levels(block->codes + 16 * group, iq4_levels,
                      scale * (float)iq4_xs_group_scale(block, (unsigned)group), out + 32 * group);
    }
}

static inline void decode_nvfp4(const block_nvfp4 *block, float *out) {
    for (size_t group = 0; group < 4; group++) {
        int8_t levels[16];
        for (size_t i = 0; i < 8; i++) {
            levels[i] = mxfp4_levels[block->codes[8 * group + i] & 15];
            levels[i + 8] = mxfp4_levels[block->codes[8 * group + i] >> 4];
        }
        expand_scaled(levels, nvfp4_scale(block->scales[group]), out + 16 * group);
    }
}

DEFINE_BLOCK_UNPACKER(static, q4_0, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q4_1, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q5_0, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q5_1, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q8_0, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, iq4_nl, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, mxfp4, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, iq4_xs, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, nvfp4, NVFP4_BLOCK_VALUES)

/* ---- K-quants, which keep a code's bits in one or two planes, in runs of 32 codes ---- */

/* Extracts a bit field from each of 32 bytes, and adds it to the codes at bit `position`. */
static inline void add_field(const uint8_t *restrict bytes, size_t shift, unsigned mask,
                             unsigned position, int8_t *restrict codes) {
    for (int i = 0; i < 32; i++) {
        codes[i] = (int8_t)(codes[i] + (int8_t)((bytes[i] >> shift & mask) << position));
    }
}

static inline void decode_q2_k(const block_q2_k *block, float *out) {
    const float scale = load_f16(block->scale);
    const float min_scale = load_f16(block->min_scale);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32] = {0};
        add_field(block->codes + run / 4 * 32, run % 4 * 2, 3, 0, codes);
        for (size_t half = 0; half < 2; half++) {
            const uint8_t group = block->groups[2 * run + half];
            expand_offset(codes + 16 * half, scale * (float)(group & 15),
                          -(min_scale * (float)(group >> 4)), out + 32 * run + 16 * half);
        }
    }
}

static inline void decode_q3_k(const block_q3_k *block, float *out) {
    const float scale = load_f16(block->scale);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32];
        memset(codes, -4, sizeof codes);
        add_field(block->codes + run / 4 * 32, run % 4 * 2, 3, 0, codes);
        add_field(block->high, run, 1, 2, codes);
        for (size_t half = 0; half < 2; half++) {
            const int group = q3_k_group_scale(block, (unsigned)(2 * run + half));
            expand_scaled(codes + 16 * half, scale * (float)group, out + 32 * run + 16 * half);
        }
    }
}

/* Decodes Q4_K, or Q5_K if `high` is set. The first three fields of their blocks are the same. */
static inline void decode_nibble_runs(const block_q4_k *head, const uint8_t *nibbles,
                                      const uint8_t *high, float *out) {
    const float scale = load_f16(head->scale);
    const float min_scale = load_f16(head->min_scale);
    uint8_t scales[8];
    uint8_t mins[8];
    q4_k_groups(head->groups, scales, mins);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32] = {0};
        add_field(nibbles + run / 2 * 32, run % 2 * 4, 15, 0, codes);
        if (high) {
            add_field(high, run, 1, 4, codes);
        }
        expand_offset_block(codes, scale * (float)scales[run], -(min_scale * (float)mins[run]),
                            out + 32 * run);
    }
}

static inline void decode_q4_k(const block_q4_k *block, float *out) {
    decode_nibble_runs(block, block->codes, NULL, out);
}

static inline void decode_q5_k(const block_q5_k *block, float *out) {
    decode_nibble_runs((const block_q4_k *)block, block->codes, block->high, out);
}

static inline void decode_q6_k(const block_q6_k *block, float *out) {
    const float scale = load_f16(block->scale);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32];
        memset(codes, -32, sizeof codes);
        add_field(block->codes + run / 4 * 64 + run % 2 * 32, run % 4 / 2 * 4, 15, 0, codes);
        add_field(block->high + run / 4 * 32, run % 4 * 2, 3, 4, codes);
        for (size_t half = 0; half < 2; half++) {
            expand_scaled(codes + 16 * half, scale * (float)block->groups[2 * run + half],
                          out + 32 * run + 16 * half);
        }
    }
}

DEFINE_BLOCK_UNPACKER(static, q2_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q3_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q4_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q5_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(static, q6_k, SUPER_BLOCK_VALUES)

/* ---- GPTQ, AWQ and scaled FP8, as quant/grouped.h lays them out ---- */

/* Expands 32 codes of 2 bits into a byte each. */
static inline void split_pairs(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (size_t i = 0; i < 8; i++) {
        uint32_t spread = packed[i];
        spread = (spread | spread << 12) & 0x000F000F;
        store_u32(codes + 4 * i, (spread | spread << 6) & 0x03030303);
    }
}

static inline void split_triples(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (size_t i = 0; i < 4; i++) {
        uint64_t spread = load_u16(packed + 3 * i) | (uint64_t)packed[3 * i + 2] << 16;
        spread = (spread | spread << 20) & UINT64_C(0x00000FFF00000FFF);
        spread = (spread | spread << 10) & UINT64_C(0x003F003F003F003F);
        spread = (spread | spread << 5) & UINT64_C(0x0707070707070707);
        memcpy(codes + 8 * i, &spread, sizeof spread);
    }
}

static inline void split_block(const uint8_t *restrict packed, uint32_t bits,
                               uint8_t *restrict codes) {
    if (bits == 2) {
        split_pairs(packed, codes);
    } else if (bits == 3) {
        split_triples(packed, codes);
    } else if (bits == 4) {
        for (size_t i = 0; i < 16; i++) {
            codes[2 * i] = packed[i] & 15;
            codes[2 * i + 1] = packed[i] >> 4;
        }
    } else {
        memcpy(codes, packed, BLOCK_VALUES);
    }
}

static inline void expand_run(const uint8_t *restrict codes, size_t count, GroupScale line,
                              float *restrict out) {
    size_t done = 0;
    for (; done + 16 <= count; done += 16) {
        for (size_t i = 0; i < 16; i++) {
            out[done + i] = line.scale * (float)codes[done + i] + line.offset;
        }
    }
    for (; done < count; done++) {
        out[done] = line.scale * (float)codes[done] + line.offset;
    }
}

/* Counts the columns from `column` to the end of its group, or to `end` if that comes first. */
static inline uint32_t run_length(const RowFormat *format, uint32_t column, uint32_t end) {
    return (uint32_t)size_min(format->group - column % format->group, end - column);
}

static void unpack_grouped(const RowFormat *format, const void *row, uint32_t first, uint32_t count,
                           float *out) {
    const GroupedLayout layout = grouped_layout_of(format);
    const uint8_t *records = row;
    for (uint32_t start = first, end; start < first + count; start = end) {
        end = start + (uint32_t)size_min(SUPER_BLOCK_VALUES, first + count - start);
        uint8_t codes[SUPER_BLOCK_VALUES] = {0};
        for (size_t i = 0; i < end - start; i += BLOCK_VALUES) {
            split_block(records + layout.codes_offset + (start + i) / 8 * layout.bits, layout.bits,
                        codes + i);
        }
        for (uint32_t column = start, run; column < end; column += run) {
            run = run_length(format, column, end);
            const uint8_t *record =
                records + (size_t)(column / format->group) * layout.record_bytes;
            expand_run(codes + (column - start), run, group_read(record, layout.record_bytes),
                       out + (column - first));
        }
    }
}

static inline void scale_run(float scale, size_t count, float *values) {
    size_t done = 0;
    for (; done + 16 <= count; done += 16) {
        for (size_t i = 0; i < 16; i++) {
            values[done + i] *= scale;
        }
    }
    for (; done < count; done++) {
        values[done] *= scale;
    }
}

static void unpack_f8_scaled(const RowFormat *format, const void *row, uint32_t first,
                             uint32_t count, float *out) {
    const uint8_t *records = row;
    unpack_f8_e4m3(format, records + grouped_layout_of(format).codes_offset, first, count, out);
    for (uint32_t column = first, run; column < first + count; column += run) {
        run = run_length(format, column, first + count);
        scale_run(load_f32(records + sizeof(float) * (column / format->group)), run,
                  out + (column - first));
    }
}

/* ---- The table of types ---- */

static const TypeTraits types[TYPE_COUNT] = {
    [TYPE_F32] = {"F32", 1, 4, unpack_f32, 0},
    [TYPE_F16] = {"F16", 1, 2, unpack_f16, 0},
    [TYPE_BF16] = {"BF16", 1, 2, unpack_bf16, 0},
    [TYPE_F64] = {"F64", 1, 8, unpack_f64, 0},
    [TYPE_F8_E4M3] = {"F8_E4M3", 1, 1, unpack_f8_e4m3, 0},
    [TYPE_F8_E5M2] = {"F8_E5M2", 1, 1, unpack_f8_e5m2, 0},
    [TYPE_Q4_0] = {"Q4_0", BLOCK_VALUES, sizeof(block_q4_0), unpack_q4_0, 0},
    [TYPE_Q4_1] = {"Q4_1", BLOCK_VALUES, sizeof(block_q4_1), unpack_q4_1, 0},
    [TYPE_Q5_0] = {"Q5_0", BLOCK_VALUES, sizeof(block_q5_0), unpack_q5_0, 0},
    [TYPE_Q5_1] = {"Q5_1", BLOCK_VALUES, sizeof(block_q5_1), unpack_q5_1, 0},
    [TYPE_Q8_0] = {"Q8_0", BLOCK_VALUES, sizeof(block_q8_0), unpack_q8_0, 0},
    [TYPE_IQ4_NL] = {"IQ4_NL", BLOCK_VALUES, sizeof(block_iq4_nl), unpack_iq4_nl, 0},
    [TYPE_MXFP4] = {"MXFP4", BLOCK_VALUES, sizeof(block_mxfp4), unpack_mxfp4, 0},
    [TYPE_NVFP4] = {"NVFP4", NVFP4_BLOCK_VALUES, sizeof(block_nvfp4), unpack_nvfp4, 0},
    [TYPE_Q1_0] = {"Q1_0", Q1_0_BLOCK_VALUES, sizeof(block_q1_0), unpack_q1_0, 0},
    [TYPE_TQ1_0] = {"TQ1_0", SUPER_BLOCK_VALUES, sizeof(block_tq1_0), unpack_tq1_0, 0},
    [TYPE_TQ2_0] = {"TQ2_0", SUPER_BLOCK_VALUES, sizeof(block_tq2_0), unpack_tq2_0, 0},
    [TYPE_Q2_K] = {"Q2_K", SUPER_BLOCK_VALUES, sizeof(block_q2_k), unpack_q2_k, 0},
    [TYPE_Q3_K] = {"Q3_K", SUPER_BLOCK_VALUES, sizeof(block_q3_k), unpack_q3_k, 0},
    [TYPE_Q4_K] = {"Q4_K", SUPER_BLOCK_VALUES, sizeof(block_q4_k), unpack_q4_k, 0},
    [TYPE_Q5_K] = {"Q5_K", SUPER_BLOCK_VALUES, sizeof(block_q5_k), unpack_q5_k, 0},
    [TYPE_Q6_K] = {"Q6_K", SUPER_BLOCK_VALUES, sizeof(block_q6_k), unpack_q6_k, 0},
    [TYPE_IQ1_S] = {"IQ1_S", SUPER_BLOCK_VALUES, sizeof(block_iq1_s), unpack_iq1_s, 0},
    [TYPE_IQ1_M] = {"IQ1_M", SUPER_BLOCK_VALUES, sizeof(block_iq1_m), unpack_iq1_m, 0},
    [TYPE_IQ2_XXS] = {"IQ2_XXS", SUPER_BLOCK_VALUES, sizeof(block_iq2_xxs), unpack_iq2_xxs, 0},
    [TYPE_IQ2_XS] = {"IQ2_XS", SUPER_BLOCK_VALUES, sizeof(block_iq2_xs), unpack_iq2_xs, 0},
    [TYPE_IQ2_S] = {"IQ2_S", SUPER_BLOCK_VALUES, sizeof(block_iq2_s), unpack_iq2_s, 0},
    [TYPE_IQ3_XXS] = {"IQ3_XXS", SUPER_BLOCK_VALUES, sizeof(block_iq3_xxs), unpack_iq3_xxs, 0},
    [TYPE_IQ3_S] = {"IQ3_S", SUPER_BLOCK_VALUES, sizeof(block_iq3_s), unpack_iq3_s, 0},
    [TYPE_IQ4_XS] = {"IQ4_XS", SUPER_BLOCK_VALUES, sizeof(block_iq4_xs), unpack_iq4_xs, 0},
    [TYPE_INT2] = {"INT2", BLOCK_VALUES, 8, unpack_grouped, 4},
    [TYPE_INT3] = {"INT3", BLOCK_VALUES, 12, unpack_grouped, 4},
    [TYPE_INT4] = {"INT4", BLOCK_VALUES, 16, unpack_grouped, 4},
    [TYPE_INT8] = {"INT8", BLOCK_VALUES, 32, unpack_grouped, 4},
    [TYPE_INT2_WIDE] = {"INT2_WIDE", BLOCK_VALUES, 8, unpack_grouped, 8},
    [TYPE_INT3_WIDE] = {"INT3_WIDE", BLOCK_VALUES, 12, unpack_grouped, 8},
    [TYPE_INT4_WIDE] = {"INT4_WIDE", BLOCK_VALUES, 16, unpack_grouped, 8},
    [TYPE_INT8_WIDE] = {"INT8_WIDE", BLOCK_VALUES, 32, unpack_grouped, 8},
    [TYPE_F8_SCALED] = {"F8_SCALED", 1, 1, unpack_f8_scaled, 4},
    [TYPE_BOOL] = {"BOOL", 1, 1, NULL, 0},
    [TYPE_I8] = {"I8", 1, 1, NULL, 0},
    [TYPE_I16] = {"I16", 1, 2, NULL, 0},
    [TYPE_I32] = {"I32", 1, 4, NULL, 0},
    [TYPE_I64] = {"I64", 1, 8, NULL, 0},
    [TYPE_U8] = {"U8", 1, 1, NULL, 0},
    [TYPE_U16] = {"U16", 1, 2, NULL, 0},
    [TYPE_U32] = {"U32", 1, 4, NULL, 0},
    [TYPE_U64] = {"U64", 1, 8, NULL, 0},
};

/* GGUF types that Snug cannot read, named in error messages. Ids from 133 up are ik_llama.cpp's. */
static const struct {
    uint16_t id;
    char name[14];
} foreign_types[] = {
    {4, "Q4_2"},        {5, "Q4_3"},         {9, "Q8_1"},        {15, "Q8_K"},
    {31, "Q4_0_4_4"},   {32, "Q4_0_4_8"},    {33, "Q4_0_8_8"},   {36, "I2_S"},
    {37, "IQ4_NL_4_8"}, {38, "IQ4_NL_8_8"},  {42, "Q2_0"},       {43, "F8_E4M3"},
    {133, "Q6_0"},      {134, "IQ1_BN"},     {135, "IQ2_BN"},    {137, "IQ2_K"},
    {138, "IQ3_K"},     {139, "IQ4_K"},      {140, "IQ5_K"},     {141, "IQ6_K"},
    {144, "IQ4_KS"},    {145, "IQ2_KS"},     {146, "IQ4_KSS"},   {151, "Q8_KV"},
    {152, "IQ5_KS"},    {153, "IQ2_KT"},     {154, "IQ3_KT"},    {155, "IQ4_KT"},
    {156, "IQ3_KS"},    {157, "IQ2_KL"},     {158, "IQ1_KT"},    {202, "Q4_0_R8"},
    {206, "Q5_0_R4"},   {208, "Q8_0_R8"},    {210, "Q2_K_R4"},   {211, "Q3_K_R4"},
    {212, "Q4_K_R4"},   {213, "Q5_K_R4"},    {214, "Q6_K_R4"},   {216, "IQ2_XXS_R4"},
    {217, "IQ2_XS_R4"}, {218, "IQ3_XXS_R4"}, {219, "IQ1_S_R4"},  {220, "IQ4_NL_R4"},
    {221, "IQ3_S_R4"},  {222, "IQ2_S_R4"},   {223, "IQ4_XS_R8"}, {229, "IQ1_M_R4"},
    {230, "BF16_R16"},  {233, "Q6_0_R4"},    {335, "IQ2_BN_R4"}, {337, "IQ2_K_R4"},
    {338, "IQ3_K_R4"},  {339, "IQ4_K_R4"},   {340, "IQ5_K_R4"},  {344, "IQ4_KS_R4"},
    {352, "IQ5_KS_R4"}, {353, "MXFP4_R8"},   {397, "Q8_K_R16"},  {398, "Q8_KV_R8"},
    {399, "Q8_K_R8"},
};

const TypeTraits *type_find(uint32_t id) {
    return id < TYPE_COUNT && types[id].name ? &types[id] : NULL;
}

const char *type_foreign_name(uint32_t id) {
    for (size_t i = 0; i < COUNT_OF(foreign_types); i++) {
        if (foreign_types[i].id == id) {
            return foreign_types[i].name;
        }
    }
    return NULL;
}

bool row_format_make(WeightType type, uint32_t columns, uint32_t group, RowFormat *format) {
    const TypeTraits *traits = type_find(type);
    if (!traits || (traits->group_bytes ? group == 0 : columns % traits->block_values != 0)) {
        return false;
    }
    uint64_t bytes = size_div_up(columns, traits->block_values) * traits->block_bytes;
    if (traits->group_bytes) {
        bytes += size_div_up(columns, group) * traits->group_bytes;
    }
    *format = (RowFormat){.type = type, .columns = columns, .group = group, .bytes = bytes};
    return true;
}

bool row_format_is_regular(const RowFormat *format) {
    if (format->float_input || format->columns % BLOCK_VALUES != 0) {
        return false;
    }
    return types[format->type].group_bytes == 0 ||
           (format->group % BLOCK_VALUES == 0 && format->columns % GROUPED_PAIR_VALUES == 0);
}

void row_unpack(const RowFormat *format, const void *row, float *out) {
    types[format->type].unpack(format, row, 0, format->columns, out);
}

double row_l2_norm(const RowFormat *format, const void *row) {
    double squares = 0;
    for (uint32_t first = 0; first < format->columns; first += SUPER_BLOCK_VALUES) {
        float values[SUPER_BLOCK_VALUES];
        const uint32_t count = (uint32_t)size_min(SUPER_BLOCK_VALUES, format->columns - first);
        types[format->type].unpack(format, row, first, count, values);
        for (uint32_t i = 0; i < count; i++) {
            squares += (double)values[i] * values[i];
        }
    }
    return sqrt(squares);
}
