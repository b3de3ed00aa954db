/* The NEON set, with the dot product extension. scalar.c documents the primitives. */
#define SET_NAME "neon"
#define SET_TABLE cpu_kernels_neon
#define LANES 4
#define GEMM_VECTORS 4
#define QGEMM_VECTORS 4
#define QGEMM_TOKENS 3
#define WIDE_ZERO 0
#define DOT_ORIGIN 0
#define IN_REGISTER(x) __asm__ volatile("" : "+w"(x))

#include "backend/cpu/kernels/lanes.h"

#include <arm_neon.h>

INLINE vf vf_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}

INLINE vf vf_min(vf a, vf b) {
    return vminnmq_f32(a, b);
}

INLINE vf vf_max(vf a, vf b) {
    return vmaxnmq_f32(a, b);
}

INLINE float vf_reduce_add(vf x) {
    return vaddvq_f32(x);
}

INLINE float vf_reduce_max(vf x) {
    return vmaxnmvq_f32(x);
}

INLINE vf vf_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void vf_store_f16(void *to, vf values) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

INLINE vf vf_from_f16(vu words) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words)));
}

INLINE vu vu_load_u16(const void *from) {
    return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
}

INLINE vi vi_load_i8(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load_u32(from))))));
}

INLINE void vi_store_i8(int8_t *to, vi values) {
    const int16x4_t shorts = vmovn_s32(values);
    store_u32(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE void vu_gather_4(const uint8_t *first, uint64_t stride, vu words[4]) {
    uint32x4_t rows[4];
    UNROLLED for (uint64_t i = 0; i < 4; i++) {
        rows[i] = vreinterpretq_u32_u8(vld1q_u8(first + i * stride));
    }
    const uint64x2_t even_01 = vreinterpretq_u64_u32(vtrn1q_u32(rows[0], rows[1]));
    const uint64x2_t even_23 = vreinterpretq_u64_u32(vtrn1q_u32(rows[2], rows[3]));
    const uint64x2_t odd_01 = vreinterpretq_u64_u32(vtrn2q_u32(rows[0], rows[1]));
    const uint64x2_t odd_23 = vreinterpretq_u64_u32(vtrn2q_u32(rows[2], rows[3]));
    words[0] = (vu)vtrn1q_u64(even_01, even_23);
    words[1] = (vu)vtrn1q_u64(odd_01, odd_23);
    words[2] = (vu)vtrn2q_u64(even_01, even_23);
    words[3] = (vu)vtrn2q_u64(odd_01, odd_23);
}

INLINE vu vu_look_up(const void *table, vu indices) {
    return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE vu vu_repeat_byte(vu words, uint32_t byte) {
    const vu places = (vu){0, 4, 8, 12} + byte;
    return (vu)vqtbl1q_u8((uint8x16_t)words, (uint8x16_t)(places * 0x01010101));
}

INLINE int32_t dot_start(InputForm form, const int8_t *values, uint32_t count) {
    int32_t sum = 0;
    UNROLLED for (uint32_t i = 0; i < count; i += 16) {
        sum += vaddlvq_s8(vld1q_s8(values + i));
    }
    return -form.zero * sum;
}

/* vdotq_s32 takes signed bytes. 8-bit weight codes are signed here; the rest are below 128. */
INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    return vdotq_s32(dot, (int8x16_t)codes, (int8x16_t)values);
}

INLINE vf dot_finish(InputForm form, vi dot, vf scale) {
    (void)form;
    return vf_from_ints(dot) * scale;
}

#include "backend/cpu/kernels/table.h"
