/* MXFP4 in safetensors has codes [matrices, rows, blocks, 16], with two neighbouring codes in a
 * byte, and exponents [matrices, rows, blocks]. Rows are repacked losslessly into GGUF's blocks. */
#include "base/size.h"
#include "format/packed/packed.h"
#include "quant/blocks.h"

#include <string.h>

#define CODE_BYTES (BLOCK_VALUES / 2)

enum { PART_BLOCKS, PART_EXPONENTS };
enum { DETAIL_ROW_STEP };

/* If two matrices alternate row by row, the other's rows are read too: each is far below a page. */
static uint32_t mxfp4_extents(const Weight *weight, uint32_t first, uint32_t count,
                              Extent out[WEIGHT_MAX_PARTS]) {
    const uint64_t blocks = weight->format.columns / BLOCK_VALUES;
    const uint64_t step = weight->detail[DETAIL_ROW_STEP];
    const uint64_t first_block = weight->skip / CODE_BYTES + first * step * blocks;
    const uint64_t block_count = ((count - 1) * step + 1) * blocks;
    for (int part = PART_BLOCKS; part <= PART_EXPONENTS; part++) {
        const uint64_t size = part == PART_BLOCKS ? CODE_BYTES : 1;
        const Tensor *stored = weight->parts[part];
        out[part] = extent_contiguous(stored->file, stored->offset + first_block * size,
                                      block_count * size);
    }
    return 2;
}

typedef uint8_t EightBytes __attribute__((vector_size(8)));
typedef uint16_t EightPairs __attribute__((vector_size(16)));

/* Moves a block's 32 codes into GGUF's order, which has codes i and i + 16 in byte i. */
static inline void move_codes(const uint8_t *in, uint8_t *out) {
    EightBytes low, high;
    memcpy(&low, in, sizeof low);
    memcpy(&high, in + sizeof low, sizeof high);
    const EightPairs first = __builtin_convertvector(low, EightPairs);
    const EightPairs second = __builtin_convertvector(high, EightPairs);
    const EightPairs moved = ((first | first << 4) & 0x0F0F) | ((second | second << 4) & 0x0F0F)
                                                                   << 4;
    memcpy(out, &moved, sizeof moved);
}

static void mxfp4_repack(const Weight *weight, const StoredRows *stored,
                         const uint32_t *column_order, uint32_t first, uint32_t count, void *out) {
    (void)column_order;
    const size_t blocks = weight->format.columns / BLOCK_VALUES;
    block_mxfp4 *block = out;
    for (size_t row = first - stored->first; count-- > 0; row++) {
        const size_t start = row * weight->detail[DETAIL_ROW_STEP] * blocks;
        for (size_t i = start; i < start + blocks; i++, block++) {
            block->exponent = stored->parts[PART_EXPONENTS][i];
            move_codes(stored->parts[PART_BLOCKS] + i * CODE_BYTES, block->codes);
        }
    }
}

static const struct WeightLayout mxfp4_layout = {mxfp4_extents, mxfp4_repack};

static snug_status take_part(const Checkpoint *checkpoint, const char *name, const char *suffix,
                             const Tensor *expected, const Tensor **part, snug_error *error) {
    const Tensor *found = checkpoint_find_part(checkpoint, name, suffix);
    if (!found) {
        return tensor_refuse_missing(checkpoint, name, suffix, error);
    }
    if (found->type != TYPE_U8 || !tensor_is_dense(found)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s is a part of an MXFP4 weight, so it must be contiguous and of "
                    "type U8; download the model again",
                    found->name, checkpoint->path);
    }
    if (found->rank != expected->rank ||
        memcmp(found->shape, expected->shape, found->rank * sizeof *found->shape) != 0) {
        return tensor_refuse_shape(checkpoint, found, expected, error);
    }
    *part = found;
    return SNUG_OK;
}

snug_status mxfp4_bind(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                       uint32_t columns, const TensorCut *cut, Weight *bound, snug_error *error) {
    *bound = (Weight){
        .rows = rows, .layout = &mxfp4_layout, .detail[DETAIL_ROW_STEP] = axis_cut_step(cut->rows)};
    if (cut->columns.parts > 1 || !row_format_make(TYPE_MXFP4, columns, 0, &bound->format)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s of %s is in MXFP4, but rows of %u values are not whole blocks of it; check "
                    "that config.json belongs to these weights",
                    name, checkpoint->path, columns);
    }
    const uint64_t lines = rows * size_max(cut->rows.parts, 1), blocks = columns / BLOCK_VALUES;
    Tensor expected = {.rank = 4, .shape = {size_max(cut->count, 1), lines, blocks, CODE_BYTES}};
    TRY(take_part(checkpoint, name, "_blocks", &expected, &bound->parts[PART_BLOCKS], error));
    expected.rank = 3;
    TRY(take_part(checkpoint, name, "_scales", &expected, &bound->parts[PART_EXPONENTS], error));
    bound->name = bound->parts[PART_BLOCKS]->name;
    bound->skip = (cut->index * lines + axis_cut_first(cut->rows, rows)) * blocks * CODE_BYTES;
    return SNUG_OK;
}
