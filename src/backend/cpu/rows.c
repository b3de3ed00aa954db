/* Ops that treat each token's row alone, shared out by tokens. */
#include "backend/cpu/kernels.h"

#include <string.h>

/* Smaller tasks cost more to hand out than to do, so a decoded token stays on its thread. */
#define MIN_TASK_VALUES 16384
#define BROADCAST_VALUES 256

typedef struct RowJob RowJob;
typedef void RowFunction(const RowJob *job, uint64_t token, const float *in, float *out);

struct RowJob {
    RowFunction *function;
    const CpuKernels *kernels;
    const float *in;
    float *out;
    uint32_t tokens, task_tokens, width;

    const float *scale, *bias; /* the same for every token */
    const float *second;       /* a row for each token */
    uint32_t second_width;
    const NormOp *norm;
    const RopeOp *rope;
    Activation activate;
    float factor, cap;
};

static void row_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const RowJob *job = argument;
    const uint64_t first = (uint64_t)task * job->task_tokens;
    const uint64_t end = size_min(first + job->task_tokens, job->tokens);
    for (uint64_t token = first; token < end; token++) {
        job->function(job, token, job->in + token * job->width, job->out + token * job->width);
    }
}

static void run_rows(const CpuBackend *cpu, RowJob job, const float *in, float *out,
                     uint32_t tokens, uint32_t width) {
    job.kernels = cpu->kernels;
    job.in = in;
    job.out = out;
    job.tokens = tokens;
    job.task_tokens = (uint32_t)size_div_up(MIN_TASK_VALUES, width);
    job.width = width;
    pool_run(cpu->pool, (uint32_t)size_div_up(tokens, job.task_tokens), row_task, &job);
}

float cpu_largest(const CpuBackend *cpu, const float *in, uint32_t count) {
    return cpu->kernels->largest(in, count);
}

static const float *second_row(const RowJob *job, uint64_t token) {
    return job->second ? job->second + token * job->second_width : NULL;
}

static void norm_row(const RowJob *job, uint64_t token, const float *in, float *out) {
    (void)token;
    for (uint32_t at = 0; at < job->width; at += job->norm->width) {
        job->kernels->norm(job->norm, job->scale, job->bias, in + at, out + at);
    }
}

static void rope_row(const RowJob *job, uint64_t token, const float *in, float *out) {
    if (out != in) {
        memcpy(out, in, job->width * sizeof *out);
    }
    for (uint32_t at = 0; at < job->width; at += job->rope->head_size) {
        job->kernels->rotate(job->rope->adjacent, second_row(job, token), job->second_width / 2,
                             out + at);
    }
}

static void activate_row(const RowJob *job, uint64_t token, const float *in, float *out) {
    job->kernels->activate(job->activate, in, second_row(job, token), out, job->width);
}

/* Here `in` is the gate, and the second row the lone value. */
static void broadcast_row(const RowJob *job, uint64_t token, const float *in, float *out) {
    float same[BROADCAST_VALUES];
    for (uint32_t i = 0; i < BROADCAST_VALUES; i++) {
        same[i] = job->second[token];
    }
    for (uint32_t at = 0; at < job->width; at += BROADCAST_VALUES) {
        job->kernels->activate(job->activate, same, in + at, out + at,
                               (uint32_t)size_min(job->width - at, BROADCAST_VALUES));
    }
}

static void scale_row(const RowJob *job, uint64_t token, const float *in, float *out) {
    (void)token;
    job->kernels->scale(in, job->factor, job->scale, job->cap, out, job->width);
}

static void affine_row(const RowJob *job, uint64_t token, const float *in, float *out) {
    const float *bias = job->second ? second_row(job, token) : job->bias;
    job->kernels->affine(in, job->scale, bias, out, job->width);
}

void cpu_norm(const CpuBackend *cpu, const NormOp *norm, const float *scale, const float *bias,
              const float *in, float *out, uint32_t tokens, uint32_t width) {
    const RowJob job = {.function = norm_row, .norm = norm, .scale = scale, .bias = bias};
    run_rows(cpu, job, in, out, tokens, width);
}

void cpu_rope(const CpuBackend *cpu, const RopeOp *rope, const float *angles, uint32_t angle_width,
              const float *in, float *out, uint32_t tokens, uint32_t width) {
    const RowJob job = {
        .function = rope_row, .rope = rope, .second = angles, .second_width = angle_width};
    run_rows(cpu, job, in, out, tokens, width);
}

void cpu_activate(const CpuBackend *cpu, Activation function, const float *in, const float *gate,
                  float *out, uint32_t tokens, uint32_t width) {
    const RowJob job = {
        .function = activate_row, .activate = function, .second = gate, .second_width = width};
    run_rows(cpu, job, in, out, tokens, width);
}

void cpu_activate_broadcast(const CpuBackend *cpu, Activation function, const float *in,
                            const float *gate, float *out, uint32_t tokens, uint32_t width) {
    const RowJob job = {.function = broadcast_row, .activate = function, .second = in};
    run_rows(cpu, job, gate, out, tokens, width);
}

void cpu_scale(const CpuBackend *cpu, const ScaleOp *scale, const float *vector,
               uint32_t vector_count, const float *in, float *out, uint32_t tokens,
               uint32_t width) {
    const RowJob job = {.function = scale_row,
                        .factor = vector_count == 1 ? scale->factor * vector[0] : scale->factor,
                        .scale = vector_count > 1 ? vector : NULL,
                        .cap = scale->cap};
    run_rows(cpu, job, in, out, tokens, width);
}

void cpu_add(const CpuBackend *cpu, const float *a, const float *b, float *out, uint32_t tokens,
             uint32_t width) {
    const RowJob job = {.function = affine_row, .second = b, .second_width = width};
    run_rows(cpu, job, a, out, tokens, width);
}

void cpu_scale_and_bias(const CpuBackend *cpu, const float *scale, const float *bias, float *rows,
                        uint32_t tokens, uint32_t width) {
    const RowJob job = {.function = affine_row, .scale = scale, .bias = bias};
    run_rows(cpu, job, rows, rows, tokens, width);
}
