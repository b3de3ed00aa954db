/* Ops that carry a state from token to token. Threads share out columns or heads, never tokens. */
#include "backend/cpu/kernels.h"

#include <math.h>
#include <string.h>

#define CONVOLVE_COLUMNS 256

/* ---- Convolution. The state is the last rows of the input, the oldest first. ---- */

typedef struct ConvolveJob {
    const CpuKernels *kernels;
    const ConvolveOp *convolve;
    const float *kernel, *in;
    float *state, *out;
    uint32_t tokens;
} ConvolveJob;

/* The rows of the state, and then those of the input. */
static const float *history_row(const ConvolveJob *job, uint64_t row) {
    const uint32_t kept = job->convolve->taps - 1;
    return row < kept ? job->state + row * job->convolve->columns
                      : job->in + (row - kept) * job->convolve->columns;
}

static void convolve_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ConvolveJob *job = argument;
    const uint64_t columns = job->convolve->columns;
    const uint32_t taps = job->convolve->taps;
    const uint64_t first = (uint64_t)task * CONVOLVE_COLUMNS;
    const uint32_t count = (uint32_t)size_min(columns - first, CONVOLVE_COLUMNS);
    _Alignas(CACHE_LINE) float weights[CPU_MAX_TAPS][CONVOLVE_COLUMNS];
    _Alignas(CACHE_LINE) float sums[CONVOLVE_COLUMNS];
    for (uint32_t tap = 0; tap < taps; tap++) {
        for (uint32_t i = 0; i < count; i++) {
            weights[tap][i] = job->kernel[(first + i) * taps + tap];
        }
    }
    for (uint64_t token = 0; token < job->tokens; token++) {
        for (uint32_t tap = 0; tap < taps; tap++) {
            job->kernels->affine(history_row(job, token + tap) + first, weights[tap],
                                 tap > 0 ? sums : NULL, sums, count);
        }
        job->kernels->activate(ACTIVATION_SILU, sums, NULL, job->out + token * columns + first,
                               count);
    }
    for (uint64_t row = 0; row + 1 < taps; row++) {
        memmove(job->state + row * columns + first, history_row(job, job->tokens + row) + first,
                count * sizeof(float));
    }
}

void cpu_convolve(const CpuBackend *cpu, const ConvolveOp *convolve, const float *kernel,
                  float *state, const float *in, float *out, uint32_t tokens) {
    ConvolveJob job = {.kernels = cpu->kernels,
                       .convolve = convolve,
                       .kernel = kernel,
                       .in = in,
                       .tokens = tokens};
    job.state = state;
    job.out = out;
    pool_run(cpu->pool, (uint32_t)size_div_up(convolve->columns, CONVOLVE_COLUMNS), convolve_task,
             &job);
}

/* ---- The gated delta rule ---- */

typedef struct DeltaJob {
    const CpuBackend *cpu;
    const DeltaNetOp *net;
    const DeltaNetInput *input;
    float *state, *out;
} DeltaJob;

CpuScratchSize cpu_delta_net_scratch(const DeltaNetOp *net, uint32_t tokens) {
    const uint64_t floats = size_min(tokens, DELTA_TOKENS) * 2 * net->key_size;
    return (CpuScratchSize){0, size_round_up(floats * sizeof(float), CACHE_LINE)};
}

/* 0 where the factor would be too small to matter, so that it is never subnormal. */
static float decay_factor(float rate, float x) {
    const float exponent = rate * (x > 20 ? x : log1pf(expf(x)));
    return exponent < -40 ? 0 : expf(exponent);
}

static void delta_task(void *argument, uint32_t head, uint32_t thread) {
    const DeltaJob *job = argument;
    const DeltaNetOp *net = job->net;
    const DeltaNetInput *input = job->input;
    const uint64_t key_width = (uint64_t)net->key_heads * net->key_size;
    const uint64_t value_width = (uint64_t)net->value_heads * net->value_size;
    const uint64_t key_head =
        net->tiled ? head % net->key_heads : head / (net->value_heads / net->key_heads);
    const uint64_t column = (uint64_t)head * net->value_size;
    DeltaChunk chunk = {.key_size = net->key_size,
                        .value_size = net->value_size,
                        .in_stride = 2 * key_width + value_width,
                        .out_stride = value_width,
                        .state = job->state + column * net->key_size,
                        .scratch = (float *)cpu_thread_scratch(job->cpu, thread)};
    for (uint64_t first = 0; first < input->tokens; first += DELTA_TOKENS) {
        const float *mixed = input->mixed + first * chunk.in_stride;
        chunk.tokens = (uint32_t)size_min(input->tokens - first, DELTA_TOKENS);
        chunk.queries = mixed + key_head * net->key_size;
        chunk.keys = chunk.queries + key_width;
        chunk.values = mixed + 2 * key_width + column;
        chunk.out = job->out + first * value_width + column;
        for (uint32_t i = 0; i < chunk.tokens; i++) {
            const uint64_t at = (first + i) * net->value_heads + head;
            chunk.decays[i] =
                decay_factor(input->decay_rate[head], input->decays[at] + input->decay_bias[head]);
            chunk.rates[i] = input->rates[at];
        }
        job->cpu->kernels->activate(ACTIVATION_SIGMOID, chunk.rates, NULL, chunk.rates,
                                    chunk.tokens);
        job->cpu->kernels->delta_rule(&chunk);
    }
}

void cpu_delta_net(const CpuBackend *cpu, const DeltaNetOp *net, const DeltaNetInput *input,
                   float *state, float *out) {
    DeltaJob job = {.cpu = cpu, .net = net, .input = input};
    job.state = state;
    job.out = out;
    pool_run(cpu->pool, net->value_heads, delta_task, &job);
}
