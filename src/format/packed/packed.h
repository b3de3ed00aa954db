/* Binds weights stored in several tensors: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4. */
#ifndef SNUG_FORMAT_PACKED_PACKED_H
#define SNUG_FORMAT_PACKED_PACKED_H

#include "format/weight.h"

/* Whether `module` is stored packed, even in a layout that packed_bind refuses. Ask this before
 * looking for `module`.weight, because some packings have a tensor of that name too. */
bool packed_exists(const Checkpoint *checkpoint, const char *module);

/* Binds a module for which packed_exists is true. Errors name the tensor or the setting. */
snug_status packed_bind(const Checkpoint *checkpoint, const char *module, uint32_t rows,
                        uint32_t columns, Weight *bound, snug_error *error);

/* Implements weight_bind_cut for the pair `name`_blocks and `name`_scales. Only rows may be cut. */
snug_status mxfp4_bind(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                       uint32_t columns, const TensorCut *cut, Weight *bound, snug_error *error);

/* ---- What a checkpoint declares about its quantisation. `settings` may always be NULL. ---- */

#define PACKING_ADVICE                                                                             \
    "use a GGUF, GPTQ, AWQ GEMM, pack-quantized, FP8 or unquantised copy of the model"

/* Refuses unsupported methods and layouts, and settings that it would be wrong to ignore. */
snug_status packing_check(const Value *settings, snug_error *error);

bool packing_is_awq(const Value *settings);

/* Whether every compressed-tensors config group is asymmetric (zeros), or act-order (order). */
bool packing_needs_zeros(const Value *settings);
bool packing_needs_order(const Value *settings);

typedef enum GroupAxis { AXIS_ROWS, AXIS_COLUMNS } GroupAxis;

/* Returns a declared group size that cuts `length` into `groups`, of which only the last may be
 * short. Overrides for single modules count too. Returns 0 if no declared size fits. */
uint32_t packing_group_size(const Value *settings, GroupAxis axis, uint32_t length,
                            uint64_t groups);

/* Returns the supported bit width at which `codes` values fill `words` 32-bit words, or 0. */
uint32_t packed_bits(uint64_t codes, uint64_t words);

/* Sets `checkpoint->gptq_v2` from the format named in `checkpoint->packing`, or else in `own_file`
 * (the parsed quantize_config.json). Some published labels are wrong, so for a symmetric
 * quantisation, whose zero points are known, a sample of those overrules the label. */
snug_status gptq_detect_version(Checkpoint *checkpoint, const Value *own_file, snug_error *error);

/* ---- How each packing stores a weight ---- */

/* The shapes below are for K columns, N rows, G groups and b bits. Integers are packed in int32. */
typedef enum Packing {
    PACKING_GPTQ,       /* codes [Kb/32, N], scales [G, N], zeros less one [G, Nb/32] */
    PACKING_GPTQ_V2,    /* like PACKING_GPTQ, but the zeros are stored as they are */
    PACKING_GPTQ_EARLY, /* codes [Kb/32, N], scales [N], scaled zeros [N] */
    PACKING_AWQ,        /* codes [K, N/8], scales [G, N], zeros [G, N/8]; rows interleaved */
    PACKING_COMPRESSED, /* codes [N, Kb/32], scales [N, G], maybe zeros [Nb/32, G] or int8 [N, G] */
    PACKING_FP8         /* codes [N, K], scales [blocks of rows, G] */
} Packing;

/* Indices into Weight.parts. */
enum { PART_CODES, PART_SCALES, PART_ZEROS };

/* Indices into Weight.detail: the Packing, and how many rows share a row of scales. */
enum { DETAIL_PACKING, DETAIL_SCALE_ROWS };

extern const struct WeightLayout packed_layout;

/* For repacking loops that are fast only once their size parameters are constants. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Stored codes in memory, starting at the first row to be repacked. */
typedef struct StoredCodes {
    Packing kind;
    uint32_t bits, columns;
    const uint8_t *start;
    uint64_t pitch; /* the bytes from one line of the stored matrix to the next */
} StoredCodes;

/* Writes each row's codes as one stream of bits, permuted by `order` unless that is NULL. The gaps
 * between the streams must have at least four bytes, and may be overwritten. */
void packed_move_codes(const StoredCodes *codes, const uint32_t *order, uint32_t rows, uint8_t *out,
                       uint64_t out_pitch);

/* An AWQ word holds a code for each of eight rows. Returns the nibble that belongs to `row`. */
static inline uint32_t awq_nibble(uint32_t row) {
    return row % 8 / 2 + row % 2 * 4;
}

#endif
