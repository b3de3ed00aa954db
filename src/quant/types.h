/* The table of stored types: block geometry and the scalar unpackers and quantisers. */
#ifndef SNUG_QUANT_TYPES_H
#define SNUG_QUANT_TYPES_H

#include <stdbool.h>
#include <stdint.h>

/* Below TYPE_GGUF_LIMIT, the values are GGUF's type ids. */
typedef enum WeightType {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_I8 = 24,
    TYPE_I16 = 25,
    TYPE_I32 = 26,
    TYPE_I64 = 27,
    TYPE_F64 = 28,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_TQ1_0 = 34,
    TYPE_TQ2_0 = 35,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q1_0 = 41,
    TYPE_GGUF_LIMIT = 64,
    TYPE_U8 = TYPE_GGUF_LIMIT,
    TYPE_BOOL,
    TYPE_U16,
    TYPE_U32,
    TYPE_U64,
    TYPE_F8_E4M3,
    TYPE_F8_E5M2,
    /* GPTQ, AWQ and scaled FP8 checkpoints are repacked into these: see quant/grouped.h. */
    TYPE_INT2,
    TYPE_INT3,
    TYPE_INT4,
    TYPE_INT8,
    TYPE_INT2_WIDE,
    TYPE_INT3_WIDE,
    TYPE_INT4_WIDE,
    TYPE_INT8_WIDE,
    TYPE_F8_SCALED,
    TYPE_COUNT
} WeightType;

/* One row of a matrix as the kernels see it. */
typedef struct RowFormat {
    WeightType type;
    uint32_t columns;
    uint32_t group;   /* columns that share a scale, for types that leave this open; else 0 */
    bool float_input; /* the activations must stay f32, and not be rounded to integers */
    uint64_t bytes;
} RowFormat;

/* Unpacks columns [first, first + count) of a row of any alignment. `first` is a multiple of 256,
 * and so is `count` unless it ends the row. */
typedef void RowUnpacker(const RowFormat *format, const void *row, uint32_t first, uint32_t count,
                         float *out);

typedef struct TypeTraits {
    const char *name;
    uint32_t block_values;
    uint32_t block_bytes;
    RowUnpacker *unpack;  /* NULL if the type cannot be a weight */
    uint32_t group_bytes; /* bytes of each group's scale record in a grouped type; else 0 */
} TypeTraits;

/* Returns a type's traits, or NULL if `id` is no WeightType. */
const TypeTraits *type_find(uint32_t id);

/* Returns the name of a GGUF type that Snug knows of but cannot read, or else NULL. */
const char *type_foreign_name(uint32_t id);

/* Fills in `*format`. Returns false for an unknown type, for a grouped type without a `group`, and
 * for any other type if `columns` is not a whole number of blocks. */
bool row_format_make(WeightType type, uint32_t columns, uint32_t group, RowFormat *format);

/* The format of a row that is known to be whole blocks of a type that is not grouped. */
static inline RowFormat row_format_of(WeightType type, uint32_t columns) {
    RowFormat format = {0};
    (void)row_format_make(type, columns, 0, &format);
    return format;
}

/* Returns false for rows that must be multiplied in f32: those with `format->float_input`, those
 * that are no multiple of 32 long, and rows of TYPE_INT2 and the other grouped types unless
 * `format->group` is a multiple of 32 and `format->columns` a multiple of 64. */
bool row_format_is_regular(const RowFormat *format);

void row_unpack(const RowFormat *format, const void *row, float *out);
double row_l2_norm(const RowFormat *format, const void *row);

/* Converts a row of f32 to F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K or Q6_K, at any alignment.
 * It is thread-safe. Returns false, leaving `row` unspecified, if a quantised type was given a
 * value that is not finite or is too large for its f16 scales. */
bool row_quantize(const RowFormat *format, const float *values, void *row);

/* Whether all the values stay finite as F16. */
bool fits_f16(const float *values, uint32_t count);

#endif
