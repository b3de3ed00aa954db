/* What binding a packed weight and repacking it agree on. */
#ifndef SNUG_FORMAT_PACKED_PACKED_LAYOUT_H
#define SNUG_FORMAT_PACKED_PACKED_LAYOUT_H

#include "format/layout.h"

/* With K columns, N rows, G groups and b bits. Codes and zeros are packed into int32. */
typedef enum Packing {
    PACKING_GPTQ,       /* codes [Kb/32, N], scales [G, N], zeros less one [G, Nb/32] */
    PACKING_GPTQ_V2,    /* the same, with the zeros themselves */
    PACKING_GPTQ_EARLY, /* codes [Kb/32, N], scales [N], scaled zeros [N] */
    PACKING_AWQ,        /* codes [K, N/8], scales [G, N], zeros [G, N/8]; rows interleaved */
    PACKING_COMPRESSED, /* codes [N, Kb/32], scales [N, G], maybe zeros [Nb/32, G] or int8 [N, G] */
    PACKING_FP8         /* codes [N, K], scales [blocks of rows, G] */
} Packing;

/* Indices into a weight's `parts`. */
enum { PART_CODES, PART_SCALES, PART_ZEROS };

/* Indices into its `detail`: its packing, and how many rows share a row of scales. */
enum { DETAIL_PACKING, DETAIL_SCALE_ROWS };

extern const struct WeightLayout packed_layout;

/* Codes in memory, from the first row to be repacked. */
typedef struct StoredCodes {
    Packing kind;
    uint32_t bits, columns;
    const uint8_t *start;
    uint64_t pitch; /* between the lines of the stored matrix */
} StoredCodes;

/* Writes each row's codes as one stream of bits, in `order` if there is one. The gaps between the
 * streams, of at least four bytes, may be overwritten. */
void packed_move_codes(const StoredCodes *codes, const uint32_t *order, uint32_t rows, uint8_t *out,
                       uint64_t out_pitch);

/* Which nibble of an AWQ word belongs to the row'th of its eight rows. */
static inline uint32_t awq_nibble(uint32_t row) {
    return row % 8 / 2 + row % 2 * 4;
}

#endif
