/* Kernels on one row of activations: norms, RoPE, activation functions and arithmetic. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ROWWISE_H
#define SNUG_BACKEND_CPU_KERNELS_ROWWISE_H

#include "backend/cpu/kernels/vector_math.h"

/* out = (in - shift) × factor × scale + bias */
INLINE void row_map(const float *in, float shift, float factor, const float *scale,
                    const float *bias, float *out, uint32_t count) {
    for (uint32_t i = 0; i < count; i += LANES) {
        vf values = (vf_load_some(in + i, count - i) - shift) * factor;
        if (scale) {
            values *= vf_load_some(scale + i, count - i);
        }
        if (bias) {
            values += vf_load_some(bias + i, count - i);
        }
        vf_store_some(out + i, values, count - i);
    }
}

static void row_affine(const float *in, const float *scale, const float *bias, float *out,
                       uint32_t count) {
    row_map(in, 0, 1, scale, bias, out, count);
}

static void row_scale(const float *in, float factor, const float *scale, float cap, float *out,
                      uint32_t count) {
    row_map(in, 0, factor, scale, NULL, out, count);
    for (uint32_t i = 0; cap != 0 && i < count; i += LANES) {
        vf_store_some(out + i, vf_soft_cap(vf_load_some(out + i, count - i), cap), count - i);
    }
}

static void row_accumulate(const float *in, const float *bias, float factor, float *out,
                           uint32_t count) {
    for (uint32_t i = 0; i < count; i += LANES) {
        vf values = vf_load_some(in + i, count - i);
        if (bias) {
            values += vf_load_some(bias + i, count - i);
        }
        vf_store_some(out + i, vf_fma(values, vf_splat(factor), vf_load_some(out + i, count - i)),
                      count - i);
    }
}

static float row_max_abs(const float *in, uint32_t count) {
    vf largest = vf_splat(0);
    vi finite = ~(vi){0};
    for (uint32_t i = 0; i < count; i += LANES) {
        const vf magnitudes = vf_abs(vf_load_some(in + i, count - i));
        largest = vf_max(magnitudes, largest);
        finite &= magnitudes < INFINITY;
    }
    return vf_reduce_max(largest) + vf_reduce_add(vf_select(finite, vf_splat(0), vf_splat(NAN)));
}

/* Returns the mean of in - shift, or of its square. Short partial sums are accumulated in a double,
 * so that the rounding error does not grow with the width. */
INLINE float row_mean(const float *in, float shift, bool squared, uint32_t count) {
    const uint32_t run = 16 * LANES;
    const uint32_t whole = count - count % LANES;
    double total = 0;
    for (uint32_t first = 0; first < whole; first += run) {
        vf sum = vf_splat(0);
        for (uint32_t i = first; i < size_min(first + run, whole); i += LANES) {
            const vf values = vf_load(in + i) - shift;
            sum = squared ? vf_fma(values, values, sum) : sum + values;
        }
        total += vf_reduce_add(sum);
    }
    for (uint32_t i = whole; i < count; i++) {
        const float x = in[i] - shift;
        total += squared ? x * x : x;
    }
    return (float)(total / count);
}

static void row_norm(const NormOp *norm, const float *scale, const float *bias, const float *in,
                     float *out) {
    const float mean = norm->centered ? row_mean(in, 0, false, norm->width) : 0;
    const float factor = 1 / sqrtf(row_mean(in, mean, true, norm->width) + norm->epsilon);
    row_map(in, mean, factor, scale, bias, out, norm->width);
}

/* Applies RoPE to the pairs (xs[i × stride], ys[i × stride]). The compiler vectorises this loop. */
INLINE void rotate_pairs(const float *restrict cosines, const float *restrict sines, uint64_t pairs,
                         float *restrict xs, float *restrict ys, uint64_t stride) {
    for (uint64_t i = 0; i < pairs; i++) {
        const float x = xs[i * stride];
        const float y = ys[i * stride];
        xs[i * stride] = x * cosines[i] - y * sines[i];
        ys[i * stride] = x * sines[i] + y * cosines[i];
    }
}

static void row_rotate(bool adjacent, const float *angles, uint32_t pairs, float *head) {
    if (adjacent) {
        rotate_pairs(angles, angles + pairs, pairs, head, head + 1, 2);
    } else {
        rotate_pairs(angles, angles + pairs, pairs, head, head + pairs, 1);
    }
}

INLINE vf vf_sigmoid_gated(vf x, vf gate) {
    return x / (1.0F + vf_exp(vf_min(-gate, vf_splat(64))));
}

/* Exact GELU, with erfc from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7. */
INLINE vf vf_gelu(vf x) {
    static const float terms[] = {1.061405429F,  -1.453152027F, 1.421413741F,
                                  -0.284496736F, 0.254829592F,  0};
    const vf t = 1.0F / vf_fma(vf_abs(x), vf_splat(0.3275911F * 0.70710678F), vf_splat(1));
    const vf tail = 0.5F * vf_polynomial(t, terms, 6) * vf_exp(-0.5F * x * x);
    return x * vf_select(x < 0.0F, tail, 1.0F - tail);
}

#define SWIGLU_LIMIT 7.0F

INLINE vf vf_swiglu_factor(vf x) {
    x = vf_select(x > SWIGLU_LIMIT, vf_splat(SWIGLU_LIMIT), x);
    return vf_select(x < -SWIGLU_LIMIT, vf_splat(-SWIGLU_LIMIT), x) + 1.0F;
}

INLINE vf vf_activate(Activation function, vf x) {
    switch (function) {
    case ACTIVATION_SILU:
        return vf_sigmoid_gated(x, x);
    case ACTIVATION_GELU:
        return vf_gelu(x);
    case ACTIVATION_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return vf_sigmoid_gated(x, 2 * 0.79788456F * vf_fma(0.044715F * x * x, x, x));
    case ACTIVATION_SIGMOID: /* NaN stays NaN */
        return vf_sigmoid_gated(vf_select(x <= INFINITY, vf_splat(1), x), x);
    case ACTIVATION_CLAMPED_SWIGLU:
        x = vf_select(x > SWIGLU_LIMIT, vf_splat(SWIGLU_LIMIT), x);
        return vf_sigmoid_gated(x, 1.702F * x);
    case ACTIVATION_RELU:
        break;
    }
    return vf_select(x < 0.0F, vf_splat(0), x);
}

static void row_activate(Activation function, const float *in, const float *gate, float *out,
                         uint32_t count) {
    for (uint32_t i = 0; i < count; i += LANES) {
        vf values = vf_activate(function, vf_load_some(in + i, count - i));
        if (gate) {
            const vf factor = vf_load_some(gate + i, count - i);
            values *= function == ACTIVATION_CLAMPED_SWIGLU ? vf_swiglu_factor(factor) : factor;
        }
        vf_store_some(out + i, values, count - i);
    }
}

#endif
