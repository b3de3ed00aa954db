/* The NEON set, with Arm's int8 matrix product for the panels. It gives the same bits. */
#define SET_NAME "i8mm"
#define SET_TABLE cpu_kernels_i8mm
#define QGEMM_VECTORS 2
#define QGEMM_TOKENS 4
#define HAS_MATRIX_DOT

#include "backend/cpu/arm/lanes_128.h"

/* Two words of four rows become eight columns of rows 0 and 1, and then of rows 2 and 3. */
INLINE void pack_codes(const vu codes[8], vf *packed) {
    UNROLLED for (uint32_t word = 0; word < 8; word += 2) {
        packed[word] = (vf)vzip1q_u32(codes[word], codes[word + 1]);
        packed[word + 1] = (vf)vzip2q_u32(codes[word], codes[word + 1]);
    }
}

/* One instruction multiplies two tokens by two rows. An odd token is paired with itself. */
INLINE void panel_dots(InputForm form, const vf *packed, uint64_t packed_stride,
                       const uint8_t *input, uint64_t input_stride, uint32_t words, uint32_t tokens,
                       vi dots[QGEMM_TOKENS][QGEMM_VECTORS]) {
    (void)form;
    UNROLLED for (uint64_t t = 0; t < tokens; t += 2) {
        const uint64_t second = t + 1 < tokens ? t + 1 : t;
        int32x4_t squares[QGEMM_VECTORS][2];
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            squares[v][0] = vcombine_s32(vget_low_s32(dots[t][v]), vget_low_s32(dots[second][v]));
            squares[v][1] = vcombine_s32(vget_high_s32(dots[t][v]), vget_high_s32(dots[second][v]));
        }
        UNROLLED for (uint64_t word = 0; word < words; word += 2) {
            const int8_t *codes = (const int8_t *)input + 4 * word;
            const int8x16_t values = vcombine_s8(vld1_s8(codes + t * input_stride),
                                                 vld1_s8(codes + second * input_stride));
            UNROLLED for (uint64_t i = 0; i < 2 * QGEMM_VECTORS; i++) {
                squares[i / 2][i % 2] =
                    vmmlaq_s32(squares[i / 2][i % 2], values,
                               (int8x16_t)packed[i / 2 * packed_stride + word + i % 2]);
            }
        }
        UNROLLED for (uint64_t v = 0; v < QGEMM_VECTORS; v++) {
            dots[second][v] =
                vcombine_s32(vget_high_s32(squares[v][0]), vget_high_s32(squares[v][1]));
            dots[t][v] = vcombine_s32(vget_low_s32(squares[v][0]), vget_low_s32(squares[v][1]));
        }
    }
}

#include "backend/cpu/kernels/table.h"
