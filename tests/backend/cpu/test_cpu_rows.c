/* Norms, rotations, activations and sums, against their definitions with arithmetic in doubles. */
#include "cpu_check.h"

typedef struct Rows {
    CpuBackend cpu;
    uint32_t tokens, width;
    size_t size;
    const float *in, *second;
    float *out;
} Rows;

/* Each op runs in place, on a copy of the input. */
static float *in_place(const Rows *data) {
    return memcpy(data->out, data->in, data->size * sizeof(float));
}

static void check_norm(Checker *test, const Rows *data, NormOp norm, bool affine) {
    const float *scale = affine ? random_floats(test, norm.width, 2) : NULL;
    const float *bias = affine ? random_floats(test, norm.width, 2) : NULL;
    cpu_norm(&data->cpu, &norm, scale, bias, in_place(data), data->out, data->tokens, data->width);
    for (size_t at = 0; at < data->size; at += norm.width) {
        double mean = 0;
        double variance = 0;
        for (size_t i = 0; norm.centered && i < norm.width; i++) {
            mean += (double)data->in[at + i] / norm.width;
        }
        for (size_t i = 0; i < norm.width; i++) {
            variance += pow(data->in[at + i] - mean, 2) / norm.width;
        }
        for (size_t i = 0; i < norm.width; i++) {
            const double plain = (data->in[at + i] - mean) / sqrt(variance + norm.epsilon);
            CHECK(test,
                  is_close(data->out[at + i], affine ? plain * scale[i] + bias[i] : plain, 2e-6));
        }
    }
}

static void check_rope(Checker *test, const Rows *data, RopeOp rope, size_t pairs) {
    const float *angles = random_floats(test, 2 * pairs * data->tokens, 1);
    cpu_rope(&data->cpu, &rope, angles, 2 * (uint32_t)pairs, data->in, data->out, data->tokens,
             data->width);
    for (size_t at = 0; at < data->size; at += rope.head_size) {
        const float *cosines = angles + at / data->width * 2 * pairs;
        for (size_t i = 0; i < pairs; i++) {
            const size_t x = at + (rope.adjacent ? 2 * i : i);
            const size_t y = x + (rope.adjacent ? 1 : pairs);
            const double cosine = cosines[i];
            const double sine = cosines[pairs + i];
            CHECK(test, is_close(data->out[x], data->in[x] * cosine - data->in[y] * sine, 2e-6));
            CHECK(test, is_close(data->out[y], data->in[x] * sine + data->in[y] * cosine, 2e-6));
        }
        CHECK(test, same_bits(data->out + at + 2 * pairs, data->in + at + 2 * pairs,
                              rope.head_size - 2 * pairs));
    }
}

static void check_activation(Checker *test, const Rows *data, Activation function) {
    cpu_activate(&data->cpu, function, in_place(data), data->second, data->out, data->tokens,
                 data->width);
    for (size_t i = 0; i < data->size; i++) {
        CHECK(test,
              is_close(data->out[i], activate_gated(function, data->in[i], data->second[i]), 4e-6));
    }
    cpu_activate_broadcast(&data->cpu, function, data->second, in_place(data), data->out,
                           data->tokens, data->width);
    for (size_t i = 0; i < data->size; i++) {
        const double expected =
            activate_gated(function, data->second[i / data->width], data->in[i]);
        CHECK(test, is_close(data->out[i], expected, 4e-6));
    }
    const float extremes[] = {0, 1e-30F, -63, -65, 90, -90, 3e4F, -3e4F, 1e15F, -1e15F, NAN};
    const uint32_t count = COUNT_OF(extremes);
    float out[COUNT_OF(extremes)];
    cpu_activate(&data->cpu, function, extremes, NULL, out, 1, count);
    for (uint32_t i = 0; i + 1 < count; i++) {
        CHECK(test, is_close(out[i], activate(function, extremes[i]), 1e-6));
    }
    CHECK(test, isnan(out[count - 1]));
}

static void check_sums(Checker *test, const Rows *data) {
    cpu_add(&data->cpu, in_place(data), data->second, data->out, data->tokens, data->width);
    for (size_t i = 0; i < data->size; i++) {
        CHECK(test, data->out[i] == data->in[i] + data->second[i]);
    }
    const float *bias = random_floats(test, data->width, 1);
    cpu_scale_and_bias(&data->cpu, data->second, NULL, in_place(data), data->tokens, data->width);
    cpu_scale_and_bias(&data->cpu, NULL, bias, data->out, data->tokens, data->width);
    for (size_t i = 0; i < data->size; i++) {
        const float scaled = data->in[i] * data->second[i % data->width];
        CHECK(test, data->out[i] == scaled + bias[i % data->width]);
    }
}

static void check_scale(Checker *test, const Rows *data, ScaleOp scale, uint32_t vector_count) {
    cpu_scale(&data->cpu, &scale, vector_count ? data->second : NULL, vector_count, in_place(data),
              data->out, data->tokens, data->width);
    for (size_t i = 0; i < data->size; i++) {
        const double x = (double)data->in[i] * scale.factor *
                         (vector_count ? data->second[i % vector_count] : 1);
        CHECK(test, is_close(data->out[i], scale.cap ? scale.cap * tanh(x / scale.cap) : x, 1e-6));
    }
}

static void check_shape(Checker *test, uint32_t tokens, uint32_t heads, uint32_t head_size) {
    const uint32_t width = heads * head_size;
    const size_t size = (size_t)tokens * width;
    (void)snprintf(test->subject, sizeof test->subject, "%u rows of %u", tokens, width);
    const Rows data = {{.kernels = test->kernels, .pool = test->many_threads},
                       tokens,
                       width,
                       size,
                       random_floats(test, size, 8),
                       random_floats(test, size, 8),
                       guarded_floats(test, size)};
    for (int flag = 0; flag < 2; flag++) {
        check_norm(test, &data, (NormOp){.centered = flag, .width = width, .epsilon = 1e-5F}, true);
        check_norm(test, &data, (NormOp){.centered = flag, .width = head_size, .epsilon = 1},
                   false);
        check_rope(test, &data, (RopeOp){head_size, flag}, head_size / 2);
        check_rope(test, &data, (RopeOp){head_size, flag}, head_size / 4);
    }
    for (Activation function = ACTIVATION_SILU; function <= ACTIVATION_CLAMPED_SWIGLU; function++) {
        check_activation(test, &data, function);
    }
    check_sums(test, &data);
    check_scale(test, &data, (ScaleOp){.factor = 3}, 1);
    check_scale(test, &data, (ScaleOp){.factor = -2, .cap = 30}, width);
    check_scale(test, &data, (ScaleOp){.factor = 1e30F, .cap = 50}, 0);
    guarded_release(test);
}

static void check_set(Checker *test) {
    check_shape(test, 1, 1, 6);
    check_shape(test, 3, 3, 22);
    check_shape(test, 9, 32, 128);
    CHECK(test, cpu_kernels_find("mmx") == NULL && cpu_kernels_find(NULL) == cpu_kernels_at(0));
    for (uint32_t i = 0; cpu_kernels_at(i); i++) {
        CHECK(test, cpu_kernels_find(cpu_kernels_at(i)->name) == cpu_kernels_at(i));
    }
}

int main(void) {
    return check_every_set(check_set);
}
