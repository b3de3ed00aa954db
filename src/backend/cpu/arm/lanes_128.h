/* The primitives that the Arm sets share. sets/scalar.c documents them. */
#ifndef SNUG_BACKEND_CPU_ARM_LANES_128_H
#define SNUG_BACKEND_CPU_ARM_LANES_128_H

#define LANES 4
#define GEMM_VECTORS 4
#define QGEMM_FUSED_TOKENS 4
#define HAS_BYTE_DOT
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

INLINE vi vi_max(vi a, vi b) {
    return vmaxq_s32(a, b);
}

INLINE int32_t vi_reduce_max(vi x) {
    return vmaxvq_s32(x);
}

INLINE vi dot_pairs(vi dot, vu a, vu b) {
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return dot + vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                            vmull_high_s16(left, right));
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

INLINE vu vu_join_halves(vu low, vu high) {
    return vsliq_n_u32(low, high, 16);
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

INLINE void vu_read_4(const uint8_t *const *starts, uint64_t at, vu words[4]) {
    uint32x4_t rows[4];
    UNROLLED for (uint64_t i = 0; i < 4; i++) {
        rows[i] = vreinterpretq_u32_u8(vld1q_u8(starts[i] + at));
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
    return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)(indices & EACH_BYTE(15)));
}

INLINE vu vu_pick_bytes(vu words, uint32_t places) {
    return (vu)vqtbl1q_u8((uint8x16_t)words,
                          (uint8x16_t)((vu){0, 4, 8, 12} * EACH_BYTE(1) + places));
}

INLINE int32_t sum_bytes(const int8_t *values, uint32_t count) {
    int32_t sum = 0;
    UNROLLED for (uint32_t i = 0; i < count; i += 16) {
        sum += vaddlvq_s8(vld1q_s8(values + i));
    }
    return sum;
}

/* vdotq_s32 takes signed bytes. 8-bit weight codes are signed here; the rest are below 128. */
INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    return vdotq_s32(dot, (int8x16_t)codes, (int8x16_t)values);
}

#endif
