/* How each packing stores a weight. Binding and repacking share these definitions. */
#ifndef SNUG_FORMAT_PACKED_LAYOUT_H
#define SNUG_FORMAT_PACKED_LAYOUT_H

#include "format/layout.h"

/* Shapes are for K columns, N rows, G groups and b bits. Codes and zeros are packed in int32. */
typedef enum Packing {
    PACKING_GPTQ,       /* codes [Kb/32, N], scales [G, N], zeros less one [G, Nb/32] */
    PACKING_GPTQ_V2,    /* the same, with the zeros themselves */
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
