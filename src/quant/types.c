#include "quant/types.h"

#include "base/size.h"
#include "quant/grouped.h"
#include "quant/unpack.h"

#include <math.h>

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

/* Ids from 133 up are ik_llama.cpp's own. */
static const struct {
    uint16_t id;
    char name[14];
} foreign_types[] = {
    {4, "Q4_2"},         {5, "Q4_3"},        {9, "Q8_1"},         {15, "Q8_K"},
    {31, "Q4_0_4_4"},    {32, "Q4_0_4_8"},   {33, "Q4_0_8_8"},    {34, "TQ1_0"},
    {35, "TQ2_0"},       {36, "I2_S"},       {37, "IQ4_NL_4_8"},  {38, "IQ4_NL_8_8"},
    {40, "NVFP4"},       {41, "Q1_0"},       {42, "Q2_0"},        {133, "Q6_0"},
    {134, "IQ1_BN"},     {135, "IQ2_BN"},    {137, "IQ2_K"},      {138, "IQ3_K"},
    {139, "IQ4_K"},      {140, "IQ5_K"},     {141, "IQ6_K"},      {144, "IQ4_KS"},
    {145, "IQ2_KS"},     {146, "IQ4_KSS"},   {151, "Q8_KV"},      {152, "IQ5_KS"},
    {153, "IQ2_KT"},     {154, "IQ3_KT"},    {155, "IQ4_KT"},     {156, "IQ3_KS"},
    {157, "IQ2_KL"},     {158, "IQ1_KT"},    {202, "Q4_0_R8"},    {206, "Q5_0_R4"},
    {208, "Q8_0_R8"},    {210, "Q2_K_R4"},   {211, "Q3_K_R4"},    {212, "Q4_K_R4"},
    {213, "Q5_K_R4"},    {214, "Q6_K_R4"},   {216, "IQ2_XXS_R4"}, {217, "IQ2_XS_R4"},
    {218, "IQ3_XXS_R4"}, {219, "IQ1_S_R4"},  {220, "IQ4_NL_R4"},  {221, "IQ3_S_R4"},
    {222, "IQ2_S_R4"},   {223, "IQ4_XS_R8"}, {229, "IQ1_M_R4"},   {230, "BF16_R16"},
    {233, "Q6_0_R4"},    {335, "IQ2_BN_R4"}, {337, "IQ2_K_R4"},   {338, "IQ3_K_R4"},
    {339, "IQ4_K_R4"},   {340, "IQ5_K_R4"},  {344, "IQ4_KS_R4"},  {352, "IQ5_KS_R4"},
    {353, "MXFP4_R8"},   {397, "Q8_K_R16"},  {398, "Q8_KV_R8"},   {399, "Q8_K_R8"},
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
    if (format->float_input && types[format->type].block_values > 1) {
        return false;
    }
    return types[format->type].group_bytes == 0 ||
           (format->group % BLOCK_VALUES == 0 && format->columns % GROUPED_PAIR_VALUES == 0);
}

void row_unpack(const RowFormat *format, const void *row, float *out) {
    types[format->type].unpack(format, row, 0, format->columns, out);
}

double row_length(const RowFormat *format, const void *row) {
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
