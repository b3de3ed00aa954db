/* The primitives of VBMI and GFNI, which move bits and look bytes up in one instruction. */
#ifndef SNUG_BACKEND_CPU_X86_VBMI_H
#define SNUG_BACKEND_CPU_X86_VBMI_H

#define HAS_BYTE_MATRICES

#include "backend/cpu/x86/vnni_512.h"

/* Bit i of each byte becomes the parity of those of its bits that byte 7 − i of `matrix` has. */
INLINE vu vu_transform_bytes(vu words, uint64_t matrix) {
    return (vu)_mm512_gf2p8affine_epi64_epi8((__m512i)words, _mm512_set1_epi64((int64_t)matrix), 0);
}

/* Byte i of each lane becomes its 8 bits from the one that byte i of `places` names. Bits from
 * beyond the lane are junk. */
INLINE vu vu_pick_fields(vu words, uint32_t places) {
    const uint64_t both = places | (uint64_t)(places + EACH_BYTE(32)) << 32;
    return (vu)_mm512_multishift_epi64_epi8(_mm512_set1_epi64((int64_t)both), (__m512i)words);
}

INLINE __m512i even_bytes(void) {
    const vu lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (__m512i)(lanes * EACH_BYTE(8) + 0x06040200);
}

/* Replaces the low and high bytes of 16-bit indices by those of the grid's entries. Each step
 * serves the indices in one run of 128 entries, and leaves the others for their own step. */
INLINE void grid_look_up(const uint16_t *grid, uint32_t points, vu low[8], vu high[8]) {
    __m512i runs[8];
    UNROLLED for (uint32_t i = 0; i < 8; i++) {
        runs[i] = (__m512i)((high[i] + high[i]) | (low[i] >> 7 & EACH_BYTE(1)));
        high[i] = low[i];
    }
    const __m512i places[2] = {even_bytes(), even_bytes() | _mm512_set1_epi8(1)};
    _Pragma("GCC unroll 2") for (uint64_t run = 0; run < points / 128; run++) {
        const __m512i *entries = (const __m512i *)grid + 4 * run;
        __m512i tables[4];
        UNROLLED for (uint64_t i = 0; i < 4; i++) {
            tables[i] =
                _mm512_permutex2var_epi8(entries[i % 2 * 2], places[i / 2], entries[i % 2 * 2 + 1]);
        }
        UNROLLED for (uint32_t i = 0; i < 8; i++) {
            const __mmask64 here = _mm512_cmpeq_epi8_mask(runs[i], _mm512_set1_epi8((char)run));
            low[i] =
                (vu)_mm512_mask2_permutex2var_epi8(tables[0], (__m512i)low[i], here, tables[1]);
            high[i] =
                (vu)_mm512_mask2_permutex2var_epi8(tables[2], (__m512i)high[i], here, tables[3]);
        }
    }
}

#endif
