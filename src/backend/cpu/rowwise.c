/* Norms, RoPE, activations and elementwise ops. Threads split the tokens of a batch. */
#include "backend/cpu/kernels.h"

#include <string.h>

#define BROADCAST_VALUES 256

typedef struct RowArgs RowArgs;
typedef void RowFunction(const RowArgs *args, uint64_t token, const float *in, float *out);

struct RowArgs {
    RowFunction *function;
    const CpuKernels *kernels;
    const float *in;
    float *out;
    uint32_t width;

    const float *scale, *bias; /* the same for every token */
    const float *second;       /* a second operand: [tokens][second_width] */
    uint32_t second_width;
    const NormOp *norm;
    const RopeOp *rope;
    Activation activate;
    float factor, cap;
};

static void row_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const RowArgs *args = argument;
    for (uint64_t token = first; token < end; token++) {
        args->function(args, token, args->in + token * args->width,
                       args->out + token * args->width);
    }
}

static void run_rows(const CpuBackend *cpu, RowArgs args, const float *in, float *out,
                     uint32_t tokens, uint32_t width) {
    args.kernels = cpu->kernels;
    args.in = in;
    args.out = out;
    args.width = width;
    cpu_run_ranges(cpu->pool, tokens, size_div_up(MIN_TASK_VALUES, width), row_task, &args);
}

float cpu_max_abs(const CpuBackend *cpu, const float *in, uint32_t count) {
    return cpu->kernels->largest(in, count);
}

static const float *second_row(const RowArgs *args, uint64_t token) {
    return args->second ? args->second + token * args->second_width : NULL;
}

static void norm_row(const RowArgs *args, uint64_t token, const float *in, float *out) {
    (void)token;
    for (uint32_t at = 0; at < args->width; at += args->norm->width) {
        args->kernels->norm(args->norm, args->scale, args->bias, in + at, out + at);
    }
}

static void rope_row(const RowArgs *args, uint64_t token, const float *in, float *out) {
    if (out != in) {
        memcpy(out, in, args->width * sizeof *out);
    }
    for (uint32_t at = 0; at < args->width; at += args->rope->head_size) {
        args->kernels->rotate(args->rope->adjacent, second_row(args, token), args->second_width / 2,
                              out + at);
    }
}

static void activate_row(const RowArgs *args, uint64_t token, const float *in, float *out) {
    args->kernels->activate(args->activate, in, second_row(args, token), out, args->width);
}

/* Computes function(second[token]) × in, where `in` is the gate row. */
static void broadcast_row(const RowArgs *args, uint64_t token, const float *in, float *out) {
    float same[BROADCAST_VALUES];
    for (uint32_t i = 0; i < BROADCAST_VALUES; i++) {
        same[i] = args->second[token];
    }
    for (uint32_t at = 0; at < args->width; at += BROADCAST_VALUES) {
        args->kernels->activate(args->activate, same, in + at, out + at,
                                (uint32_t)size_min(args->width - at, BROADCAST_VALUES));
    }
}

static void scale_row(const RowArgs *args, uint64_t token, const float *in, float *out) {
    (void)token;
    args->kernels->scale(in, args->factor, args->scale, args->cap, out, args->width);
}

static void affine_row(const RowArgs *args, uint64_t token, const float *in, float *out) {
    const float *bias = args->second ? second_row(args, token) : args->bias;
    args->kernels->affine(in, args->scale, bias, out, args->width);
}

void cpu_norm(const CpuBackend *cpu, const NormOp *norm, const float *scale, const float *bias,
              const float *in, float *out, uint32_t tokens, uint32_t width) {
    const RowArgs args = {.function = norm_row, .norm = norm, .scale = scale, .bias = bias};
    run_rows(cpu, args, in, out, tokens, width);
}

void cpu_rope(const CpuBackend *cpu, const RopeOp *rope, const float *angles, uint32_t angle_width,
              const float *in, float *out, uint32_t tokens, uint32_t width) {
    const RowArgs args = {
        .function = rope_row, .rope = rope, .second = angles, .second_width = angle_width};
    run_rows(cpu, args, in, out, tokens, width);
}

void cpu_activate(const CpuBackend *cpu, Activation function, const float *in, const float *gate,
                  float *out, uint32_t tokens, uint32_t width) {
    const RowArgs args = {
        .function = activate_row, .activate = function, .second = gate, .second_width = width};
    run_rows(cpu, args, in, out, tokens, width);
}

void cpu_activate_broadcast(const CpuBackend *cpu, Activation function, const float *in,
                            const float *gate, float *out, uint32_t tokens, uint32_t width) {
    const RowArgs args = {.function = broadcast_row, .activate = function, .second = in};
    run_rows(cpu, args, gate, out, tokens, width);
}

void cpu_scale(const CpuBackend *cpu, const ScaleOp *scale, const float *vector,
               uint32_t vector_count, const float *in, float *out, uint32_t tokens,
               uint32_t width) {
    const RowArgs args = {.function = scale_row,
                          .factor = vector_count == 1 ? scale->factor * vector[0] : scale->factor,
                          .scale = vector_count > 1 ? vector : NULL,
                          .cap = scale->cap};
    run_rows(cpu, args, in, out, tokens, width);
}

void cpu_add(const CpuBackend *cpu, const float *a, const float *b, float *out, uint32_t tokens,
             uint32_t width) {
    const RowArgs args = {.function = affine_row, .second = b, .second_width = width};
    run_rows(cpu, args, a, out, tokens, width);
}

void cpu_scale_and_bias(const CpuBackend *cpu, const float *scale, const float *bias, float *rows,
                        uint32_t tokens, uint32_t width) {
    const RowArgs args = {.function = affine_row, .scale = scale, .bias = bias};
    run_rows(cpu, args, rows, rows, tokens, width);
}
